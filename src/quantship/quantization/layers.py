"""Solving linears that share an input, dense or experts: their scaling, scales and weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import torch

from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError, Problem
from quantship.model.batches import Batch
from quantship.model.experts import unrounded
from quantship.model.loader import Weights
from quantship.model.rounding import round_inputs
from quantship.model.skeleton import within
from quantship.model.streamed import StreamedModel
from quantship.model.structure import Mixture, Stage
from quantship.model.workspace import Activation
from quantship.quantization import awq, smoothing
from quantship.quantization.export import Modules, SolvedBlock, require_finite
from quantship.quantization.folds import Fold, divide_rows, nearest_powers, undoable
from quantship.quantization.grid import Grid
from quantship.quantization.hessian import Statistics, diagonal, mirror
from quantship.quantization.observers import CacheObserver, input_scale, peak_of, search_input_scale
from quantship.quantization.overflow import Float16OverflowError
from quantship.quantization.smoothing import Members, scaled, scattered
from quantship.quantization.solver import Solver, relative_error
from quantship.quantization.stream import Stream

SCALE_TOKENS = 128  # of all the batches, on which input scales are tried
NOISE_STEP = 7  # one token in so many shows how much of a channel is rounding noise


@dataclass(frozen=True)
class Matrices:
    """Linears that share an input and a scheme, and so are solved as one matrix or one stack."""

    stage: Stage | Mixture
    scheme: Scheme
    modules: Sequence[Modules]  # for each linear, its name in every member of the stack
    weights: Sequence[torch.Tensor]  # for each linear: stack x outputs x inputs
    fisher: torch.Tensor | None


@dataclass(frozen=True)
class LayerSolver:
    """Solves one block's layers, and gathers the results."""

    model: StreamedModel
    weights: Weights  # the block's own, which may be more precise than those that the streams run
    streams: Sequence[Stream]
    batches: Sequence[Batch]
    solver: Solver
    caches: Mapping[str, CacheObserver]  # by the attention module's path
    solved: SolvedBlock = field(default_factory=SolvedBlock)
    shared: dict[Fold, torch.Tensor] = field(default_factory=dict)  # scalings, once chosen

    def solve(
        self,
        matrices: Matrices,
        statistics: Callable[[torch.Tensor], Statistics],
        scaling: torch.Tensor | None = None,
        noise: torch.Tensor | None = None,
        awq_fold: Fold | None = None,
    ) -> list[torch.Tensor]:
        """Solve them, and give the weights that their linears compute with from now on.

        Their inputs are already divided by `scaling`, and `noise` is from rounding them. With
        `awq_fold`, a scaling is yet to be chosen, and the weights given take unscaled inputs.
        """
        solver = replace(self.solver, grid=self._grid(matrices.scheme))
        weight = torch.cat(list(matrices.weights), 1).float()
        if scaling is not None:
            weight *= scaling[:, None]
        seen = None if solver.method == "rtn" else self._summed(statistics(weight))
        sums = (seen.sums | {"hessian": diagonal(seen.hessian)}).values() if seen else ()
        if not torch.stack([end for t in (weight, *sums) for end in t.aminmax()]).isfinite().all():
            self._fail(matrices)
        fisher = None if matrices.fisher is None else matrices.fisher.to(weight.device)
        if awq_fold and seen:
            search = partial(awq.search_scaling, weight, seen.hessian, solver.grid)
            scaling = self._folded(awq_fold, matrices, search)
            weight *= scaling[:, None]
            seen.rescale(scaling)
        if seen and noise is not None:
            seen = replace(seen, noise=noise * diagonal(seen.hessian))
        heights = [each.shape[1] for each in matrices.weights]
        packed, attempts = solver.solve(weight, seen, matrices.modules[0], fisher, heights)

        quantized, start = [], 0
        for modules, height in zip(matrices.modules, heights, strict=True):
            rows = slice(start, start := start + height)
            self.solved.packed[modules] = part = packed.rows(rows.start, rows.stop)
            quantized.append(values := part.dequantize())
            self.solved.errors[modules] = _error(weight[:, rows], values, seen)
            self.solved.attempts[modules] = attempts
            if awq_fold and scaling is not None:  # the block keeps its norms and activations
                values /= scaling[:, None]
        return quantized

    def smooth(
        self,
        readers: Sequence[Matrices],
        fold: Fold,
        tokens: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Choose a stage's scaling on a sample of its inputs, and undo it in what feeds them."""
        if fold in self.shared:
            return self.shared[fold]
        weights = {self._grid(each.scheme): each.weights for each in readers}
        search = partial(smoothing.search_scaling, tokens, weights, self.solver.team, sinks=sinks)
        if fold.unquantized is None:
            return self._folded(fold, readers[0], search, exactly=True)
        scaling = self._folded(fold, readers[0], partial(search, undoable=nearest_powers))
        for name, path in fold.unquantized:  # which a power of two changes by no rounding
            self.solved.rescaled[name] = self.weights[f"{path}.weight"] * scaling
        return self.shared.setdefault(fold, scaling)

    def round_inputs(
        self,
        readers: Sequence[Matrices],
        inputs: list[Activation],
        scaling: torch.Tensor | None,
        members: Sequence[Members] = (),
    ) -> torch.Tensor | None:
        """Replace each batch's inputs to linears of one scheme by those that a server multiplies.

        Experts' inputs have no padding, and `members` says whose each row is. For a coarse scheme,
        this gives the share of each channel's energy that is rounding noise.
        """
        team, workspace, scheme = self.solver.team, self.model.workspace, readers[0].scheme

        def each_batch() -> Iterator[tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]]:
            for number, batch in enumerate(self.batches):
                if members:
                    yield scaled(inputs[number](), scaling, members[number]), unrounded
                else:
                    yield scaled(inputs[number](), scaling), batch.tokens

        scale = self._static_scale(readers, lambda: (real(x) for x, real in each_batch()))
        is_coarse = scheme.inputs is not None and scheme.inputs.bits < 8
        energy = torch.zeros(2, readers[0].weights[0].shape[2], device=workspace.device)
        for number, (values, real) in enumerate(each_batch()):
            rounded = round_inputs(values, scheme.inputs, scale) if scheme.inputs else values
            inputs[number] = workspace.store(rounded)
            if is_coarse:
                before, after = (real(each)[::NOISE_STEP].float() for each in (values, rounded))
                energy += torch.stack([after - before, after]).square_().sum(1)
        if not is_coarse:
            return None
        team.sum(energy)
        return (energy[0] / energy[1].clamp(min=1e-30)).clamp(max=1)

    def _static_scale(
        self, readers: Sequence[Matrices], tokens: Callable[[], Iterable[torch.Tensor]]
    ) -> torch.Tensor | None:
        """Calibrate and store the scale of their inputs, if their scheme has one.

        vLLM keeps one for all that it fuses, and one for all of a block's experts. So an expert
        that no token reached has a sound one too.
        """
        scheme, team = readers[0].scheme, self.solver.team
        if not (scheme.inputs and scheme.input_scale):
            return None
        peak = peak_of(tokens(), self.model.workspace.device, team)
        if not peak.isfinite():
            self._fail(readers[0])
        if scheme.inputs.has_global_scale:
            scale = input_scale(peak, scheme.inputs)
        else:
            samples = self._some_and_longest(tokens(), readers[0])
            scale = search_input_scale(peak, samples, scheme.inputs, team)
        names = (name for each in readers for modules in each.modules for name in modules)
        self.solved.rescaled.update({f"{n}.{scheme.input_scale}": scale[None] for n in names})
        return scale

    def _some_and_longest(
        self, batches: Iterable[torch.Tensor], reader: Matrices
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Some tokens, and each batch's longest: a sink, which every later token attends to."""
        none = reader.weights[0][0, :0].float()  # all that a worker with no rows has
        some, longest = [none], [none]
        for tokens in batches:
            some.append(scattered(tokens, -(-SCALE_TOKENS // len(self.batches))))
            longest.append(tokens.index_select(0, tokens.norm(dim=1).argmax()[None]))
        return torch.cat(some), torch.cat(longest)

    def _grid(self, scheme: Scheme) -> Grid:
        return Grid(scheme, self.solver.grid.dtype)

    def _summed(self, seen: Statistics) -> Statistics:
        """Complete the statistics over all workers."""
        for total in seen.sums.values():
            self.solver.team.sum(total)
        mirror(seen.hessian)
        return seen

    def _folded(
        self,
        fold: Fold,
        matrices: Matrices,
        search: Callable[..., torch.Tensor],
        exactly: bool = False,
    ) -> torch.Tensor:
        """Search for a scaling that whatever feeds the linears can undo, and undo it there."""
        agreed, dtype = self.solver.team.agreed, self.solver.grid.dtype
        if fold.heads is None:
            norm = self.weights[f"{fold.path}.weight"].float()
            divisors, norm = awq.fold_into_norm(agreed(search()), norm, fold.offset, dtype)
            self.solved.rescaled[f"{fold.name}.weight"], scaling = norm[0], divisors
        else:
            # The linear before is already quantized, so its rows are divided through their scales.
            sources: Modules = (fold.name,)
            if isinstance(matrices.stage, Mixture):
                sources = tuple(f"{n.rpartition('.')[0]}.{fold.name}" for n in matrices.modules[0])
            feeder = self.solved.packed[sources]
            cache = next((c for at, c in self.caches.items() if within(fold.path, at)), None)
            grid, limits = self._grid(feeder.scheme), [awq.tie_heads(fold.heads)]
            # Weight-only integers round their scales again, which their own error far outweighs.
            if exactly or cache or feeder.scheme.inputs or feeder.scheme.type != "int":
                exact = partial(undoable, feeder=feeder, heads=fold.heads, grid=grid)
                limits.append(partial(exact, powers=cache is not None))
            scaling = agreed(search(*limits))
            divisors = awq.row_divisors(scaling, feeder.scales.shape[1], fold.heads)
            self.solved.packed[sources] = divide_rows(feeder, divisors, grid)
            if cache:  # whose values were seen unscaled, and round alike under a power of two
                cache.divisors = divisors[0]
        if (bias := self.weights.get(f"{fold.path}.bias")) is not None:
            self.solved.rescaled[f"{fold.name}.bias"] = bias / divisors[0]
        return scaling

    def _fail(self, matrices: Matrices) -> NoReturn:
        """Say which weight is not finite, or else which row has the largest input."""
        for modules, stack in zip(matrices.modules, matrices.weights, strict=True):
            for module, matrix in zip(modules, stack, strict=True):
                require_finite(matrix, module)
        if self.model.dtype == torch.float16:
            raise Float16OverflowError(torch.inf)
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
        raise FailedError(Problem(cause, matrices.modules[0][0], remedy))


def _error(weight: torch.Tensor, quantized: torch.Tensor, seen: Statistics | None) -> torch.Tensor:
    """Each layer's relative error: in its output or, with no statistics, in its weights."""
    if seen:
        return relative_error(weight, quantized, seen.hessian)
    error, energy = (each.square().sum((1, 2)) for each in (quantized - weight, weight))
    return (error / energy.clamp(min=1e-30)).sqrt()
