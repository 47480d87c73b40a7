"""Rows of a JSON Lines file, each checked and labelled with its line."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.errors import refusal
from quantship.files import refuse_lfs_pointer

ROWS_CHECKED_IN_PLAN = 1000
_SHAPES = 'Write one JSON object a line, with "messages", "text" or "input_ids".'


@dataclass(frozen=True)
class Row:
    """Exactly one of a chat, plain text or token ids."""

    place: str
    messages: tuple[Mapping[str, Any], ...] = ()
    text: str = ""
    input_ids: tuple[int, ...] = ()
    tools: Any = None


def read_rows(path: Path) -> Iterator[Row]:
    empty = True
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if line.strip():
                empty = False
                refuse_lfs_pointer(line, path)
                yield _parse(line, f"{path}:{number}")
    if empty:
        raise refusal("the file has no rows", path, _SHAPES)


def first_rows(path: Path) -> list[Row]:
    return list(itertools.islice(read_rows(path), ROWS_CHECKED_IN_PLAN))


def sample_rows(path: Path, count: int, seed: int) -> list[Row]:
    """A uniform sample in file order, from one pass that holds only `count` rows."""
    rng = random.Random(seed)
    kept: list[tuple[int, Row]] = []
    for index, row in enumerate(read_rows(path)):
        if index < count:
            kept.append((index, row))
        elif (slot := rng.randrange(index + 1)) < count:
            kept[slot] = (index, row)
    return [row for _, row in sorted(kept, key=lambda entry: entry[0])]


def _parse(line: bytes, place: str) -> Row:
    try:
        fields = json.loads(line)
    except ValueError as error:
        raise refusal(f"not valid JSON: {getattr(error, 'msg', error)}", place, _SHAPES) from None
    match fields:
        case {"messages": [_, *_] as messages}:
            for number, message in enumerate(messages, 1):
                if not _is_message(message):
                    remedy = 'Write each as {"role": "user", "content": "..."}.'
                    raise refusal(f"message {number} lacks a role or text", place, remedy)
            return Row(place, messages=tuple(messages), tools=fields.get("tools"))
        case {"input_ids": [_, *_] as ids} if all(type(i) is int and i >= 0 for i in ids):
            return Row(place, input_ids=tuple(ids))
        case {"text": str(text)} if text.strip():
            return Row(place, text=text)
    raise refusal("the row holds no chat, text or token ids", place, _SHAPES)


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
            return True
    return False
