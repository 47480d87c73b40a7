"""A layer's calibration statistics, the Hessian H = X'X above all, and its Cholesky factor.

Everything here is a stack of float32 matrices: one for each expert, or one for a dense layer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from quantship.errors import FailedError, Problem
from quantship.quantization.ops import add_product

# Shares of the mean diagonal that are added to it, tried in this order. Later attempts also raise
# each entry in proportion to itself, since rounding errors are largest in the largest channels.
ATTEMPTS = (
    (0.01, torch.float32),
    (0.03, torch.float32),
    (0.1, torch.float32),
    (0.1, torch.float64),
)


@dataclass(frozen=True)
class Sample:
    """Some tokens' inputs to a layer: tokens x features."""

    inputs: torch.Tensor  # X, as the quantized model computes it
    input_error: torch.Tensor | None = None  # the original model's inputs, less X
    residual_error: torch.Tensor | None = None  # the same, for the stream that the output joins
    weight: float = 1.0  # of each of these tokens


@dataclass(frozen=True)
class Statistics:
    """All that a solver needs to know of a layer's calibration inputs."""

    hessian: torch.Tensor  # X'X
    tokens: torch.Tensor  # how many went into each Hessian
    # For correcting earlier layers' errors. One of the two is enough, and the cheaper is summed.
    input_cross: torch.Tensor | None = None  # X'D, where D is the error in X
    output_cross: torch.Tensor | None = None  # X'E, where E is the error already in the output
    noise: torch.Tensor | None = None  # the part of the Hessian's diagonal that is from rounding X

    @property
    def sums(self) -> dict[str, torch.Tensor]:
        return {name: total for name, total in vars(self).items() if total is not None}

    def rescale(self, scaling: torch.Tensor) -> None:
        """Make these the statistics of X / scaling."""
        for total in (self.hessian, self.input_cross, self.output_cross):
            if total is not None:
                total /= scaling[..., None]
                if total is not self.output_cross:
                    total /= scaling[:, None]


def accumulate(
    samples: Iterable[Sample], weight: torch.Tensor, corrects: bool, residual: bool
) -> Statistics:
    """Sum a dense layer's statistics. Only the Hessian's upper half is filled in.

    With `corrects` the samples have input errors, and with `residual` residual errors too.
    """
    outputs, inputs = weight.shape
    of_inputs = not residual and inputs <= 2 * outputs
    hessian, tokens = weight.new_zeros(1, inputs, inputs), weight.new_zeros(1)
    cross = weight.new_zeros(1, inputs, inputs if of_inputs else outputs) if corrects else None
    for sample in samples:
        tokens += len(sample.inputs) * sample.weight
        add_product(hessian[0], sample.inputs, weight=sample.weight)
        if cross is None or (error := sample.input_error) is None:
            continue
        if not of_inputs:
            weight = weight.to(error.dtype)
            error = error @ weight.T
        if sample.residual_error is not None:
            error += sample.residual_error
        add_product(cross[0], sample.inputs, error, sample.weight)
    return Statistics(hessian, tokens, *((cross, None) if of_inputs else (None, cross)))


def mirror(upper: torch.Tensor) -> None:
    """Copy the upper half onto the lower. Strips avoid a second Hessian in memory."""
    upper.triu_()
    width = max(256, upper.shape[-1] // 8)
    for start in range(0, upper.shape[-1], width):
        strip = slice(start, start + width)
        upper[:, start:, strip] += upper[:, strip, start:].triu(1).mT


def diagonal(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def take_rows(matrices: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The given rows of each matrix. `rows` is stack x count."""
    first = torch.arange(len(rows), device=rows.device)[:, None] * matrices.shape[1]
    taken = matrices.contiguous().flatten(0, 1).index_select(0, (first + rows).flatten())
    return taken.view(*rows.shape, -1)


def take_columns(matrices: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The given columns of each matrix. `columns` is stack x count."""
    return matrices.gather(2, columns[:, None].expand(-1, matrices.shape[1], -1))


@dataclass(frozen=True)
class Factored:
    """Damped Hessians with their columns in solving order, the most used input first."""

    order: torch.Tensor
    matrix: torch.Tensor
    upper: torch.Tensor  # matrix = upper @ upper'
    attempts: torch.Tensor  # for each matrix, the entry of ATTEMPTS that it took
    group_size: int = 1  # of the runs of neighbouring columns that the order keeps together

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """H^-1 right, both in the layer's own column order."""
        half = torch.linalg.solve_triangular(self.upper, take_rows(right, self.order), upper=True)
        solved = torch.linalg.solve_triangular(self.upper.mT, half, upper=False)
        return take_rows(solved, self.order.argsort())


def factor(
    hessian: torch.Tensor,
    layers: Sequence[str],
    shrinkage: torch.Tensor | float = 0.0,
    group_size: int = 1,
) -> Factored:
    """Damp and factor. `shrinkage` also adds that share of each column's own diagonal."""
    order = _solving_order(diagonal(hessian), group_size)
    # The lower factor of the reversed matrix, reversed again, is the upper factor that GPTQ needs.
    backwards = order.flip(1)
    matrix = take_columns(take_rows(hessian, backwards), backwards)
    typical = diagonal(matrix).mean(1, keepdim=True)
    typical = typical.where(typical > 0, 1.0)  # it is 0 if no calibration token reached the layer
    undamped = diagonal(matrix).clone()
    attempts, failed = torch.zeros_like(order[:, 0]), torch.ones_like(order[:, 0], dtype=torch.bool)
    for attempt, (damping, dtype) in enumerate(ATTEMPTS):
        attempts.masked_fill_(failed, attempt)
        damped = undamped * (1 + shrinkage + damping - ATTEMPTS[0][0]) + damping * typical
        diagonal(matrix).copy_(damped.where(failed[:, None], diagonal(matrix)))
        lower, status = torch.linalg.cholesky_ex(matrix.to(dtype))
        if not (failed := status != 0).any():
            lower = lower.float().flip(1, 2)
            return Factored(order, matrix.flip(1, 2), lower, attempts, group_size)
    remedy = "Check that the model answers sensibly before it is quantized."
    layer = layers[int(failed.int().argmax())]
    raise FailedError(Problem("its Hessian cannot be factored, even in float64", layer, remedy))


def _solving_order(use: torch.Tensor, group_size: int) -> torch.Tensor:
    """The most used group first, and within each group the most used column."""
    if group_size == 1:
        return use.argsort(descending=True, stable=True)
    groups = torch.unflatten(use, 1, (-1, group_size))
    order = groups.sum(2).argsort(descending=True, stable=True)
    within = take_rows(groups, order).argsort(descending=True, stable=True)
    return (order[..., None] * group_size + within).flatten(1)
