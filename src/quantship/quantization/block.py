"""Quantizing one block: its stages in turn, each on the output of what is already solved."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers.pytorch_utils import Conv1D

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import Scheme
from quantship.model.batches import Batch
from quantship.model.experts import Experts, Routes, Routing, oriented
from quantship.model.stacks import split_rows
from quantship.model.structure import Mixture, Stage
from quantship.model.workspace import Activation
from quantship.quantization.experts import BACKGROUND_TOKENS, accumulate_experts, sample_routes
from quantship.quantization.export import SolvedBlock
from quantship.quantization.folds import Fold
from quantship.quantization.hessian import Sample, Statistics, accumulate
from quantship.quantization.layers import LayerSolver, Matrices
from quantship.quantization.smoothing import (
    EXPERT_ROWS,
    EXPERT_TOKENS,
    SAMPLE_TOKENS,
    Members,
    scaled,
    scattered,
    tempered,
)
from quantship.quantization.stream import Captured, Stream


@dataclass(frozen=True)
class BlockSolver:
    """Solves a block, and takes its streams to the end of it."""

    index: int
    layers: LayerSolver
    planned: ModelInfo
    stack_size: int  # the most experts to solve at once
    # Both by a stage's first linear, or by a mixture's name.
    fishers: Mapping[str, torch.Tensor]
    folds: Mapping[str, Fold]

    @property
    def streams(self) -> Sequence[Stream]:
        """The quantized one and, if the solver corrects, the exact one."""
        return self.layers.streams

    @property
    def batches(self) -> Sequence[Batch]:
        return self.layers.batches

    def solve(self) -> SolvedBlock:
        for stage in self.layers.model.structure.blocks[self.index].stages:
            if isinstance(stage, Mixture):
                self._solve_mixture(stage)
                continue
            if chosen := [name for name in stage.linears if name in self.planned.packed]:
                self._solve_dense(stage, chosen)
            for stream in self.streams:
                stream.finish(stage)
        return self.layers.solved

    def _solve_dense(self, stage: Stage, chosen: Sequence[str]) -> None:
        model, modules = self.layers.model, [self.streams[0].module(path) for path in stage.paths]
        turn = torch.t if isinstance(modules[0], Conv1D) else torch.detach
        by_scheme: dict[Scheme, list[str]] = defaultdict(list)
        for name in chosen:
            by_scheme[self.planned.packed[name].scheme].append(name)
        groups = [
            Matrices(
                stage,
                scheme,
                [(name,) for name in names],
                [turn(self._stored(stage, name))[None] for name in names],
                self.fishers.get(names[0]) if len(names) == len(stage.linears) else None,
            )
            for scheme, names in by_scheme.items()
        ]
        fold = self.folds.get(stage.linears[0])
        if groups[1:] or groups[0].scheme.inputs or (fold and fold.is_shared):
            quantized = self._solve_held(stage, groups, fold)
        else:
            statistics = partial(self._statistics, stage, self.streams[0].capture(stage), None)
            quantized = self.layers.solve(groups[0], statistics, awq_fold=fold)
        solved = zip((n for names in by_scheme.values() for n in names), quantized, strict=True)
        changed = {f"{name}.weight": turn(weight[0]) for name, weight in solved}
        for at, (path, module) in enumerate(zip(stage.paths, modules, strict=True)):
            if stage.converted:
                block = model.structure.blocks[self.index].path
                module.weight.data = model.loader.converted(f"{block}.{path}.weight", changed)
            elif (weight := changed.get(f"{stage.linears[at]}.weight")) is not None:
                module.weight.data = weight.to(module.weight.dtype)

    def _stored(self, stage: Stage, name: str) -> torch.Tensor:
        """A linear is solved as it is stored, and converted afterwards."""
        model = self.layers.model
        if stage.converted:
            return model.weights.load(f"{name}.weight").to(model.workspace.device)
        return self.layers.weights[f"{stage.paths[stage.linears.index(name)]}.weight"]

    def _solve_held(
        self, stage: Stage, groups: Sequence[Matrices], fold: Fold | None
    ) -> list[torch.Tensor]:
        """Solve linears whose inputs are gone over more than once: to scale, to measure, to round.

        The rounded inputs are kept, and the linears are fed those when the block runs on.
        """
        layers, stream, scaling = self.layers, self.streams[0], None
        inputs, residuals = stream.hold(stage, layers.solver.corrects)
        if fold:
            sample = partial(self._sample, inputs, groups[0])
            scaling = layers.smooth(groups, fold, sample(Batch.tokens), sample(Batch.firsts))
        quantized, fed = [], []
        for group in groups:
            own = inputs if group is groups[-1] else list(inputs)
            noise = layers.round_inputs([group], own, scaling)
            captures = (
                Captured((x(),), {}, residuals[number]() if residuals else None)
                for number, x in enumerate(own)
            )
            statistics = partial(self._statistics, stage, captures, scaling)
            quantized += layers.solve(group, statistics, scaling, noise)
            names = [name for (name,) in group.modules]
            paths = [] if stage.converted else [stage.paths[stage.linears.index(n)] for n in names]
            fed.append((paths or stage.paths, own))
        for each in fed:
            stream.feed(stage, *each)
        return quantized

    def _sample(
        self,
        inputs: Sequence[Activation],
        reader: Matrices,
        real: Callable[[Batch, torch.Tensor], torch.Tensor] = lambda _, tokens: tokens,
    ) -> torch.Tensor:
        """Some of the tokens that are `real`, as a stack of one. A worker may have none."""
        parts = [reader.weights[0][:1, :0].float()]
        for batch, values in zip(self.batches, inputs, strict=True):
            tokens = scattered(real(batch, values()), self._share(SAMPLE_TOKENS, batch))
            parts.append(tempered(tokens[None]) * batch.weight**0.5)
        return torch.cat(parts, 1)

    def _tokens(self) -> int:
        """About how many all the workers have."""
        return self.layers.solver.team.size * sum(batch.ids.numel() for batch in self.batches)

    def _share(self, count: int, batch: Batch) -> int:
        """A batch's part of so many tokens."""
        return -(-count * batch.ids.numel() // self._tokens())

    def _statistics(
        self,
        stage: Stage,
        captures: Iterable[Captured],
        scaling: torch.Tensor | None,
        weight: torch.Tensor,
    ) -> Statistics:
        """The statistics of the quantized stream's `captures`, which are divided by `scaling`."""
        corrects = self.layers.solver.corrects
        residual = corrects and bool(stage.residual)

        def samples() -> Iterator[Sample]:
            others = [stream.capture(stage) for stream in self.streams[1:]]
            for batch, ours, *exact in zip(self.batches, captures, *others, strict=True):
                error = drift = None
                if exact:
                    error = batch.tokens(scaled(exact[0].inputs, scaling) - ours.inputs)
                    drift = batch.tokens(exact[0].residual - ours.residual) if residual else None
                yield Sample(batch.tokens(ours.inputs), error, drift, batch.weight)

        return accumulate(samples(), weight[0], corrects, residual)

    def _solve_mixture(self, mixture: Mixture) -> None:
        linear = self.layers.solver.ops.grouped_linear
        experts = [Experts(stream.module(mixture.path), mixture, linear) for stream in self.streams]
        seen = [self._routings(*pair) for pair in zip(self.streams, experts, strict=True)]
        pending = list(zip(self.streams, experts, seen, strict=True))
        if mixture.expert(0)[0] in self.planned.packed:  # all experts are, or none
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
            found.append((self.layers.model.workspace.store(routing.inputs), emptied))
        return found

    def _solve_experts(
        self, experts: Sequence[Experts], seen: Sequence[Sequence[tuple[Activation, Routing]]]
    ) -> None:
        """Solve on the quantized stream's routes, which will be served, and finish that stream."""
        workspace, ours, total = self.layers.model.workspace, experts[0], self._tokens()
        routes = [
            ours.route(routing, min(n := len(routing.picks), -(-BACKGROUND_TOKENS * n // total)))
            for _, routing in seen[0]
        ]
        inputs = [[Activation(partial(_flat, x)) for x, _ in routings] for routings in seen]
        self._solve_stack(ours, 0, inputs, routes)
        inner = [
            [workspace.store(own.expand(x(), r)) for x, r in zip(stored, routes, strict=True)]
            for own, stored in zip(experts, inputs, strict=True)
        ]
        del inputs
        self._solve_stack(ours, 1, inner, [each.onward() for each in routes])
        outputs = (ours.combine(x(), r) for x, r in zip(inner[0], routes, strict=True))
        self.streams[0].finish_with(ours.mixture, map(Batch.padded, self.batches, outputs))

        name, count = ours.mixture.name, ours.mixture.count
        counts = torch.zeros(count, dtype=torch.long, device=workspace.device)
        for each in routes:
            counts += each.counts
        self.layers.solver.team.sum(counts)
        self.layers.solved.routed[tuple(f"{name}.{number}" for number in range(count))] = counts

    def _solve_stack(
        self,
        experts: Experts,
        which: int,
        inputs: Sequence[list[Activation]],
        routes: Sequence[Routes],
    ) -> None:
        """Solve the experts' first or last weight, as many experts at a time as fit.

        The quantized stream's inputs are replaced by those that a server would multiply.
        """
        mixture, (parameter, stack), layers = experts.mixture, experts.stacks[which], self.layers
        whole = oriented(layers.weights[f"{mixture.path}.{parameter}"], stack)
        scheme = self.planned.packed[f"{mixture.name}.0.{stack.linears[0]}"].scheme
        stacks = [
            slice(first, min(first + self.stack_size, len(whole)))
            for first in range(0, len(whole), self.stack_size)
        ]
        groups = [
            Matrices(
                mixture,
                scheme,
                [
                    tuple(f"{mixture.name}.{n}.{linear}" for n in range(at.start, at.stop))
                    for linear in stack.linears
                ],
                split_rows(whole[at], stack, axis=1),
                self.fishers.get(mixture.name) if which else None,
            )
            for at in stacks
        ]
        fold = self.folds.get(mixture.name if which else mixture.linears[0])
        scaling = noise = None
        members: list[Members] = [each.experts if which else 0 for each in routes]
        if fold and scheme.inputs and which:
            tokens = self._sample_experts(inputs[0], routes, whole)
            pairs = zip(groups, stacks, strict=True)
            scaling = torch.cat([layers.smooth([group], fold, tokens[at]) for group, at in pairs])
        elif fold and scheme.inputs:
            # The experts share these inputs, so some rows of each are scored as one matrix.
            rows = whole[:, :: max(1, whole.shape[1] // EXPERT_ROWS)].flatten(0, 1)[None]
            joined = replace(groups[0], weights=[rows])
            scaling = layers.smooth([joined], fold, self._sample(inputs[0], joined))
            scaling = scaling.expand(len(whole), -1)
        if scheme.inputs:
            fold, noise = None, layers.round_inputs(groups, inputs[0], scaling, members)

        def samples() -> Iterator[tuple[Sample, Routes]]:
            for number, (batch, each) in enumerate(zip(self.batches, routes, strict=True)):
                values, *exact = (stream[number]() for stream in inputs)
                error = scaled(exact[0], scaling, members[number]) - values if exact else None
                yield Sample(values, error, weight=batch.weight), each

        quantized, solver = torch.empty_like(whole, dtype=layers.model.dtype), layers.solver
        for group, at in zip(groups, stacks, strict=True):
            statistics = partial(
                accumulate_experts, samples(), experts=at, corrects=solver.corrects, ops=solver.ops
            )
            own = None if scaling is None else scaling[at]
            parts = layers.solve(group, statistics, own, noise, fold)
            for place, part in zip(split_rows(quantized[at], stack, axis=1), parts, strict=True):
                place.copy_(part)
        getattr(experts.module, parameter).data = oriented(quantized, stack)

    def _sample_experts(
        self, inputs: Sequence[Activation], routes: Sequence[Routes], weights: torch.Tensor
    ) -> torch.Tensor:
        """As many of each expert's tokens, weighted as the router weights them."""
        parts = [weights[:, :0].float()]
        for batch, values, each in zip(self.batches, inputs, routes, strict=True):
            taken = sample_routes(each, self._share(EXPERT_TOKENS, batch))
            shares = each.shares[taken] * batch.weight**0.5
            parts.append(tempered(values()[taken]) * shares[..., None])
        return torch.cat(parts, 1)


def _flat(inputs: Activation) -> torch.Tensor:
    return inputs().flatten(0, -2)
