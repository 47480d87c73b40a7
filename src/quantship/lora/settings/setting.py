"""One thing that training changed besides the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from quantship.errors import Problem
from quantship.system.text import shortened, value_text

Part = Literal["config", "tokenizer", "generation", "processor"]
# Writes a new side file from its name and its text or JSON, and returns where it is.
Save = Callable[[str, object], Path]


@dataclass(frozen=True)
class Setting:
    """It is applied to a `part` of the checkpoint, refused for a `problem`, or else passed over."""

    name: str  # as `ignore` takes it
    value: Any  # JSON
    file: Path | None
    part: Part | None = None
    problem: Problem | None = None
    remark: str = ""  # shown in place of the value
    is_doubtful: bool = False  # passed over, though it had some effect on training

    def __str__(self) -> str:
        value = self.remark or shortened(value_text(self.value), 100)
        named = f"{self.name} ({value})" if value else self.name
        return f"{named} in {self.file.name}" if self.file else named
