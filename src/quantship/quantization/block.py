"""Quantizing one block: its stages in turn, each on the output of what is already solved."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers.pytorch_utils import Conv1D

from quantship.errors import FailedError, Problem
from quantship.model.batches import Batch
from quantship.model.experts import Experts, Routes, Routing, oriented
from quantship.model.loader import Weights
from quantship.model.stacks import split_rows
from quantship.model.streamed import StreamedModel
from quantship.model.structure import Mixture, Stage
from quantship.model.workspace import Activation
from quantship.quantization import awq
from quantship.quantization.experts import (
    BACKGROUND_TOKENS,
    accumulate_experts,
)
from quantship.quantization.export import Modules, SolvedBlock, require_finite
from quantship.quantization.folds import Fold
from quantship.quantization.hessian import Sample, Statistics, accumulate, diagonal, mirror
from quantship.quantization.overflow import Float16OverflowError
from quantship.quantization.solver import Solver, relative_error
from quantship.quantization.stream import Stream


@dataclass(frozen=True)
class Matrices:
    """Linears that share an input, and so are solved as one matrix or one stack of experts."""

    stage: Stage | Mixture
    modules: Sequence[Modules]  # for each linear, its name in every member of the stack
    weights: Sequence[torch.Tensor]  # for each linear: stack x outputs x inputs
    fold: Fold | None
    fisher: torch.Tensor | None


@dataclass(frozen=True)
class BlockSolver:
    """Solves a block, and takes its streams to the end of it."""

    model: StreamedModel
    index: int
    weights: Weights  # the block's own, which may be more precise than those that the streams run
    streams: Sequence[Stream]  # the quantized one and, if the solver corrects, the exact one
    batches: Sequence[Batch]
    solver: Solver
    targets: Collection[str]  # the modules to quantize
    stack_size: int  # the most experts to solve at once
    # Both by a stage's first linear, or by a mixture's name.
    fishers: Mapping[str, torch.Tensor]
    folds: Mapping[str, Fold]
    solved: SolvedBlock = field(default_factory=SolvedBlock)

    def solve(self) -> SolvedBlock:
        for stage in self.model.structure.blocks[self.index].stages:
            if isinstance(stage, Mixture):
                self._solve_mixture(stage)
                continue
            if chosen := [name for name in stage.linears if name in self.targets]:
                self._solve_dense(stage, chosen)
            for stream in self.streams:
                stream.finish(stage)
        return self.solved

    def _solve_dense(self, stage: Stage, chosen: Sequence[str]) -> None:
        modules = [self.streams[0].module(path) for path in stage.paths]
        if stage.converted:  # they are solved as they are stored, and converted afterwards
            device = self.model.workspace.device
            weights = [self.model.weights.load(f"{name}.weight").to(device) for name in chosen]
        else:
            paths = dict(zip(stage.linears, stage.paths, strict=True))
            weights = [self.weights[f"{paths[name]}.weight"] for name in chosen]
        turn = torch.t if isinstance(modules[0], Conv1D) else torch.detach
        residual = self.solver.corrects and bool(stage.residual)

        def statistics(weight: torch.Tensor) -> Statistics:
            samples = self._samples(stage, residual)
            return accumulate(samples, weight[0], self.solver.corrects, residual)

        matrices = Matrices(
            stage,
            [(name,) for name in chosen],
            [turn(weight)[None] for weight in weights],
            self.folds.get(stage.linears[0]),
            self.fishers.get(stage.linears[0]) if len(chosen) == len(stage.linears) else None,
        )
        quantized = zip(chosen, self._solve_matrices(matrices, statistics), strict=True)
        changed = {f"{name}.weight": turn(weight[0]) for name, weight in quantized}
        for at, (path, module) in enumerate(zip(stage.paths, modules, strict=True)):
            if stage.converted:
                block = self.model.structure.blocks[self.index].path
                module.weight.data = self.model.loader.converted(f"{block}.{path}.weight", changed)
            elif (weight := changed.get(f"{stage.linears[at]}.weight")) is not None:
                module.weight.data = weight.to(module.weight.dtype)

    def _samples(self, stage: Stage, residual: bool) -> Iterator[Sample]:
        captures = [stream.capture(stage) for stream in self.streams]
        for batch, ours, *exact in zip(self.batches, *captures, strict=True):
            error = batch.tokens(exact[0].inputs - ours.inputs) if exact else None
            drift = batch.tokens(exact[0].residual - ours.residual) if residual else None
            yield Sample(batch.tokens(ours.inputs), error, drift, batch.weight)

    def _solve_mixture(self, mixture: Mixture) -> None:
        experts = [
            Experts(s.module(mixture.path), mixture, self.solver.ops.grouped_linear)
            for s in self.streams
        ]
        seen = [self._routings(*pair) for pair in zip(self.streams, experts, strict=True)]
        pending = list(zip(self.streams, experts, seen, strict=True))
        if mixture.expert(0)[0] in self.targets:  # all experts are, or none
            self._solve_experts(experts, seen)
            del pending[0]
        for stream, own, routings in pending:
            outputs = (own.forward(replace(routing, inputs=x())) for x, routing in routings)
            stream.finish_with(mixture, map(Batch.padded, self.batches, outputs))

    def _routings(self, stream: Stream, experts: Experts) -> list[tuple[Activation, Routing]]:
        """Each batch's inputs to the experts, and its routing, which holds none of them."""
        found = []
        for batch, seen in zip(self.batches, stream.capture(experts.mixture), strict=True):
            routing = experts.routing(*seen.args, **seen.kwargs).of(batch)
            emptied = replace(routing, inputs=routing.inputs.new_empty((0,) * routing.inputs.ndim))
            found.append((self.model.workspace.store(routing.inputs), emptied))
        return found

    def _solve_experts(
        self, experts: Sequence[Experts], seen: Sequence[Sequence[tuple[Activation, Routing]]]
    ) -> None:
        """Solve on the quantized stream's routes, which will be served, and finish that stream."""
        store, team, ours = self.model.workspace.store, self.solver.team, experts[0]
        total = team.size * sum(batch.ids.numel() for batch in self.batches)
        routes = [
            ours.route(routing, min(n := len(routing.picks), -(-BACKGROUND_TOKENS * n // total)))
            for _, routing in seen[0]
        ]
        inputs = [[Activation(partial(_flat, x)) for x, _ in routings] for routings in seen]
        self._solve_stack(ours, 0, inputs, routes)
        inner = [
            [store(own.expand(x(), r)) for x, r in zip(stored, routes, strict=True)]
            for own, stored in zip(experts, inputs, strict=True)
        ]
        self._solve_stack(ours, 1, inner, [each.onward() for each in routes])
        outputs = (ours.combine(x(), r) for x, r in zip(inner[0], routes, strict=True))
        self.streams[0].finish_with(ours.mixture, map(Batch.padded, self.batches, outputs))

        name, count = ours.mixture.name, ours.mixture.count
        counts = torch.zeros(count, dtype=torch.long, device=self.model.workspace.device)
        for each in routes:
            counts += each.counts
        team.sum(counts)
        self.solved.routed[tuple(f"{name}.{number}" for number in range(count))] = counts

    def _solve_stack(
        self,
        experts: Experts,
        which: int,
        inputs: Sequence[Sequence[Activation]],
        routes: Sequence[Routes],
    ) -> None:
        """Solve the experts' first or last weight, as many experts at a time as fit."""

        def samples() -> Iterator[tuple[Sample, Routes]]:
            for batch, each, ours, *exact in zip(self.batches, routes, *inputs, strict=True):
                values = ours()
                error = exact[0]() - values if exact else None
                yield Sample(values, error, weight=batch.weight), each

        mixture, (parameter, stack), solver = experts.mixture, experts.stacks[which], self.solver
        whole = oriented(self.weights[f"{mixture.path}.{parameter}"], stack)
        quantized = torch.empty_like(whole, dtype=self.model.dtype)
        for first in range(0, len(whole), self.stack_size):
            at = slice(first, min(first + self.stack_size, len(whole)))
            numbers = range(at.start, at.stop)
            matrices = Matrices(
                mixture,
                [
                    tuple(f"{mixture.name}.{n}.{linear}" for n in numbers)
                    for linear in stack.linears
                ],
                split_rows(whole[at], stack, axis=1),
                self.folds.get(mixture.name) if which else None,
                self.fishers.get(mixture.name) if which else None,
            )
            statistics = partial(
                accumulate_experts, samples(), experts=at, corrects=solver.corrects, ops=solver.ops
            )
            parts = self._solve_matrices(matrices, statistics)
            for place, part in zip(split_rows(quantized[at], stack, axis=1), parts, strict=True):
                place.copy_(part)
        getattr(experts.module, parameter).data = oriented(quantized, stack)

    def _solve_matrices(
        self, matrices: Matrices, statistics: Callable[[torch.Tensor], Statistics]
    ) -> list[torch.Tensor]:
        """Solve them, and give the weights that their linears compute with from now on."""
        weight = torch.cat(list(matrices.weights), 1).float()
        seen = self._summed(matrices, weight, statistics(weight))
        fisher = None if matrices.fisher is None else matrices.fisher.to(weight.device)
        if (scaling := self._awq_scaling(matrices, weight, seen.hessian)) is not None:
            weight *= scaling[:, None]
            seen.rescale(scaling)
        packed, attempts = self.solver.solve(weight, seen, matrices.modules[0], fisher)

        quantized, start = [], 0
        for modules, original in zip(matrices.modules, matrices.weights, strict=True):
            rows = slice(start, start := start + original.shape[1])
            self.solved.packed[modules] = part = packed.rows(rows.start, rows.stop)
            quantized.append(values := part.dequantize())
            self.solved.errors[modules] = relative_error(weight[:, rows], values, seen.hessian)
            self.solved.attempts[modules] = attempts
            if scaling is not None:  # the block keeps its unscaled norms and activations
                values /= scaling[:, None]
        return quantized

    def _summed(self, matrices: Matrices, weight: torch.Tensor, seen: Statistics) -> Statistics:
        """Complete the statistics over all workers, and stop at anything that is not finite."""
        for total in seen.sums.values():
            self.solver.team.sum(total)
        mirror(seen.hessian)
        watched = (weight, *(seen.sums | {"hessian": diagonal(seen.hessian)}).values())
        if torch.stack([end for t in watched for end in torch.aminmax(t)]).isfinite().all():
            return seen
        for modules, stack in zip(matrices.modules, matrices.weights, strict=True):
            for module, matrix in zip(modules, stack, strict=True):
                require_finite(matrix, module)
        if self.model.dtype == torch.float16:
            raise Float16OverflowError(torch.inf)
        raise self._non_finite(matrices)

    def _non_finite(self, matrices: Matrices) -> FailedError:
        """Go over the batches again, to find the row with the largest input."""
        sizes = []
        for stream in self.streams:
            for batch, seen in zip(self.batches, stream.capture(matrices.stage), strict=True):
                peaks = seen.inputs.abs().nan_to_num(torch.inf, torch.inf).amax(-1)
                by_row = peaks.view(-1, *batch.ids.shape).amax(0)
                pairs = zip(batch.rows, by_row, strict=True)
                sizes += [(peak[: len(row.ids)].max().item(), row.place) for row, peak in pairs]
        everyone = (found for theirs in self.solver.team.exchange(sizes) for found in theirs)
        _, place = max(everyone, key=lambda found: found[0])
        cause = f"its input overflows or is NaN on the calibration row at {place}"
        remedy = "More rows will not help. Check the weights before this layer, and the adapter."
        return FailedError(Problem(cause, matrices.modules[0][0], remedy))

    def _awq_scaling(
        self, matrices: Matrices, weight: torch.Tensor, hessian: torch.Tensor
    ) -> torch.Tensor | None:
        """Choose AWQ's scaling, and undo it in whatever feeds the linears. None if nothing can."""
        if not (fold := matrices.fold):
            return None
        grid, agreed = self.solver.grid, self.solver.team.agreed
        search = partial(awq.search_scaling, weight, hessian, grid)
        if fold.heads is None:
            norm = self.weights[f"{fold.path}.weight"].float()
            divisors, norm = awq.fold_into_norm(agreed(search()), norm, fold.offset, grid.dtype)
            self.solved.rescaled[f"{fold.name}.weight"], scaling = norm[0], divisors
        else:
            # The linear before is already quantized, so its rows are divided through their scales.
            sources: Modules = (fold.name,)
            if isinstance(matrices.stage, Mixture):
                sources = tuple(f"{n.rpartition('.')[0]}.{fold.name}" for n in matrices.modules[0])
            packed, scaling = self.solved.packed[sources], agreed(search(awq.tie_heads(fold.heads)))
            divisors = awq.row_divisors(scaling, packed.scales.shape[1], fold.heads)
            scales = grid.storable(packed.scales / divisors[..., None])
            self.solved.packed[sources] = replace(packed, scales=scales)
        if (bias := self.weights.get(f"{fold.path}.bias")) is not None:
            self.solved.rescaled[f"{fold.name}.bias"] = bias / divisors[0]
        return scaling


def _flat(inputs: Activation) -> torch.Tensor:
    return inputs().flatten(0, -2)
