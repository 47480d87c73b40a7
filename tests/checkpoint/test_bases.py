"""FP8 and FP4 checkpoints as bases: reading them, merging onto them, and quantizing them again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.model.from_config import describe_from_config
from quantship.model.rounding import with_rounding

from support import architectures, models
from support.merging import assert_close, load_strictly
from support.schemes import WHOLE_BLOCKS, write_quantized
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "base")


def labels(model):
    return {name.split(".")[3]: packing.scheme.label for name, packing in model.packed.items()}


def assert_implied_by_its_config(model):
    implied = describe_from_config(replace(model, tensors={}, packed={}))
    assert implied.packed == model.packed


@pytest.mark.parametrize("keeps", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize(
    ("name", "attention", "mlp", "kv_cache"),
    [
        ("fp8", "FP8", "FP8", True),
        ("nvfp4", "NVFP4", "NVFP4", True),
        ("mixed", "FP8", "NVFP4", False),
    ],
)
def test_modelopt_is_known_by_either_config(tmp_path, name, attention, mlp, kv_cache, keeps):
    base = copy_of(f"modelopt-{name}", tmp_path)
    if keeps == "config.json":
        (base / "hf_quant_config.json").unlink()
    else:
        models.edit_json(base / "config.json", quantization_config=None)
    model = Checkpoint(base).info
    assert labels(model) == {"self_attn": attention, "mlp": mlp}
    assert (model.kv_cache, model.warnings, model.rescaled_by) == (kv_cache, (), None)
    assert_implied_by_its_config(model)


def test_modelopts_scales_are_given_as_compressed_tensors_has_them():
    """The same model saw the same tokens, so its largest input is the same in either scheme."""
    fp8, nvfp4 = (Checkpoint(FIXTURES / f"modelopt-{name}") for name in ("fp8", "nvfp4"))
    largest = fp8.input_scale(DOWN) * 448
    torch.testing.assert_close(nvfp4.input_scale(DOWN), 448 * 6 / largest, rtol=2e-3, atol=0)
    stored = [fp8.read(f"{ATTENTION}.{role}_proj.{role}_scale").item() for role in "kv"]
    assert [scale.item() for scale in fp8.cache_scales(ATTENTION)] == stored


def test_a_file_of_modelopts_that_another_tool_carried_along_is_ignored(tmp_path):
    base = copy_of("llmcompressor-mxfp4", tmp_path)
    shutil.copy(FIXTURES / "modelopt-fp8" / "hf_quant_config.json", base)
    model = Checkpoint(base).info
    assert (set(labels(model).values()), model.warnings, model.kv_cache) == ({"MXFP4"}, (), False)


def test_align_keeps_the_file_that_alone_declares_a_checkpoint(tmp_path):
    base = copy_of("modelopt-nvfp4", tmp_path)
    models.edit_json(base / "config.json", quantization_config=None)
    aligned = Checkpoint(run_step("align", base, tmp_path).path).info
    assert (aligned.packed, aligned.warnings) == (Checkpoint(base).info.packed, ())


def test_another_of_modelopts_algorithms_is_refused(tmp_path):
    base = copy_of("modelopt-nvfp4", tmp_path)
    declared = Checkpoint(base).info.declared | {"quant_algo": "NVFP4_AWQ"}
    models.edit_json(base / "config.json", quantization_config=declared)
    with pytest.raises(RefusedError, match="cannot read ModelOpt's NVFP4_AWQ"):
        check_step("dequantize", base)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "llmcompressor-mixed"])
def test_nothing_of_the_old_quantization_outlives_a_new_one(tmp_path, name):
    export = run_step("quantize", FIXTURES / name, tmp_path, method="rtn", scheme="FP8_DYNAMIC")
    model = Checkpoint(export.path).info
    assert {file.name for file in export.path.iterdir()} == {"config.json", "model.safetensors"}
    assert {name.rpartition(".")[2] for name in model.tensors} == {"weight", "weight_scale"}
    assert (set(labels(model).values()), model.kv_cache) == ({"FP8_DYNAMIC"}, False)
    assert "modelopt" not in json.dumps(model.config)


def official(folder, model, block, scale_dtype, static=False):
    """Save a model as DeepSeek's and Qwen's FP8 releases are laid out. Returns its weights."""
    models.save_model(model, folder, torch.bfloat16)
    weights = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (outputs, inputs), weight = tensors[name].shape, tensors[name].float()
            height, width = block or weight.shape
            scales = 2.0 ** torch.randint(-10, -6, (-(-outputs // height), -(-inputs // width)))
            spread = scales.kron(torch.ones(height, width))[:outputs, :inputs]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            weights[name] = tensors[name].float() * spread
            stored = scales.to(torch.float8_e8m0fnu).view(scale_dtype) if scale_dtype else scales
            tensors[f"{name}_scale_inv" if block else f"{name}_scale"] = stored.squeeze(
                () if block else (0, 1)
            )
            if static:
                tensors[name.replace("weight", "input_scale")] = torch.tensor(0.5)

    models.edit_tensors(folder / "model.safetensors", quantize)
    declared = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    models.edit_json(
        folder / "config.json", quantization_config=declared | {"weight_block_size": block}
    )
    return weights


@pytest.mark.parametrize(
    ("block", "scale_dtype", "static", "name"),
    [
        ([128, 128], None, False, "FP8_BLOCK"),
        ([128, 128], torch.float8_e8m0fnu, False, "FP8_BLOCK"),
        ([128, 128], torch.uint8, False, "FP8_BLOCK"),
        (None, None, True, "FP8"),
        (None, None, False, "FP8 with one scale, with FP8 inputs"),
    ],
)
def test_official_fp8(tmp_path, block, scale_dtype, static, name):
    """The MLP's 192 channels end in a short block, though two scales would also divide them."""
    model = models.make_model(num_hidden_layers=1, intermediate_size=192)
    weights = official(tmp_path / "base", model, block, scale_dtype, static)
    base = Checkpoint(tmp_path / "base")
    assert (set(labels(base.info).values()), base.notes) == ({name}, [])
    assert_implied_by_its_config(base.info)
    written = Checkpoint(run_step("dequantize", base.path, tmp_path).path)
    assert written.info.tensors.keys() == model.state_dict().keys()
    for name, weight in weights.items():
        assert torch.equal(written.read(name).float(), weight), name
    whole = base.parts(f"{ATTENTION}.q_proj")  # transformers cannot read a short block
    theirs = Fp8Dequantize(None)._dequantize_one(*[*whole.values()][:2], torch.float32)
    assert torch.equal(theirs, weights[f"{ATTENTION}.q_proj.weight"])


