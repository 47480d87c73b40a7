"""Keep a start or end token that a row already holds from being written a second time."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from quantship.data.replies import Message
from quantship.data.rows import Row

_TAG = r"(<[^<>\s]{1,40}>|\[[A-Z]{1,10}\])"
_OPENS, _ENDS = re.compile(_TAG), re.compile(_TAG + r"\s*\Z")


def lacking(
    ids: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """Of the tokens that go before and after a text, those that it does not have of its own."""
    has_start, has_end = ids[: len(before)] == before, ids[len(ids) - len(after) :] == after
    return () if has_start else before, () if has_end else after


def without_start(row: Row, token: str) -> Row:
    """The chat, if its first words are not this token, or else without it."""
    first = _edited(row.messages[0], 0, lambda text: text.removeprefix(token))
    return replace(row, messages=(first, *row.messages[1:]))


def without_ends(row: Row, token: str) -> Row:
    """The chat with this token taken from the end of each of the assistant's turns."""

    def opened(text: str) -> str:
        return text.rstrip().removesuffix(token) if text.rstrip().endswith(token) else text

    messages = (_edited(m, -1, opened) if m["role"] == "assistant" else m for m in row.messages)
    return replace(row, messages=tuple(messages))


def doubling_facts(rows: Iterable[Row]) -> dict[str, bool]:
    """A fact for the key of rows that may hold such tokens, which plans can tell by their look."""

    def may_hold(row: Row) -> bool:
        texts = [row.text, *(_text(m, 0) for m in row.messages[:1])]
        ends = [row.text, *(_text(m, -1) for m in row.messages if m["role"] == "assistant")]
        return any(map(_OPENS.match, texts)) or any(_ENDS.search(end[-64:]) for end in ends)

    return {"start_and_end_tokens_once": True} if any(map(may_hold, rows)) else {}


def _text(message: Message, at: int) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else str(content[at].get("text", ""))


def _edited(message: Message, at: int, edit: Callable[[str], str]) -> Message:
    """The message with its first or last part edited, if that is text."""
    if (new := edit(old := _text(message, at))) == old:
        return message
    if isinstance(message["content"], str):
        return {**message, "content": new}
    parts = list(message["content"])
    parts[at] = {**parts[at], "text": new}
    return {**message, "content": parts}
