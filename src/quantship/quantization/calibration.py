"""The sequential walk through the blocks, which every calibrated method shares.

`fast` follows one stream of activations, through the quantized weights. `best` also follows the
exact one, and aims each layer at undoing the error so far, the residual stream's included. The
quantized stream's inputs and KV cache are rounded as a server rounds them. `rtn` comes this way
only for static scales, and sums no Hessians.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.batches import Batch, TokenRow, longest_first
from quantship.model.hardware import fast_float32_products, hardware_for
from quantship.model.layout import attention_modules, cache_readers
from quantship.model.replay import Replay, State
from quantship.model.rounding import intercept_cache
from quantship.model.sizes import table_shape
from quantship.model.skeleton import explained
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress
from quantship.quantization.block import BlockSolver
from quantship.quantization.export import Exported, PackedBlock, export
from quantship.quantization.folds import Fold, wanted_folds
from quantship.quantization.journal import Journal, Journals
from quantship.quantization.layers import LayerSolver
from quantship.quantization.memory import CPU_STACK_BYTES, footprint
from quantship.quantization.observers import CacheObserver
from quantship.quantization.ops import ops_for
from quantship.quantization.overflow import SAFE_PEAK, Float16OverflowError, watching_peak
from quantship.quantization.proof import DATA_FREE_REMEDY, prove_replay
from quantship.quantization.rescaling import is_rescaled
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
    folds: Mapping[str, Fold] = field(default_factory=dict)  # from `proved`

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
        needs = footprint(source.info, 1 + solver.corrects, dtype.itemsize, solver.method != "rtn")
        room = CPU_STACK_BYTES if device.type == "cpu" else hardware.free_memory() * 2 // 5
        stack_size = min(team.exchange(needs.stack_size(room >> halvings)))
        workspace = Workspace(device, scratch, needs.working(stack_size), halvings, team.size)
        solver = replace(solver, ops=ops_for(device, dtype))
        return cls(StreamedModel(source, workspace, dtype), planned, solver, journals, stack_size)

    def proved(self, rows: Sequence[TokenRow], progress: Progress) -> Calibrator:
        """Check the model's structure on a row, and find where scalings may be folded."""
        method, packed, source = self.solver.method, self.planned.packed, self.model.weights.info
        rescaled = [name for name, each in packed.items() if is_rescaled(method, each.scheme)]
        smoothed = {name for name in rescaled if packed[name].scheme.inputs}
        with explained(source, "to replay it", DATA_FREE_REMEDY):
            folds = prove_replay(self.model, rows, packed if rescaled else {}, progress, smoothed)
        return replace(self, folds=wanted_folds(folds, source, self.planned, method))

    def quantize(
        self, rows: Sequence[TokenRow], folder: Path, progress: Progress, walk: str = "blocks"
    ) -> Exported:
        """Solve every block on these rows. The leader writes the checkpoint to `folder`."""
        model, team, journals = self.model, self.solver.team, self.journals
        if model.structure.stateful:  # such states are journalled by batch, and not by row
            batches = team.exchange([batch.numbers for batch in self.batches(rows)])
            journals = replace(journals, batches=hashlib.sha256(repr(batches).encode()).hexdigest())
        journal = Journal(journals, walk)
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
        replays, embedded = model.embed(batches)
        states = [
            journal.states(stream, batches, model) if journal.resumed else list(embedded)
            for stream in range(1 + self.solver.corrects)
        ]
        del embedded
        width = table_shape(model.weights.info, model.structure)[1] * model.dtype.itemsize
        size = len(states) * sum(len(row.ids) for row in rows) * width
        for index in range(journal.resumed, model.depth):
            journal.add_block(index, block := self._solve(index, replays, states, batches))
            if index + 1 < model.depth:
                journal.snapshot_if_due(index + 1, states, batches, size)
            else:
                journal.snapshot(index + 1, [], [])
            yield block

    def _solve(
        self,
        index: int,
        replays: Sequence[Replay],
        states: Sequence[list[State]],
        batches: Sequence[Batch],
    ) -> PackedBlock:
        """Solve a block, and replace each stream's states by those that it leaves."""
        model, solver, weights = self.model, self.solver, self.model.block_weights(index)
        streams = []
        for number, own in enumerate(states):
            block, calls = model.block(index, weights), model.calls(index, replays, own)
            streams.append(Stream(block, calls, model.workspace, is_exact=number > 0))
            own.clear()
        caches = self._observe_caches(index, streams[0], batches)
        layers = LayerSolver(model, weights, streams, batches, solver, caches)
        settings = (self.planned, self.stack_size, self.fishers, self.folds)
        with (
            watching_peak(streams[0].block, solver.grid.dtype) as peak,
            fast_float32_products(),  # the damping is far coarser than their rounding
        ):
            solved = BlockSolver(index, layers, *settings).solve()
            for own, stream in zip(states, streams, strict=True):
                own += stream.advance()
        if (largest := max(solver.team.exchange(peak()))) > SAFE_PEAK:
            raise Float16OverflowError(largest)
        for cache in caches.values():
            solved.rescaled.update(cache.scales(text_config(self.planned.config), solver.team))
        for name in cache_readers(self.model.weights.info) if self.planned.kv_cache else ():
            if self.model.structure.block_of(name) == index:  # a shared cache's scales are all 1
                solved.rescaled.update({f"{name}.{role}_scale": torch.ones(1) for role in "kv"})
        if not solver.team.leads:
            return PackedBlock({}, {}, {})
        return solved.pack(self.planned, model.workspace.hardware)

    def _observe_caches(
        self, index: int, stream: Stream, batches: Sequence[Batch]
    ) -> dict[str, CacheObserver]:
        """Have an observer round the KV cache of each of a block's attention modules, by path."""
        caches = {}
        for name, path in self._attention.items():
            if self.model.structure.block_of(name) == index:
                caches[path] = CacheObserver(name, lambda: batches[stream.running])
                intercept_cache(stream.module(path), caches[path])
        return caches

    @cached_property
    def _attention(self) -> Mapping[str, str]:
        return attention_modules(self.model.weights.info) if self.planned.kv_cache else {}
