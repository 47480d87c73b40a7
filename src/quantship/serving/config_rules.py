"""Rules for a checkpoint's format, config and side files, the same at any tensor-parallel size."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from quantship.checkpoint.config_groups import compression_format, group_scheme
from quantship.checkpoint.conventions import method_of, text_config
from quantship.checkpoint.corrections import TIED
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import INPUT_SCALES, Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import Problem
from quantship.model.kinds import class_name, task_of
from quantship.serving.architectures import ARCHITECTURES, Architecture
from quantship.serving.kernels import BLOCK, NEED_BFLOAT16, kernels_for
from quantship.serving.parts import WITHOUT_WORDS
from quantship.serving.versions import NO_FLOAT16, OLD, Rules
from quantship.system.files import read_bytes, read_json
from quantship.system.text import listed

_OLD_KEYS = {"bits": "w_bit", "group_size": "q_group_size"}
_DTYPE = ("dtype", "torch_dtype")
_LATENT_SIZES, _CACHE_BLOCK = (320, 512, 576), 16
_LAST_WORD = "Goodbye"
# The values of `format` under which vLLM takes one byte a weight.
_BYTE_FORMATS = ("naive-quantized", "int-quantized", "float-quantized", "nvfp4-pack-quantized")
_NEEDED_KEYS = {"fp8": ("activation_scheme",), "modelopt": ("quant_algo",)}


def format_problems(model: ModelInfo, rules: Rules) -> Iterator[Problem]:
    """Yield the reasons that vLLM cannot read the format, or its `quantization_config`."""
    declared, vllm = model.declared, f"vLLM {rules.version}"
    for warning in model.warnings:
        yield Problem(warning, "config.json", code="config")
    in_config = model.config.keys() & {"quantization_config", "compression_config"}
    if declared and model.packed and not in_config and method_of(declared) != "modelopt":
        cause = "it has no `quantization_config`, and vLLM does not look in the file beside it"
        yield Problem(cause, "config.json", code="config")
    settings = [declared, *(own or {} for own in (declared.get("dynamic") or {}).values())]
    for packing in model.packings:
        if reason := unsupported_reason(packing, rules):
            code = "too-new" if is_too_new(packing, rules) else "format"
            yield Problem(f"{vllm} {reason}", code=code)
        if not (allowed := rules.formats.get(packing.format)):
            continue
        flagged = any(own.get("desc_act") for own in settings) or "weight_g_idx" in packing.parts
        if flagged and packing.scheme.group_size != PER_CHANNEL and not allowed.desc_act:
            yield Problem(f"{vllm} does not serve grouped `desc_act`", code="desc-act")
        if cause := _misnamed_part(packing):
            yield Problem(f"{vllm} {cause}", code="format")
        needed = ("quant_method", *allowed.config_keys, *_NEEDED_KEYS.get(method_of(declared), ()))
        keys = needed if declared else ()
        if absent := [key for key in keys if not {key, _OLD_KEYS.get(key)} & declared.keys()]:
            cause = f"its `quantization_config` lacks {listed(absent)}"
            yield Problem(cause, "config.json", code="config")
    if method_of(declared) == "compressed-tensors":
        yield from _group_problems(declared, rules)


def stored_problems(model: ModelInfo, rules: Rules) -> Iterator[Problem]:
    """Yield each correction that we make in reading a trainer's files, and that vLLM does not."""
    vllm, known = f"vLLM {rules.version}", _architecture(model)
    for correction in model.corrections:
        if not rules.predates_current and (
            (correction.code == "own head" and not correction.is_pickled)
            or (correction.code == "bare names" and (not known or known.wraps_bare_names))
        ):
            continue
        does = "may use the embedding" if correction.code == "own head" else "does not load that"
        yield Problem(f"{correction.fault}, and {vllm} {does}", code="as-saved")


