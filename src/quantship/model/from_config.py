"""The tensors that a config implies, for judging a model whose weights are not at hand."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from quantship.checkpoint.conventions import Config, method_of, text_config
from quantship.checkpoint.declaration import Declared, by_module
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE, recognize, storage
from quantship.checkpoint.formats.stacked import mxfp4_layout
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.packed import VARIANTS, Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.model.catalog import remembered, structure_of
from quantship.model.kinds import task_of, text_prefix, text_type
from quantship.model.layout import cache_layout
from quantship.model.sizes import head_counts, linear_shape
from quantship.model.stacks import unstacked
from quantship.system.text import listed

# Their shapes are worked out here, which spares the commonest models the import of torch.
_LLAMA_SHAPED = ("llama", "mistral", "qwen2")
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt", "bitsandbytes")
# What other tools call compressed-tensors' parts. Official FP8 renames only blocks' scales.
_PART_NAMES = {
    "official": {"weight_scale": "weight_scale_inv"},
    "modelopt": {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    },
}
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
    if not model.declared:
        return dense
    if (method := _method(model.declared)) == "mxfp4":
        return _with_mxfp4_stacks(dense)
    if method not in _METHODS:
        cause = f"quantship cannot judge `quant_method: {method}`"
        raise refusal(cause, remedy=f"It knows {', '.join(_METHODS)} and mxfp4.")
    structure, find = structure_of(dense), by_module(model.declared, model.label)
    chosen = dict.fromkeys(choose(dense) if choose else structure.linears)
    apart = unstacked(dense, [m for m in structure.mixtures if m.expert(0)[0] in chosen])
    tensors, packed, stored = dict(apart.tensors), {}, cache(_stored)
    for module in chosen:
        if found := stored(find(module), linear_shape(apart, module), dtype):
            packed[module], parts = found
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{part}": info for part, info in parts.items()}
    tensors |= cache_layout(dense) if model.kv_cache else {}
    return replace(dense, tensors=tensors, packed=packed)


def _with_mxfp4_stacks(dense: ModelInfo) -> ModelInfo:
    """gpt-oss packs its stacks of experts, and nothing else."""
    tensors = dict(dense.tensors)
    for mixture in structure_of(dense).mixtures:
        for name in (stack.tensor for stack in mixture.stacks if stack.part == "weight"):
            tensors |= mxfp4_layout(name, tensors.pop(name).shape)
    packed, _ = recognize(tensors, dense.declared, lambda name: b"", dense.label)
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


def _method(declared: Config) -> str:
    """The oldest configs, in a file of their own, do not name it."""
    return method_of(declared) or ("gptq" if "desc_act" in declared else "awq")


def _stored(
    declared: Declared, shape: tuple[int, ...], dtype: str
) -> tuple[Packing, dict[str, TensorInfo]] | None:
    """A module's packing and parts, or None if the config gives it no scheme."""
    if not (found := _storage(declared, dtype)):
        return None
    (format, scheme, variant), (outputs, inputs) = found, shape
    parts = {"weight": TensorInfo("uint8", (outputs * inputs * scheme.bits // 8,))}
    if format in WRITABLE:
        names = _PART_NAMES.get(variant, {}) if variant != "official" or scheme.rows > 1 else {}
        layout = WRITABLE[format].layout(outputs, inputs, scheme)
        parts = {names.get(part, part): info for part, info in layout.items()}
    if (declared.settings.get("weights") or {}).get("actorder") in ("group", "dynamic", True):
        parts["weight_g_idx"] = TensorInfo("int32", (inputs,))
    return Packing(format, shape, scheme, tuple(parts), variant), parts


def _storage(declared: Declared, dtype: str) -> tuple[str, Scheme, str] | None:
    """The format, scheme and variant that a config declares for a module."""
    settings, method = declared.settings, _method(declared.settings)
    bits = settings.get("bits") or settings.get("w_bit") or 4
    group = settings.get("group_size") or settings.get("q_group_size") or PER_CHANNEL
    if method == "gptq":
        variant = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
        return method, Scheme(bits, group, settings.get("sym", True)), variant.lower()
    if method == "awq":
        return method, Scheme(bits, group, False), str(settings.get("version")).lower()
    if method == "bitsandbytes":
        return method, Scheme(8 if settings.get("load_in_8bit") else 4, 64, True), ""
    if not declared.scheme:
        return None
    scheme = declared.scheme.with_scales_in("float32" if method in VARIANTS else dtype)
    is_unpacked = settings.get("format") in ("int-quantized", "naive-quantized")
    if scheme.type == "int" and (is_unpacked or settings.get("format") == "pack-quantized"):
        return "int8" if is_unpacked else method, scheme, ""
    return storage("compressed-tensors", scheme).name, scheme, VARIANTS.get(method, "")
