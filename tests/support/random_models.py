"""Descriptions of models of each covered type, with seeded sizes, schemes and mistakes."""

import copy
import json
import re
from dataclasses import replace

import transformers

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import OUTPUT_FORMATS, WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.schemes import PRESETS, Scheme, preset
from quantship.model.catalog import structure_of
from quantship.model.from_config import describe_from_config
from quantship.model.fusion import fused
from quantship.model.layout import attention_modules, is_thin, packed_layout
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
_OFFICIAL = {"quant_method": "fp8", "activation_scheme": "dynamic"}
PUBLISHED = {
    "blocks": _OFFICIAL | {"weight_block_size": [128, 128]},
    "dynamic": _OFFICIAL,
    "static": _OFFICIAL | {"activation_scheme": "static"},
    **{
        algorithm: {"quant_method": "modelopt", "quant_algo": algorithm}
        for algorithm in ("FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
    },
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
    """The model dense, as others publish it, or packed by us: mixed, skipping, or with a fault."""
    if (draw := rng.random()) < 0.05:
        return dense
    structure, skipped = structure_of(dense), rng.choice(SKIPS)
    experts = {name for mixture in structure.mixtures for name in mixture.linears}
    wide = [n for n in structure.linears if n in experts or not is_thin(n, *linear_shape(dense, n))]
    if dense.config["model_type"] == "gpt_oss":
        if draw < 0.35:
            return in_mxfp4(dense)
        skipped += (".experts.",) * (rng.random() < 0.8)  # or little else could be seen of it
    if draw < 0.2 and dense.config["model_type"] != "minicpmv":  # whose tower we cannot list
        return as_published(dense, wide, rng.choice(list(PUBLISHED)), rng.random() < 0.3)
    modules = [name for name in wide if not any(word in name for word in skipped)] or wide
    if draw < 0.55:
        return _in_integers(rng, dense, modules)
    choices = [_random_scheme(rng, dense) for _ in range(rng.choice([1, 1, 2, 3]))]
    units = [names for names in fused(modules).values() if names[0] not in experts]
    units += [m.linears for m in structure.mixtures if m.linears[0] in modules]
    schemes = {n: scheme for names in units for scheme in [rng.choice(choices)] for n in names}
    model = packed_layout(dense, "compressed-tensors", schemes, kv_cache=rng.random() < 0.3)
    if rng.random() < 0.3:
        return replace(rng.choice(MIXED_MISTAKES)(rng, dense, model), label=MISTAKEN)
    return model


def _in_integers(rng, dense, modules):
    format = WRITABLE[rng.choice(OUTPUT_FORMATS)]
    group = rng.choice([128, 128, 128, 64, 64, 64, 32, 32, 32, -1, 256])
    symmetric = rng.random() < (0.9 if format.name == "gptq" else 0.6)
    scheme = Scheme(rng.choice([b for b in format.bits if b in (4, 8)]), group, symmetric)
    schemes = dict.fromkeys(modules, scheme)
    if format.name == "gptq" and rng.random() < 0.3 and len(plain := _last_linears(modules)) > 2:
        schemes[plain[-1]] = Scheme(8, 32, symmetric)
    model = packed_layout(dense, format.name, schemes)
    if rng.random() < 0.15:
        model.config["quantization_config"] |= rng.choice(MISTAKES[format.name])
        return replace(model, label=MISTAKEN)
    return model


def _last_linears(modules):
    return [n for n in modules if n.endswith(("o_proj", "down_proj")) and ".experts." not in n]


def _random_scheme(rng, dense):
    if rng.random() < 0.75:
        return preset(rng.choice(list(PRESETS)), dense.dtype)
    return Scheme(rng.randint(2, 8), rng.choice([128, 64, 32]), rng.random() < 0.5)


def declaring(model, **changes):
    declared = {**model.declared, **changes}
    return replace(
        model, declared=declared, config={**model.config, "quantization_config": declared}
    )


def with_one_apart(dense, model, module, scheme):
    """Give one linear a scheme and a config group of its own, as llm-compressor lets one do."""
    alone = packed_layout(dense, "compressed-tensors", {module: scheme})
    (group,) = alone.declared["config_groups"].values()
    own = {"format": alone.declared["format"], **group, "targets": [module]}
    usual = {"format": model.declared["format"]}
    groups = {key: usual | group for key, group in model.declared["config_groups"].items()}
    start, parts = f"{module}.", [f"{module}.{part}" for part in alone.packed[module].parts]
    tensors = {n: t for n, t in model.tensors.items() if n == f"{start}bias" or start not in n}
    model = replace(
        model,
        tensors=tensors | {name: alone.tensors[name] for name in parts},
        packed={**model.packed, module: alone.packed[module]},
    )
    return declaring(model, config_groups={"apart": own, **groups}, format="mixed-precision")


def _one_apart(rng, dense, model):
    return with_one_apart(dense, model, rng.choice(list(model.packed)), _random_scheme(rng, dense))


def _other_targets(rng, dense, model):
    """Name each group's linears as other tools and people do, and perhaps forget one."""
    spell = rng.choice([str, lambda name: f"re:{re.escape(name)}$", lambda name: f"re:{name}"])
    forgotten = rng.choice(["", "", "k_proj", "up_proj"])
    groups = {}
    for scheme in dict.fromkeys(packing.scheme for packing in model.packings):
        names = [name for name, packing in model.packed.items() if packing.scheme == scheme]
        alone = packed_layout(dense, "compressed-tensors", {names[0]: scheme}).declared
        targets = [spell(name) for name in names if name.rpartition(".")[2] != forgotten]
        group = alone["config_groups"]["group_0"] | {"format": alone["format"]}
        groups[f"group_{len(groups)}"] = group | {"targets": targets or ["Linear"]}
    group = rng.choice(list(groups.values()))
    group["targets"] = rng.choice([group["targets"], ["Linear"]])
    return declaring(model, config_groups=groups)


def _no_formats(rng, dense, model):
    groups = copy.deepcopy(model.declared["config_groups"])
    for group in groups.values():
        group.pop("format", None)
    return declaring(model, config_groups=groups)


def _scale_missing(rng, dense, model):
    ends = ("k_scale", "v_scale", "input_scale", "input_global_scale")
    scales = [name for name in model.tensors if name.endswith(ends) and ".experts." not in name]
    gone = rng.choice(scales or [""])
    return replace(model, tensors={n: t for n, t in model.tensors.items() if n != gone})


MIXED_MISTAKES = [
    _one_apart,
    _one_apart,
    _other_targets,
    _other_targets,
    _no_formats,
    _scale_missing,
]


def _parts(kind, outputs, inputs):
    one, weight = TensorInfo("float32", ()), TensorInfo("float8_e4m3fn", (outputs, inputs))
    static = {"input_scale": one} if kind in ("static", "FP8", "NVFP4") else {}
    if kind == "blocks":
        blocks = TensorInfo("float32", (-(-outputs // 128), -(-inputs // 128)))
        return {"weight": weight, "weight_scale_inv": blocks}
    if "NVFP4" not in kind:
        return {"weight": weight, "weight_scale": one, **static}
    return {
        "weight": TensorInfo("uint8", (outputs, inputs // 2)),
        "weight_scale": TensorInfo("float8_e4m3fn", (outputs, inputs // 16)),
        "weight_scale_2": one,
        **static,
    }


def as_published(dense, modules, kind, kv_cache=False):
    """Official FP8, as DeepSeek and Qwen publish it, or one of ModelOpt's. `packed` stays empty."""
    tensors = dict(unstacked(dense, structure_of(dense).mixtures).tensors)
    in_a_mix = {module: "FP8" if "attn" in module else "NVFP4" for module in modules}
    for module in modules:
        parts = _parts(
            in_a_mix[module] if kind == "MIXED_PRECISION" else kind,
            *tensors[f"{module}.weight"].shape,
        )
        tensors |= {f"{module}.{part}": info for part, info in parts.items()}
    left = {name.removesuffix(".weight") for name in tensors if name.endswith(".weight")}
    declared, left = dict(PUBLISHED[kind]), sorted(left - set(modules))
    if declared["quant_method"] == "fp8":
        declared["modules_to_not_convert"] = left
    else:
        matrices = [name for name in left if len(tensors[f"{name}.weight"].shape) == 2]
        declared["ignore"] = [*matrices, "lm_head"]
        if kind == "MIXED_PRECISION":
            layers = {module: {"quant_algo": own} for module, own in in_a_mix.items()}
            declared |= {"quantized_layers": layers, "ignore": []}
        if kv_cache:
            declared["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
            names = (f"{m}.{x}_proj.{x}_scale" for m in attention_modules(dense) for x in "kv")
            tensors |= dict.fromkeys(names, TensorInfo("float32", ()))
    config = {**dense.config, "quantization_config": declared}
    return replace(dense, config=config, tensors=tensors, label=MISTAKEN)


def in_mxfp4(gpt_oss):
    tensors = dict(gpt_oss.tensors)
    for name in [name for name in tensors if name.endswith((".gate_up_proj", ".down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_scales"] = TensorInfo("uint8", (experts, outputs, inputs // 32))
        tensors[f"{name}_blocks"] = TensorInfo("uint8", (experts, outputs, inputs // 32, 16))
    config = {**gpt_oss.config, "quantization_config": {"quant_method": "mxfp4"}}
    return replace(gpt_oss, config=config, tensors=tensors)
