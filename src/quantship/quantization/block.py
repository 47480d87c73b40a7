"""Quantizing one block: its sublayers in turn, each on the output of what is already solved."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from quantship.checkpoint.conventions import canonical_name
from quantship.errors import FailedError, Problem
from quantship.model.batches import Batch
from quantship.model.families import Sublayer, head_counts, sublayers_of
from quantship.model.streamed import State, StreamedModel
from quantship.model.workspace import Activation
from quantship.quantization import awq
from quantship.quantization.experts import (
    BACKGROUND_TOKENS,
    Routes,
    accumulate_experts,
    combine,
    expand,
    forward,
    route,
)
from quantship.quantization.export import Modules, SolvedBlock, require_finite
from quantship.quantization.hessian import Sample, Statistics, accumulate, diagonal, mirror
from quantship.quantization.overflow import Float16OverflowError
from quantship.quantization.solver import Solver, relative_error
from quantship.quantization.stream import Stream


@dataclass(frozen=True)
class Stage:
    """Linears that share an input, and so are solved as one matrix or one stack of experts."""

    sublayer: Sublayer
    paths: Sequence[str]  # from the block; for experts, the first one's
    modules: Sequence[Modules]  # for each path, the full name of that linear in every member
    weights: Sequence[torch.Tensor]  # for each path: stack x outputs x inputs

    @property
    def is_last(self) -> bool:
        """Whether this is the linear that ends its sublayer."""
        return self.paths[0].endswith(f".{self.sublayer.output}")


@dataclass(frozen=True)
class BlockSolver:
    """Solves a block, and moves its streams on to the next."""

    model: StreamedModel
    index: int
    weights: State  # the block's own, which may be more precise than those that the streams run
    streams: Sequence[Stream]  # the quantized one and, if the solver corrects, the exact one
    batches: Sequence[Batch]
    solver: Solver
    targets: Collection[str]  # the modules to quantize
    stack_size: int  # the most experts to solve at once
    fishers: Mapping[str, torch.Tensor]  # by a stage's first module, or by a mixture's
    solved: SolvedBlock = field(default_factory=SolvedBlock)

    def solve(self) -> SolvedBlock:
        for sublayer in sublayers_of(self.model.weights.info, self.model.family, self.index):
            if sublayer.kind == "experts":
                self._solve_mixture(sublayer)
                continue
            for paths in (sublayer.input_paths, (sublayer.output_path,)):
                if self._name(paths[0]) in self.targets:
                    self._solve_dense(sublayer, paths)
            for stream in self.streams:
                stream.finish(sublayer)
        for stream in self.streams:
            stream.advance()
        return self.solved

    def _name(self, path: str) -> str:
        return f"{self.model.family.blocks}.{self.index}.{path}"

    def _weight(self, path: str) -> torch.Tensor:
        return self.weights[canonical_name(path)]

    def _solve_dense(self, sublayer: Sublayer, paths: Sequence[str]) -> None:
        weights = [self._weight(f"{path}.weight")[None] for path in paths]
        stage = Stage(sublayer, paths, [(self._name(path),) for path in paths], weights)
        residual = self.solver.corrects and stage.is_last and sublayer.adds_to_residual

        def statistics(weight: torch.Tensor) -> Statistics:
            samples = self._samples(sublayer, paths[0], residual)
            return accumulate(samples, weight[0], self.solver.corrects, residual)

        quantized = self._solve_stage(stage, statistics, self.fishers.get(self._name(paths[0])))
        for path, weight in zip(paths, quantized, strict=True):
            self.streams[0].module(path).weight.data = weight[0].to(self.model.dtype)

    def _samples(self, sublayer: Sublayer, path: str, residual: bool) -> Iterator[Sample]:
        captures = [stream.capture(sublayer, path) for stream in self.streams]
        for batch, ours, *exact in zip(self.batches, *captures, strict=True):
            error = batch.tokens(exact[0].inputs - ours.inputs) if exact else None
            drift = batch.tokens(exact[0].residual - ours.residual) if residual else None
            yield Sample(batch.tokens(ours.inputs), error, drift, batch.weight)

    def _solve_mixture(self, mixture: Sublayer) -> None:
        inputs = [self._mixture_inputs(stream, mixture) for stream in self.streams]
        pending = list(zip(self.streams, inputs, strict=True))
        if self._name(mixture.expert(0).output_path) in self.targets:  # all experts are, or none
            self._solve_experts(mixture, inputs)
            del pending[0]
        for stream, stored in pending:
            module, ops = stream.module(mixture.module), self.solver.ops
            outputs = (forward(module, tokens(), ops) for tokens in stored)
            stream.finish_with(mixture, map(Batch.padded, self.batches, outputs))

    def _mixture_inputs(self, stream: Stream, mixture: Sublayer) -> list[Activation]:
        pairs = zip(self.batches, stream.capture(mixture, mixture.module), strict=True)
        return [self.model.workspace.store(batch.tokens(seen.inputs)) for batch, seen in pairs]

    def _solve_experts(self, mixture: Sublayer, inputs: Sequence[Sequence[Activation]]) -> None:
        """Solve on the quantized stream's routes, which will be served, and finish that stream."""
        store, ops, team = self.model.workspace.store, self.solver.ops, self.solver.team
        modules = [stream.module(mixture.module) for stream in self.streams]
        total = team.size * sum(batch.ids.numel() for batch in self.batches)
        routes = [
            route(modules[0], x := tokens(), min(len(x), -(-BACKGROUND_TOKENS * len(x) // total)))
            for tokens in inputs[0]
        ]
        self._solve_stacks(mixture, "gate_up_proj", mixture.inputs, inputs, routes)
        inner = [
            [store(expand(module, x(), r, ops)) for x, r in zip(stored, routes, strict=True)]
            for module, stored in zip(modules, inputs, strict=True)
        ]
        onward = [each.onward() for each in routes]
        self._solve_stacks(mixture, "down_proj", (mixture.output,), inner, onward)
        outputs = (combine(modules[0], x(), r, ops) for x, r in zip(inner[0], routes, strict=True))
        self.streams[0].finish_with(mixture, map(Batch.padded, self.batches, outputs))

        experts = len(modules[0].experts.down_proj)
        counts = torch.zeros(experts, dtype=torch.long, device=self.model.workspace.device)
        for each in routes:
            counts += each.counts
        team.sum(counts)
        names = tuple(self._name(mixture.expert(number).module) for number in range(experts))
        self.solved.routed[names] = counts

    def _solve_stacks(
        self,
        mixture: Sublayer,
        parameter: str,
        linears: Sequence[str],
        inputs: Sequence[Sequence[Activation]],
        routes: Sequence[Routes],
    ) -> None:
        """Solve one stacked parameter, which holds `linears`, as many experts at a time as fit."""

        def samples() -> Iterator[tuple[Sample, Routes]]:
            for batch, each, ours, *exact in zip(self.batches, routes, *inputs, strict=True):
                values = ours()
                error = exact[0]() - values if exact else None
                yield Sample(values, error, weight=batch.weight), each

        whole, solver = self._weight(f"{mixture.module}.experts.{parameter}"), self.solver
        quantized = torch.empty_like(whole, dtype=self.model.dtype)
        for first in range(0, len(whole), self.stack_size):
            at = slice(first, min(first + self.stack_size, len(whole)))
            experts = [mixture.expert(number).module for number in range(at.start, at.stop)]
            stage = Stage(
                mixture,
                [f"{experts[0]}.{linear}" for linear in linears],
                [tuple(self._name(f"{e}.{linear}") for e in experts) for linear in linears],
                whole[at].chunk(len(linears), 1),
            )
            statistics = partial(
                accumulate_experts, samples(), experts=at, corrects=solver.corrects, ops=solver.ops
            )
            fisher = self.fishers.get(self._name(mixture.module)) if stage.is_last else None
            parts = self._solve_stage(stage, statistics, fisher)
            for place, part in zip(quantized[at].chunk(len(linears), 1), parts, strict=True):
                place.copy_(part)
        getattr(self.streams[0].module(mixture.module).experts, parameter).data = quantized

    def _solve_stage(
        self,
        stage: Stage,
        statistics: Callable[[torch.Tensor], Statistics],
        fisher: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        """Solve a stage, and give the weights that its linears compute with from now on."""
        weight = torch.cat(list(stage.weights), 1).float()
        seen = self._summed(stage, weight, statistics(weight))
        if fisher is not None:
            fisher = fisher.to(weight.device)
        if (scaling := self._awq_scaling(stage, weight, seen.hessian)) is not None:
            weight *= scaling[:, None]
            seen.rescale(scaling)
        packed, attempts = self.solver.solve(weight, seen, stage.modules[0], fisher)

        quantized, start = [], 0
        for modules, original in zip(stage.modules, stage.weights, strict=True):
            rows = slice(start, start := start + original.shape[1])
            self.solved.packed[modules] = part = packed.rows(rows.start, rows.stop)
            quantized.append(values := part.dequantize())
            self.solved.errors[modules] = relative_error(weight[:, rows], values, seen.hessian)
            self.solved.attempts[modules] = attempts
            if scaling is not None:  # the block keeps its unscaled norms and activations
                values /= scaling[:, None]
        return quantized

    def _summed(self, stage: Stage, weight: torch.Tensor, seen: Statistics) -> Statistics:
        """Complete the statistics over all workers, and stop at anything that is not finite."""
        for total in seen.sums.values():
            self.solver.team.sum(total)
        mirror(seen.hessian)
        watched = (weight, *(seen.sums | {"hessian": diagonal(seen.hessian)}).values())
        if torch.stack([end for t in watched for end in torch.aminmax(t)]).isfinite().all():
            return seen
        for modules, stack in zip(stage.modules, stage.weights, strict=True):
            for module, matrix in zip(modules, stack, strict=True):
                require_finite(matrix, module)
        if self.model.dtype == torch.float16:
            raise Float16OverflowError(torch.inf)
        raise self._non_finite(stage)

    def _non_finite(self, stage: Stage) -> FailedError:
        """Go over the batches again, to find the row with the largest input."""
        sublayer = stage.sublayer
        path = sublayer.module if sublayer.kind == "experts" else stage.paths[0]
        sizes = [
            (inputs[: len(row.ids)].abs().nan_to_num(torch.inf, torch.inf).max().item(), row.place)
            for stream in self.streams
            for batch, captured in zip(self.batches, stream.capture(sublayer, path), strict=True)
            for row, inputs in zip(batch.rows, captured.inputs, strict=True)
        ]
        everyone = (found for theirs in self.solver.team.exchange(sizes) for found in theirs)
        _, place = max(everyone, key=lambda found: found[0])
        cause = f"its input overflows or is NaN on the calibration row at {place}"
        remedy = "More rows will not help. Check the weights before this layer, and the adapter."
        return FailedError(Problem(cause, stage.modules[0][0], remedy))

    def _awq_scaling(
        self, stage: Stage, weight: torch.Tensor, hessian: torch.Tensor
    ) -> torch.Tensor | None:
        """Choose AWQ's scaling, and undo it in whatever feeds the stage. None if nothing can."""
        sublayer, info, grid = stage.sublayer, self.model.weights.info, self.solver.grid
        search, agreed = partial(awq.search_scaling, weight, hessian, grid), self.solver.team.agreed
        if self.solver.method != "awq":
            return None
        if not stage.is_last:
            if sublayer.kind == "experts":  # the router reads that norm too
                return None
            name, offset = f"{sublayer.norm}.weight", self.model.family.norm_offset
            norm = self._weight(name).float()
            scaling, norm = awq.fold_into_norm(agreed(search()), norm, offset, grid.dtype)
            self.solved.rescaled[self._name(name)] = norm[0]
            return scaling

        # The linear before is already quantized, so its rows are divided by way of their scales.
        feeding = sublayer.inputs[-1]
        sources = tuple(f"{name.rpartition('.')[0]}.{feeding}" for name in stage.modules[0])
        if not (packed := self.solved.packed.get(sources)):
            return None
        heads = head_counts(info) if sublayer.kind == "attention" else (1, 1)
        scaling = agreed(search(awq.tie_heads(heads)))
        divisors = awq.row_divisors(scaling, packed.scales.shape[1], heads)
        scales = grid.storable(packed.scales / divisors[..., None])
        self.solved.packed[sources] = replace(packed, scales=scales)
        if f"{sources[0]}.bias" in info.tensors:
            bias = self._weight(f"{sublayer.input_paths[-1]}.bias")
            self.solved.rescaled[f"{sources[0]}.bias"] = bias / divisors[0]
        return scaling
