"""gpt-oss's MXFP4 files as a base, against transformers' own dequantization."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.model.from_config import describe_from_config

from support import models
from support.merging import assert_close, load_strictly
from support.mxfp4 import save_gpt_oss
from support.steps import run_step

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def base(tmp_path):
    return save_gpt_oss(tmp_path / "base")


def dequantized(folder):
    settings = Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings).eval()


def test_every_tensor_is_the_one_that_transformers_reads(base, tmp_path):
    theirs, dense = dequantized(base).state_dict(), Checkpoint(base).dense()
    assert {name: tensor.shape for name, tensor in dense.info.tensors.items()} == {
        name: tensor.shape for name, tensor in theirs.items()
    }
    written = load_strictly(run_step("dequantize", base, tmp_path).path).state_dict()
    for name, tensor in theirs.items():
        assert torch.equal(dense.load(name), tensor), name
        assert torch.equal(written[name], tensor.float()), name


def test_its_config_alone_implies_its_tensors(base):
    stored = Checkpoint(base).info
    implied = describe_from_config(replace(stored, tensors={}, packed={}))
    assert (implied.tensors, implied.packed) == (stored.tensors, stored.packed)


def test_an_adapter_on_its_experts_merges(base, tmp_path):
    before = models.logits(model := dequantized(base).float())
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    live = models.random_adapter(model, target_modules=["q_proj"], target_parameters=stacks)
    live.save_pretrained(tmp_path / "adapter")
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    assert ran.metrics["merged_onto"] == "the dequantized mxfp4 base"
    assert_close(models.logits(load_strictly(ran.path)), models.logits(live), before)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop(f"{EXPERTS}.down_proj_scales"),
        lambda tensors: tensors[f"{EXPERTS}.down_proj_scales"].resize_(4, 128, 3),
    ],
)
def test_a_stack_without_its_scales_is_refused(base, damage):
    models.edit_tensors(base / "model.safetensors", damage)
    with pytest.raises(RefusedError, match=f"(?s){EXPERTS}.*down_proj_blocks uint8"):
        Checkpoint(base)
