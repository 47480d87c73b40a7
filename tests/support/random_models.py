"""Descriptions of models of each covered type, with seeded sizes, schemes and mistakes."""

import json
from dataclasses import replace

import transformers

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import OUTPUT_FORMATS, WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.schemes import Scheme
from quantship.model.catalog import structure_of
from quantship.model.from_config import describe_from_config
from quantship.model.layout import is_thin, packed_layout
from quantship.model.sizes import linear_shape
from quantship.model.stacks import unstacked
from quantship.serving.architectures import ARCHITECTURES

from support.architectures import tiny_config

HEADS = [(8, 8), (8, 2), (16, 4), (32, 8), (32, 8), (12, 3), (24, 8)]
WIDTHS = [768, 1536, 3424, 4096, 8960, 11008, 13696, 14336, 29568]
EXPERT_WIDTHS = [512, 704, 768, 1408, 1856, 2048]
SKIPS = [
    *[()] * 10,
    *((word,) for word in ("o_proj", "k_proj", ".experts.", "layers.0.", "layers.1.")),
    ("self_attn",),
    ("in_proj", "shared_"),
    ("linear_attn", ".conv.", ".mamba.", "gate_proj", "up_proj", "down_proj"),
]
MISTAKEN = "with a config that may be wrong"
MISTAKES = {
    "gptq": [
        {"desc_act": True},
        {"dynamic": {"-:.*down_proj": {}}},
        {"dynamic": {}},
        *[{"dynamic": {}, "modules_in_block_to_quantize": None}] * 3,  # as most tools write it
    ],
    "awq": [{"modules_to_not_convert": ["mlp.gate"]}, *[{"modules_to_not_convert": []}] * 2],
    "compressed-tensors": [{"ignore": ["lm_head"]}, {"ignore": ["lm_head", "re:.*o_proj"]}],
}


def described(model_type, model_class=None, **text_settings):
    """A dense model of the tiny config's depth, under the names that published models have."""
    config = json.loads(tiny_config(model_type, **text_settings).to_json_string(use_diff=False))
    return described_as(config | ({"architectures": [model_class]} if model_class else {}))


def described_as(config):
    model = describe_from_config(ModelInfo("", config, {}, {}))
    tensors = dict(model.tensors)
    if config["model_type"] == "gemma3":
        tower = ("vision_tower.", "vision_tower.vision_model.")
        tensors = {name.replace(*tower): tensor for name, tensor in tensors.items()}
    if config["model_type"] == "qwen3_vl_moe":
        stacks = {name: t for name, t in tensors.items() if ".experts." in name}
        tensors |= {n: replace(t, shape=(t.shape[0], *t.shape[:0:-1])) for n, t in stacks.items()}
    return replace(model, tensors=tensors)


def random_dense(rng, model_type, flips_tie=False):
    """With `flips_tie`, it generates, and its head is tied only if the type's usually is not."""
    if model_type == "minicpmv":
        return _minicpm_v(random_dense(rng, "qwen2", flips_tie).config)
    known = tiny_config(model_type).get_text_config().to_dict()
    (heads, kv_heads), size = rng.choice(HEADS), 64 if model_type == "gpt_oss" else 128
    hidden, expert_width = heads * size, rng.choice(EXPERT_WIDTHS)
    has_experts = "experts" in ARCHITECTURES[model_type].widths
    experts, state_heads = rng.choice([4, 6, 8, 8]), hidden // 32
    sizes = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if "kv_lora_rank" in known else kv_heads,
        "vocab_size": rng.choice([32000, 49152, 49152, 151666]),
        "intermediate_size": rng.choice(WIDTHS),
        "intermediate_size_mlp": rng.choice(WIDTHS),
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": rng.choice(EXPERT_WIDTHS),
        "moe_shared_expert_intermediate_size": rng.choice(EXPERT_WIDTHS),
        "shared_intermediate_size": rng.choice(EXPERT_WIDTHS),
        "n_shared_experts": 1 if model_type == "nemotron_h" else rng.choice([1, 2]),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        "linear_num_key_heads": (linear_heads := rng.choice([2, 8, 16, 16])),
        "linear_num_value_heads": 2 * linear_heads,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), state_heads),
        **dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 64),
        **dict.fromkeys(("mamba_d_state", "ssm_state_size"), 128),
        **dict.fromkeys(("mamba_n_groups", "n_groups"), rng.choice([1, 2, 8, 8])),
        "q_lora_rank": rng.choice([None, 1536, 1536]),
        "kv_lora_rank": 512,
        "hidden_size_per_layer_input": rng.choice([0, 256]),
        "use_double_wide_mlp": rng.random() < 0.5,
        "attention_k_eq_v": rng.random() < 0.5,
        "mlp_only_layers": rng.choice([[], [0]]),
    }
    settings = {key: value for key, value in sizes.items() if key in known}
    settings |= _head_sizes(known, size)
    if has_experts and "moe_intermediate_size" not in known:
        settings["intermediate_size"] = expert_width
    if model_type.startswith("gemma4"):
        has = rng.random() < 0.5
        settings |= {"enable_moe_block": has, "num_experts": experts if has else None}
        settings |= {"top_k_experts": 2 if has else None, "global_head_dim": 256}
    if flips_tie:
        settings["tie_word_embeddings"] = not known.get("tie_word_embeddings")
    classes = [name for name in ARCHITECTURES[model_type].classes if hasattr(transformers, name)]
    model = described(model_type, classes[0] if flips_tie else rng.choice(classes), **settings)
    if ARCHITECTURES[model_type].drops_mtp and structure_of(model).task == "generate":
        model = _with_mtp(model)
    return model


