"""Each fault on real vLLM at tensor parallel 2 or more: broken before `align`, and exact after."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError
from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.server import Launch, serve
from quantship.system.machine import gpu_count

from support import models, old_models
from support.steps import run_step

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = models.token_rows(1, vocabulary=64)


def from_a_library(name):
    def make(work):
        folder = shutil.copytree(FIXTURES / name, work / "given")
        expected = load_file(folder / "expected.safetensors")
        (folder / "expected.safetensors").unlink()
        models.edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
        models.make_tokenizer().save_pretrained(folder)
        return folder, expected["ids"][:1], expected["base"][:1]

    return make


def misaligned(work, format, group_size, width):
    base = models.save_model(models.make_model(intermediate_size=width), work / "base")
    ran = run_step("quantize", base, work, method="rtn", format=format, group_size=group_size)
    return (
        ran.path,
        IDS,
        models.logits(models.load_model(run_step("dequantize", ran, work).path), IDS),
    )


def version_2(work):
    """GPTQModel's asymmetric file, with its zero points stored as version 2 stores them."""
    folder, *expected = from_a_library("gptqmodel-4bit-asymmetric")(work)
    (folder / "quantize_config.json").unlink()
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    declared |= dict.fromkeys(("checkpoint_format", "format"), "gptq_v2")
    models.edit_json(folder / "config.json", quantization_config=declared)
    add_one = lambda tensors: [t.add_(0x11111111) for n, t in tensors.items() if "qzeros" in n]  # noqa: E731
    models.edit_tensors(folder / "model.safetensors", add_one)
    return folder, *expected


def dropped(work, kind, scheme):
    weights = old_models.save(kind, work / "old", scheme)
    return work / "old", IDS, old_models.forward(kind, weights, IDS)


FAULTS = {
    "pad the MLP": (2, lambda work: misaligned(work, "gptq", 32, 96)),
    "split groups": (2, lambda work: misaligned(work, "awq", 128, 256)),
    "repack asymmetric GPTQ": (2, from_a_library("auto-gptq-4bit-asymmetric")),
    "repack version 2": (2, version_2),
    "repack GEMV": (2, from_a_library("autoawq-gemv")),
    "rewrite qwen": (2, lambda work: dropped(work, "qwen", None)),
    "rewrite baichuan": (4, lambda work: dropped(work, "baichuan", Scheme(4, 128, True))),
}


def served(folder, ranks, ids, work):
    command, cache = [VLLM.program("vllm", silent), "serve"], None if gpu_count() else 2**24
    work.mkdir()
    with serve(
        Launch(command, folder, ranks, 64, cache, track_weights=True), work, silent
    ) as server:
        asked = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        scores = server.post("/v1/completions", asked)["choices"][0]["prompt_logprobs"]
    return torch.tensor(
        [score[str(id)]["logprob"] for id, score in zip(ids[1:], scores[1:], strict=True)]
    )


@pytest.mark.sweep(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_vllm_fails_before_and_gives_the_originals_log_probabilities_after(fault, tmp_path):
    ranks, make = FAULTS[fault]
    if 0 < gpu_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none")
    folder, ids, logits = make(tmp_path)
    with pytest.raises(FailedError, match=r"before it served: \w") as raised:
        served(folder, ranks, ids[0].tolist(), tmp_path / "before")
    assert "`align`" in raised.value.problems[0].remedy
    assert "Traceback" not in str(raised.value)

    ran = run_step("align", folder, tmp_path, {"tensor_parallel": ranks})
    assert fault.split()[0] in ran.outcome.summary
    expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    found = served(ran.path, ranks, ids[0].tolist(), tmp_path / "after")
    assert (found - expected).abs().max() < 0.02 < expected.std()