def _group_problems(declared: Mapping[str, Any], rules: Rules) -> Iterator[Problem]:
    """Yield the config groups for which vLLM finds no scheme, going by their `format`."""
    for name, group in (declared.get("config_groups") or {}).items():
        if not (scheme := group_scheme(group)):
            continue
        kernels, is_old = kernels_for(scheme), rules.release == OLD.release
        given = (not is_old and group.get("format")) or declared.get("format")
        takes = {"WNA16": ("pack-quantized",), "W8A8": _BYTE_FORMATS, "FP8": _BYTE_FORMATS}
        if given in takes.get(str(kernels).removesuffix("_BLOCK"), (given,)):
            continue
        if is_old and given == "mixed-precision":
            cause = f"vLLM {rules.version} predates `format: mixed-precision`"
            yield Problem(cause, "config.json", code="too-new")
        else:
            cause = f"vLLM reads {name} only as `format: {compression_format(scheme)}`, not {given}"
            yield Problem(cause, "config.json", code="config")


def _misnamed_part(packing: Packing) -> str:
    """Say which of an FP8 or FP4 layer's scales vLLM has no parameter for."""
    if packing.format not in WITHOUT_WORDS or not _is_known_variant(packing):
        return ""
    scheme, is_modelopt = packing.scheme, packing.variant == "modelopt"
    scale = "weight_scale" + "_inv" * (packing.variant == "official" and scheme.rows == BLOCK)
    if scale not in packing.parts:
        return f"looks for `{scale}`, which the config implies, and not for `{packing.parts[1]}`"
    # Mistral's own name for it is mapped, and ModelOpt's loader drops one that is not needed.
    static = (scheme.input_scale, "activation_scale") if scheme.input_scale else ()
    known = ("input_scale",) if is_modelopt and (static or scheme.bits == 4) else static
    if extra := [part for part in packing.parts if part in INPUT_SCALES and part not in known]:
        return f"has no place for `{extra[0]}` in {scheme.label}"
    return ""


def reorders_columns(model: ModelInfo) -> bool:
    """Whether the config or the tensors' names say that groups are not runs of columns."""
    flagged = model.declared.get("desc_act") and not model.declared.get("static_groups")
    return any(
        (flagged or "weight_g_idx" in packing.parts) and packing.scheme.group_size != PER_CHANNEL
        for packing in model.packings
    )


def unsupported_reason(packing: Packing, rules: Rules) -> str | None:
    """Say why vLLM cannot serve this packing, or return None if it can."""
    scheme, allowed = packing.scheme, rules.formats.get(packing.format)
    if is_too_new(packing, rules):
        return f"predates {scheme.label}"
    if not allowed:
        return f"does not serve {packing.format} without a plugin, and never across GPUs"
    if packing.format == "int8" and compression_format(scheme) == "pack-quantized":
        return f"reads {scheme.label} only if it is packed into 32-bit words"
    if kernels_for(scheme) == "W4AFP8" and (scheme.group_size, scheme.symmetric) != (BLOCK, True):
        return f"serves FP8 inputs to 4-bit weights only in symmetric groups of {BLOCK}"
    if kernels_for(scheme) == "FP8_BLOCK" and not scheme.inputs:
        return "serves FP8 blocks only if the config also has `input_activations`"
    if packing.variant == "e5m2":
        return "would misread e5m2 weights as e4m3"
    if scheme.bits not in allowed.bits:
        return f"does not serve {scheme.bits}-bit {packing.format}"
    if allowed.groups and scheme.group_size not in allowed.groups:
        return f"takes groups of {listed(allowed.groups)}, not {scheme.group_size}"
    if not scheme.symmetric and scheme.bits not in allowed.asymmetric:
        return f"serves {scheme.bits}-bit {packing.format} only if it is symmetric"
    if packing.variant == "gemv":
        return "would misread GEMV AWQ as GEMM"
    if packing.variant == "gptq_v2" and allowed.asymmetric:  # else it ignores the zero points
        return "would misread version-2 zero points as version 1"
    return None


def is_too_new(packing: Packing, rules: Rules) -> bool:
    """Whether the release is known to lack the packing's kernels. Official FP8 came early."""
    return packing.variant != "official" and kernels_for(packing.scheme) in rules.lacks


