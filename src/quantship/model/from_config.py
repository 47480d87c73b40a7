"""The tensors that a config implies, for judging a model whose weights are not at hand."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from quantship.checkpoint.conventions import Config, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.packed import PER_CHANNEL, Packing, Scheme
from quantship.errors import refusal
from quantship.model.families import (
    FAMILIES,
    Family,
    all_linears,
    expert_count,
    head_counts,
    is_tied,
    units,
    width_key,
)
from quantship.system.text import listed

_SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size")
# Saved configs leave out what equals their class's default.
_DEFAULTS: dict[str, dict[str, int]] = {
    "qwen3": {"head_dim": 128},
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256},
    "gemma3_text": {"head_dim": 256},
}


def describe_from_config(model: ModelInfo) -> ModelInfo:
    """Describe a known family's language model, with every linear packed as the config declares."""
    model_type = model.config["model_type"]
    config = _DEFAULTS.get(model_type, {}) | {
        key: value for key, value in text_config(model.config).items() if value is not None
    }
    family = replace(FAMILIES[model_type], decoder="model", head="lm_head")
    needed = (*_SIZES, width_key(model, "experts" if expert_count(model) else "mlp"))
    if unset := [key for key in needed if type(config.get(key)) is not int or config[key] < 1]:
        remedy = "Only models with the usual size keys can be judged."
        raise refusal(f"the config gives no number for {listed(unset)}", model.label, remedy)
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = dtype if dtype in FLOATS else "float16"
    tensors = {f"{m}.weight": TensorInfo(dtype, s) for m, s in _shapes(model, family, config)}
    packed = {}
    if stored := _declared_storage(model.declared):
        format, scheme, variant, extra = stored
        for module in all_linears(model, family):
            outputs, inputs = shape = tensors.pop(f"{module}.weight").shape
            parts = {"weight": TensorInfo("uint8", (outputs * inputs * scheme.bits // 8,))}
            if format in WRITABLE:
                parts = dict(WRITABLE[format].layout(outputs, inputs, scheme))
            parts |= {name: TensorInfo("int32", (inputs,)) for name in extra}
            tensors |= {f"{module}.{part}": info for part, info in parts.items()}
            packed[module] = Packing(format, shape, scheme, tuple(parts), variant)
    return replace(model, tensors=tensors, packed=packed, warnings=())


def as_llama(model: ModelInfo) -> ModelInfo:
    """Describe a model of an unknown family as a Llama of its config's sizes."""
    config = {**text_config(model.config), **model.config, "model_type": "llama"}
    config |= {"num_experts": 0, "num_local_experts": 0}
    return describe_from_config(replace(model, config=config, tensors={}, packed={}))


def _shapes(
    model: ModelInfo, family: Family, config: Config
) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, (heads, kv_heads) = config["hidden_size"], head_counts(model)
    head_size = config.get("head_dim") or hidden // heads
    yield family.embedding, (config["vocab_size"], hidden)
    yield "model.norm", (hidden,)
    if not is_tied(model, family):
        yield family.head, (config["vocab_size"], hidden)
    for unit in units(model, family):
        kind = "experts" if ".experts." in unit.module else unit.kind
        rows = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
        rows = rows if kind == "attention" else [config[width_key(model, kind)]] * 2
        yield unit.output_path, (hidden, rows[0])
        sizes = [sum(rows)] if len(unit.inputs) == 1 else rows
        yield from ((m, (n, hidden)) for m, n in zip(unit.input_paths, sizes, strict=True))


def _declared_storage(
    declared: Mapping[str, Any],
) -> tuple[str, Scheme, str, tuple[str, ...]] | None:
    """Return the declared format, scheme and variant, and any parts beyond the usual ones."""
    method = str(declared.get("quant_method") or "").lower()
    method = method or ("gptq" if "desc_act" in declared else "awq" if declared else "")
    bits = declared.get("bits") or declared.get("w_bit") or 4
    group = declared.get("group_size") or declared.get("q_group_size") or PER_CHANNEL
    if method == "gptq":
        variant = str(declared.get("checkpoint_format") or declared.get("format") or "gptq")
        return method, Scheme(bits, group, declared.get("sym", True)), variant.lower(), ()
    if method == "awq":
        return method, Scheme(bits, group, False), str(declared.get("version")).lower(), ()
    if method == "bitsandbytes":
        return method, Scheme(8 if declared.get("load_in_8bit") else 4, 64, True), "", ()
    if method == "fp8":
        height, width = declared.get("weight_block_size") or (1, PER_CHANNEL)
        return method, Scheme(8, width, True), f"{height}x{width}", ()
    if method == "compressed-tensors" and declared.get("config_groups"):
        weights = next(iter(declared["config_groups"].values())).get("weights") or {}
        height, width = weights.get("block_structure") or (1, PER_CHANNEL)
        scheme = Scheme(
            weights.get("num_bits", 4),
            weights.get("group_size") or width,
            weights.get("symmetric", True),
        )
        if declared.get("format", "pack-quantized") != "pack-quantized":
            format = "fp8" if weights.get("type") == "float" else "int8"
            return format, scheme, f"{height}x{width}", ()
        return method, scheme, "", ("weight_g_idx",) if weights.get("actorder") == "group" else ()
    if method:
        cause = f"quantship cannot judge `quant_method: {method}`"
        raise refusal(cause, remedy="It knows gptq, awq, compressed-tensors, fp8 and bitsandbytes.")
    return None
