"""Repairs of FP8, FP4, W8A8 and mixes must leave every weight and every scale as it was."""

import json

import pytest
import torch

import quantship
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import PRESETS, Scheme
from quantship.errors import FailedError, RefusedError

from support import models
from support.project import PUBLISH
from support.schemes import write_quantized
from support.steps import check_step, run_step

# At two ranks, its attention fills every scheme's blocks and tiles.
ATTENTION = {"head_dim": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
TWO = {"tensor_parallel": [1, 2]}
MLP = "model.layers.0.mlp"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Make a 16-bit model of a type and a width, once."""
    folder = tmp_path_factory.mktemp("bases")

    def made(width, model_type="llama", **sizes):
        if not (path := folder / f"{model_type}-{width}").exists():
            sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width)
            models.make_model(model_type, **ATTENTION | sizes).bfloat16().save_pretrained(path)
        return path

    return made


def repaired(before, work, changes):
    """Align it, and see that it splits and that only zeros were added."""
    ran = run_step("align", before, work, TWO)
    assert ran.metrics["changes"] == changes
    run_step("check-shards", ran, work, TWO)
    old, new = Checkpoint(before), Checkpoint(ran.path)
    assert ran.metrics["added_bytes"] == new.info.size - old.info.size
    assert new.info.kv_cache == old.info.kv_cache
    for name, tensor in old.info.tensors.items():
        if tensor.count == 1:  # each global, input and cache scale
            assert torch.equal(new.read(name), old.read(name)), name
    for module in old.info.packed:
        runs = 2 if module.endswith("gate_up_proj") else 1
        given, found = (c.dense().load(f"{module}.weight").chunk(runs) for c in (old, new))
        for theirs, ours in zip(given, found, strict=True):
            assert torch.equal(ours[: len(theirs), : theirs.shape[1]], theirs), module
            assert ours.count_nonzero() == theirs.count_nonzero(), module
    return old, new


def schemes_in(checkpoint):
    return {module: packing.scheme for module, packing in checkpoint.info.packed.items()}


@pytest.mark.parametrize(
    ("name", "model_type", "width", "padded"),
    [
        ("FP8_BLOCK", "llama", 384, 512),
        ("FP8_BLOCK", "llama", 160, 256),  # whose last blocks are short
        ("FP8_BLOCK", "phi3", 384, 512),
        ("FP8_BLOCK", "mixtral", 384, 512),
        ("NVFP4", "mixtral", 384 + 16, 512),
        ("NVFP4", "phi3", 80, 96),
        ("MXFP4", "llama", 160, 192),
        ("W4AFP8", "llama", 384, 512),
        ("FP8", "llama", 161, 162),
        ("W8A8", "llama", 161, 162),
    ],
)
def test_each_scheme_is_padded_with_its_scales(base, tmp_path, name, model_type, width, padded):
    before = write_quantized(base(width, model_type), tmp_path / "q", name, kv_cache=True)
    what = "experts" if model_type == "mixtral" else "MLP"
    old, new = repaired(before, tmp_path, [f"pad the {what} from {width} to {padded}"])
    assert schemes_in(new) == schemes_in(old)
    if name == "W4AFP8":  # whose kernel rounds a row's scales relative to the largest
        largest = [c.read(f"{MLP}.down_proj.weight_scale").amax(1) for c in (old, new)]
        assert torch.equal(*largest)


def test_in_a_mix_only_the_groups_that_a_rank_cuts_are_split(base, tmp_path):
    overrides = {"down_proj": "W4A16", "o_proj": "W8A16", "self_attn": "NVFP4"}
    before = write_quantized(base(384), tmp_path / "q", "FP8", overrides, kv_cache=True)
    old, new = repaired(before, tmp_path, ["split groups of 128 into 64"])
    changed = dict(schemes_in(new).items() - schemes_in(old).items())
    assert changed == {f"{MLP}.down_proj": Scheme(4, 64, True, scale_dtype="bfloat16")}


def test_fused_integers_that_differ_are_widened_to_one_scheme(base, tmp_path):
    before = write_quantized(base(512), tmp_path / "q", Scheme(4, 64, False), {"o_proj": "FP8"})
    other = Checkpoint(write_quantized(base(512), tmp_path / "other", Scheme(8, 128, True)))
    module = "model.layers.0.self_attn.v_proj"

    def take(tensors):
        del tensors[f"{module}.weight_zero_point"]
        tensors |= {f"{module}.{part}": tensor for part, tensor in other.parts(module).items()}

    declared = Checkpoint(before).info.declared
    models.edit_tensors(before / "model.safetensors", take)
    group = other.info.declared["config_groups"]["group_0"]
    group |= {"targets": [module], "format": "pack-quantized"}
    declared["config_groups"] = {"apart": group, **declared["config_groups"]}
    models.edit_json(before / "config.json", quantization_config=declared)
    changes = ["split groups of 128 into 64", "repack as 8-bit compressed-tensors"]
    old, new = repaired(before, tmp_path, changes)
    changed = dict(schemes_in(new).items() - schemes_in(old).items())
    assert changed == {module.replace("v_", f"{x}_"): Scheme(8, 64, False) for x in "qkv"}


def as_official(folder):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name).float() * 1.001  # beyond bfloat16

    models.edit_tensors(folder / "model.safetensors", rename)
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    declared |= {"weight_block_size": [128, 128], "ignored_layers": ["lm_head"]}
    models.edit_json(folder / "config.json", quantization_config=declared)
    return folder


def as_modelopt(folder):
    """As its older releases wrote it, with no word of it in config.json."""
    names = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}

    def rename(tensors):
        for module, _, part in [name.rpartition(".") for name in tensors]:
            if part in names:
                tensors[f"{module}.{names[part]}"] = 1 / tensors.pop(f"{module}.{part}")[0]
            elif part == "weight_packed":
                tensors[f"{module}.weight"] = tensors.pop(f"{module}.{part}")

    models.edit_tensors(folder / "model.safetensors", rename)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16}
    own = {
        "producer": {"name": "modelopt"},
        "quantization": settings | {"exclude_modules": ["lm_head"]},
    }
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    return folder


@pytest.mark.parametrize(
    ("publish", "name", "width", "padded"),
    [(as_official, "FP8_BLOCK", 384, 512), (as_modelopt, "NVFP4", 80, 96)],
)
def test_others_formats_are_padded_as_they_are_stored(base, tmp_path, publish, name, width, padded):
    before = publish(write_quantized(base(width), tmp_path / "q", name))
    old, new = repaired(before, tmp_path, [f"pad the MLP from {width} to {padded}"])
    assert new.info.declared == old.info.declared
    assert new.info.config == old.info.config | {"intermediate_size": padded}
    assert new.info.tensors.keys() == old.info.tensors.keys()


def test_unpacked_w4afp8_is_packed(base, tmp_path):
    before = write_quantized(base(512), tmp_path / "q", "W4AFP8")
    packed = Checkpoint(before)

    def unpack(tensors):
        for module in packed.info.packed:
            del tensors[f"{module}.weight_packed"], tensors[f"{module}.weight_shape"]
            scales = tensors[f"{module}.weight_scale"].repeat_interleave(128, 1)
            codes = packed.dense().load(f"{module}.weight") / scales
            tensors[f"{module}.weight"] = codes.round().to(torch.int8)

    weights = packed.dense().load(f"{MLP}.up_proj.weight")
    models.edit_tensors(before / "model.safetensors", unpack)
    declared = json.loads(json.dumps(packed.info.declared).replace("pack-quant", "int-quant"))
    models.edit_json(before / "config.json", quantization_config=declared)
    _, new = repaired(before, tmp_path, ["repack as 4-bit compressed-tensors"])
    assert torch.equal(new.dense().load(f"{MLP}.up_proj.weight"), weights)


def test_blocks_that_padding_cannot_fill_are_refused(base, tmp_path):
    in_one_block = write_quantized(base(80, "phi3"), tmp_path / "fused", "FP8_BLOCK")
    with pytest.raises(RefusedError, match="run `dequantize`, `align`, then `quantize`"):
        check_step("align", in_one_block)
    heads = write_quantized(base(256, head_dim=64), tmp_path / "heads", "FP8_BLOCK")
    with pytest.raises(RefusedError, match=r"(?s)q_proj.*64 outputs.*such as FP8_DYNAMIC"):
        check_step("align", heads, TWO)
    with pytest.raises(RefusedError, match="already quantized"):
        check_step("align", heads, scheme="fp8")


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        ({"scheme": "FP8_BLOCK"}, "pad the MLP from 80 to 256"),
        ({"scheme": "MXFP4"}, "pad the MLP from 80 to 128"),
        ({"scheme": "NVFP4A16"}, "pad the MLP from 80 to 96"),
        ({"scheme": "FP8_DYNAMIC"}, "nothing to repair"),
        (
            {"scheme": "W8A8", "overrides": [{"match": "down_proj", "scheme": "W4AFP8"}]},
            "pad the MLP from 80 to 256",
        ),
        (
            {"scheme": "FP8_BLOCK", "overrides": [{"match": "mlp", "scheme": "NVFP4A16"}]},
            "pad the MLP from 80 to 96",
        ),
    ],
)
def test_a_dense_model_is_padded_for_a_later_scheme(base, tmp_path, options, summary):
    steps = [{"uses": "align"}, {"uses": "quantize", "method": "rtn", **options}, PUBLISH]
    spec = {"name": "test", "model": str(base(80)), "target": TWO, "steps": steps}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    plan = quantship.plan(tmp_path / "spec.yaml", store=tmp_path / "store")
    assert plan.steps["align"].summary.startswith(summary)


@pytest.mark.parametrize("name", PRESETS)
def test_every_scheme_is_cut_and_adds_up(base, tmp_path, name):
    stored = write_quantized(base(512), tmp_path / "q", name)
    ran = run_step("check-shards", stored, tmp_path, TWO)
    assert (ran.metrics["layers_cut"], "differ" in ran.notes) == (7, False)


def test_a_wrong_cut_is_caught(base, tmp_path, monkeypatch):
    stored = write_quantized(base(512), tmp_path / "q", "FP8_BLOCK")
    monkeypatch.setattr(
        torch.Tensor,
        "narrow",
        lambda t, axis, start, size: torch.narrow(
            t, axis, start * (t.dtype != torch.bfloat16), size
        ),
    )
    with pytest.raises(FailedError, match="the ranks' results miss"):
        run_step("check-shards", stored, tmp_path, TWO)


def times(folder, name, factor):
    models.edit_tensors(folder / "model.safetensors", lambda tensors: tensors[name].mul_(factor))


@pytest.mark.parametrize(
    ("model_type", "scale"),
    [
        ("llama", "self_attn.k_proj.weight_global_scale"),
        ("llama", "mlp.up_proj.weight_scale_2"),
        ("mixtral", "block_sparse_moe.experts.2.w3.weight_global_scale"),
    ],
)
def test_fused_layers_with_unequal_global_scales_are_refused(base, tmp_path, model_type, scale):
    stored = write_quantized(base(384, model_type), tmp_path / "q", "NVFP4")
    times(as_modelopt(stored) if scale.endswith("2") else stored, f"model.layers.0.{scale}", 1.25)
    for step, error in (("check-shards", FailedError), ("align", RefusedError)):
        with pytest.raises(error, match=r"(?s)factor of 1\.25.*`dequantize`") as raised:
            run_step(step, stored, tmp_path)
        assert [problem.code for problem in raised.value.problems] == ["global-scales"]


def test_an_experts_gate_and_up_need_one_input_scale(base, tmp_path):
    stored = write_quantized(base(384, "mixtral"), tmp_path / "q", "FP8")
    times(stored, "model.layers.0.block_sparse_moe.experts.1.w3.input_scale", 2)
    with pytest.raises(FailedError, match=r"experts\.1\.w1: vLLM refuses an expert whose"):
        run_step("check-shards", stored, tmp_path)


def test_other_scales_that_vllm_replaces_get_a_note_and_useless_ones_fail(base, tmp_path):
    stored = write_quantized(base(384), tmp_path / "q", "FP8", kv_cache=True)
    times(stored, f"{MLP}.up_proj.weight_scale", 2)
    assert "rounds their weights again" in run_step("check-shards", stored, tmp_path).notes
    for scale in (f"{MLP}.down_proj.input_scale", "model.layers.0.self_attn.k_scale"):
        times(stored, scale, 0)
        with pytest.raises(FailedError, match=f"{scale}: this scale is 0"):
            run_step("check-shards", stored, tmp_path)