def _head_sizes(known, size):
    if "kv_lora_rank" in known:
        return {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
    settings = {"head_dim": size} if "head_dim" in known else {}
    if "mrope_section" in (rope := known.get("rope_parameters") or {}):
        pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
        settings["rope_parameters"] = {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    return settings


def _minicpm_v(qwen_2):
    """Its language model, and one tensor for each of the towers that remote code makes."""
    own = {"model_type": "minicpmv", "architectures": ["MiniCPMV"], "version": 2.6}
    model = described_as(qwen_2 | own | {"query_num": 64, "drop_vision_last_layer": False})
    towers = {
        "vpm.encoder.layers.0.mlp.fc1.weight": TensorInfo("float16", (3072, 768)),
        "resampler.kv_proj.weight": TensorInfo("float16", (qwen_2["hidden_size"], 768)),
    }
    return replace(model, tensors={**model.tensors, **towers})


def _with_mtp(model):
    """Add a tensor for speculative decoding, where the type's published models keep them."""
    config, name = model.config, "mtp.fc.weight"
    if config["model_type"] in ("deepseek_v3", "glm4_moe"):
        name = f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"
        config = {**config, "num_nextn_predict_layers": 1}
    tensors = {**model.tensors, name: TensorInfo("float16", (128, 256))}
    return replace(model, config=config, tensors=tensors)


def random_storage(rng, dense):
    """The model left dense, in FP8, or packed by us, with some layers skipped or a wrong config."""
    if (draw := rng.random()) < 0.08:
        return dense
    structure, skipped = structure_of(dense), rng.choice(SKIPS)
    experts = {name for mixture in structure.mixtures for name in mixture.linears}
    wide = [n for n in structure.linears if n in experts or not is_thin(n, *linear_shape(dense, n))]
    if draw < 0.14:
        return _in_fp8(unstacked(dense, structure.mixtures), wide)
    modules = [name for name in wide if not any(word in name for word in skipped)] or wide
    format = WRITABLE[rng.choice(OUTPUT_FORMATS)]
    group = rng.choice([128, 128, 128, 64, 64, 64, 32, 32, 32, -1, 256])
    symmetric = rng.random() < (0.9 if format.name == "gptq" else 0.6)
    scheme = Scheme(rng.choice([b for b in format.bits if b in (4, 8)]), group, symmetric)
    model = packed_layout(dense, format.name, dict.fromkeys(modules, scheme))
    if rng.random() < 0.15:
        model.config["quantization_config"] |= rng.choice(MISTAKES[format.name])
        return replace(model, label=MISTAKEN)
    return model


def _in_fp8(dense, modules):
    """As DeepSeek and Qwen publish it, with a scale for each block of 128 x 128."""
    tensors = dict(dense.tensors)
    for module in modules:
        shape = tensors[f"{module}.weight"].shape
        tensors[f"{module}.weight"] = TensorInfo("float8_e4m3fn", shape)
        blocks = tuple(-(-size // 128) for size in shape)
        tensors[f"{module}.weight_scale_inv"] = TensorInfo("float32", blocks)
    left = {name.removesuffix(".weight") for name in tensors if name.endswith(".weight")}
    declared = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted(left - set(modules)),
    }
    return replace(dense, config={**dense.config, "quantization_config": declared}, tensors=tensors)
