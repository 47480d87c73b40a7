"""`gc`: free what no run needs. It removes only from the store's own working folders."""

import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import refusal
from quantship.storage.history import past_runs, run_folders
from quantship.storage.store import Store

RECENT_SECONDS = 86400  # a run that is still being planned may be using a copy this fresh


@dataclass(frozen=True)
class Freed:
    folders: int
    bytes: int


def collect(store: Store, keep: int, dry_run: bool) -> Freed:
    """Remove the entries and copies that no recent or active run uses.

    `keep` is how many of each spec's newest runs, and of its passed ones, stay cached.
    """
    store.check()
    if not store.exists:
        raise refusal("there is no store here", store.root, "Name it with `--store`.")
    wanted, sizes = _recently_used(store, keep), []
    work = (p for kind in ("entries", "journals", "staging") for p in store.root.glob(f"{kind}/*"))
    for folder in sorted(work):
        key = folder.name.partition(".")[0]
        if re.fullmatch("[0-9a-f]{64}", key) and (key not in wanted or folder.suffix):
            # A run holds a key before it takes the key's lock, so under the lock we see every hold.
            with store.try_claim(key) as claimed:
                if claimed and not any(r.is_active and key in r.keys() for r in run_folders(store)):  # noqa: SIM118
                    sizes.append(_size(folder))
                    if not dry_run:
                        store.discard(key, folder)
    for folder in _stale_copies(store):
        sizes.append(_size(folder))
        if not dry_run:
            shutil.rmtree(folder, ignore_errors=True)
    return Freed(len(sizes), sum(sizes))


def _recently_used(store: Store, keep: int) -> set[str]:
    seen, keys = Counter[tuple[str, str]](), set()
    for folder, record in past_runs(store):
        kinds = [
            (record["name"], kind)
            for kind in ("any", "passed")
            if kind in ("any", record["status"])
        ]
        seen.update(kinds)
        if any(seen[kind] <= keep for kind in kinds):
            keys |= folder.keys()
    return keys


def _stale_copies(store: Store) -> Iterator[Path]:
    if not any(run.is_active for run in run_folders(store)):
        for folder in (*store.mirrors.glob("?" * 16), *store.checkouts.glob("*")):
            if time.time() - folder.stat().st_mtime > RECENT_SECONDS:
                yield folder


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += file.lstat().st_size if file.is_file() else 0
    return total
