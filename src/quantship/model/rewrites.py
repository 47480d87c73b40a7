"""Models that vLLM does not load, described as ones that compute the same and that it serves."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from quantship.checkpoint.conventions import Config, is_unbiased
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.errors import refusal
from quantship.model.from_config import describe_from_config
from quantship.system.lazy import torch

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel

BAICHUAN_1_VOCABULARY, BAICHUAN_13B_WIDTH = 64000, 5120
_KEPT = (
    *("hidden_size", "num_attention_heads", "num_hidden_layers", "vocab_size", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "dtype", "use_cache"),
    *("tie_word_embeddings", "quantization_config", "dequantized_from", "quantized_with"),
)
_QKV = tuple(f"self_attn.{role}_proj" for role in "qkv")
_QWEN_BLOCK = {
    "ln_1": ("input_layernorm",),
    "ln_2": ("post_attention_layernorm",),
    "attn.c_attn": _QKV,
    "attn.c_proj": ("self_attn.o_proj",),
    "mlp.w1": ("mlp.up_proj",),
    "mlp.w2": ("mlp.gate_proj",),
    "mlp.c_proj": ("mlp.down_proj",),
}
_QWEN_TOP = {"transformer.wte": "model.embed_tokens", "transformer.ln_f": "model.norm"}
_TOWER, PUBLISHED_TOWER = "vision_tower", "vision_tower.vision_model"
_OLDER_VLLM = "Serve it as it is on vLLM 0.23 or earlier."


@dataclass(frozen=True)
class Rows:
    """Where a module comes from: an equal share of a stored module's output rows."""

    module: str
    index: int = 0
    shares: int = 1

    def span(self, rows: int) -> tuple[int, int]:
        return self.index * rows // self.shares, (self.index + 1) * rows // self.shares


@dataclass(frozen=True)
class Rewritten:
    model: ModelInfo
    sources: Mapping[str, Rows] = field(default_factory=dict)  # by the new module's name
    normalizes_head: bool = False
    limits: tuple[str, ...] = ()

    def source(self, module: str) -> Rows:
        return self.sources.get(module) or Rows(module)

    def loader(self, load: Callable[[str], torch.Tensor]) -> Callable[[str], torch.Tensor]:
        """Turn a function that reads the stored tensors into one that reads the new ones."""

        def load_new(name: str) -> torch.Tensor:
            module, _, part = name.rpartition(".")
            if not (rows := self.sources.get(module)):
                return load(name)
            tensor = load(f"{rows.module}.{part}")
            if module == "lm_head" and self.normalizes_head:
                return torch.nn.functional.normalize(tensor.float())
            return tensor[slice(*rows.span(len(tensor)))]

        return load_new


def rewrite(model: ModelInfo) -> Rewritten:
    """Describe Baichuan as Llama, Qwen as Qwen2, and Gemma 3 as published. Others stay as is."""
    config = model.config
    if has_flat_tower(model):
        return _nested_tower(model)
    if config.get("model_type") == "baichuan":
        is_first = "BaiChuanForCausalLM" in (config.get("architectures") or ())
        is_first |= config.get("vocab_size") == BAICHUAN_1_VOCABULARY
        return replace(_renamed(model, _llama(model), _llama_names), normalizes_head=not is_first)
    if config.get("model_type") == "qwen":
        new, limits = _qwen2(model)
        return replace(_renamed(model, new, _qwen2_names), limits=limits)
    return Rewritten(model)


def rewritten_weights(weights: DenseModel) -> DenseModel:
    rewritten = rewrite(weights.info)
    return replace(weights, info=rewritten.model, load=rewritten.loader(weights.load))


def has_flat_tower(model: ModelInfo) -> bool:
    """transformers saves Gemma 3's tower a level higher than published, unless it loaded it."""
    is_gemma_3 = model.config.get("model_type") == "gemma3"
    return is_gemma_3 and not any(PUBLISHED_TOWER in name for name in model.tensors)


def _nested_tower(model: ModelInfo) -> Rewritten:
    sources, tensors = {}, {}
    for name, tensor in model.tensors.items():
        module, _, part = name.rpartition(".")
        if _TOWER in module and not (module in model.packed or model.is_packed_part(name)):
            nested = module.replace(_TOWER, PUBLISHED_TOWER, 1)
            sources[nested], name = Rows(module), f"{nested}.{part}"
        tensors[name] = tensor
    return Rewritten(replace(model, tensors=tensors), sources)


