"""The sequential walk through the blocks, which every calibrated method shares.

`fast` follows one stream of activations, through the quantized weights. `best` also follows the
exact one, and aims each layer at undoing the error so far, the residual stream's included.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.batches import Batch, TokenRow, longest_first
from quantship.model.hardware import fast_float32_products, hardware_for
from quantship.model.streamed import BlockCall, StreamedModel
from quantship.model.workspace import Activation, Workspace
from quantship.progress import Progress
from quantship.quantization.block import BlockSolver
from quantship.quantization.export import Exported, PackedBlock, export
from quantship.quantization.journal import Journal, Journals
from quantship.quantization.memory import CPU_STACK_BYTES, footprint
from quantship.quantization.ops import ops_for
from quantship.quantization.overflow import SAFE_PEAK, Float16OverflowError, watching_peak
from quantship.quantization.solver import Solver
from quantship.quantization.stream import Stream


@dataclass(frozen=True)
class Calibrator:
    """One worker's model and solver, sized for its device."""

    model: StreamedModel
    planned: ModelInfo
    solver: Solver
    journals: Journals
    stack_size: int  # the most experts to solve at once
    fishers: Mapping[str, torch.Tensor] = field(default_factory=dict)  # see guidance.py

    @classmethod
    def on(
        cls,
        device: torch.device,
        source: DenseModel,
        planned: ModelInfo,
        solver: Solver,
        journals: Journals,
        scratch: Path,
        halvings: int = 0,
    ) -> Calibrator:
        """Choose the number type, the kernels and the sizes that suit a device."""
        hardware, team = hardware_for(device), solver.team
        dtype = hardware.compute_dtype(solver.grid.dtype)
        needs = footprint(source.info, 1 + solver.corrects, dtype.itemsize)
        room = CPU_STACK_BYTES if device.type == "cpu" else hardware.free_memory() * 2 // 5
        stack_size = min(team.exchange(needs.stack_size(room >> halvings)))
        workspace = Workspace(device, scratch, needs.working(stack_size), halvings, team.size)
        solver = replace(solver, ops=ops_for(device, dtype))
        return cls(StreamedModel(source, workspace, dtype), planned, solver, journals, stack_size)

    def quantize(
        self, rows: Sequence[TokenRow], folder: Path, progress: Progress, walk: str = "blocks"
    ) -> Exported:
        """Solve every block on these rows. The leader writes the checkpoint to `folder`."""
        journal, model, team = Journal(self.journals, walk), self.model, self.solver.team
        blocks, done, activity = self.blocks(rows, journal), Exported(), f"quantizing {walk}"
        try:
            if team.leads:
                done = export(model.weights, blocks, self.planned, folder, progress, activity)
            else:
                deque(blocks, maxlen=0)
        finally:
            journal.wait()
        metrics = {
            "compute_dtype": str(model.dtype).removeprefix("torch."),
            "blocks_resumed": journal.resumed,
            "spilled_to_disk": any(team.exchange(model.workspace.spilled)),
        }
        notes = dict.fromkeys([journal.note, *team.exchange(self.solver.ops.warning)])
        return replace(done, metrics=metrics, notes=list(filter(None, notes)))

    def batches(self, rows: Sequence[TokenRow]) -> list[Batch]:
        """This worker's batches. Rows are dealt out by length, so that all get as many tokens."""
        team = self.solver.team
        mine = longest_first(rows)[team.rank :: team.size]
        batches = self.model.batches([rows[number] for number in mine])
        return [replace(batch, numbers=tuple(mine[n] for n in batch.numbers)) for batch in batches]

    def blocks(self, rows: Sequence[TokenRow], journal: Journal) -> Iterator[PackedBlock]:
        """Every block in order, from the journal as far as it goes."""
        model = self.model
        yield from journal.finished_blocks()
        if journal.resumed == model.depth:
            return
        batches = self.batches(rows)
        embedded, calls = model.embed(batches)
        hidden = [
            journal.activations(stream, batches, model.workspace, model.dtype)
            if journal.resumed
            else list(embedded)
            for stream in range(1 + self.solver.corrects)
        ]
        del embedded
        width = text_config(self.planned.config)["hidden_size"] * model.dtype.itemsize
        size = len(hidden) * sum(len(row.ids) for row in rows) * width
        for index in range(journal.resumed, model.depth):
            journal.add_block(index, block := self._solve(index, hidden, calls[index], batches))
            if index + 1 < model.depth:
                journal.snapshot_if_due(index + 1, hidden, batches, size)
            else:
                journal.snapshot(index + 1, [], [])
            yield block

    def _solve(
        self,
        index: int,
        hidden: Sequence[list[Activation]],
        calls: Sequence[BlockCall],
        batches: Sequence[Batch],
    ) -> PackedBlock:
        model, solver, weights = self.model, self.solver, self.model.block_weights(index)
        streams = [
            Stream(model.block(index, weights), inputs, calls, model.workspace, is_exact=number > 0)
            for number, inputs in enumerate(hidden)
        ]
        settings = (solver, self.planned.packed, self.stack_size, self.fishers)
        with (
            watching_peak(streams[0].block, solver.grid.dtype) as peak,
            fast_float32_products(),  # the damping is far coarser than their rounding
        ):
            solved = BlockSolver(model, index, weights, streams, batches, *settings).solve()
        if (largest := max(solver.team.exchange(peak()))) > SAFE_PEAK:
            raise Float16OverflowError(largest)
        if not solver.team.leads:
            return PackedBlock({}, {}, {})
        return solved.pack(self.planned, model.workspace.hardware)
