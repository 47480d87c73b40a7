"""AutoAWQ and AutoGPTQ, for real, each in its own environment."""

import subprocess

import pytest

from quantship.checkpoint.reader import Checkpoint
from quantship.model.batches import TokenRow
from quantship.progress import silent
from quantship.quantization.engines import ENGINES, bridge
from quantship.quantization.export import export

from support import models
from support.steps import Ran, check_step, run_step

# AutoGPTQ insists on CUDA. Here it is told that the CPU is CUDA, and then runs our script.
ON_THE_CPU = """
import runpy, sys, torch
from auto_gptq.modeling import _base
_base.CUDA_0 = torch.device("cpu")
torch.cuda.is_available = lambda: True
torch.cuda.synchronize = torch.cuda.empty_cache = lambda *_: None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def given(tmp_path):
    base = models.save_model(models.make_model(), tmp_path / "base")
    rows = [{"input_ids": row.tolist()} for row in models.token_rows(16, 32, vocabulary=40)]
    data = models.write_rows(tmp_path / "rows", rows)

    def kl(ran):
        return run_step("evaluate", ran, tmp_path, data=data).metrics["kl"]

    return base, data, kl


@pytest.mark.slow
def test_autoawq_does_not_yield_its_ruined_model(given, tmp_path):
    base, data, kl = given
    ran = run_step(
        "quantize",
        base,
        tmp_path,
        engine="autoawq",
        calibration=str(data),
        format="compressed-tensors",
    )
    assert (ran.path / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert 0 < kl(ran) < kl(run_step("quantize", base, tmp_path, method="rtn", format="awq"))


@pytest.mark.slow
def test_auto_gptq_as_far_as_a_cpu_allows(given, tmp_path):
    (base, _, kl), engine = given, ENGINES["auto-gptq"]
    rounded = run_step("quantize", base, tmp_path, method="rtn")
    dense, planned = Checkpoint(base).dense(), check_step("quantize", base, method="rtn").model
    rows = [TokenRow(tuple(row), "") for row in models.token_rows(16, 32, vocabulary=40).tolist()]
    request = bridge.write_request(dense, rows, planned, tmp_path, silent)
    python = engine.environment.program("python", silent)
    subprocess.run([python, "-c", ON_THE_CPU, engine.script, request], check=True)
    blocks = bridge.read_result(Checkpoint(tmp_path / "result"), planned)
    export(dense, blocks, planned, tmp_path / "out", silent)
    assert 0 < kl(Ran(tmp_path / "out", None, rounded.ancestors)) < kl(rounded)


@pytest.mark.gpu
def test_auto_gptq_on_a_gpu(given, tmp_path):
    base, data, kl = given
    ran = run_step("quantize", base, tmp_path, engine="auto-gptq", calibration=str(data))
    assert 0 < kl(ran) < kl(run_step("quantize", base, tmp_path, method="rtn"))


def test_engines_get_rotary_settings_that_transformers_4_reads():
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8}
    assert bridge.for_transformers_4({"rope_parameters": rope, "dtype": "bfloat16"}) == {
        "rope_theta": 5e5,
        "rope_scaling": {"rope_type": "llama3", "factor": 8},
        "torch_dtype": "bfloat16",
    }
