"""The data and the system prompt that a trainer used, as far as its folder tells."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import RefusedError
from quantship.files import read_json
from quantship.lora.discovery import run_folders
from quantship.lora.training import Record, read_record

_SUFFIXES = ("jsonl", "json", "csv", "parquet", "txt")
_TRAINING_KEYS = ("dataset", "custom_train_dataset_path", "train_file")
_HELD_OUT_KEYS = ("val_dataset", "eval_dataset", "custom_val_dataset_path", "validation_file")
_TRAINING_NAMES = ("calibration", "train", "chats", "data")
_HELD_OUT_NAMES = ("heldout", "val_dataset", "validation", "valid", "val", "eval", "dev", "test")


@dataclass(frozen=True)
class TrainingData:
    training: Path | None
    held_out: Path | None
    system: str | None


def find_data(adapter: Path, start: Path) -> TrainingData:
    """Recorded paths are tried from `start`, and from the run's folder and those above it."""
    record, run = read_record(adapter), list(run_folders(adapter))
    folders = [*run, *run[-1].parents[:2], start]

    def first(keys: tuple[str, ...], usual_names: tuple[str, ...]) -> Path | None:
        names = [name for key in keys for name in _recorded(record, key, folders)]
        names += [re.split(r"[\\/]", name)[-1] for name in names]  # it trained on another machine
        names += [f"{name}.{suffix}" for name in usual_names for suffix in _SUFFIXES]
        paths = (f / inner / name for name in names for f in folders for inner in ("", "data"))
        return next(filter(os.path.isfile, paths), None)

    system = record.arguments.get("system") or record.arguments.get("default_system")
    if isinstance(system, str) and system.endswith(".txt"):  # ms-swift takes a file too
        file = next(filter(os.path.isfile, (folder / system for folder in folders)), None)
        system = file.read_text(encoding="utf-8") if file else None
    return TrainingData(
        first(_TRAINING_KEYS, _TRAINING_NAMES),
        first(_HELD_OUT_KEYS, _HELD_OUT_NAMES),
        system if isinstance(system, str) else None,
    )


def _recorded(record: Record, key: str, folders: list[Path]) -> Iterator[str]:
    value = record.arguments.get(key) or []
    for entry in value.split(",") if isinstance(value, str) else value:
        yield (name := re.sub(r"#\d+$", "", str(entry).strip()))  # ms-swift's count of rows
        for folder in folders:  # LLaMA-Factory's names stand for files
            index = folder / str(record.arguments.get("dataset_dir", "data")) / "dataset_info.json"
            with suppress(RefusedError, KeyError, TypeError):
                yield str(index.with_name(read_json(index)[name]["file_name"]))
