"""Write a chat as text with a model's template, in whichever form that template takes it."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

from quantship.data.replies import REASONING_KEYS, Message, Template
from quantship.data.rows import Row
from quantship.data.tokenizer import Tokenizer
from quantship.data.tools import with_ids, wrapped

REJECTIONS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


@dataclass(frozen=True)
class Rendered:
    """A chat's text, and its messages in the form that gave that text."""

    text: str
    messages: Sequence[Message]


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Tokenizer
    kwargs: Mapping[str, Any]
    has_tower: bool
    image_marker: Callable[[], str]  # for a template that takes only text

    def render(self, row: Row, prompt: bool) -> Rendered:
        """Write a row's chat. However its tool calls were spelled, the text is the same."""
        rejections = []
        for messages in _forms(row.messages):
            try:
                return self._with_json(row, self._apply(row, messages, prompt), messages, prompt)
            except REJECTIONS as error:
                rejections.append(error)
        raise rejections[0]

    def for_row(self, row: Row) -> Template:
        """A function that writes other messages with this row's tools and variables."""

        def template(messages: Sequence[Message], prompt: bool) -> str | None:
            with suppress(*REJECTIONS):
                return self._apply(row, messages, prompt)
            return None

        return template

    def closing(self, end_tokens: Collection[str]) -> str | None:
        """The end token that the template writes straight after a reply, if it writes one."""
        chat = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Goodbye"})
        after = (self.for_row(Row(""))(chat, False) or "").rpartition("Goodbye")[2].lstrip()
        return max(filter(after.startswith, end_tokens), key=len, default=None)

    def _with_json(
        self, row: Row, text: str, messages: Sequence[Message], prompt: bool
    ) -> Rendered:
        """A template that prints arguments as they are was written for text, so give it that."""
        first = next((own for own in _arguments(messages) if own and isinstance(own, dict)), None)
        if first and repr(first) in text:
            as_text = [_with_arguments(message, _as_text) for message in messages]
            if _as_text(first) in (other := self.for_row(row)(as_text, prompt) or ""):
                return Rendered(other, as_text)
        return Rendered(text, messages)

    def _apply(self, row: Row, messages: Sequence[Message], prompt: bool) -> str:
        chat = [
            {**_with_reasoning(m), "content": self._content(m.get("content"))} for m in messages
        ]
        options = {**self.kwargs, **row.template_kwargs, "tools": wrapped(row.tools)}
        options |= {"tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, **options))

    def _content(self, content: Any) -> Any:
        """Give a message's content in the form that the template takes."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts is None or self._takes_parts:
            return parts
        return "\n".join(self.image_marker() if p["type"] == "image" else p["text"] for p in parts)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template is given content as a list of parts, and not as text."""
        if not self.has_tower and self._renders("Hello"):
            return False
        return self._renders([{"type": "text", "text": "Hello"}])

    def _renders(self, content: object) -> bool:
        """Whether the template writes out this greeting, and not the list that holds it."""
        with suppress(*REJECTIONS):
            chat = [{"role": "user", "content": content}]
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
            return "Hello" in text and "'Hello'}" not in text
        return False


def _forms(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yield the ways to give a template the chat's tool calls. The first is vLLM's."""
    if not any(message.get("tool_calls") for message in messages):
        yield messages
        return
    for nothing in ("", None):
        for spelled in (_as_object, _as_text):
            form = [_with_arguments(_with_silence(m, nothing), spelled) for m in messages]
            yield form
            yield with_ids(form)


def _with_silence(message: Message, nothing: str | None) -> Message:
    """The message with `nothing` as its content, if it only calls tools."""
    content = message.get("content")
    is_silent = not content or content == [{"type": "text", "text": ""}]
    return {**message, "content": nothing} if is_silent and message.get("tool_calls") else message


def _with_arguments(message: Message, spelled: Callable[[Any], Any]) -> Message:
    def respelled(call: Any) -> Any:
        match call:
            case {"function": {"arguments": arguments} as function}:
                return {**call, "function": {**function, "arguments": spelled(arguments)}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(respelled, calls))} if calls else message


def _arguments(messages: Sequence[Message]) -> Iterator[Any]:
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        match call:
            case {"function": {"arguments": arguments}}:
                yield arguments


def _as_object(arguments: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return arguments


def _as_text(arguments: Any) -> str:
    decoded = _as_object(arguments)
    return decoded if isinstance(decoded, str) else json.dumps(decoded, ensure_ascii=False)


def _with_reasoning(message: Message) -> Message:
    """The message with its reasoning under every key that a template may read."""
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    return {**message, **dict.fromkeys(REASONING_KEYS, reasoning)} if reasoning else message
