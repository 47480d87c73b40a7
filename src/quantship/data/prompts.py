"""Questions for a served model, from a spec or from a file of prompts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.data.chats import chat_of, normalized_fields
from quantship.data.records import read_records
from quantship.data.rows import Row, parse_row
from quantship.errors import refusal

MAX_PROMPTS = 1000
_ASKS = ("ask", "prompt", "question", "query", "instruction", "text")
_EXPECTS = ("expect", "expected")
_SHAPES = "Give each row `ask` or `messages`, or give a .txt file with a prompt on each line."


@dataclass(frozen=True)
class Question:
    """A prompt, with the words expected in its reply."""

    text: str  # the user's last words
    expect: str | None = None
    chat: Row | None = None  # if there is more to it than those

    def row(self, place: str) -> Row:
        """The question as a chat."""
        content = [{"type": "text", "text": self.text}]
        return self.chat or Row(place, messages=({"role": "user", "content": content},))


def read_questions(path: Path) -> list[Question]:
    records = list(itertools.islice(read_records(path, (*_ASKS, *_EXPECTS)), MAX_PROMPTS + 1))
    if not records:
        raise refusal("the file has no prompts", path, _SHAPES)
    if len(records) > MAX_PROMPTS:
        remedy = "`smoke` asks them one by one. Keep a few, and give the rest to `grade`."
        raise refusal(f"the file has over {MAX_PROMPTS:,} prompts", path, remedy)
    return [parse_question(record, place, path.parent) for place, record in records]


def parse_question(record: Any, place: str, folder: Path) -> Question:
    """Read a line of text, a row with `ask`, or any row of a data file that holds a chat."""
    fields = normalized_fields(record) if isinstance(record, dict) else {"ask": record}
    expect, *_ = [*(fields.pop(name) for name in _EXPECTS if name in fields), ""]
    if isinstance(expect, bool | dict | list):
        raise refusal("`expect` is not text", place, "Give the words that the reply must contain.")
    expect = str(expect).strip() or None
    fields = {name: value for name, value in fields.items() if value != ""}
    asks = [name for name in _ASKS if name in fields]
    if asks and not chat_of(fields, place):
        asked = fields.pop(asks[0])
        if not fields and isinstance(asked, str | int | float) and str(asked).strip():
            return Question(str(asked), expect)
        fields = _as_chat(asked, fields)
    if not fields or not (row := parse_row(fields, place, folder)).messages:
        raise refusal("the row holds no prompt", place, _SHAPES)
    asked_by = [message for message in row.messages if message["role"] == "user"]
    if not asked_by:
        raise refusal("the chat has no turn of the user's", place, _SHAPES)
    words = (part["text"] for part in asked_by[-1]["content"] or () if part["type"] == "text")
    return Question("\n".join(words), expect, row)


def _as_chat(asked: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Make a chat of a question that has no answer beside it."""
    if isinstance(asked, list):
        return {**fields, "messages": asked}
    if extra := fields.get("context") or fields.get("input"):
        asked = f"{asked}\n{extra}"
    named = fields.get("images") or fields.get("image") or []
    images = [] if "<image>" in str(asked) else named if isinstance(named, list) else [named]
    if images:
        asked = [*({"type": "image"} for _ in images), {"type": "text", "text": str(asked)}]
    return {**fields, "messages": [{"role": "user", "content": asked}]}


def without_last_reply(chat: Row) -> Row:
    """Drop the assistant's closing turns, so that a chat from a data set is a prompt."""
    messages = list(chat.messages)
    while messages[-1]["role"] == "assistant":
        messages.pop()
    return replace(chat, messages=tuple(messages))
