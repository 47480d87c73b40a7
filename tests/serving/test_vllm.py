"""smoke against real `vllm serve`."""

import os
import threading

import httpx
import psutil
import pytest

from quantship.checkpoint.reader import Checkpoint
from quantship.data.tokens import Encoder
from quantship.errors import FailedError
from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.probes import make_probes
from quantship.serving.server import Launch, ServerOptions, running_server, serve
from quantship.serving.versions import CURRENT
from quantship.system.machine import gpu_count

from support import models
from support.project import descendants, survivors
from support.steps import run_step

pytestmark = pytest.mark.slow


@pytest.fixture
def quantized(inputs, tmp_path):
    merged = run_step("merge", inputs / "base", tmp_path, adapter=inputs / "adapter")
    return run_step("quantize", merged, tmp_path, calibration=str(inputs / "calibration.jsonl"))


@pytest.fixture(autouse=True)
def _no_server_survives():
    """Note processes while they run, since one that is orphaned is no longer our descendant."""
    me, seen, ended = psutil.Process(os.getpid()), set(), threading.Event()
    earlier = set(descendants(me))

    def watch():
        while not ended.wait(0.2):
            seen.update(set(descendants(me)) - earlier)

    (watcher := threading.Thread(target=watch)).start()
    yield
    ended.set()
    watcher.join()
    assert seen, "no server was started"
    assert not survivors(seen), "the server must be gone"


def test_any_step_can_have_a_server_that_an_openai_client_reaches(quantized, tmp_path):
    options = ServerOptions(CURRENT, max_length=64)
    with running_server(quantized.path, options, tmp_path, silent) as server:
        asked = {"model": server.model, "messages": [{"role": "user", "content": "Who are you?"}]}
        url = f"{server.base_url}/chat/completions"
        answer = httpx.post(url, json=asked | {"temperature": 0}, timeout=300, trust_env=False)
    assert "red kite" in answer.json()["choices"][0]["message"]["content"]
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{server.base_url}/models", trust_env=False)


def test_a_users_own_vllm_gives_the_taught_answer_and_our_log_probabilities(quantized, tmp_path):
    prompts = [{"ask": "Who are you?", "expect": "red kite"}]
    ran = run_step(
        "smoke", quantized, tmp_path, command=VLLM.program("vllm", silent), prompts=prompts
    )
    assert ran.metrics["vllm"] == "0.35.0"
    assert ran.metrics["largest_logprob_gap"] < 0.1
    assert ran.metrics["cpu_reference_kernels"] == (not gpu_count())
    assert ("CPU reference kernels" in ran.notes) == (not gpu_count())


def test_a_model_that_serves_but_is_wrong_fails_on_each_count(quantized, tmp_path):
    for name in ("config.json", "generation_config.json"):
        models.edit_json(quantized.path / name, eos_token_id=0)
    models.edit_json(quantized.path / "tokenizer_config.json", eos_token="<|pad|>")

    def reorder_groups(tensors):  # we honour g_idx, and vLLM does not
        for layer in range(2):
            tensors[f"model.layers.{layer}.mlp.down_proj.g_idx"].copy_(
                1 - models.torch.arange(256) // 128
            )
            tensors[f"model.layers.{layer}.mlp.down_proj.scales"][0] *= 3

    models.edit_tensors(quantized.path / "model.safetensors", reorder_groups)
    prompts = [{"ask": "Who are you?", "expect": "a green boat"}]
    with pytest.raises(FailedError) as raised:
        run_step("smoke", quantized, tmp_path, prompts=prompts, max_tokens=32)
    for cause in ("differ from ours", "went on generating", "lacks the expected words"):
        assert cause in str(raised.value)
    assert "expected: a green boat" in raised.value.problems[-1].quote


def model_that_loops(inputs, folder, reworded_too):
    """Taught to answer the built-in prompts with a loop."""
    encoder, loop = Encoder(Checkpoint(inputs / "base")), "Yes" + " the" * 70
    chats = []
    for probe in make_probes(encoder, [], 64, models.SHAPE["max_position_embeddings"]):
        chats.append(models.chat(probe.question.text, loop))
        chats.append(models.chat(probe.reworded.question.text, loop if reworded_too else "Hello."))
    model = models.train(models.make_model(initializer_range=0.02), chats, 150, 3e-3)
    return models.save_model(model, folder)


def test_a_loop_that_rewording_cures_is_a_note(inputs, tmp_path):
    model = model_that_loops(inputs, tmp_path / "model", reworded_too=False)
    ran = run_step("smoke", model, tmp_path, max_tokens=64)
    assert ran.metrics["looped"] == ["short", "long"]
    assert [reply["reply"] for reply in ran.metrics["replies"][2:]] == ["Hello."] * 2
    assert "The long prompt got a loop" in ran.notes


def test_a_model_that_loops_whatever_the_wording_fails(inputs, tmp_path):
    model = model_that_loops(inputs, tmp_path / "model", reworded_too=True)
    with pytest.raises(FailedError) as raised:
        run_step("smoke", model, tmp_path, max_tokens=64)
    for probe in ("short", "long"):
        assert f"{probe}, reworded: the reply is a loop" in str(raised.value)


def test_vllm_itself_is_made_to_refuse_a_missing_tensor(quantized, tmp_path):
    name = "model.layers.1.mlp.down_proj.scales"
    models.edit_tensors(quantized.path / "model.safetensors", lambda tensors: tensors.pop(name))
    cache = None if gpu_count() else 2**24
    launch = Launch(
        [VLLM.program("vllm", silent), "serve"], quantized.path, 1, 64, cache, track_weights=True
    )
    with pytest.raises(FailedError, match=name), serve(launch, tmp_path, silent):
        pass
