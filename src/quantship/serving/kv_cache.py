"""Whether vLLM finds, and uses, the scales of an FP8 cache for keys and values."""

from collections.abc import Iterator

from quantship.checkpoint.conventions import method_of, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem
from quantship.model.layout import attention_modules
from quantship.serving.versions import Rules


def cache_problems(model: ModelInfo) -> Iterator[Problem]:
    """Yield the reasons that vLLM refuses the declared cache, or rounds it with a scale of 1."""
    declared = model.declared.get("kv_cache_scheme")
    if declared and method_of(model.declared) == "compressed-tensors":
        is_taken = model.kv_cache and isinstance(declared, dict) and declared.get("symmetric")
        if not is_taken or declared.get("strategy") not in ("tensor", "attn_head"):
            cause = "vLLM takes only a symmetric FP8 `kv_cache_scheme`, by tensor or by head"
            yield Problem(cause, "config.json", code="kv-cache")
            return
    if model.kv_cache and not _is_cast(model) and (missing := _missing_scales(model)):
        cause = "the config declares an FP8 cache, and vLLM silently takes this absent scale for 1"
        yield Problem(cause, missing[0], code="kv-cache")


def cache_warnings(model: ModelInfo) -> Iterator[str]:
    if _is_cast(model):
        yield "it declares an FP8 cache and has no scales for it, so vLLM takes scales of 1"
    elif model.cache_scales and not model.kv_cache:
        yield "it has scales for an FP8 cache, which vLLM uses only with `--kv-cache-dtype fp8`"


def cache_flags(model: ModelInfo, rules: Rules) -> list[str]:
    """Old releases, and latent attention, do not turn the cache on for the config's sake."""
    is_latent = bool(text_config(model.config).get("kv_lora_rank"))
    is_ignored = rules.predates_current or is_latent
    return ["--kv-cache-dtype", "fp8"] if model.kv_cache and is_ignored else []


def _is_cast(model: ModelInfo) -> bool:
    """ModelOpt can ask for a cache that is just cast to FP8, and then writes no scale at all."""
    return model.kv_cache and method_of(model.declared) == "modelopt" and not model.cache_scales


def _missing_scales(model: ModelInfo) -> list[str]:
    def has(module: str, kind: str) -> bool:
        places = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"qkv_proj.{kind}_scale")
        return any(f"{module}.{place}" in model.tensors for place in places)

    modules = attention_modules(model)
    return [f"{name}.{kind}_scale" for name in modules for kind in "kv" if not has(name, kind)]
