"""Quantized bases, as the real libraries write and compute them."""

import json
import shutil
from pathlib import Path

import bitsandbytes
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from quantship.checkpoint.formats import OUTPUT_FORMATS, WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import Candidate, PackedWeight, Selection
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme
from quantship.errors import RefusedError

from support import models
from support.merging import assert_close, load_strictly, merge_live
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
WRITERS = ("auto-gptq", "autoawq", "gptqmodel", "llmcompressor", "modelopt")
QUANTIZED = sorted(path.name for writer in WRITERS for path in FIXTURES.glob(f"{writer}-*"))
DOWN = "model.layers.0.mlp.down_proj"


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "base")


def declare(base, **changes):
    declared = json.loads((base / "config.json").read_text())["quantization_config"]
    models.edit_json(base / "config.json", quantization_config=declared | changes)


def assert_dequantizes(base, tmp_path):
    expected = load_file(base / "expected.safetensors")
    ran = run_step("dequantize", base, tmp_path)
    ours = models.logits(load_strictly(ran.path), expected["ids"])
    # compressed-tensors unpacks FP4 to bfloat16.
    limit = 0.005 if base.name in ("llmcompressor-nvfp4", "llmcompressor-mixed") else 0.003
    assert (ours - expected["base"]).norm() < limit * expected["base"].norm()
    return ran


def test_every_library_has_fixtures():
    assert len(QUANTIZED) == 26


@pytest.mark.parametrize("name", QUANTIZED)
def test_dequantize_and_merge_match_the_library(name, tmp_path):
    base, expected = FIXTURES / name, load_file(FIXTURES / name / "expected.safetensors")
    dense = assert_dequantizes(base, tmp_path)
    assert ("g_idx" in dense.notes) if "desc-act" in name else not dense.notes
    assert {file.name for file in dense.path.iterdir()} == {"config.json", "model.safetensors"}

    merged = run_step("merge", base, tmp_path, adapter=FIXTURES / "adapter", dtype="float16")
    ours = models.logits(load_strictly(merged.path), expected["ids"])
    assert_close(ours, expected["live"], expected["base"])


@pytest.mark.parametrize(
    ("name", "changes", "note"),
    [
        ("autoawq-gemm", {"quant_method": "gptq"}, "says gptq, but the tensors are awq"),
        ("auto-gptq-3bit", {"quant_method": "awq"}, "says awq, but the tensors are gptq"),
        ("autoawq-gemv", {"version": "gemm"}, "says gemm, but the tensors are gemv"),
        ("auto-gptq-3bit", {"bits": 4}, "says 4 bits, but the tensors hold 3"),
        ("autoawq-gemm", {"group_size": 128}, "says groups of 128, but the tensors hold 32"),
        ("auto-gptq-3bit", {"checkpoint_format": "gptq_v2"}, "zero points are gptq's"),
        ("gptqmodel-8bit-v2", {"checkpoint_format": "gptq"}, "zero points are gptq_v2's"),
        ("auto-gptq-4bit-desc-act", {"desc_act": False}, "g_idx reorders"),
    ],
)
def test_the_tensors_decide_and_a_wrong_config_is_reported(tmp_path, name, changes, note):
    base = copy_of(name, tmp_path)
    declare(base, **changes)
    assert note in assert_dequantizes(base, tmp_path).notes


def test_no_config_is_needed(tmp_path):
    base = copy_of("llmcompressor-int4-asymmetric", tmp_path)
    models.edit_json(base / "config.json", quantization_config=None)
    assert "declares no quantization" in assert_dequantizes(base, tmp_path).notes


@pytest.mark.parametrize(
    ("name", "changes", "edit", "cause"),
    [
        ("autoawq-gemm", {"quant_method": "aqlm"}, None, "cannot read `quant_method: aqlm`"),
        ("gptqmodel-4bit", {"checkpoint_format": "marlin"}, None, "no storage format"),
        ("autoawq-gemv", {"group_size": 128}, None, "does not fit"),
        ("autoawq-gemm", {}, lambda t: t.pop(f"{DOWN}.qzeros"), f"{DOWN}: .*one is missing"),
        ("llmcompressor-fp8-tensor", {}, lambda t: t.pop(f"{DOWN}.weight_scale"), "one is missing"),
        (
            "llmcompressor-int4-asymmetric",
            {},
            lambda t: t.pop(f"{DOWN}.weight_zero_point"),
            "missing",
        ),
        (
            "llmcompressor-int8",
            {},
            lambda t: t.update({f"{DOWN}.smoothing": torch.ones(2)}),
            "smoothing",
        ),
        ("modelopt-nvfp4", {}, lambda t: t.pop(f"{DOWN}.weight_scale_2"), "one is missing"),
        ("llmcompressor-nvfp4", {}, lambda t: t.pop(f"{DOWN}.weight_global_scale"), "missing"),
        ("llmcompressor-int4", {"transform_config": {"u": 1}}, None, "transform_config"),
    ],
)
def test_the_unknown_is_refused_in_plan(tmp_path, name, changes, edit, cause):
    base = copy_of(name, tmp_path)
    declare(base, **changes)
    models.edit_tensors(base / "model.safetensors", edit or (lambda _: None))
    with pytest.raises(RefusedError, match=cause):
        check_step("dequantize", base)


