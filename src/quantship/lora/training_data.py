"""Find the rows that a model was fine-tuned on, for `init`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantship.lora.trainers.entry import TrainerRecord
from quantship.system.files import absolute_path, read_bytes

_SUFFIXES = ("jsonl", "json", "csv", "parquet", "txt")
_TRAINING_NAMES = ("calibration", "train", "chats", "data")
_HELD_OUT_NAMES = ("heldout", "val_dataset", "validation", "valid", "val", "eval", "dev", "test")
_DEEPEST_RUN = 4  # below where training started, as in saves/MODEL/lora/RUN


@dataclass(frozen=True)
class DataFile:
    path: Path
    columns: Mapping[str, Any] = field(default_factory=dict)  # as the trainer was told to read it


@dataclass(frozen=True)
class TrainingData:
    training: DataFile | None
    held_out: DataFile | None
    system: str | None


def find_data(record: TrainerRecord, run: Sequence[Path], start: Path) -> TrainingData:
    """Find the training rows, the held-out rows and the system prompt that the trainer used.

    Recorded paths are tried from the `run`'s folders, those above them, and `start`.
    """
    nearby = [*run, *run[-1].parents[:2], start]
    anywhere = [*nearby, *run[-1].parents[2:_DEEPEST_RUN]]

    def first(recorded: Sequence[str], usual_names: Sequence[str]) -> DataFile | None:
        last_parts = [re.split(r"[\\/]", name)[-1] for name in recorded]  # from another machine
        if path := _first_file(recorded, anywhere) or _first_file(last_parts, nearby):
            return DataFile(path, record.columns)
        names = [f"{name}.{suffix}" for name in usual_names for suffix in _SUFFIXES]
        return DataFile(path) if (path := _first_file(names, nearby)) else None

    system = record.system
    if system and system.endswith(".txt"):  # ms-swift takes a file too
        file = _first_file([system], anywhere)
        system = read_bytes(file).decode(errors="replace") if file else None
    return TrainingData(
        first(record.training_data, _TRAINING_NAMES),
        first(record.held_out_data, _HELD_OUT_NAMES),
        system,
    )


def _first_file(names: Sequence[str], folders: Sequence[Path]) -> Path | None:
    paths = (f / inner / name for name in names for f in folders for inner in ("", "data"))
    return next(map(absolute_path, filter(os.path.isfile, paths)), None)
