"""Local copies of remote adapters and data files. Only what changed is fetched again."""

import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from quantship.files import read_json, write_json
from quantship.remote.urls import file_system, remote_errors

NEWEST_CHECKPOINTS = 3  # enough to step back past those that are still being uploaded
_STAMPS = ("size", "ETag", "etag", "blob_id", "generation", "mtime", "LastModified")
_CHECKPOINT = re.compile(r"((?:.*/)?)checkpoint-(\d+)/")
_FOR_TRAINING_ONLY = re.compile(
    r"(^|/)(optimizer|scheduler|scaler|rng_state|global_step\d+/|events\.out\.|\.)"
)


@contextmanager
def mirror_folder(mirrors: Path, identity: str) -> Iterator[Path]:
    folder = mirrors / hashlib.sha256(identity.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()  # `gc` goes by when it was last used
    with FileLock(folder / ".lock"):
        yield folder


def mirror(url: str, mirrors: Path) -> Path:
    system, path = file_system(url)
    with remote_errors(url):
        top = system.info(path)
        found = {path: top} if top["type"] == "file" else system.find(path, detail=True)
    root = top["name"].rstrip("/")
    title = PurePosixPath(root).name.lstrip(".") or "files"
    wanted = _wanted({info["name"].removeprefix(root).lstrip("/"): info for info in found.values()})
    with mirror_folder(mirrors, url) as folder:
        copy, record = folder / title, folder / ".stamps.json"
        stamps = read_json(record) if record.exists() else {}
        _remove_others(copy, wanted)
        for name, info in wanted.items():
            stamp = [str(info[key]) for key in _STAMPS if info.get(key) is not None]
            if len(stamp) < 2 or stamps.get(name) != stamp or not (copy / name).exists():
                with remote_errors(url):
                    system.get_file(info["name"], str(partial := folder / ".partial"))
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                partial.replace(copy / name)
                write_json(record, stamps := stamps | {name: stamp})
    return copy


def _wanted(files: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's folder is mostly old checkpoints and optimizer state. `..` counts as hidden."""
    steps = {(found[1], int(found[2])) for name in files if (found := _CHECKPOINT.match(name))}

    def is_old(name: str) -> bool:
        found = _CHECKPOINT.match(name)
        newer = [step for run, step in steps if found and run == found[1] and step > int(found[2])]
        return len(newer) >= NEWEST_CHECKPOINTS

    return {
        name: info
        for name, info in files.items()
        if info["type"] == "file"
        and not (info["name"].endswith("/") or _FOR_TRAINING_ONLY.search(name) or is_old(name))
    }


def _remove_others(copy: Path, wanted: Mapping[str, Any]) -> None:
    kept = {place for name in wanted for place in (copy / name, *(copy / name).parents)}
    for path in sorted(set(copy.rglob("*")) - kept, reverse=True):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
