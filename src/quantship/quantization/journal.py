"""Finished blocks and the activations after the last of them, so that a killed run can go on."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from quantship.model.batches import Batch
from quantship.model.workspace import Activation, Workspace
from quantship.quantization.solved import FinishedBlock
from quantship.system.files import read_json, write_json


@dataclass(frozen=True)
class Position:
    blocks: int = 0
    halvings: int = 0  # of the batches, after memory ran out


class Journal:
    """Files are written in the background, and count only once position.json names them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        folder.mkdir(parents=True, exist_ok=True)

    def position(self) -> Position:
        self.wait()
        file = self._folder / "position.json"
        return Position(**read_json(file)) if file.exists() else Position()

    def finished_blocks(self) -> Iterator[FinishedBlock]:
        for index in range(self.position().blocks):
            yield FinishedBlock(**torch.load(self._folder / f"block-{index}", weights_only=True))

    def activations(
        self, stream: int, batches: Sequence[Batch], workspace: Workspace
    ) -> list[Activation]:
        """Saved batches are taken apart into rows, since they may since have been halved."""
        files = (self._folder / f"after-{self.position().blocks}").glob(f"{stream}-*")
        rows = (row for file in sorted(files) for row in torch.load(file, weights_only=True))
        return [workspace.keep(torch.stack([next(rows) for _ in batch.rows])) for batch in batches]

    def record(
        self, block: FinishedBlock, streams: Sequence[Sequence[Activation]], position: Position
    ) -> None:
        self.wait()
        self._pending = self._writer.submit(
            self._write, block, [list(s) for s in streams], position
        )

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(
        self, block: FinishedBlock, streams: list[list[Activation]], position: Position
    ) -> None:
        folder = self._folder / f"after-{position.blocks}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        _save(vars(block), self._folder / f"block-{position.blocks - 1}")
        for stream, hidden in enumerate(streams):
            for number, kept in enumerate(hidden):
                _save(kept.fetch().read(), folder / f"{stream}-{number:08}")
            hidden.clear()
        write_json(self._folder / "position.json", vars(position))
        shutil.rmtree(self._folder / f"after-{position.blocks - 1}", ignore_errors=True)


def _save(value: object, path: Path) -> None:
    with path.open("wb") as file:  # so that a full disk is an OSError
        torch.save(value, file)
