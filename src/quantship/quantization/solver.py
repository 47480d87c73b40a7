"""Quantizing a stack of layers from their statistics, by any calibrated method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from quantship.checkpoint.numbers import FP4
from quantship.checkpoint.packed import PackedWeight
from quantship.quantization import gptq
from quantship.quantization.grid import Grid, join_rows, round_to_nearest
from quantship.quantization.hessian import Factored, Statistics, diagonal, factor, take_rows
from quantship.quantization.levels import Floats
from quantship.quantization.ops import TORCH_OPS, Ops
from quantship.quantization.workers import Team

# The share of its own diagonal that is added to a Hessian. Correlations that few tokens show are
# largely chance, so it grows with the layer's inputs for each token.
SHRINKAGE, SAMPLING_SHRINKAGE, MOST_SHRINKAGE = 0.02, 1.5, 0.5
FISHER_SHRINKAGE = 0.1
ROUNDS = {"fast": 0, "best": 1, "max": 3}  # of refinement
FP4_ROUNDS = 2  # more, at any effort: they refit no scales, and so cost little
# The share of the error so far to undo. Undoing all of it overfits the calibration rows.
CORRECTION = {"fast": 0.0, "best": 0.5, "max": 0.7}
LONGEST_MOVE = 0.25  # of a row's own length
ROWS_SCORED = 32  # of each layer, for its reported error
ROW_GROUPS = 8  # with a Fisher matrix; more would gain little


@dataclass(frozen=True)
class Solver:
    """A method with its settings, and the kernels and workers that carry it out."""

    method: str  # gptq, awq or rtn
    effort: str
    grid: Grid
    ops: Ops = TORCH_OPS
    team: Team = Team()  # noqa: RUF009 - it is frozen

    @property
    def corrects(self) -> bool:
        """Whether layers aim to undo the error of those before them."""
        return self.method != "rtn" and CORRECTION[self.effort] > 0

    def solve(
        self,
        weight: torch.Tensor,
        seen: Statistics | None,
        layers: Sequence[str],
        fisher: torch.Tensor | None = None,
        parts: Sequence[int] = (),
    ) -> tuple[PackedWeight, torch.Tensor]:
        """The packed stack, and the attempt at which each Hessian factored.

        `fisher` says what an error in the layer's output costs the whole model. `parts` are the
        heights of the linears that the matrix joins. Only `rtn` can do without statistics.
        """
        team, count = self.team, len(weight)
        unfactored = weight.new_zeros(count, dtype=torch.long)
        if self.method == "rtn":
            grid = self.grid.shared_by(weight, parts)
            return round_to_nearest(weight, grid, ops=self.ops), unfactored
        assert seen is not None
        if 1 < team.size <= count:  # workers take whole experts, and otherwise rows
            mine, alone = team.share(count), replace(self, team=Team())
            seen = Statistics(**{name: total[mine] for name, total in seen.sums.items()})
            packed, attempts = alone.solve(weight[mine], seen, layers[mine], fisher, parts)
            return packed.map(lambda t: team.gather(t, 0, count)), team.gather(attempts, 0, count)
        if self.method == "awq" and not self.corrects:
            grid = self.grid.shared_by(weight, parts)
            return round_to_nearest(weight, grid, diagonal(seen.hessian), self.ops), unfactored
        shrinkage = SHRINKAGE + SAMPLING_SHRINKAGE * weight.shape[2] / seen.tokens[:, None]
        together = gptq.solved_together(self.grid, weight.shape[2])
        factored = factor(seen.hessian, layers, shrinkage.clamp(max=MOST_SHRINKAGE), together)
        weight = _corrected(weight, factored, seen, CORRECTION[self.effort])
        # The corrected weight is the one to span, and every worker must span it alike.
        grid = self.grid.shared_by(weight, parts).map(team.agreed)
        if fisher is None:
            return self._solve_rows(weight, grid, factored), factored.attempts
        packed = self._solve_in_row_groups(weight, grid, factored, fisher, layers[0])
        return packed, factored.attempts

    def _solve_rows(self, weight: torch.Tensor, grid: Grid, hessian: Factored) -> PackedWeight:
        count = weight.shape[1]
        team = self.team if count >= self.team.size else Team()
        is_fp4 = grid.levels == Floats(FP4)
        mine, rounds = team.share(count), ROUNDS[self.effort] + FP4_ROUNDS * is_fp4
        packed = gptq.solve(weight[:, mine], hessian, grid.rows(mine), rounds, self.ops)
        return packed.map(lambda part: team.gather(part, 1, count))

    def _solve_in_row_groups(
        self, weight: torch.Tensor, grid: Grid, hessian: Factored, fisher: torch.Tensor, layer: str
    ) -> PackedWeight:
        """GPTQ's feedback along the outputs too: later rows make up for the errors of earlier ones.

        This lowers tr(F E H E'), as YAQA does (Tseng et al., 2025), a group of rows at a time.
        """
        outputs = factor(fisher[None], [layer], FISHER_SHRINKAGE)
        order, upper = outputs.order.expand(len(weight), -1), outputs.upper[0]
        weight, grid, parts = take_rows(weight, order), grid.map(partial(take_rows, rows=order)), []
        errors, size = torch.empty_like(weight), -(-len(upper) // ROW_GROUPS)
        for start in range(0, len(upper), size):
            rows = slice(start, start + size)
            feedback = torch.linalg.solve_triangular(
                upper[rows, rows], upper[:start, rows], upper=True, left=False
            )
            target = weight[:, rows] + feedback.T @ errors[:, :start]
            parts.append(self._solve_rows(target, grid.rows(rows), hessian))
            errors[:, rows] = weight[:, rows] - parts[-1].dequantize()
        return join_rows(parts).map(partial(take_rows, rows=order.argsort()))


def _corrected(
    weight: torch.Tensor, hessian: Factored, seen: Statistics, share: float
) -> torch.Tensor:
    """The weight, moved a `share` of the way to the one that best undoes the error in its input."""
    if seen.input_cross is not None:
        move = weight @ hessian.solve(seen.input_cross).mT
    elif seen.output_cross is not None:
        move = hessian.solve(seen.output_cross).mT
    elif seen.noise is None:
        return weight
    else:
        move = torch.zeros_like(weight)
    move *= share
    if seen.noise is not None:
        # Rounding noise is independent from channel to channel, so its cross product is known
        # without summing it, and all of it can be undone without overfitting.
        move -= (1 - share) * hessian.solve(seen.noise[..., None] * weight.mT).mT
    # A layer with small outputs must not be torn up to undo the error of one with huge ones.
    length = move.norm(dim=2, keepdim=True).clamp(min=1e-30)
    allowed = LONGEST_MOVE * weight.norm(dim=2, keepdim=True) / length
    return weight.addcmul(move, allowed.clamp(max=1))


def relative_error(
    weight: torch.Tensor, quantized: torch.Tensor, hessian: torch.Tensor
) -> torch.Tensor:
    """Each layer's relative error in its output, on the calibration tokens."""
    every = max(1, weight.shape[1] // ROWS_SCORED)
    signal, noise = weight[:, ::every], weight[:, ::every] - quantized[:, ::every]
    energy, error = (((rows @ hessian) * rows).sum((1, 2)) for rows in (signal, noise))
    return (error / energy).clamp(min=0).sqrt().where(energy > 0, 0.0)
