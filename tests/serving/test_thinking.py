"""A model that thinks and calls a tool, on real vLLM."""

import json
import shlex
import shutil
import sys

import pytest

from quantship.errors import FailedError

from support import models, thinking
from support.project import Project
from support.steps import run_step

pytestmark = pytest.mark.slow

CLIENT = """
import json, os, httpx
request = {"model": os.environ["OPENAI_MODEL"], "temperature": 0, "max_tokens": 30}
request["messages"] = [{"role": "user", "content": "Colour?"}]
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"]
answer = httpx.post(url + "/chat/completions", json=request, headers=headers, timeout=300).json()
(served,) = httpx.get(url + "/models").json()["data"]
said = answer["choices"][0]["message"]["content"]
print(json.dumps({"said": said, "context": served["max_model_len"], "serve_flags": ["--x"]}))
"""
NO_LOOPS = {"no_loops": False}  # it was taught no answer to the long prompt


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return thinking.write_thinker(tmp_path_factory.mktemp("thinker"))


def test_every_check_and_the_serve_line_have_the_targets_options(thinker, tmp_path):
    shutil.copytree(thinker, tmp_path / "base")
    (tmp_path / "client.py").write_text(CLIENT)
    (tmp_path / "tools.json").write_text(json.dumps([thinking.WEATHER]))
    bare = {"name": "weather"}  # vLLM adds nulls to it, and transformers does not
    rows = [
        {"messages": thinking.AFTER_THE_CALL, "tools": [thinking.WEATHER], "expect": "a hat"},
        {"ask": "Colour?", "expect": "green", "chat_template_kwargs": {"enable_thinking": False}},
        {"ask": "Rain?", "tools": [bare]},
    ]
    models.write_rows(tmp_path / "prompts.jsonl", rows)
    prompts = [
        {"ask": "Colour?", "expect": "red"},
        {"ask": "Rain?", "tools": "tools.json", "expect": "weather"},
        {"ask": "Rain?", "tools": [thinking.WEATHER], "expect": '"city": "oslo"'},
        "prompts.jsonl",
    ]
    serve = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "max_model_len": 400}
    project = Project(tmp_path)
    project.write(
        {"uses": "smoke", "prompts": prompts, "require": NO_LOOPS},
        {"uses": "run", "command": [sys.executable, "client.py"], "serve": True},
        {"uses": "publish", "to": "out"},
        target={"serve": serve},
    )
    steps = project.run_here()
    smoke, ran = steps["smoke"], steps["run"]["metrics"]
    replies = {reply["probe"]: reply for reply in smoke["metrics"]["replies"]}
    assert (replies["prompt 1"]["reasoning"], replies["prompt 1"]["reply"]) == ("not blue", "Red.")
    assert replies["prompt 2"]["tool_calls"] == ['weather({"city": "Oslo"})']
    assert smoke["metrics"]["logprob_gap"] < 0.05
    assert "vLLM turned prompt 6 into other tokens" in " ".join(smoke["notes"])
    assert (ran["said"], ran["context"], ran["own_serve_flags"]) == ("Red.", 400, ["--x"])
    flags = "--enable-auto-tool-choice --max-model-len 400 --reasoning-parser qwen3"
    assert shlex.join(ran["serve_flags"]).endswith(f"{flags} --tool-call-parser hermes")
    assert steps["publish"]["metrics"]["serve"].endswith(shlex.join(ran["serve_flags"]))


def test_with_no_reasoning_parser_the_answer_is_still_told_from_the_reasoning(thinker, tmp_path):
    model = shutil.copytree(thinker, tmp_path / "model")
    thinking.tokenizer(special=True).save_pretrained(model)
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    prompts = [
        {"ask": "Colour?", "expect": "green"},
        {"ask": "Colour?", "expect": "red", **thinks},
        {"ask": "Colour?", "expect": "blue", **thinks},
        {"ask": "Why?", "expect": "many ways", **thinks},
        {"ask": "Rain?", "tools": [thinking.WEATHER], **thinks},
    ]
    serve = {"chat_template_kwargs": {"enable_thinking": False}, "tool_call_parser": "pythonic"}
    with pytest.raises(FailedError) as raised:
        run_step(
            "smoke",
            model,
            tmp_path,
            {"serve": serve},
            prompts=prompts,
            max_tokens=70,
            require=NO_LOOPS,
        )
    assert {problem.place: problem.message for problem in raised.value.problems} == {
        "prompt 3": "the answer lacks the expected words",
        "prompt 4": "the reply was cut off while still thinking, at 70 tokens",
        "prompt 5": "the reply holds a tool call that vLLM could not parse",
    }
    assert "calls for `hermes`" in str(raised.value)
    second = raised.value.metrics["replies"][2]
    assert (second["reasoning"], second["reply"]) == ("not blue", "Red.")
