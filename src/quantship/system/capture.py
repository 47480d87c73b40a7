"""Run a command to its end, passing its output on and keeping only the end of it."""

import os
import selectors
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from quantship.errors import redact, secret_values
from quantship.system.processes import end_processes, guarded

MAX_LINE_BYTES = 2**20  # also the most that a pipe can hold
MAX_PRINTED_CHARACTERS = 16 * 2**20
TAIL_LINES, TAIL_WIDTH = 20, 300
POLL_SECONDS = 0.05
LONG_LINE = "[a line of over 1 MiB]"


@dataclass(frozen=True)
class Finished:
    status: int  # negative for a signal
    last_line: str  # of standard output, not counting blank ones
    tail: str  # of both streams, with secrets hidden


@dataclass
class _Output:
    """Prints whole lines, so that no secret is split where the log could not hide it."""

    tail: deque[str] = field(default_factory=lambda: deque(maxlen=TAIL_LINES))
    last_lines: dict[int, str] = field(default_factory=dict)
    pending: dict[int, bytes] = field(default_factory=dict)
    printed: int = 0

    def add(self, stream: int, chunk: bytes) -> None:
        *whole, rest = (self.pending.get(stream, b"") + chunk).split(b"\n")
        self.pending[stream] = rest[: MAX_LINE_BYTES + 1]
        lines = [LONG_LINE if len(x) > MAX_LINE_BYTES else _decoded(x) for x in whole]
        if lines := [line for line in lines if line]:
            self.tail += lines
            self.last_lines[stream] = lines[-1]
            self._print("\n".join(lines))

    def _print(self, text: str) -> None:
        if self.printed <= MAX_PRINTED_CHARACTERS:
            self.printed += len(text)
            cut = ["[the middle is left out]"] if self.printed > MAX_PRINTED_CHARACTERS else []
            print(text, *cut, sep="\n", flush=True)


def _decoded(line: bytes) -> str:
    """The line as a terminal would leave it: a progress bar shows only its last state."""
    return line.decode("utf-8-sig", "replace").rstrip().rpartition("\r")[2]


def run_captured(
    arguments: Sequence[str], folder: Path, variables: Mapping[str, str], mark: str
) -> Finished:
    """Run a command, and then end whatever it left running.

    `mark` names a variable whose value no other process has. It finds those that left the group.
    """
    output, pipe = _Output(), subprocess.PIPE
    try:
        with guarded(arguments, cwd=folder, env=variables, stdout=pipe, stderr=pipe) as process:
            stdout = _read_until_exit(process, output)
    finally:
        end_processes(_marked(mark, variables[mark]))
    if output.printed > MAX_PRINTED_CHARACTERS:
        print(*output.tail, sep="\n", flush=True)
    secrets = secret_values()
    tail = "\n".join(redact(line, secrets)[:TAIL_WIDTH] for line in output.tail)
    return Finished(process.returncode, output.last_lines.get(stdout, ""), tail)


def _read_until_exit(process: subprocess.Popen[bytes], output: _Output) -> int:
    """Read both pipes, which a background child may hold open for ever. Return stdout's number."""
    assert process.stdout
    assert process.stderr
    with process.stdout, process.stderr, selectors.DefaultSelector() as selector:
        streams = [process.stdout.fileno(), process.stderr.fileno()]
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ)
        has_exited = False
        while not has_exited:
            has_exited = process.poll() is not None  # then one more read takes all that it wrote
            for key, _ in selector.select(0 if has_exited else POLL_SECONDS):
                if chunk := os.read(key.fd, MAX_LINE_BYTES):
                    output.add(key.fd, chunk)
                else:
                    selector.unregister(key.fd)
    for stream in streams:
        output.add(stream, b"\n")
    return streams[0]


def _marked(name: str, value: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(name) == value:
                found.append(process)
    return found
