"""Each format that we write, loaded by transformers and served by real vLLM."""

import subprocess
from importlib.metadata import version

import pytest
import torch

from support import models
from support.installing import install
from support.steps import run_step

pytestmark = pytest.mark.slow

EXPORTS = {
    "gptq-4": {"method": "awq", "format": "gptq", "skip": ["down_proj"]},
    "gptq-8": {"format": "gptq", "bits": 8, "skip": ["layers.0.mlp"]},
    "awq-4": {"method": "awq", "skip": ["layers.1.self_attn.o_proj"]},
    "compressed-tensors-4": {"format": "compressed-tensors", "skip": ["layers.0.mlp"]},
    "compressed-tensors-8": {"method": "awq", "format": "compressed-tensors", "bits": 8},
}
LOAD = """
import os, sys, torch
os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
from transformers import AutoConfig, AutoModelForCausalLM
for folder in sys.argv[2:]:
    config = AutoConfig.from_pretrained(folder)
    method = config.quantization_config["quant_method"]
    if backend := {"gptq": "torch", "awq": "torch_awq"}.get(method):
        config.quantization_config["backend"] = backend
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, device_map="cpu")
    torch.save(model(torch.load(sys.argv[1])).logits.detach().float(), f"{folder}/logits.pt")
"""


def export(name, inputs, work):
    calibration = str(inputs / "calibration.jsonl")
    return run_step(
        "quantize", inputs / "base", work, calibration=calibration, group_size=32, **EXPORTS[name]
    )


def test_transformers_computes_what_we_meant(inputs, tmp_path):
    exports = [export(name, inputs, tmp_path) for name in EXPORTS]
    pins = tmp_path / "pins"  # not the whole lock, since GPTQModel pins a numpy of its own
    pins.write_text(
        "\n".join(f"{n}=={version(n).partition('+')[0]}" for n in ("torch", "transformers"))
    )
    loaders = ("gptqmodel==7.6.0", "optimum", "compressed-tensors")
    python = install(tmp_path / "loaders", *loaders, locked=pins) / "python"
    torch.save(models.token_rows(), tmp_path / "ids")
    subprocess.run(
        [python, "-c", LOAD, tmp_path / "ids", *(e.path for e in exports)], check=True, cwd=tmp_path
    )
    for ran in exports:
        theirs = torch.load(ran.path / "logits.pt")
        ours = models.logits(models.load_model(run_step("dequantize", ran, tmp_path).path))
        assert (theirs - ours).norm() < 0.005 * ours.norm()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", EXPORTS)
def test_vllm_computes_what_we_meant(inputs, tmp_path, name):
    prompts = [{"ask": "Is the boat blue?", "expect": "Yes, the"}]
    ran = run_step("smoke", export(name, inputs, tmp_path), tmp_path, prompts=prompts)
    assert ran.metrics["largest_logprob_gap"] < 0.1
