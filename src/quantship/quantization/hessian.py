"""H = X'X over a layer's calibration inputs, and its one Cholesky factor."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from quantship.checkpoint.writer import is_finite
from quantship.errors import FailedError, Problem

# Shares of the mean diagonal that are added to it, tried in this order.
ATTEMPTS = (
    (0.01, torch.float32),
    (0.03, torch.float32),
    (0.1, torch.float32),
    (0.1, torch.float64),
)
STRIPS = 6


def add_gram(upper: torch.Tensor, inputs: torch.Tensor) -> None:
    """Add X'X to the upper triangle only, in strips, for little over half of the work."""
    width = max(96, -(-len(upper) // STRIPS))
    for start in range(0, len(upper), width):
        strip = inputs[:, start : start + width]
        upper[start : start + width, start:].addmm_(strip.T, inputs[:, start:])


def mirrored(upper: torch.Tensor) -> torch.Tensor:
    """In place, and by strips, since a wide layer's Hessian is the largest thing in memory."""
    upper.triu_()
    for start in range(0, len(upper), 256):
        strip = slice(start, start + 256)
        upper[start:, strip] += upper[strip, start:].triu(1).T
    return upper


@dataclass(frozen=True)
class Factored:
    """A damped Hessian with its columns in solving order, the most used input first."""

    order: torch.Tensor
    matrix: torch.Tensor
    upper: torch.Tensor  # matrix = upper @ upper.T
    recovery: str  # what it took, if the first attempt failed

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        """H^-1 right, both in the layer's own column order."""
        half = torch.linalg.solve_triangular(self.upper, right[self.order], upper=True)
        solved: torch.Tensor = torch.linalg.solve_triangular(self.upper.T, half, upper=False)
        return solved[self.order.argsort()]


def factor(hessian: torch.Tensor, layer: str) -> Factored:
    order = hessian.diagonal().argsort(descending=True, stable=True)
    # The lower factor of the reversed matrix, reversed again, is the upper factor that GPTQ needs.
    backwards = order.flip(0)
    matrix = hessian[backwards[:, None], backwards]
    diagonal = matrix.diagonal().clone()
    typical = diagonal.mean().item() or 1.0  # 0 if no calibration token reached the layer
    for attempt, (damping, dtype) in enumerate(ATTEMPTS):
        matrix.diagonal().copy_(diagonal + damping * typical)
        lower, failed = torch.linalg.cholesky_ex(matrix.to(dtype))
        if not failed:
            recovery = f"damping raised to {damping} in {dtype}" if attempt else ""
            lower = lower.float().flip(0, 1)
            return Factored(order, matrix.flip(0, 1), lower, recovery)
    remedy = "Check that the model answers sensibly before it is quantized."
    raise FailedError(Problem("its Hessian cannot be factored, even in float64", layer, remedy))


@dataclass(frozen=True)
class Sample:
    """Some tokens' inputs to a layer: tokens x features."""

    inputs: torch.Tensor  # as the quantized model computes them
    exact: torch.Tensor | None = None  # as the original does
    drift: torch.Tensor | None = None  # the error in the residual stream that the output joins

    def weighted(self, weights: torch.Tensor) -> "Sample":
        parts = (self.exact, self.drift)
        return Sample(self.inputs * weights, *(None if p is None else p * weights for p in parts))


@dataclass(frozen=True)
class Statistics:
    hessian: torch.Tensor  # X'X
    pull: torch.Tensor | None  # X' miss, where miss is the error already in the output

    @property
    def finite(self) -> bool:
        return is_finite(self.hessian.diagonal()) and (self.pull is None or is_finite(self.pull))


def gather(samples: Iterable[Sample], weight: torch.Tensor) -> Statistics:
    outputs, inputs = weight.shape
    hessian, pull, weight_last = weight.new_zeros(inputs, inputs), None, False
    for sample in samples:
        add_gram(hessian, sample.inputs)
        if sample.exact is None:
            continue
        miss = sample.exact - sample.inputs
        # X' (D W') and (X' D) W' are equal, and the second is cheaper unless the layer narrows.
        weight_last = sample.drift is None and inputs <= 2 * outputs
        if not weight_last:
            miss = miss @ weight.T if sample.drift is None else sample.drift.addmm(miss, weight.T)
        pull = sample.inputs.T @ miss if pull is None else pull.addmm_(sample.inputs.T, miss)
    if pull is not None and weight_last:
        pull = pull @ weight.T
    return Statistics(mirrored(hessian), pull)
