"""The names that trainers give a row's columns, and the `columns` option that maps any others."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from quantship.errors import refusal
from quantship.system.text import listed

Fields = dict[str, Any]
Columns = Mapping[str, Sequence[str]]  # our name for each part of a row, and the file's

# Where a row has several of one kind, the first is taken.
CHATS = ("messages", "conversations", "conversation", "chat", "dialog")
QUESTIONS = ("instruction", "query", "prompt", "question", "human", "user", "input")
CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
ANSWERS = ("output", "response", "completion", "answer", "assistant", *CHOSEN)
PLAIN = ("input_ids", "text", "segments")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
IMAGES = ("images", "image")
LABELS = ("kto_tag", "label")
# Names that data sets also use for other things, so they count only where nothing above fits.
LOOSE_QUESTIONS = (*QUESTIONS, "problem")
LOOSE_ANSWERS = (*ANSWERS, "targets", "target", "answer_key", "answers", "solution", "content")
LONE_QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "input")
LONE_ANSWERS = ("response", "completion", "output", "answer", "content", *CHOSEN)

TEXT_OR_TURNS = {"prompt", "completion", *CHOSEN, *REJECTED}
STRUCTURED = {*CHATS, *TEXT_OR_TURNS, *TOOLS, "history", "images", "videos", "audios", "segments"}
STRUCTURED |= {"input_ids", "attention_mask", "completions", "labels", "chat_template_kwargs"}
COLUMNS = {*STRUCTURED, *LOOSE_QUESTIONS, *LOOSE_ANSWERS, *PLAIN, *SYSTEMS, *IMAGES, "context"}

_EVERY_SHAPE = (*CHATS, *LOOSE_QUESTIONS, *PLAIN, "context")
# What `columns` can name: the column that each becomes, and those that it then stands in for.
_PARTS_OF_A_ROW = {
    "messages": ("messages", _EVERY_SHAPE),
    "prompt": ("prompt", _EVERY_SHAPE),
    "completion": ("completion", (*LOOSE_ANSWERS, *PLAIN, "completions")),
    "text": ("text", (*_EVERY_SHAPE, *LOOSE_ANSWERS)),
    "input_ids": ("input_ids", (*_EVERY_SHAPE, *LOOSE_ANSWERS)),
    "system": ("system", SYSTEMS),
    "history": ("history", ()),
    "reasoning": ("reasoning_content", ()),
    "tools": ("tools", TOOLS),
    "images": ("images", IMAGES),
    "label": ("kto_tag", LABELS),
    "expect": ("expect", ("expected",)),
}
_REQUIRED = ("messages", "prompt", "completion", "text", "input_ids")
SPEAKERS = ("user", "assistant", "tool", "tool_call")
MAPPABLE = (*_PARTS_OF_A_ROW, "ignore", "role", "content", *SPEAKERS)

_NOT_TEXT = re.compile(r"\s*(-?\d+(\.\d*)?(e[+-]?\d+)?|true|false|nan|null|\[\]|\{\})?\s*", re.I)


def normalized_key(key: object) -> str:
    return "_".join(str(key).lower().split())


def normalized_fields(record: Mapping[Any, Any]) -> Fields:
    """Normalize a record's keys, and drop the nulls that Parquet gives for absent columns."""
    return {normalized_key(key): value for key, value in record.items() if value is not None}


def has_known_columns(keys: Collection[str]) -> bool:
    """Whether these are the columns of chats, of texts, or of questions with their answers."""
    return any(key in keys for key in (*CHATS, *PLAIN)) or is_a_pair(keys)


def has_lone_column(keys: Collection[str]) -> bool:
    """Whether these are the columns of prompts alone, or of responses alone."""
    return any(key in keys for key in (*LONE_QUESTIONS, *LONE_ANSWERS))


def is_a_pair(keys: Collection[str]) -> bool:
    return any(key in keys for key in QUESTIONS) and any(key in keys for key in ANSWERS)


