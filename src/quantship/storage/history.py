"""The folder that each run leaves, and the list of them."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantship.errors import RefusedError
from quantship.storage.store import Store
from quantship.system.files import is_locked, read_json

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    def log(self, step: str) -> Path:
        return self.path / "logs" / f"{step}.log"

    def active(self) -> FileLock:
        return FileLock(self.path / "active.lock")

    @property
    def is_active(self) -> bool:
        return is_locked(self.path / "active.lock")

    def hold(self, used: Path) -> None:
        """Tell `gc` of an entry that this run uses, by any path within it."""
        entries = (self.path.parent.parent / "entries").resolve()
        if used.resolve().is_relative_to(entries):
            (self.path / "keys" / used.resolve().relative_to(entries).parts[0]).touch()

    def keys(self) -> set[str]:
        return {file.name for file in self.path.glob("keys/*")}


def new_run(store: Store, name: str) -> RunFolder:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    path = store.root / "runs" / f"{stamp}-{name}-{secrets.token_hex(3)}"
    for inner in ("logs", "keys"):
        (path / inner).mkdir(parents=True)
    return RunFolder(path)


def run_folders(store: Store) -> Iterator[RunFolder]:
    return map(RunFolder, store.root.glob("runs/*/"))


def past_runs(store: Store) -> list[tuple[RunFolder, dict[str, Any]]]:
    """List runs and their records, newest first. One that never ended is `running` or `killed`."""
    found = []
    for folder in run_folders(store):
        with suppress(RefusedError):
            is_active = folder.is_active  # asked first, or a run that just ended would look killed
            record = read_json(folder.record)
            if record.get("status") == "running" and not is_active:
                record["status"] = "killed"
            found.append((folder, record))
    return sorted(found, key=lambda run: run[1].get("started", ""), reverse=True)
