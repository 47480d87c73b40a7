"""Questions for a served model, from a spec or from a file of prompts."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.data.chats import unnested
from quantship.data.columns import (
    CHATS,
    LOOSE_ANSWERS,
    Columns,
    first_filled,
    is_a_pair,
    mapped,
    named_in,
)
from quantship.data.records import read_records
from quantship.data.rows import Row, parse_fields
from quantship.errors import refusal

MAX_PROMPTS = 1000
_ASKS = ("ask", "prompt", "question", "query", "instruction", "text")
_NOT_ASKED = (*_ASKS, *LOOSE_ANSWERS)  # beside the column that is asked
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


def read_questions(
    path: Path, columns: Columns | None = None, notes: list[str] | None = None
) -> list[Question]:
    """Read a file's prompts, and add to `notes` what is left out of it."""
    every = read_records(path, (*_ASKS, *_EXPECTS, *named_in(columns)), notes)
    records = list(itertools.islice(every, MAX_PROMPTS + 1))
    if not records:
        raise refusal("the file has no prompts", path, _SHAPES)
    if len(records) > MAX_PROMPTS:
        remedy = "`smoke` asks them one by one. Keep a few, and give the rest to `grade`."
        raise refusal(f"the file has over {MAX_PROMPTS:,} prompts", path, remedy)
    return [parse_question(record, place, path.parent, columns) for place, record in records]


def parse_question(
    record: Any, place: str, folder: Path, columns: Columns | None = None
) -> Question:
    """Read a line of text, a row with `ask`, or any row of a data file that holds a chat."""
    given = record if isinstance(record, dict) else {"ask": record}
    fields, displaced = mapped(given, columns or {}, place)
    expect, *_ = [*(fields.pop(name) for name in _EXPECTS if name in fields), ""]
    if isinstance(expect, bool | dict | list):
        raise refusal("`expect` is not text", place, "Give the words that the reply must contain.")
    expect = str(expect).strip() or None
    fields = {name: value for name, value in unnested(fields).items() if value != ""}
    asking = first_filled(fields, _ASKS)
    if asking and not first_filled(fields, CHATS) and not is_a_pair(fields):
        asked = fields.pop(asking)
        if (
            not (fields or displaced)
            and isinstance(asked, str | int | float)
            and str(asked).strip()
        ):
            return Question(str(asked), expect)
        displaced |= {name: fields.pop(name) for name in _NOT_ASKED if name in fields}
        fields["prompt"] = asked
    if not fields or not (row := parse_fields(fields, displaced, place, folder, columns)).messages:
        raise refusal("the row holds no prompt", place, _SHAPES)
    asked_by = [message for message in row.messages if message["role"] == "user"]
    if not asked_by:
        raise refusal("the chat has no turn of the user's", place, _SHAPES)
    words = (part["text"] for part in asked_by[-1]["content"] or () if part["type"] == "text")
    return Question("\n".join(words), expect, row)


def without_last_reply(chat: Row) -> Row:
    """Drop the assistant's closing turns, so that a chat from a data set is a prompt."""
    messages = list(chat.messages)
    while messages[-1]["role"] == "assistant":
        messages.pop()
    return replace(chat, messages=tuple(messages))
