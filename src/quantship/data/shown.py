"""What a step makes of a row, and that row as the model will see it. Both are for `plan`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from quantship.data.rows import Row


@dataclass(frozen=True)
class RowUse:
    """A step's first row, and how the step reads it."""

    row: Row = field(repr=False)
    # What is scored: its replies, all of it or nothing. Or it is a prompt for a served model.
    use: Literal["replies", "all", "unscored", "prompt"]
    max_length: int | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ShownRow:
    """A row's tokens, decoded. Its text is the user's, so it stays on this machine."""

    place: str
    text: str = field(default="", repr=False)
    scored: tuple[tuple[int, int], ...] = ()  # where in the text each scored part starts and ends
    tokens: int | None = None  # if they can be counted before the run
    truncated: bool = False  # the row goes on after the text
    note: str = ""
