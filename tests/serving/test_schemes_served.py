"""Every scheme, served by real vLLM, must give the log-probabilities of our rounded reading."""

from dataclasses import replace

import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import PRESETS, Scheme, preset
from quantship.errors import FailedError
from quantship.serving import scales
from quantship.system.machine import gpu_count

from support import models
from support.mxfp4 import save_gpt_oss
from support.schemes import write_quantized
from support.steps import run_step

pytestmark = pytest.mark.skipif(bool(gpu_count()), reason="no one GPU runs every scheme")

# A block has attention with biases, routed experts, and a dense MLP as its shared expert. At two
# ranks, every share fills FP8's blocks and W4AFP8's tiles.
SHAPE = {
    "hidden_size": 256,
    "head_dim": 64,
    "num_key_value_heads": 4,
    "attention_bias": True,
    "moe_intermediate_size": 512,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
}
ODD_WIDTHS = [Scheme(3, 64, False), Scheme(6, 32, True)]
IN_FLOAT32 = "--dtype float32"


def save(folder, blocks=1):
    model = models.make_model("glm4_moe", **SHAPE, num_hidden_layers=blocks)
    return models.save_model(model, folder, torch.bfloat16)


def smoke(model, work, ranks=1, args=""):
    require = {"stop": False, "no_loops": False}  # its weights are random
    target = {"tensor_parallel": [ranks], "gpu": "h100"}
    ran = run_step("smoke", model, work, target=target, args=args, max_tokens=8, require=require)
    assert ran.metrics["tensor_parallel"] == ranks
    packings = Checkpoint(model).info.packings
    is_fp4 = any(p.format == "fp4" and p.scheme.preset != "NVFP4A16" for p in packings)
    assert ("H100 rounds the activations" in ran.notes) == is_fp4
    return ran.metrics


@pytest.mark.slow
def test_every_scheme_in_one_checkpoint_at_two_ranks(tmp_path):
    mix = {f"layers.{n}": scheme for n, scheme in enumerate([*PRESETS, *ODD_WIDTHS])}
    base = save(tmp_path / "base", blocks=len(mix))
    found = smoke(write_quantized(base, tmp_path / "mix", None, mix, kv_cache=True), tmp_path, 2)
    assert found["logprob_gap"] < 0.04


def others_linears():
    """Schemes that we do not write, and that vLLM takes only for dense layers."""
    int8, fp8 = preset("W8A8", "bfloat16"), preset("FP8", "bfloat16")
    return {
        "experts": None,
        "o_proj": replace(int8, inputs=replace(fp8.inputs, type="int")),
        "self_attn": replace(fp8, inputs=None),
        "shared_experts": replace(preset("FP8_DYNAMIC", "bfloat16"), inputs=None),
    }


ALONE = {name: {"scheme": name} for name in PRESETS if name != "W4AFP8"} | {
    "kv_cache": {"scheme": "W8A16", "kv_cache": True},
    "others-linears": {"scheme": None, "overrides": others_linears()},
}


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", ALONE.values(), ids=ALONE)
def test_the_server_rounds_each_value_as_we_do(options, tmp_path):
    """In float32 and one block, few values round the other way by chance."""
    model = write_quantized(save(tmp_path / "base"), tmp_path / "model", **options)
    found = smoke(model, tmp_path, args=IN_FLOAT32)
    assert found.get("raw_gap", found["logprob_gap"]) < found.get("rounding_gap", 1e-3) / 2


def converted(work, scheme, declared, renamed=None, kv_cache=False):
    """Our checkpoint as another tool stores it. `renamed` gives a part's name, and its power."""
    model = write_quantized(save(work / "base"), work / "model", scheme, kv_cache=kv_cache)

    def convert(tensors):
        for name in list(tensors):
            module, _, part = name.rpartition(".")
            new, power = (renamed or {}).get(part, (part, 1))
            tensor = tensors.pop(name)
            if "scale" in part and tensor.itemsize > 1:
                tensor = (tensor.float() ** power).squeeze(0 if tensor.ndim == 1 else ())
            tensors[f"{module}.{new}"] = tensor

    models.edit_tensors(model / "model.safetensors", convert)
    models.edit_json(model / "config.json", quantization_config=declared)
    return model


OFFICIAL = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
MODELOPT_CACHE = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
MODELOPT_PARTS = {
    "weight_packed": ("weight", 1),
    "weight_global_scale": ("weight_scale_2", -1),
    "input_global_scale": ("input_scale", -1),
    "k_scale": ("k_proj.k_scale", 1),
    "v_scale": ("v_proj.v_scale", 1),
}
IN_16_BITS = {
    "W4AFP8": lambda work: write_quantized(save(work / "base"), work / "model", "W4AFP8"),
    "official-blocks": lambda work: converted(
        work,
        "FP8_BLOCK",
        OFFICIAL | {"weight_block_size": [128, 128]},
        {"weight_scale": ("weight_scale_inv", 1)},
    ),
    "official-static": lambda work: converted(
        work, "FP8", OFFICIAL | {"activation_scheme": "static"}
    ),
    "modelopt-fp8": lambda work: converted(work, "FP8", MODELOPT | {"quant_algo": "FP8"}),
    "modelopt-nvfp4": lambda work: converted(
        work,
        "NVFP4",
        MODELOPT | MODELOPT_CACHE | {"quant_algo": "NVFP4", "group_size": 16},
        MODELOPT_PARTS,
        kv_cache=True,
    ),
    "gpt-oss": lambda work: save_gpt_oss(work / "model"),
}


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("write", IN_16_BITS.values(), ids=IN_16_BITS)
def test_what_vllm_serves_only_in_16_bits(write, tmp_path):
    assert smoke(write(tmp_path), tmp_path)["logprob_gap"] < 0.04


@pytest.fixture
def unequal_scales(inputs, tmp_path):
    """The same weights to transformers, but vLLM keeps one global scale for what it fuses."""
    model = write_quantized(inputs / "base", tmp_path / "model", "NVFP4")

    def halve(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("up_proj.weight_scale", "up_proj.weight_global_scale")):
                tensors[name] = (tensor.float() / 2).to(tensor.dtype)

    models.edit_tensors(model / "model.safetensors", halve)
    return model


def test_unequal_global_scales_fail_before_a_server_starts(unequal_scales, tmp_path):
    with pytest.raises(FailedError, match=r"layers.0.mlp.gate_proj: its global scale .* of 2\."):
        smoke(unequal_scales, tmp_path)


@pytest.mark.slow
def test_a_misread_checkpoint_fails_despite_fp4s_noise(unequal_scales, tmp_path, monkeypatch):
    monkeypatch.setattr(scales, "scale_problems", lambda _: ())
    with pytest.raises(FailedError, match="more than rounded activations explain"):
        smoke(unequal_scales, tmp_path)