def scheme_doubt(model: ModelInfo, rules: Rules) -> str:
    """Say which scheme, or way to declare it, the rules cannot judge for this release."""
    declared, late = model.declared, []
    for packing in model.packings:
        if not kernels_for(packing.scheme) or not _is_known_variant(packing):
            stored = f" as {method_of(declared)}" if packing.variant else ""
            return f"the rules do not cover {packing.scheme.label}{stored}"
        if is_too_new(packing, OLD) or packing.scheme.bits in (5, 6, 7):
            late.append(packing.scheme.label)
        elif packing.format == "compressed-tensors" and packing.scheme.bits < 4:
            late.append(f"{packing.scheme.label} as compressed-tensors")
    late += ["ModelOpt's checkpoints"] * (method_of(declared) == "modelopt")
    if len({weights_of(packing) for packing in model.packings}) > 1:
        late.append("a mix of schemes")
        if method_of(declared) == "gptq" and _overrides_experts(model):
            return "vLLM heeds GPTQ's `dynamic` for experts only on some of its kernels"
    if late and rules.predates_current:
        return f"the rules do not say whether vLLM {rules.version} already serves {late[0]}"
    return ""


def _is_known_variant(packing: Packing) -> bool:
    if packing.variant == "modelopt":
        return packing.scheme.preset in ("FP8", "NVFP4", "NVFP4A16")
    return packing.variant != "fbgemm"


def _overrides_experts(model: ModelInfo) -> bool:
    usual = (model.declared.get("bits"), model.declared.get("group_size"))
    routed = (packing.scheme for name, packing in model.packed.items() if ".experts." in name)
    return any((scheme.bits, scheme.group_size) != usual for scheme in routed)


def weights_of(packing: Packing) -> Scheme:
    """A packing's scheme, whatever 16-bit or 32-bit type its scales have."""
    return packing.scheme.with_scales_in("float16")


def needs_bfloat16(model: ModelInfo) -> bool:
    """Whether its config asks for float16, which some GPU's kernel for a scheme does not take."""
    config = text_config(model.config)
    dtype = next(filter(None, (c.get(k) for c in (model.config, config) for k in _DTYPE)), None)
    is_needed = any(kernels_for(packing.scheme) in NEED_BFLOAT16 for packing in model.packings)
    return is_needed and (dtype or model.dtype) == "float16"


def missing_settings(model: ModelInfo) -> dict[str, Any]:
    """Settings that vLLM reads, and that transformers neither needs nor writes by itself.

    Published configs have them. The values are those that transformers' code computes with.
    """
    config, text = model.config, text_config(model.config)
    hidden, heads = text.get("hidden_size", 0), text.get("num_attention_heads", 1)
    rope = text.get("rope_parameters") or {}
    rotated = rope.get("partial_rotary_factor") or text.get("partial_rotary_factor") or 1
    needed: dict[str, dict[str, Any]] = {
        "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "glm4_moe": {"head_dim": hidden // heads},
        "lfm2": {"conv_dim": hidden, "block_dim": hidden},
        "minimax_m2": {
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "rotary_dim": int((text.get("head_dim") or 128) * rotated),
        },
        "qwen3_vl_moe": {"norm_topk_prob": True},
    }
    own = needed.get(config["model_type"], {})
    stale = {key for key in ("conv_dim", "block_dim") if text.get(key) != hidden}
    missing = {key: value for key, value in own.items() if key not in text or key in stale}
    # Without this, vLLM puts an image's positions on the wrong features, and serves all the same.
    interleaves = config["model_type"].startswith(("qwen3_vl", "qwen3_5"))
    if interleaves and "mrope_section" in rope and not rope.get("mrope_interleaved"):
        missing["rope_parameters"] = {**rope, "mrope_interleaved": True}
    missing = {"text_config": missing} if missing and "text_config" in config else missing
    tower = config.get("vision_config") or {}
    if config["model_type"] == "gemma4" and tower and "default_output_length" not in tower:
        missing["vision_config"] = {"default_output_length": _soft_tokens(model)}
    return missing


def _soft_tokens(model: ModelInfo) -> int:
    """How many tokens Gemma 4's processor gives an image at most."""
    nested = _settings(model, "processor_config.json").get("image_processor") or {}
    processor = _settings(model, "preprocessor_config.json") | nested
    return int(processor.get("max_soft_tokens") or 280)


def kernel_doubt(model: ModelInfo) -> str:
    """Say which size, unlike any published model's, vLLM loads and then has no known kernel for."""
    config = text_config(model.config)
    if model.config["model_type"] == "deepseek_v3":
        size = config.get("kv_lora_rank", 512) + config.get("qk_rope_head_dim", 64)
        if size not in _LATENT_SIZES:
            return f"vLLM's kernels take latent heads of {listed(_LATENT_SIZES)}, not {size}"
    if (chunk := config.get("attention_chunk_size") or 0) % _CACHE_BLOCK:
        return f"chunks of {chunk} tokens are not whole blocks of vLLM's cache"
    return ""


