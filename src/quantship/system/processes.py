"""Child processes that cannot outlive their owner."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

GRACE_SECONDS = 10

# Leads the process group and waits on a pipe from the owner. However the owner dies, kill -9
# included, the pipe closes and the guard ends the group.
_GUARD = 'trap "" TERM; read _; kill -TERM 0; sleep 2; kill -KILL 0'


@contextmanager
def process_group() -> Iterator[int]:
    """Give the id of a new process group. All that is started in it is gone afterwards.

    Ctrl-C in a terminal does not reach the group, so the owner decides the order of shutdown.
    """
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD],
        stdin=subprocess.PIPE,
        stdout=quiet,
        stderr=quiet,
        process_group=0,
    ) as guard:
        try:
            yield guard.pid
        finally:
            try:
                empty_group(guard.pid)
            finally:
                os.killpg(guard.pid, signal.SIGKILL)


@contextmanager
def guarded(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command in a `process_group` of its own."""
    process = None
    try:
        with process_group() as group:
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(command, stdin=quiet, process_group=group, **options)
            yield process
    finally:
        if process:
            process.wait()


def empty_group(group: int) -> None:
    """End all that runs in a `process_group`, which can then be used again."""
    end_processes(_followers(group))


def end_tree(process: subprocess.Popen[Any]) -> None:
    """End a child of this process and everything that it started."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            end_processes([root, *root.children(recursive=True)])
    process.wait()


def end_processes(processes: Sequence[psutil.Process]) -> None:
    """Ask first, because `docker run` has to pass the signal on to its container. Then insist."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(ending)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _followers(leader: int) -> list[psutil.Process]:
    """The leader's group and its descendants, some of which may have left the group."""
    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if pid != leader and os.getpgid(pid) == leader:
                member = psutil.Process(pid)
                found |= {member, *member.children(recursive=True)}
    return list(found)
