"""Requests and answers. test_thinking.py has the real server."""

import pytest

from quantship.data.prompts import parse_question
from quantship.data.rows import Row
from quantship.serving.chat import ToolCall, chat_request, read_answer, without_reasoning

from support import thinking

TOKENIZERS = {special: thinking.tokenizer(special) for special in (False, True)}
CALL = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def answer(prompt, reply, special=False, finish="stop", **parsed):
    tokenizer = TOKENIZERS[special]
    ids = tokenizer.encode(reply)
    message = {"content": tokenizer.decode(ids, skip_special_tokens=True), **parsed}
    choice = {"message": message, "token_ids": ids, "finish_reason": finish}
    return read_answer(
        {"choices": [choice], "prompt_token_ids": tokenizer.encode(prompt)}, tokenizer
    )


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "content"),
    [
        ("Q", "Red.", "", "Red."),
        ("Q", "<think>\nblue?\n</think>\n\nRed.<|end|>", "blue?", "Red."),
        ("Q<think>\n", "blue?</think>Red.", "blue?", "Red."),
        ("Q", "blue?</think>Red.", "blue?", "Red."),
        ("Q<think>\n\n</think>\n\n", "Red.", "", "Red."),
        ("What is <think> for?", "Thought.", "", "Thought."),
        ("Q", "[THINK]blue?[/THINK]Red.", "blue?", "Red."),
    ],
)
def test_reasoning_is_set_apart_without_a_parser(prompt, reply, reasoning, content, special):
    found = answer(prompt, reply, special)
    assert (found.reasoning, found.content, found.still_thinking) == (reasoning, content, False)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("parsed", [{}, {"content": None, "reasoning": "red or"}])
@pytest.mark.parametrize(("prompt", "reply"), [("Q", "<think>red or"), ("Q<think>", "red or")])
def test_a_reply_cut_off_while_thinking_has_no_answer(prompt, reply, parsed, special):
    found = answer(prompt, reply, special, "length", **parsed)
    assert (found.text, found.reasoning, found.cut_off_thinking) == ("", "red or", True)
    assert not answer(prompt, f"{reply}</think>", special, "length", **parsed).cut_off_thinking
    ended = answer(prompt, reply, special, **parsed)
    assert (ended.still_thinking, ended.cut_off_thinking) == (True, False)


@pytest.mark.parametrize(("special", "content"), [(False, "hm</think>"), (True, "hm")])
def test_a_tool_call_is_an_answer(special, content):
    reply = f"hm</think>{thinking.CALL}"
    found = answer("<think>", reply, special, "tool_calls", content=content, tool_calls=[CALL])
    assert found.tool_calls == (ToolCall("weather", {"city": "Oslo"}),)
    assert (found.text, found.stopped) == ('weather({"city": "Oslo"})', True)


def test_a_data_sets_chat_is_sent_in_openais_form():
    row = Row(
        "", tuple(thinking.AFTER_THE_CALL), tools=[thinking.WEATHER], template_kwargs={"a": 1}
    )
    sent = chat_request(row, 8)
    (call,), result = sent["messages"][1]["tool_calls"], sent["messages"][2]
    assert call == {"id": result["tool_call_id"], "type": "function", **CALL}
    assert sent["tools"] == [{"type": "function", "function": thinking.WEATHER}]
    assert sent["chat_template_kwargs"] == {"a": 1}
    assert chat_request(row, 8) == sent, "the row must not change"


def test_an_expected_reply_loses_its_reasoning():
    assert (
        without_reasoning("<think>\nblue?\n</think>\n\nRed.") == without_reasoning("Red.") == "Red."
    )


def test_images_are_sent_in_their_places(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"abc")
    question = parse_question({"ask": "What?", "image": "a.jpg"}, "", tmp_path)
    (message,) = chat_request(question.row(""), 8)["messages"]
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,YWJj"}},
        {"type": "text", "text": "What?"},
    ]
