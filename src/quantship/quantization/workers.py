"""Processes that share one quantization, through torch.distributed."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from quantship.errors import MEMORY_REMEDY, Problem, TransientError
from quantship.model.device import choose_device
from quantship.progress import Progress, silent

T = TypeVar("T")

PATIENCE = timedelta(days=1)  # the step's own deadline, and not a collective's, ends a slow run


@dataclass(frozen=True)
class Team:
    """This process's place among the workers. All must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This worker's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, tensor: torch.Tensor) -> None:
        """Sum in place. The backend's order is fixed by the number of workers."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The leader's tensor, for a choice on which unlike devices might differ."""
        if self.size > 1:
            dist.broadcast(tensor := tensor.contiguous(), 0)
        return tensor

    def gather(self, part: torch.Tensor, axis: int, count: int) -> torch.Tensor:
        """Join the workers' shares of `count` items along an axis."""
        if self.size == 1:
            return part
        part = part.movedim(axis, 0)
        padded = part.new_zeros(-(-count // self.size), *part.shape[1:])
        padded[: len(part)] = part
        dist.all_gather(parts := [torch.empty_like(padded) for _ in range(self.size)], padded)
        shares = (Team(rank, self.size).share(count) for rank in range(self.size))
        joined = torch.cat([p[: s.stop - s.start] for p, s in zip(parts, shares, strict=True)])
        return joined.movedim(0, axis)

    def exchange(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


Work = Callable[[Team, torch.device, Progress], T]


def run_on_workers(
    work: Work[T], devices: Sequence[torch.device], scratch: Path, progress: Progress
) -> T:
    """Do `work` on each device, and give the leader's result. A single device needs no process.

    This process only watches. A worker could not do that: one whose peer has died may wait in NCCL
    for ever.
    """
    if len(devices) == 1:
        return work(Team(), devices[0], progress)
    context, meeting = multiprocessing.get_context("spawn"), Path(tempfile.mkdtemp(dir=scratch))
    threads = max(1, torch.get_num_threads() // len(devices))
    workers: dict[Connection, BaseProcess] = {}
    try:
        for rank, device in enumerate(devices):
            ours, theirs = context.Pipe()
            place = (Team(rank, len(devices)), device, threads, meeting / "rendezvous", theirs)
            workers[ours] = context.Process(target=_serve, args=place, name=f"worker {rank}")
            workers[ours].start()
            theirs.close()
        return cast(T, _watch(work, workers, progress))
    finally:
        for process in workers.values():
            if process.pid:
                process.kill()
                process.join()


def _watch(work: Work[T], workers: dict[Connection, BaseProcess], progress: Progress) -> Any:
    try:
        for connection in workers:
            connection.send(work)
        while True:
            for connection in cast(list[Connection], wait(list(workers))):
                kind, value = connection.recv()
                if kind == "progress":
                    progress(*value)
                elif kind == "result":
                    return value
                else:
                    _raise_any_death(workers)  # it would be the cause of this error
                    raise value
    except (EOFError, ConnectionError):
        _raise_any_death(workers)
        raise


def _raise_any_death(workers: dict[Connection, BaseProcess]) -> None:
    ended = wait([process.sentinel for process in workers.values()], timeout=0.5)
    for process in (process for process in workers.values() if process.sentinel in ended):
        process.join()
        status = process.exitcode or 0
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        remedy = MEMORY_REMEDY if status == -signal.SIGKILL else "See the step's log."
        raise TransientError(Problem(f"{process.name} of {len(workers)} died ({how})", "", remedy))


def _serve(
    team: Team, device: torch.device, threads: int, rendezvous: Path, watcher: Connection
) -> None:
    """A worker's life. It stays until it is killed, so that its peers never see it fail."""
    work = watcher.recv()

    def progress(activity: str, done: int = 0, total: int = 0, /) -> None:
        watcher.send(("progress", (activity, done, total)))

    try:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        torch.set_num_threads(threads)
        choose_device(str(device))
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=f"file://{rendezvous}",
            rank=team.rank,
            world_size=team.size,
            timeout=PATIENCE,
        )
        result = work(team, device, progress if team.leads else silent)
        if team.leads:
            watcher.send(("result", result))
    except Exception as error:
        error.add_note(f"In worker {team.rank}:\n{traceback.format_exc()}")
        watcher.send(("error", _portable(error)))
    watcher.poll(None)


def _portable(error: Exception) -> Exception:
    """The error itself, if it can be sent to another process."""
    try:
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    except Exception:
        return RuntimeError("".join(traceback.format_exception(error)))