def _llama(model: ModelInfo) -> Config:
    config = model.config
    # The 13B models' configs have no positions to count, because ALiBi needs none.
    if config.get("hidden_size") == BAICHUAN_13B_WIDTH or "max_position_embeddings" not in config:
        cause = "this Baichuan uses ALiBi, which Llama does not have"
        raise refusal(cause, model.label, _OLDER_VLLM)
    own = ("intermediate_size", "max_position_embeddings", "rms_norm_eps", "hidden_act")
    return _config(config, "llama", "LlamaForCausalLM", 10000.0, 1e-6) | {
        key: config[key] for key in own if key in config
    }


def _qwen2(model: ModelInfo) -> tuple[Config, tuple[str, ...]]:
    config = model.config
    for unlike, what in (
        ("visual" in config, "a vision tower"),
        (config.get("rotary_pct", 1.0) != 1.0, "partial rotary embeddings"),
        (not config.get("no_bias", True), "biases on every layer"),
    ):
        if unlike:
            raise refusal(f"this Qwen has {what}, and Qwen2 does not", model.label, _OLDER_VLLM)
    length, limits = config.get("max_position_embeddings", 8192), []
    if config.get("use_dynamic_ntk", True) or config.get("use_logn_attn", True):
        length = config.get("seq_length", length)
        limits.append(
            f"The context is limited to {length} tokens. Beyond them Qwen scales its attention "
            "(dynamic NTK and logn) in a way that Qwen2 cannot."
        )
    theta, epsilon = config.get("rotary_emb_base", 10000), config.get("layer_norm_epsilon", 1e-6)
    new = _config(config, "qwen2", "Qwen2ForCausalLM", float(theta), epsilon)
    width = config.get("intermediate_size", 22016) // 2  # Qwen counts gate and up together
    return new | {"intermediate_size": width, "max_position_embeddings": length}, tuple(limits)


def _config(
    old: Config, model_type: str, architecture: str, theta: float, epsilon: float
) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_act": "silu",
        "num_key_value_heads": old.get("num_attention_heads"),
        "rms_norm_eps": epsilon,
        "rope_theta": theta,  # the spelling that transformers 4 and 5 both read
        "tie_word_embeddings": False,
        **{key: old[key] for key in _KEPT if key in old},
    }


def _llama_names(module: str) -> tuple[str, ...]:
    block, is_fused, _ = module.partition("self_attn.W_pack")
    return tuple(block + name for name in _QKV) if is_fused else (module,)


def _qwen2_names(module: str) -> tuple[str, ...]:
    if (found := re.fullmatch(r"transformer\.h\.(\d+)\.(.+)", module)) and found[2] in _QWEN_BLOCK:
        return tuple(f"model.layers.{found[1]}.{name}" for name in _QWEN_BLOCK[found[2]])
    return (_QWEN_TOP.get(module, module),)


def _renamed(
    model: ModelInfo, config: Config, names: Callable[[str], tuple[str, ...]]
) -> Rewritten:
    if not model.tensors:
        return Rewritten(describe_from_config(replace(model, config=config)))
    sources, tensors, packed = {}, {}, {}
    for module, packing in model.packed.items():
        if packing.format not in WRITABLE:
            cause = f"{packing.format} layers cannot be cut apart"
            raise refusal(cause, model.label, "Put `- uses: dequantize` above this step.")
        outputs, inputs = packing.shape
        for new in (parts := names(module)):
            shape = (outputs // len(parts), inputs)
            layout = WRITABLE[packing.format].layout(*shape, packing.scheme)
            extra = ("weight_g_idx",) if "weight_g_idx" in packing.parts else ()
            packed[new] = replace(packing, shape=shape, parts=(*layout, *extra))
            for part in (*layout, *extra):
                stored = model.tensors.get(f"{module}.{part}")
                planned = layout.get(part, TensorInfo("int32", (inputs,)))
                tensors[f"{new}.{part}"] = replace(planned, dtype=(stored or planned).dtype)
    for name, tensor in model.tensors.items():
        module, _, part = name.rpartition(".")
        if "rotary_emb" in name or part == "masked_bias":
            continue  # buffers, which every loader computes for itself
        for index, new in enumerate(parts := names(module)):
            sources[new] = Rows(module, index, len(parts))
            if module not in model.packed or (part == "bias" and not is_unbiased(config, new)):
                rows = (tensor.shape[0] // len(parts), *tensor.shape[1:])
                tensors[f"{new}.{part}"] = replace(tensor, shape=rows)
    # The old skip lists name the old layers. A repair declares them afresh.
    lists = ("modules_in_block_to_quantize", "dynamic", "modules_to_not_convert")
    declared = {key: value for key, value in model.declared.items() if key not in lists}
    new_model = replace(model, config=config, tensors=tensors, packed=packed, declared=declared)
    return Rewritten(new_model, sources)
