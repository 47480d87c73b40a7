"""What each unit would cost the model's output, under each of its candidate schemes.

To second order, independent rounding errors e cost half the sum of F e², where F is the diagonal of
the weights' Fisher matrix: the square of their gradient. Some rows of each linear stand for it all.
GPTQ passes each column's error on to later ones, so for it the gradient is taken along what is left
of that error. It gains less on new text than on the rows that gave its Hessian, so the batches are
dealt into two folds, and each is also judged by the other's Hessian.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantship.checkpoint.numbers import FP4, FP8
from quantship.checkpoint.schemes import Scheme
from quantship.errors import refusal
from quantship.model.batches import Batch
from quantship.model.experts import Experts, as_result, oriented
from quantship.model.replay import stubbed
from quantship.model.rounding import round_inputs
from quantship.model.streamed import StreamedModel
from quantship.model.structure import Mixture, Stage
from quantship.progress import Progress, tracked
from quantship.quantization.budget import Unit
from quantship.quantization.gradients import Backward
from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.hessian import Factored, diagonal, factor, mirror
from quantship.quantization.ops import Ops, add_product
from quantship.quantization.solver import MOST_SHRINKAGE, SAMPLING_SHRINKAGE, SHRINKAGE

ROWS_SAMPLED, EXPERT_ROWS_SAMPLED = 32, 256  # of each linear, and of each stack of experts
EVEN_SHARE = 0.25  # of the rows, which are drawn whatever the first batch says of them
FOLDS = 2
UNSEEN_SHARE = 0.6  # of the cost, which is taken under the other fold's Hessian


@dataclass(frozen=True)
class Meter:
    """Measures units in a model that is to be served in `dtype`."""

    model: StreamedModel
    ops: Ops
    dtype: torch.dtype
    feeds_back: bool  # whether the method clips, and makes up for each column's error

    def costs(
        self, units: Sequence[Unit], batches: Sequence[Batch], progress: Progress
    ) -> dict[str, list[float]]:
        """By unit, each candidate's cost for each prediction."""
        backward, costs = Backward(self.model, batches, progress), dict[str, torch.Tensor]()
        unit_of = {linear: unit for unit in units for linear in unit.linears}
        for index in tracked(range(self.model.depth)[::-1], "measuring each unit's cost", progress):
            for unit, each in self._block_costs(index, backward, batches, unit_of):
                costs[unit.name] = costs.get(unit.name, 0) + each / (2 * backward.predictions)
        return {unit.name: costs[unit.name].tolist() for unit in units}

    def _block_costs(
        self, index: int, backward: Backward, batches: Sequence[Batch], unit_of: Mapping[str, Unit]
    ) -> Iterator[tuple[Unit, torch.Tensor]]:
        block = self.model.block(index, self.model.block_weights(index, step=-1))
        stages = self.model.structure.blocks[index].stages
        sites = [site for stage in stages for site in self._sites(block, stage, unit_of)]
        for number, batch in enumerate(batches):
            with ExitStack() as hooks:
                for site in sites:
                    site.watch(batch, number % FOLDS, hooks)
                backward.through(index, block, number)
        for site in sites:
            yield from site.costs(self)

    def _sites(
        self, block: nn.Module, stage: Stage | Mixture, unit_of: Mapping[str, Unit]
    ) -> Iterator["_Linears | _Experts"]:
        if isinstance(stage, Stage) and not unit_of.keys().isdisjoint(stage.linears):
            yield _Linears(block, stage, unit_of, self)
        elif unit := unit_of.get(stage.linears[0]):
            assert isinstance(stage, Mixture)
            yield _Experts(block, stage, unit, self)

    def errors(self, unit: Unit, probes: Sequence["_Probe"]) -> torch.Tensor:
        """Twice each candidate's cost over all predictions, in weights that read the same input."""
        if not all(probe.gradients for probe in probes):
            if len(unit.candidates) == 1:
                return torch.zeros(1, dtype=torch.float64)
            cause = "no gradient reaches it, so `average_bits` cannot tell what it costs"
            raise refusal(cause, unit.name, "Give it a scheme in `overrides`, or add it to `skip`.")
        weight = torch.cat([probe.rows for probe in probes])[None]
        fisher = torch.cat([probe.fisher for probe in probes])
        importance = probes[0].importance if self.feeds_back else None
        errors = []
        for candidate in unit.candidates:
            grid = Grid(candidate.scheme, self.dtype)
            error = round_to_nearest(weight, grid, importance, self.ops).dequantize().sub_(weight)
            errors.append(error.square_().mul_(fisher).sum())
            if candidate.inputs:
                errors[-1] += sum(probe.of_inputs[candidate.inputs] for probe in probes)
        return torch.stack(errors).cpu().double()


