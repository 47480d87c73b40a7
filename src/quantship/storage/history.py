"""The folder that each run leaves, and the list of them."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantship.errors import Problem, RefusedError, refusal
from quantship.storage.records import fits
from quantship.storage.store import Store
from quantship.system.files import is_locked, read_json

FORMAT = 1
_FIELDS = {  # those of a record that the commands read
    "name": str,
    "status": lambda status: status in ("passed", "failed", "running"),
    "started": str,
    "seconds": lambda seconds: isinstance(seconds, int | float) and abs(seconds) < 1e12,
    "report": str,
    "steps": (str, {"status": str, "summary": str, "metrics": dict}),
}
_DAMAGED = "This run is left out. Delete its folder, once you no longer need its report."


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

    @property
    def is_over(self) -> bool:
        """Whether it began and then ended. One that has written nothing may be about to begin."""
        return (self.record.exists() or bool(self.keys())) and not self.is_active

    def hold(self, used: Path) -> None:
        """Tell `gc` of an entry that this run uses, by any path within it."""
        entries = (self.path.parent.parent / "entries").resolve()
        if used.resolve().is_relative_to(entries):
            (self.path / "keys" / used.resolve().relative_to(entries).parts[0]).touch()

    def holds(self, key: str) -> bool:
        return (self.path / "keys" / key).exists()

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
    return read_runs(store)[0]


def read_runs(store: Store) -> tuple[list[tuple[RunFolder, dict[str, Any]]], list[Problem]]:
    """Return the past runs, and a problem for each record that was left out as damaged."""
    found, problems = [], list[Problem]()
    for folder in sorted(run_folders(store), key=lambda folder: folder.path):
        if not folder.record.exists():  # it is starting, or was killed as it started
            continue
        try:
            record = _read_record(folder)
        except RefusedError as error:
            problems += error.problems
        else:
            found.append((folder, record))
    return sorted(found, key=lambda run: run[1]["started"], reverse=True), problems


def _read_record(folder: RunFolder) -> dict[str, Any]:
    is_active = folder.is_active  # asked first, or a run that just ended would look killed
    try:
        record = read_json(folder.record)
    except RefusedError as error:
        raise RefusedError(replace(error.problems[0], remedy=_DAMAGED)) from None
    if isinstance(found := record.get("format"), int) and found > FORMAT:
        cause = f"it has format {found}, and this quantship reads format {FORMAT}"
        raise refusal(cause, folder.record, "Upgrade quantship.")
    for field, shape in _FIELDS.items():
        if not fits(record.get(field), shape):
            raise refusal(f"its `{field}` is missing or damaged", folder.record, _DAMAGED)
    if record["status"] == "running" and not is_active:
        record["status"] = "killed"
    return record
