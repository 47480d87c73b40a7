"""A row as a request to vLLM's chat route, and the response as an answer without its reasoning."""

import base64
import json
import mimetypes
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantship.data.columns import as_list
from quantship.data.media import Image
from quantship.data.rows import Row
from quantship.data.tools import arguments_of, function_of, with_ids
from quantship.errors import Problem

CHAT_ROUTE = "/v1/chat/completions"
_PROMPT_ENDING = 32  # tokens, enough to hold any opening marker
# What opens a model's reasoning, and a pattern for what closes it.
REASONING_MARKERS = {
    opening: re.compile(closing)
    for opening, closing in {
        "<think>": "</think>",
        "<thinking>": "</thinking>",
        "<thought>": "</thought>",
        "<seed:think>": "</seed:think>",
        "<mm:think>": "</mm:think>",
        "◁think▷": "◁/think▷",
        "[THINK]": r"\[/THINK\]",
        "<|channel>": r"<channel\|>",
        "<|START_THINKING|>": r"<\|END_THINKING\|>",
        "<|channel|>analysis<|message|>": r"<\|channel\|>(final<\|message\|>|commentary)",
    }.items()
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # decoded, or the model's own text if that is not JSON

    def __str__(self) -> str:
        return f"{self.name}({json.dumps(self.arguments, ensure_ascii=False)})"


@dataclass(frozen=True)
class Answer:
    """A served model's reply, with its reasoning set apart."""

    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stopped: bool = True  # it ended by itself, and not at the token limit
    still_thinking: bool = False  # it ended before its reasoning did

    @property
    def cut_off_thinking(self) -> bool:
        return self.still_thinking and not self.stopped

    @property
    def text(self) -> str:
        """The content and the tool calls, as people read them."""
        return "\n".join(filter(None, [self.content, *map(str, self.tool_calls)]))


def chat_request(row: Row, max_tokens: int) -> dict[str, Any]:
    """Build the request for a greedy reply to all of a row's messages.

    The target's template kwargs are the server's defaults, so only the row's own are sent.
    """
    body: dict[str, Any] = {
        "messages": request_messages(row),
        "max_tokens": max_tokens,
        "temperature": 0,
        "return_token_ids": True,
    }
    if row.tools:
        body["tools"] = request_tools(row.tools)
    if row.template_kwargs:
        body["chat_template_kwargs"] = dict(row.template_kwargs)
    return body


def as_served(row: Row) -> Row:
    """Give a row's tools and calls the shape of OpenAI's API, and the ids that data sets omit."""
    tools = request_tools(row.tools) if row.tools else None
    return replace(row, messages=tuple(with_ids(row.messages)), tools=tools)


def request_messages(row: Row) -> list[dict[str, Any]]:
    """Write a row's messages as OpenAI's API takes them."""
    images, messages = iter(row.images), []
    for message in as_served(row).messages:
        messages.append({**message, "content": _content(message.get("content"), images)})
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def request_tools(tools: Any) -> list[dict[str, Any]]:
    """Write tools as OpenAI's API takes them. Data sets often give only the function."""
    return [{"type": "function", "function": function_of(tool)} for tool in as_list(tools)]


def malformed_tools(row: Row) -> Iterator[Problem]:
    """Yield a problem for each tool or earlier call that vLLM would not take."""
    for number, tool in enumerate(request_tools(row.tools or []), 1):
        match {"description": "", "parameters": {}} | tool["function"]:
            case {"name": str(), "description": str(), "parameters": dict()}:
                continue
        remedy = "Give it a `name`, with text for `description` and a JSON Schema for `parameters`."
        yield Problem(f"tool {number} is not a function's definition", row.place, remedy)
    for number, message in enumerate(row.messages, 1):
        if not all(c.name and isinstance(c.arguments, dict) for c in tool_calls_of(message)):
            remedy = 'Write each like {"function": {"name": "f", "arguments": {"x": 1}}}.'
            yield Problem(f"message {number} has a malformed tool call", row.place, remedy)


def tool_calls_of(message: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    """Read the calls in a response's message, or in a row's."""
    functions = map(function_of, as_list(message.get("tool_calls") or []))
    return tuple(ToolCall(str(f.get("name", "")), arguments_of(f)) for f in functions)


def _content(content: Any, images: Iterator[Image]) -> Any:
    if not isinstance(content, list | tuple):
        return content
    if len(content) == 1 and content[0]["type"] == "text":
        return content[0]["text"]
    return [_image_part(next(images)) if part["type"] == "image" else part for part in content]


def _image_part(image: Image) -> dict[str, Any]:
    named = None if isinstance(image, bytes) else mimetypes.guess_type(image)[0]
    contents = image if isinstance(image, bytes) else image.read_bytes()
    # vLLM tells an image's format by its contents.
    url = f"data:{named or 'image/png'};base64,{base64.b64encode(contents).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def read_answer(response: Mapping[str, Any], tokenizer: Any) -> Answer:
    """Read a response of the chat or the completions route, with or without a reasoning parser.

    The text alone cannot show where the reasoning ends: its markers may be special tokens, which
    vLLM leaves out, and the template may have opened it. So this reads the tokens too.
    """
    choice = response["choices"][0]
    message = choice.get("message") or {"content": choice["text"]}
    answer = Answer(
        message.get("content") or "",
        (message.get("reasoning") or message.get("reasoning_content") or "").strip(),
        tool_calls_of(message),
        stopped=choice["finish_reason"] in ("stop", "tool_calls"),
    )
    ids = choice.get("token_ids") or []  # old servers return none
    prompt = response.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
    whole = tokenizer.decode(ids) if ids else answer.content
    opening = _opening(tokenizer.decode(prompt[-_PROMPT_ENDING:]) if prompt else "", whole)
    closed = REASONING_MARKERS[opening].search(whole) if opening else None
    if answer.reasoning:  # a parser has set it apart
        content = answer.content.lstrip()
        unfinished = not (content or answer.tool_calls or closed)
        return replace(answer, content=content, still_thinking=unfinished)
    if not opening:
        return answer
    reasoning = whole[: closed.start() if closed else None].strip().removeprefix(opening).strip()
    if not closed:
        # A parser that found a call has ended the reasoning there, as some models do.
        return replace(
            answer, content="", reasoning=reasoning, still_thinking=not answer.tool_calls
        )
    content = _after_reasoning(answer, closed.re, ids, tokenizer)
    return replace(answer, content=content.lstrip(), reasoning=reasoning)


def without_reasoning(text: str) -> str:
    """Return what follows the reasoning in a reply that a data set spells out."""
    opening = _opening("", text)
    closed = REASONING_MARKERS[opening].search(text) if opening else None
    return text[closed.end() :].lstrip() if closed else text


def _opening(prompt: str, reply: str) -> str | None:
    """Return the marker with which the template or the model began to reason, if either did."""
    for opening in REASONING_MARKERS:
        if prompt.rstrip().endswith(opening) or reply.lstrip().startswith(opening):
            return opening
    return "<think>" if "</think>" in reply else None  # some models write only the end


def _after_reasoning(
    answer: Answer, closing: re.Pattern[str], ids: Sequence[int], tokenizer: Any
) -> str:
    if closed := closing.search(answer.content):
        return answer.content[closed.end() :]
    if answer.tool_calls:  # the tokens that follow are the calls themselves
        return ""
    ends = range(len(ids) + 1)
    end = bisect_left(ends, True, key=lambda n: bool(closing.search(tokenizer.decode(ids[:n]))))
    return str(tokenizer.decode(ids[end:], skip_special_tokens=True))