@pytest.mark.slow
def test_official_fp8_experts_that_stay_in_their_stacks(tmp_path):
    """As Qwen3-VL's are published, with the inputs first."""
    model = architectures.tiny_model("qwen3_vl_moe", moe_intermediate_size=384)
    base, weights = models.save_model(model, tmp_path / "base", torch.bfloat16), {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = model.get_parameter(name).detach().float().mT.contiguous()
            scales = 2.0 ** torch.randint(
                -10, -6, (4, stack.shape[1] // 128, stack.shape[2] // 128)
            )
            codes = (stack / scales.kron(torch.ones(1, 128, 128))).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            weights[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    models.edit_tensors(base / "model.safetensors", quantize)
    declared = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128] * 2,
    }
    models.edit_json(base / "config.json", quantization_config=declared)
    stored = Checkpoint(base)
    assert {(p.scheme.label, p.shape) for p in stored.info.packings} == {("FP8_BLOCK", (128, 384))}
    assert not stored.notes
    rounded = with_rounding(stored).rounding.inputs
    assert len(rounded) == len(weights) // 2 * 4 * 3  # each expert's three linears
    written = run_step("dequantize", base, tmp_path).path
    loaded = load_strictly(written, type(model))
    assert weights
    for name, stack in weights.items():
        assert torch.equal(loaded.get_parameter(name), stack.mT), name
    export = run_step("quantize", base, tmp_path, method="rtn", scheme="W8A16").path
    last = Checkpoint(export).dense().load(f"{name.rpartition('.')[0]}.3.down_proj.weight")
    expected = weights[f"{name.rpartition('.')[0]}.down_proj"][3].T
    assert (last - expected).norm() < 0.02 * expected.norm()


def test_fp4_pairs_under_the_fp8_method_are_not_taken_for_int8(tmp_path):
    official(tmp_path / "base", models.make_model(num_hidden_layers=1), [128, 128], torch.uint8)

    def as_pairs(tensors):
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].view(torch.int8)

    models.edit_tensors(tmp_path / "base" / "model.safetensors", as_pairs)
    with pytest.raises(RefusedError, match="down_proj: these tensors are no storage format"):
        Checkpoint(tmp_path / "base")


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", ["official", "FP8", "NVFP4", "MXFP4"])
def test_an_adapter_on_quantized_experts_merges(tmp_path, name):
    model = models.make_model("qwen3_moe", num_hidden_layers=1, **WHOLE_BLOCKS)
    base, dense = tmp_path / "base", models.save_model(model, tmp_path / "dense", torch.bfloat16)
    if name == "official":
        official(base, model, [128, 128], None)
        settings = FineGrainedFP8Config(dequantize=True)
        plain = AutoModelForCausalLM.from_pretrained(base, quantization_config=settings).float()
    else:
        write_quantized(dense, base, name, kv_cache=True)
        plain = load_strictly(run_step("dequantize", base, tmp_path, dtype="float32").path)
    before, stacks = models.logits(plain), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    live = models.random_adapter(plain, target_modules=["q_proj"], target_parameters=stacks)
    live.save_pretrained(tmp_path / "adapter")
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    assert_close(models.logits(load_strictly(ran.path)), models.logits(live), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FP8", "NVFP4"])
def test_requantizing_a_merge_keeps_the_fine_tune(inputs, tmp_path, name):
    base = write_quantized(inputs / "base", tmp_path / "base", name, kv_cache=True)
    merged = run_step("merge", base, tmp_path, adapter=inputs / "adapter")
    rows = str(inputs / "calibration.jsonl")
    export = run_step("quantize", merged, tmp_path, scheme=name, effort="fast", calibration=rows)
    metrics = run_step("evaluate", export, tmp_path, data=inputs / "heldout.jsonl").metrics
    assert metrics["retention"] == pytest.approx(1, abs=0.05)
    assert metrics["kl"] < metrics["base_kl"] / 100


@pytest.mark.slow
def test_a_smoothed_export_takes_only_its_own_adapters(inputs, tmp_path):
    model = models.make_model(num_hidden_layers=1)
    model.model.embed_tokens.weight.data[:, ::16] *= 30
    base = models.save_model(model, tmp_path / "base")
    rows = models.write_ids(tmp_path / "rows.jsonl", models.token_rows(8, 32))
    options = {"scheme": "W8A8", "effort": "fast", "calibration": str(rows)}
    smoothed = run_step("quantize", base, tmp_path, **options)
    plain = run_step("dequantize", smoothed, tmp_path).path
    for folder in (base, plain):
        adapter = models.random_adapter(models.load_model(folder), size=0.1)
        adapter.save_pretrained(folder.parent / "adapter")
    for onto in (smoothed.path, plain):
        with pytest.raises(RefusedError, match="SmoothQuant rescales channels"):
            check_step("merge", onto, adapter=tmp_path / "adapter")
    merged = run_step("merge", smoothed, tmp_path, adapter=plain.parent / "adapter")
    unseen = models.write_ids(tmp_path / "unseen.jsonl", models.token_rows(seed=1))
    metrics = run_step("evaluate", merged, tmp_path, data=unseen).metrics
    assert metrics["kl"] < metrics["base_kl"] / 100
