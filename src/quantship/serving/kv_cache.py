"""Whether vLLM finds, and uses, the scales of an FP8 cache for keys and values."""

from collections.abc import Iterator

from quantship.checkpoint.conventions import method_of
from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem
from quantship.model.layout import attention_modules, cache_readers
from quantship.serving.architectures import Architecture
from quantship.serving.cache import is_latent
from quantship.serving.versions import Rules


def cache_problems(model: ModelInfo, architecture: Architecture) -> Iterator[Problem]:
    """Yield the reasons that vLLM refuses the declared cache, or rounds it with a scale of 1."""
    if model.cache_scales and not architecture.scales_cache:
        cause = f"vLLM has no place for the cache's scales in `{model.config['model_type']}` models"
        yield Problem(cause, min(model.cache_scales), code="kv-cache")
    declared = model.declared.get("kv_cache_scheme")
    if declared and method_of(model.declared) == "compressed-tensors":
        is_taken = model.kv_cache and isinstance(declared, dict) and declared.get("symmetric")
        if not is_taken or declared.get("strategy") not in ("tensor", "attn_head"):
            cause = "vLLM takes only a symmetric FP8 `kv_cache_scheme`, by tensor or by head"
            yield Problem(cause, "config.json", code="kv-cache")
            return
        if is_latent(model):
            cause = "vLLM ignores `kv_cache_scheme`, and its scales, in latent attention"
            yield Problem(cause, "config.json", code="kv-cache")
    if model.kv_cache and not _is_cast(model) and (missing := _missing_scales(model)):
        cause = "the config declares an FP8 cache, and vLLM silently takes this absent scale for 1"
        yield Problem(cause, missing[0], code="kv-cache")


def cache_warnings(model: ModelInfo) -> Iterator[str]:
    if _is_cast(model):
        yield "it declares an FP8 cache with no scales that vLLM loads, so vLLM takes scales of 1"
    elif model.cache_scales and not model.kv_cache:
        yield "it has scales for an FP8 cache, which vLLM uses only with `--kv-cache-dtype fp8`"


def cache_flags(model: ModelInfo, rules: Rules) -> list[str]:
    """Old releases do not turn the cache on for the config's sake."""
    return ["--kv-cache-dtype", "fp8"] if model.kv_cache and rules.predates_current else []


def _is_cast(model: ModelInfo) -> bool:
    """Whether ModelOpt asks for a cache that is just cast to FP8, as it may on purpose."""
    has_no_scales = not model.cache_scales or is_latent(model)
    return model.kv_cache and method_of(model.declared) == "modelopt" and has_no_scales


def _missing_scales(model: ModelInfo) -> list[str]:
    def has(module: str, kind: str) -> bool:
        places = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"qkv_proj.{kind}_scale")
        return any(f"{module}.{place}" in model.tensors for place in places)

    modules = [*attention_modules(model), *cache_readers(model)]
    return [f"{name}.{kind}_scale" for name in modules for kind in "kv" if not has(name, kind)]
