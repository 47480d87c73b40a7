"""Find the rows that an adapter was trained on, for `init`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from quantship.lora.adapter import read_record
from quantship.lora.folders import run_folders

_SUFFIXES = ("jsonl", "json", "csv", "parquet", "txt")
_TRAINING_NAMES = ("calibration", "train", "chats", "data")
_HELD_OUT_NAMES = ("heldout", "val_dataset", "validation", "valid", "val", "eval", "dev", "test")


@dataclass(frozen=True)
class TrainingData:
    training: Path | None
    held_out: Path | None
    system: str | None


def find_data(adapter: Path, start: Path) -> TrainingData:
    """Find the training rows, the held-out rows and the system prompt that the trainer used.

    Recorded paths are tried from the run's folder, those above it, and `start`.
    """
    record, run = read_record(adapter), list(run_folders(adapter))
    folders = [*run, *run[-1].parents[:2], start]

    def first(recorded: tuple[str, ...], usual_names: tuple[str, ...]) -> Path | None:
        names = list(recorded)
        names += [re.split(r"[\\/]", name)[-1] for name in names]  # it trained on another machine
        names += [f"{name}.{suffix}" for name in usual_names for suffix in _SUFFIXES]
        paths = (f / inner / name for name in names for f in folders for inner in ("", "data"))
        return next(filter(os.path.isfile, paths), None)

    system = record.system
    if system and system.endswith(".txt"):  # ms-swift takes a file too
        file = next(filter(os.path.isfile, (folder / system for folder in folders)), None)
        system = file.read_text(encoding="utf-8") if file else None
    return TrainingData(
        first(record.training_data, _TRAINING_NAMES),
        first(record.held_out_data, _HELD_OUT_NAMES),
        system,
    )