def side_file_warnings(model: ModelInfo, rules: Rules) -> Iterator[str]:
    """Yield warnings about config and tokenizer files that load and then misbehave."""
    config, tokenizer = text_config(model.config), _settings(model, "tokenizer_config.json")
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype == "float32":
        yield "the config says float32, and vLLM will round it to 16 bits"
    if dtype == "float16" and model.config.get("model_type") in NO_FLOAT16:
        yield "vLLM does not run this family in float16, and will cast it to bfloat16"
    if needs_bfloat16(model):
        yield "its kernels need bfloat16, so vLLM is told to round its float16 tensors to that"
    if not rules.reads_transformers_5:
        if "rope_parameters" in config and "rope_theta" not in config:
            yield (
                f"vLLM {rules.version} ignores the `rope_parameters` that transformers 5 wrote, "
                "and may give wrong answers. Add `rope_theta` and `rope_scaling` to config.json."
            )
        if isinstance(tokenizer.get("extra_special_tokens"), list):
            yield (
                f"vLLM {rules.version} cannot read the list that transformers 5 wrote as "
                "`extra_special_tokens`. Rename it `additional_special_tokens`."
            )
    if token := _end_that_does_not_stop(model, tokenizer):
        yield (
            f"the chat template ends a turn with {token}, which is no stop token, so replies will "
            "run on. Add its id to `eos_token_id` in generation_config.json."
        )


def bare_model_warnings(model: ModelInfo) -> Iterator[str]:
    """Warn of a decoder that was saved alone, and may have been meant to generate."""
    is_bare = task_of(model) == "embed" and "modules.json" not in model.side_files
    could_generate = model.config.get(TIED, True) or "lm_head.weight" in model.tensors
    is_as_saved = not model.is_merged or "embed_tokens.weight" in model.tensors  # else `merge` says
    if is_bare and could_generate and is_as_saved and (known := _architecture(model)):
        yield (
            f"its class is {class_name(model.config)}, so vLLM takes it for an embedding model. If "
            f'it is to generate, set `"architectures": ["{known.generator}"]` in config.json.'
        )


def _architecture(model: ModelInfo) -> Architecture | None:
    return ARCHITECTURES.get(str(model.config.get("model_type")))


def _settings(model: ModelInfo, name: str) -> dict[str, Any]:
    path = model.side_files.get(name)
    return read_json(path) if path and path.name == name and path.exists() else {}


def _end_that_does_not_stop(model: ModelInfo, tokenizer: Mapping[str, Any]) -> str | None:
    """Return the token that ends a turn in the chat template, if it is no stop token."""
    eos = tokenizer.get("eos_token")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    ending = _after_a_reply(model, tokenizer, eos or "").strip()
    if not ending or (eos and ending.startswith(eos)):
        return None
    decoder = tokenizer.get("added_tokens_decoder")
    added = {token["content"]: int(id) for id, token in (decoder or {}).items()} or {
        token["content"]: token["id"]
        for token in _settings(model, "tokenizer.json").get("added_tokens") or []
    }
    stops: list[object] = []
    for settings in (text_config(model.config), _settings(model, "generation_config.json")):
        ids = settings.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    return next((t for t, id in added.items() if ending.startswith(t) and id not in stops), None)


def _after_a_reply(model: ModelInfo, tokenizer: Mapping[str, Any], eos: str) -> str:
    template = _settings(model, "chat_template.json").get("chat_template")
    template = template or tokenizer.get("chat_template")
    if (file := model.side_files.get("chat_template.jinja")) and file.exists():
        template = read_bytes(file).decode(errors="replace") if file.suffix == ".jinja" else None
    if isinstance(template, str):
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _LAST_WORD}]
        with suppress(Exception):  # it needs transformers' helpers; `smoke` checks those that do
            render = ImmutableSandboxedEnvironment().from_string(template).render
            text = render(messages=chat, eos_token=eos, bos_token="")
            return text.rpartition(_LAST_WORD)[2] if _LAST_WORD in text else ""
    return ""
