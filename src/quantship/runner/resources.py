"""This machine's GPUs and memory, shared among the steps of every run on it.

A claim is a file lock, which the kernel frees when its holder dies.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from quantship.errors import refusal
from quantship.steps.common.contract import Gpus
from quantship.system.files import is_locked, try_lock
from quantship.system.machine import cache_folder, total_memory, visible_gpus
from quantship.system.text import size_text

POLL_SECONDS = 0.2


def memory_budget() -> int:
    if not (limit := os.environ.get("QUANTSHIP_MEMORY")):
        return total_memory() * 9 // 10
    try:
        return TypeAdapter(ByteSize).validate_python(limit)
    except ValidationError:
        raise refusal(f"`{limit}` is not a size", "QUANTSHIP_MEMORY", "Write 48GiB.") from None


@contextmanager
def reserved(memory: int, gpus: Gpus, waiting: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Gives the step's environment variables. All is taken at once, so none can deadlock."""
    folder = Path(os.environ.get("QUANTSHIP_LOCKS") or cache_folder() / socket.gethostname())
    folder.mkdir(parents=True, exist_ok=True)
    visible = visible_gpus() if gpus.count else {}
    if len(visible) < max(gpus.count, 1 + (-1 if gpus.pinned is None else gpus.pinned)):
        cause = f"the step was planned with more GPUs than the {len(visible)} that are visible here"
        raise refusal(cause, socket.gethostname(), "Check `nvidia-smi`, and `runner.gpus`.")
    while True:
        with ExitStack() as held:
            with FileLock(folder / "admission.lock"):
                devices = _lock_gpus(folder, visible, gpus, held)
                is_admitted = len(devices) == gpus.count and _claim_memory(folder, memory, held)
            if is_admitted:
                chosen = devices and gpus.pinned is None
                yield {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if chosen else {}
                return
        lacking = "a GPU" if len(devices) < gpus.count else f"{size_text(memory)} of memory"
        waiting(f"waiting for {lacking}")
        time.sleep(POLL_SECONDS)


def _lock_gpus(folder: Path, visible: dict[str, str], gpus: Gpus, held: ExitStack) -> list[str]:
    taken: list[str] = []
    for name in list(visible) if gpus.pinned is None else [list(visible)[gpus.pinned]]:
        if len(taken) < gpus.count and held.enter_context(
            try_lock(folder / f"{visible[name]}.lock")
        ):
            taken.append(name)
    return taken


def _claim_memory(folder: Path, needed: int, held: ExitStack) -> bool:
    """A step that is over the budget by itself runs alone, since the estimate errs high."""
    claimed = 0
    for claim in folder.glob("memory-*.lock"):
        if is_locked(claim):
            claimed += int(claim.name.split("-")[1])
        else:
            with suppress(FileNotFoundError):
                claim.unlink()
    if claimed and claimed + needed > memory_budget():
        return False
    held.enter_context(FileLock(folder / f"memory-{needed}-{secrets.token_hex(4)}.lock"))
    return True
