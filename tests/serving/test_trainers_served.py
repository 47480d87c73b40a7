"""What a trainer recorded beside its weights reaches real vLLM: RoPE scaling and new tokens."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.server import Launch, serve
from quantship.system.machine import gpu_count

from support.saved_runs import BASE, FIXTURES
from support.steps import run_step

pytestmark = pytest.mark.slow


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "name", ["swift-4-tokens-and-rope", "swift-4-yarn", "llama-factory-rope", "axolotl-plain"]
)
def test_vllm_gives_the_trainers_own_tokens_and_log_probabilities(name, tmp_path):
    export = run_step("merge", BASE, tmp_path, adapter=FIXTURES / name / "run", dtype="float16")
    text = json.loads((FIXTURES / name / "case.json").read_text())["text"]
    live = load_file(FIXTURES / name / "live.safetensors")
    ids, logits = live["input_ids"][0], live["logits"][0, :-1]
    command, cache = [VLLM.program("vllm", silent), "serve"], None if gpu_count() else 2**24
    with serve(
        Launch(command, export.path, 1, 256, cache, track_weights=True), tmp_path, silent
    ) as server:
        asked = {"prompt": text, "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}
        (choice,) = server.post("/v1/completions", asked)["choices"]
    assert choice["prompt_token_ids"] == ids.tolist()
    last, scores = ids[-len(logits) :], choice["prompt_logprobs"][-len(logits) :]
    found = [score[str(id)]["logprob"] for id, score in zip(last.tolist(), scores, strict=True)]
    expected = logits.log_softmax(-1).gather(1, last[:, None])[:, 0]
    assert (torch.tensor(found) - expected).abs().max() < 0.05 < expected.std()
