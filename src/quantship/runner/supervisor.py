"""Run a step in a child process, under a deadline.

Only a process can be stopped in the middle of a tensor operation, survive being killed for memory,
and be relied on to give its GPU back.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quantship.errors import (
    MEMORY_REMEDY,
    FailedError,
    Problem,
    QuantshipError,
    TransientError,
    redact,
    secret_values,
)
from quantship.progress import Progress
from quantship.steps.common.contract import Job, Outcome
from quantship.steps.common.options import Options
from quantship.system.machine import NO_TELEMETRY
from quantship.system.processes import GRACE_SECONDS, guarded
from quantship.system.text import duration_text

POLL_SECONDS = 0.1
_CHILD_VARIABLES = {**NO_TELEMETRY, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


def supervise(
    uses: str,
    options: Options,
    job: Job,
    variables: Mapping[str, str],
    log: Path,
    timeout: float | None,
    progress: Progress,
) -> Outcome:
    """`progress` is called at every poll, and may raise to stop the step."""
    started = time.monotonic()
    ours, theirs = multiprocessing.Pipe()
    # -P keeps a user's own modules in the working folder from shadowing ours.
    command = [sys.executable, "-P", "-m", "quantship.runner.child", str(theirs.fileno()), log.stem]
    with (
        ours,
        _redacted_into(log) as output,
        guarded(
            command,
            env={**os.environ, **_CHILD_VARIABLES, **variables},
            pass_fds=[theirs.fileno()],
            stdout=output,
            stderr=output,
        ) as child,
    ):
        theirs.close()
        latest = ("starting", 0, 0)
        try:
            ours.send((uses, options, job))
            while timeout is None or time.monotonic() - started < timeout:
                progress(*latest)
                if ours.poll(POLL_SECONDS):
                    message = ours.recv()
                    if isinstance(message, Outcome):
                        child.wait()  # or a server that it leaves would still count as its child
                        return message
                    if isinstance(message, QuantshipError):
                        raise message
                    latest = message
                elif child.poll() is not None and not ours.poll():
                    raise EOFError
        except (EOFError, ConnectionError):
            raise _death(child) from None
    cause = f"timed out after {duration_text(timeout)}, while {latest[0]}"
    raise TransientError(Problem(cause, remedy="Raise this step's `timeout`."))


@contextmanager
def _redacted_into(log: Path) -> Iterator[int]:
    """Gives a pipe. A secret that a library or a user's command prints never reaches the disk."""
    file, secrets = log.open("ab", buffering=0), secret_values()
    reader, writer = os.pipe()

    def copy() -> None:
        with file, os.fdopen(reader, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with suppress(OSError):  # on a full disk the pipe must still be drained
                    file.write(redact(line, secrets).encode())

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield writer
    finally:
        os.close(writer)
        copier.join(GRACE_SECONDS)


def _death(child: subprocess.Popen[bytes]) -> QuantshipError:
    status = child.wait()
    if status == -signal.SIGKILL:
        cause = "the step was killed, perhaps because memory ran out"
        return TransientError(Problem(cause, remedy=MEMORY_REMEDY))
    if status < 0 or status == 128 + signal.SIGTERM:
        name = signal.strsignal(-status if status < 0 else signal.SIGTERM)
        return TransientError(
            Problem(f"the step was ended by a signal ({name})", "", "See its log.")
        )
    return FailedError(Problem(f"the step exited with status {status}", remedy="See its log."))
