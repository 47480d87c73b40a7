"""Run a step in a child process, under a deadline.

Only a process can be stopped in the middle of a tensor operation, survive being killed for memory,
and be relied on to give its GPU back.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from quantship.errors import MEMORY_REMEDY, FailedError, Problem, QuantshipError, TransientError
from quantship.machine import NO_TELEMETRY
from quantship.processes import guarded
from quantship.progress import Progress
from quantship.steps.contract import Job, Outcome
from quantship.steps.values import Options
from quantship.text import duration_text

POLL_SECONDS = 0.1
_CHILD_VARIABLES = {**NO_TELEMETRY, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


def supervise(
    uses: str, options: Options, job: Job, log: Path, timeout: float | None, progress: Progress
) -> Outcome:
    """`progress` is called at every poll, and may raise to stop the step."""
    started = time.monotonic()
    ours, theirs = multiprocessing.Pipe()
    # -P keeps a user's own modules in the working folder from shadowing ours.
    command = [sys.executable, "-P", "-m", "quantship.child", str(theirs.fileno())]
    with (
        ours,
        log.open("ab") as output,
        guarded(
            command,
            env=os.environ | _CHILD_VARIABLES,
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