def is_turns(said: Any) -> bool:
    """Whether a question or an answer is given as one message or several, and not as content."""
    turns = said if isinstance(said, list) else [said]
    keys = (normalized_key(key) for turn in turns if isinstance(turn, dict) for key in turn)
    return any(key in ("role", "from") for key in keys)


def first_filled(fields: Mapping[str, Any], names: Sequence[str]) -> str:
    """The first of these columns that holds something, if any does. In a CSV, all are there."""
    for name in names:
        if name in fields and fields[name] not in ("", [], {}):
            return name
    return ""


def take(fields: Fields, names: Sequence[str]) -> Any:
    """Remove and return the first of these columns that holds something. The rest stay unused."""
    return fields.pop(name) if (name := first_filled(fields, names)) else None


def decoded(value: Any) -> Any:
    """Decode JSON inside a string, which is how LLaMA-Factory and ms-swift keep some lists."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_false(value: Any) -> bool:
    """Whether a flag or a weight is off, even as a CSV spells it."""
    return bool(decoded(value.lower()) == 0 if isinstance(value, str) else value == 0)


def holds_text(value: Any) -> bool:
    """Whether there are words or an image anywhere in a value, and not only numbers and flags."""
    if isinstance(value, dict | list | tuple):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return not _NOT_TEXT.fullmatch(value) if isinstance(value, str) else isinstance(value, bytes)


def named_in(columns: Columns | None) -> list[str]:
    """The file's own columns that a mapping reads."""
    names = (name for ours in _PARTS_OF_A_ROW for name in (columns or {}).get(ours, ()))
    return [key for name in map(normalized_key, names) for key in (name, name.split(".")[0])]


def mapped(record: Mapping[Any, Any], columns: Columns, place: str) -> tuple[Fields, Fields]:
    """Rename a record's columns as `columns` says. Return them, and those that they displace."""
    fields = normalized_fields(record)
    if not columns:
        return fields, {}
    renamed, displaced = {}, set[str]()
    for ours in (name for name in _PARTS_OF_A_ROW if name in columns):
        name, rivals = _PARTS_OF_A_ROW[ours]
        found = [_look_up(record, normalized_key(theirs)) for theirs in columns[ours]]
        if ours in _REQUIRED and all(value is ... for value in found):
            keys = [normalized_key(key) for key in record]
            cause = f"`columns` takes `{ours}` from {listed(columns[ours])}, which the row lacks"
            raise refusal(cause, place, f"It has {listed(keys, most=12) or 'nothing'}.")
        if values := [value for value in found if value is not ... and value is not None]:
            renamed[name] = _joined(values, is_text=ours not in ("images", "tools"))
        displaced |= {name, *rivals}
    gone = {*named_in(columns), *map(normalized_key, columns.get("ignore", ()))}
    rest = {name: value for name, value in fields.items() if name not in gone}
    kept = {name: value for name, value in rest.items() if name not in displaced}
    return kept | renamed, {name: value for name, value in rest.items() if name in displaced}


def _look_up(holder: Any, path: str) -> Any:
    """The value of a column, or with dots, of a field or an item inside it. `...` if absent."""
    holder = decoded(holder)
    items = enumerate(holder) if isinstance(holder, list) else ()
    inside = {
        normalized_key(key): value
        for key, value in (holder.items() if isinstance(holder, dict) else items)
    }
    if path in inside:
        return inside[path]
    first, dot, rest = path.partition(".")
    return _look_up(inside[first], rest) if dot and first in inside else ...


def _joined(values: Sequence[Any], is_text: bool) -> Any:
    """Several columns as one: texts on a line each, and lists end to end."""
    if len(filled := [value for value in values if value != ""]) < 2:
        return (filled or values)[0]
    if is_text and all(isinstance(value, str | int | float) for value in filled):
        return "\n".join(map(str, filled))
    return [item for value in filled for item in as_list(value)]
