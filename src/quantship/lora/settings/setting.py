"""One thing that training changed besides the weights."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from quantship.errors import Problem
from quantship.system.files import write_bytes, write_json
from quantship.system.text import shortened, value_text

Part = Literal["config", "tokenizer", "generation", "processor"]
Save = Callable[[str, object], Path]  # `save_in` with its folder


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


def save_in(folder: Path, name: str, content: object) -> Path:
    """Write an edited side file from its text or its JSON, and return where it is."""
    file = Path(tempfile.mkdtemp(dir=folder), name)
    if isinstance(content, str):
        write_bytes(file, content.encode(errors="backslashreplace"))
    else:
        write_json(file, content)
    return file
