"""What must be said of a sample's rows: each thing in them that the model is not given."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantship.checkpoint.description import ModelInfo
from quantship.data.columns import REJECTED, holds_text
from quantship.data.parts import REASONING
from quantship.data.rows import Row, Sample
from quantship.data.template_text import chat_template
from quantship.model.kinds import task_of
from quantship.system.text import listed

# A result's id and name only repeat its call's, and a template may do without them.
_NOT_LOST = {"role", "content", "tool_call_id", "weight"}
_NAME = re.compile(r"[\w.:\[\]-]{1,40}")  # anything else may be prose, which no note holds


def sample_notes(sample: Sample, model: ModelInfo) -> list[str]:
    """The notes on a file's rows, for `plan` and for the step's result."""
    notes = [*sample.notes, *unused_notes(sample.rows, model)]
    return notes + list(_training_notes(sample.rows)) if task_of(model) == "generate" else notes


def unused_notes(rows: Sequence[Row], model: ModelInfo) -> Iterator[str]:
    """Yield a note for the columns that we do not use, and one for what the template does not."""
    if unused := list(dict.fromkeys(name for row in rows for name in row.unused)):
        why = "Only the chosen answers count."
        if any(not name.startswith(("rejected", *REJECTED)) for name in unused):
            why = "`columns` can map them, as in `{prompt: [a, b]}`, or `ignore` them."
        where = _first_place(row for row in rows if row.unused)
        yield f"These columns hold text and are not used: {_named(unused)} ({where}). {why}"
    if not (template := chat_template(model)):
        return
    words = set(re.findall(r"\w+", template))
    words |= set(REASONING) if words.intersection(REASONING) else set()
    dropped = [(row, key) for row in rows for key in _keys_with_text(row) if key not in words]
    if dropped:
        names, where = dict.fromkeys(key for _, key in dropped), _first_place(r for r, _ in dropped)
        yield (
            f"The chat template does not read {_named(list(names))}, so the model never sees that "
            f"text ({where}). Check that it is the template of the training run."
        )


def _keys_with_text(row: Row) -> Iterator[str]:
    yield from ["tools"] if row.tools else []
    for message in row.messages:
        for key, value in message.items():
            is_repeated = key == "name" and message["role"] == "tool"
            if key not in _NOT_LOST and not is_repeated and holds_text(value):
                yield key


def _training_notes(rows: Sequence[Row]) -> Iterator[str]:
    if bad := [row for row in rows if row.is_bad]:
        yield (
            f"A label marks the answer as bad in {len(bad)} of {len(rows)} rows "
            f"({_first_place(iter(bad))}). Such an answer is no reply to score or to expect."
        )
    if partly := [row for row in rows if row.is_partly_trained]:
        yield (
            f"Training left out part of a reply or of a text in {len(partly)} of {len(rows)} rows "
            f"({_first_place(iter(partly))}). Here all of it counts."
        )


def _named(names: Sequence[str]) -> str:
    return listed((f"`{name}`" if _NAME.fullmatch(name) else "another" for name in names), most=12)


def _first_place(rows: Iterator[Row]) -> str:
    """The first row's place, without its folder, since notes are published."""
    return f"first in {Path(next(rows).place).name}"