def test_a_stored_bias_is_dropped_only_if_it_is_zero(tmp_path):
    base = copy_of("auto-gptq-4bit-desc-act", tmp_path)
    models.edit_tensors(base / "model.safetensors", lambda t: t[f"{DOWN}.bias"].fill_(1))
    with pytest.raises(RefusedError, match="has a bias"):
        run_step("dequantize", base, tmp_path)


BITSANDBYTES = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "fp4": {"bnb_4bit_quant_type": "fp4"},
    "nf4-double": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "nf4-stored-as-bf16": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
}


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("options", BITSANDBYTES.values(), ids=BITSANDBYTES)
def test_bitsandbytes_4_bit(tmp_path, options, family):
    dense = models.save_model(models.make_model(family), tmp_path / "dense")
    models.load_4_bit(dense, **options).save_pretrained(tmp_path / "base")
    live = models.random_adapter(models.load_model(tmp_path / "base"))
    merge_live(tmp_path, tmp_path / "base", live)


def test_bitsandbytes_8_bit(tmp_path):
    """Its forward pass also rounds activations, so the reference is its own dequantizing."""
    dense = models.save_model(models.make_model(), tmp_path / "dense")
    int8 = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(dense, quantization_config=int8, device_map="cpu")
    model.save_pretrained(tmp_path / "base")
    live = models.load_model(dense)
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear8bitLt):
            weight = bitsandbytes.functional.int8_vectorwise_dequant(
                module.weight, module.weight.SCB
            )
            live.get_submodule(name).weight.data = weight
    before = models.logits(live)
    models.random_adapter(live, size=0.01).save_pretrained(tmp_path / "adapter")
    ran = run_step("merge", tmp_path / "base", tmp_path, adapter=tmp_path / "adapter")
    assert_close(models.logits(load_strictly(ran.path)), models.logits(live), before)


def test_block_fp8_as_transformers_reads_it(tmp_path):
    base = copy_of("llmcompressor-fp8-block", tmp_path)

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name).float()

    models.edit_tensors(base / "model.safetensors", rename)
    declared = FineGrainedFP8Config(weight_block_size=(16, 32)).to_dict()
    models.edit_json(base / "config.json", quantization_config=declared)
    ours, theirs = Checkpoint(base).dense(), models.load_model(base).state_dict()
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours.load(name).float(), tensor.float(), rtol=0.01, atol=1e-5)


def test_a_minicpm_v_shaped_nf4_checkpoint_becomes_a_complete_folder(tmp_path):
    bnb = bitsandbytes.functional
    base, model = tmp_path / "base", models.minicpm_v()
    models.save_module(model, base, models.MINICPM_V_CONFIG)
    expected = {}

    def quantize(tensors):
        for path, module in model.named_modules():
            if type(module) is torch.nn.Linear and not path.endswith("lm_head"):
                name = f"{path}.weight"
                packed, state = bnb.quantize_4bit(
                    tensors[name], compress_statistics=True, quant_type="nf4"
                )
                expected[name] = bnb.dequantize_4bit(packed, state)
                tensors |= {name: packed} | {
                    f"{name}.{k}": v for k, v in state.as_dict(packed=True).items()
                }

    models.edit_tensors(base / "model.safetensors", quantize)
    models.edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    for name in ("modeling_minicpmv.py", "preprocessor_config.json"):
        (base / name).write_text("raise SystemExit" if name.endswith(".py") else "{}")

    dense = run_step("dequantize", base, tmp_path).path
    written = load_file(dense / "model.safetensors")
    assert written.keys() == model.state_dict().keys()
    assert {name.partition(".")[0] for name in expected} == {"llm", "vpm", "resampler"}
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(written[name], expected.get(name, tensor.half()))
    assert sorted(file.name for file in dense.iterdir()) == sorted(f.name for f in base.iterdir())
    assert "quantization_config" not in (dense / "config.json").read_text()


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(data=st.data())
def test_packing_then_unpacking_changes_nothing(data):
    format = data.draw(st.sampled_from([WRITABLE[name] for name in OUTPUT_FORMATS]))
    bits, group = data.draw(st.sampled_from(format.bits)), data.draw(st.sampled_from([32, 64, -1]))
    scheme = Scheme(bits, group, data.draw(st.booleans()))
    outputs, inputs = 8 * data.draw(st.integers(1, 9)), 64 * data.draw(st.integers(1, 4))
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    grid = (outputs, scheme.groups(inputs))
    zeros = torch.full(grid, 2**bits // 2) if scheme.symmetric else torch.randint(2**bits, grid)
    codes = torch.randint(2**bits, (outputs, inputs)).byte()
    weight = PackedWeight(codes, torch.rand(grid).half().float(), zeros.byte(), scheme)

    parts = format.pack(weight)
    layout = {
        n: TensorInfo(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for n, t in parts.items()
    }
    assert layout == format.layout(outputs, inputs, scheme)
    peek = lambda part: parts[part].numpy().tobytes()  # noqa: E731
    candidate = Candidate(layout, format.declare(scheme, Selection()), peek, scheme)
    (packing,) = filter(None, (other.recognize(candidate) for other in WRITABLE.values()))
    assert (packing.format, packing.shape) == (format.name, (outputs, inputs))
    assert torch.equal(format.unpack(parts, packing, print).dequantize(), weight.dequantize())
