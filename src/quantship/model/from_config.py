"""The tensors that a config implies, for judging a model whose weights are not at hand."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantship.checkpoint.conventions import Config, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.model.catalog import remembered, structure_of
from quantship.model.kinds import task_of, text_prefix, text_type
from quantship.model.sizes import head_counts, linear_shape
from quantship.model.stacks import unstacked
from quantship.system.text import listed

# Their shapes are worked out here, which spares the commonest models the import of torch.
_LLAMA_SHAPED = ("llama", "mistral", "qwen2")
_SIZES = "num_hidden_layers num_attention_heads hidden_size intermediate_size vocab_size".split()


def describe_from_config(
    model: ModelInfo, choose: Callable[[ModelInfo], Sequence[str]] | None = None
) -> ModelInfo:
    """Describe a model as transformers would save it, and packed as its config declares.

    `choose` gives a dense description's linears that are packed. Without it they all are.
    """
    config = text_config(model.config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = dtype if dtype in FLOATS else "float16"
    tensors = {name: TensorInfo(dtype, shape) for name, shape in _shapes(model).items()}
    dense = replace(model, tensors=tensors, packed={}, warnings=())
    if not (stored := _declared_storage(model.declared)):
        return dense
    (format, scheme, variant, extra), structure = stored, structure_of(dense)
    chosen = dict.fromkeys(choose(dense) if choose else structure.linears)
    apart = unstacked(dense, [m for m in structure.mixtures if m.expert(0)[0] in chosen])
    tensors, packed = dict(apart.tensors), {}
    for module in chosen:
        outputs, inputs = shape = linear_shape(apart, module)
        parts = {"weight": TensorInfo("uint8", (outputs * inputs * scheme.bits // 8,))}
        if format in WRITABLE:
            parts = dict(WRITABLE[format].layout(outputs, inputs, scheme))
        parts |= {name: TensorInfo("int32", (inputs,)) for name in extra}
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{part}": info for part, info in parts.items()}
        packed[module] = Packing(format, shape, scheme, tuple(parts), variant)
    return replace(dense, tensors=tensors, packed=packed)


def _shapes(model: ModelInfo) -> dict[str, tuple[int, ...]]:
    model_type, inner = model.config.get("model_type"), text_type(model.config)
    if (inner or model_type) in _LLAMA_SHAPED and task_of(model) == "generate":
        wrapper = text_prefix(model.config)
        return {wrapper + name: shape for name, shape in _llama_shapes(model, inner or model_type)}

    def find() -> object:
        from quantship.model.sources import saved_shapes

        return saved_shapes(model)

    bare = replace(model, tensors={}, packed={})
    return {n: tuple(shape) for n, shape in json.loads(remembered(bare, "shapes", find)).items()}


def _llama_shapes(model: ModelInfo, model_type: object) -> Iterator[tuple[str, tuple[int, ...]]]:
    config: Config = text_config(model.config)
    if unset := [key for key in _SIZES if type(config.get(key)) is not int or config[key] < 1]:
        remedy = "Only models with the usual size keys can be judged."
        raise refusal(f"the config gives no number for {listed(unset)}", model.label, remedy)
    hidden, width = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = head_counts(model)
    size = config.get("head_dim") or hidden // heads
    attention, mlp = config.get("attention_bias"), config.get("mlp_bias")
    in_front = attention or model_type == "qwen2"
    linears = {  # outputs, inputs, and whether it has a bias
        "self_attn.q_proj": (heads * size, hidden, in_front),
        "self_attn.k_proj": (kv_heads * size, hidden, in_front),
        "self_attn.v_proj": (kv_heads * size, hidden, in_front),
        "self_attn.o_proj": (hidden, heads * size, attention),
        "mlp.gate_proj": (width, hidden, mlp),
        "mlp.up_proj": (width, hidden, mlp),
        "mlp.down_proj": (hidden, width, mlp),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", (config["vocab_size"], hidden)
    for block in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"{block}.{norm}.weight", (hidden,)
        for name, (outputs, inputs, has_bias) in linears.items():
            yield f"{block}.{name}.weight", (outputs, inputs)
            if has_bias:
                yield f"{block}.{name}.bias", (outputs,)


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
