"""A hub data set's first rows, streamed through `datasets` into a JSON Lines file."""

import importlib.util
import itertools
import json
from pathlib import Path
from typing import Any

from quantship.errors import refusal
from quantship.remote.mirrors import mirror_folder
from quantship.remote.urls import remote_errors

MOST_ROWS = 10_000


def mirror_dataset(name: str, subset: str | None, split: str, mirrors: Path) -> Path:
    if not importlib.util.find_spec("datasets"):
        cause = "there is no such file, and a hub data set needs the `datasets` package"
        raise refusal(cause, name, "Check the path, or install `quantship[datasets]`.")
    import huggingface_hub

    repo, _, revision = name.partition("@")
    with remote_errors(name):
        commit = huggingface_hub.dataset_info(repo, revision=revision or None).sha
    with mirror_folder(mirrors, f"{repo} {commit} {subset} {split}") as folder:
        file = folder / f"{repo.rpartition('/')[2]}.jsonl"
        if not file.exists():
            try:
                with remote_errors(name, passing=(ValueError,)):
                    _write(repo, subset, split, commit, folder / ".partial")
            except ValueError as error:
                cause = f"it does not load: {' '.join(str(error).split())[:300]}"
                raise refusal(cause, name, "Set `split` or `subset` beside `data`.") from None
            (folder / ".partial").replace(file)
    return file


def _write(repo: str, subset: str | None, split: str, commit: str | None, file: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # a second service, which a mirror would not cover
    numbers = itertools.count()

    def as_json(value: Any) -> str:
        if not hasattr(value, "getpixel"):
            return str(value)
        name = f"image-{next(numbers)}.png"
        value.convert("RGB").save(file.with_name(name))
        return name

    rows = datasets.load_dataset(repo, subset, split=split, revision=commit, streaming=True)
    with file.open("w", encoding="utf-8") as stream:
        for row in itertools.islice(rows, MOST_ROWS):
            stream.write(json.dumps(row, default=as_json) + "\n")