class _Probe:
    """The gradients of some rows of a stack of weights, and what rounding its inputs would cost."""

    def __init__(self, weights: torch.Tensor, unit: Unit) -> None:
        self.weights, self.gradients = weights, list[tuple[int, torch.Tensor]]()  # with their folds
        self.importance = torch.zeros(1, weights.shape[2], device=weights.device)  # for clipping
        self._squares = torch.zeros((), device=weights.device)
        zero = torch.zeros((), device=weights.device)
        self.of_inputs = {each.inputs: zero.clone() for each in unit.candidates if each.inputs}

    def add(
        self,
        fold: int,
        inputs: torch.Tensor,
        gradient: torch.Tensor,
        members: torch.Tensor,
        at_inputs: Callable[[], torch.Tensor],
    ) -> None:
        """Take a batch's tokens, the gradient at their outputs, and the member that each met."""
        if not self.gradients:
            self._draw_rows(gradient, members)
        own = gradient[:, self._rows].where(members[:, None] == self._members, 0)
        self.gradients.append((fold, own.T.float() @ inputs.float()))
        if self.of_inputs:
            effect = at_inputs().float()
            for scheme, total in self.of_inputs.items():
                error = round_inputs(inputs, scheme, _static_scale(inputs, scheme)) - inputs
                total += (effect * error).square_().sum()

    def weigh(self, hessian: Factored | None, shares: Sequence[float]) -> None:
        """Add a share of each fold's squared gradients, as they are under a Hessian's feedback."""
        if not self.gradients:
            return
        gradients = torch.cat([each * shares[fold] ** 0.5 for fold, each in self.gradients])
        if hessian:
            upper, order, restore = hessian.upper[0], hessian.order[0], hessian.order[0].argsort()
            left = torch.linalg.solve_triangular(upper, gradients.T[order], upper=True)
            gradients = left.T.mul(upper.diagonal())[:, restore]
        self.importance += upper.diagonal()[restore].square() if hessian else 1
        by_batch = gradients.square().view(len(self.gradients), len(self._rows), -1)
        self._squares = self._squares + by_batch.sum(0)

    @property
    def rows(self) -> torch.Tensor:
        return self.weights[self._members, self._rows].float()

    @property
    def fisher(self) -> torch.Tensor:
        """The rows' Fisher diagonal, times the number of rows that each stands for."""
        return torch.mul(self._squares, self._counts[:, None])

    def _draw_rows(self, gradient: torch.Tensor, members: torch.Tensor) -> None:
        """A few rows cost most of the whole, so each is drawn by how much it seems to."""
        stack, outputs = self.weights.shape[:2]
        lengths = torch.linalg.vector_norm(self.weights, dim=2).float()
        seen = torch.zeros_like(lengths).index_add_(0, members, gradient.float().square())
        seen = (seen * lengths.square()).flatten().nan_to_num(0, 0)
        chances = seen / seen.sum().clamp(min=1e-30) + EVEN_SHARE / (1 - EVEN_SHARE) / len(seen)
        chances /= chances.sum()
        count = ROWS_SAMPLED if stack == 1 else EXPERT_ROWS_SAMPLED
        evenly = (torch.arange(count, device=seen.device) + 0.5) / count
        drawn = torch.searchsorted(chances.cumsum(0), evenly).clamp_(max=len(seen) - 1)
        self._members, self._rows = drawn // outputs, drawn % outputs
        self._counts = 1 / (count * chances[drawn])


def _static_scale(inputs: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """About what calibration will store, for a scheme that reads a scale."""
    peak = inputs.abs().amax().float().clamp(min=1e-12)
    return FP8.largest * FP4.largest / peak if scheme.has_global_scale else peak / FP8.largest


class _Hessians:
    """Each fold's Hessian of an input, if the method uses one."""

    def __init__(self, is_used: bool) -> None:
        self._is_used, self._sums, self._tokens = is_used, dict[int, torch.Tensor](), [0] * FOLDS

    def add(self, fold: int, inputs: torch.Tensor) -> None:
        if not self._is_used:
            return
        if fold not in self._sums:
            self._sums[fold] = torch.zeros(1, *[inputs.shape[1]] * 2, device=inputs.device)
        add_product(self._sums[fold][0], inputs)
        self._tokens[fold] += len(inputs)

    def weigh(self, probes: Sequence[_Probe], name: str) -> None:
        """If they are not finite, nor are the costs, and that is reported."""
        sums, whole = self._sums, [1.0] * FOLDS
        if not sums or not torch.stack([*map(diagonal, sums.values())]).isfinite().all():
            for probe in probes:
                probe.weigh(None, whole)
            return
        for fold, total in sums.items():
            mirror(total)
            shrinkage = SHRINKAGE + SAMPLING_SHRINKAGE * total.shape[2] / self._tokens[fold]
            hessian = factor(total, [name], min(shrinkage, MOST_SHRINKAGE))
            shares = [1 - UNSEEN_SHARE if own == fold else UNSEEN_SHARE for own in range(FOLDS)]
            for probe in probes:
                probe.weigh(hessian, shares if len(sums) == FOLDS else whole)
            del hessian


class _Linears:
    """A stage's linears, under watch."""

    def __init__(
        self, block: nn.Module, stage: Stage, unit_of: Mapping[str, Unit], meter: Meter
    ) -> None:
        self._stage, self._probes = stage, defaultdict[str, dict[nn.Module, _Probe]](dict)
        self._units = {unit_of[n].name: unit_of[n] for n in stage.linears if n in unit_of}
        for at, unit in ((at, unit_of[n]) for at, n in enumerate(stage.linears) if n in unit_of):
            for path in stage.paths if stage.converted else [stage.paths[at]]:
                module: Any = block.get_submodule(path)
                weights = (module.weight.T if isinstance(module, Conv1D) else module.weight)[None]
                self._probes[unit.name][module] = _Probe(weights, unit)
        self._first = block.get_submodule(stage.paths[0])
        self._hessians = _Hessians(meter.feeds_back)

    def watch(self, batch: Batch, fold: int, hooks: ExitStack) -> None:
        def note(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            self._hessians.add(fold, batch.tokens(args[0].detach()))

        def hook(probe: _Probe, _: nn.Module, args: Any, outputs: torch.Tensor) -> None:
            if outputs.requires_grad:
                outputs.register_hook(partial(add, probe, args[0].detach()))

        def add(probe: _Probe, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
            inputs, gradient = batch.tokens(inputs), batch.tokens(gradient)
            members = torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)
            probe.add(fold, inputs, gradient, members, lambda: gradient @ probe.weights[0])

        hooks.enter_context(self._first.register_forward_pre_hook(note))
        for probes in self._probes.values():
            for module, probe in probes.items():
                hooks.enter_context(module.register_forward_hook(partial(hook, probe)))

    def costs(self, meter: Meter) -> Iterator[tuple[Unit, torch.Tensor]]:
        linears = self._stage.linears
        every = [probe for probes in self._probes.values() for probe in probes.values()]
        self._hessians.weigh(every, linears[0])
        for name, unit in self._units.items():
            # Where transformers joins linears, their rows cannot be told apart.
            share = len({*linears} & {*unit.linears}) / len(linears) if self._stage.converted else 1
            yield unit, share * meter.errors(unit, [*self._probes[name].values()])


class _Experts:
    """A mixture's two stacks, under watch. All experts' first weights share Hessians."""

    def __init__(self, block: nn.Module, mixture: Mixture, unit: Unit, meter: Meter) -> None:
        self._experts, self._unit = Experts(block.get_submodule(mixture.path), mixture), unit
        stacks = (oriented(getattr(self._experts.module, n), s) for n, s in self._experts.stacks)
        self._probes, self._ops = [_Probe(weights, unit) for weights in stacks], meter.ops
        self._hessians = _Hessians(meter.feeds_back)

    def watch(self, batch: Batch, fold: int, hooks: ExitStack) -> None:
        def forward(*args: Any, **kwargs: Any) -> torch.Tensor:
            probes, routing = iter(self._probes), self._experts.routing(*args, **kwargs).of(batch)
            self._hessians.add(fold, routing.inputs.detach().flatten(0, -2))

            def linear(*arguments: torch.Tensor) -> Any:
                add = partial(next(probes).add, fold)
                return _GroupedLinear.apply(*arguments, add, self._ops)  # type: ignore[no-untyped-call]

            outputs = replace(self._experts, grouped_linear=linear).forward(routing)
            return as_result(batch.padded(outputs), (*args, *kwargs.values())[0])

        hooks.enter_context(stubbed(self._experts.module, forward))

    def costs(self, meter: Meter) -> Iterator[tuple[Unit, torch.Tensor]]:
        self._hessians.weigh(self._probes[:1], self._unit.name)
        self._probes[1].weigh(None, [1.0] * FOLDS)
        for probe in self._probes:
            yield self._unit, meter.errors(self._unit, [probe])


class _GroupedLinear(torch.autograd.Function):
    """`Ops.grouped_linear` with a backward pass, which a probe sees."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> torch.Tensor:
        *tensors, context.add, context.ops = arguments
        context.save_for_backward(*tensors)
        outputs: torch.Tensor = context.ops.grouped_linear(*tensors)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weights, tokens, offsets = context.saved_tensors
        routes = torch.arange(len(tokens), device=tokens.device)
        at_inputs = context.ops.grouped_linear(gradients[0], weights.mT, routes, offsets)
        members = torch.searchsorted(offsets, routes, right=True) - 1
        context.add(inputs[tokens], gradients[0], members, lambda: at_inputs)
        return torch.zeros_like(inputs).index_add_(0, tokens, at_inputs), *[None] * 5
