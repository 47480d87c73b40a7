"""Quantizing linears that share an input, as one matrix, by any calibrated method."""

from dataclasses import dataclass

import torch

from quantship.checkpoint.packed import PackedWeight
from quantship.quantization import gptq
from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.hessian import Statistics, factor

CORRECTION = 0.35  # of the error so far; undoing all of it overfits the calibration rows
LONGEST_MOVE = 0.25  # of a row's own length
ROWS_SCORED = 32  # of each layer, for its reported error


@dataclass(frozen=True)
class Method:
    name: str  # gptq or awq
    best: bool
    grid: Grid


def solve_layer(
    weight: torch.Tensor, seen: Statistics, scaling: torch.Tensor | None, method: Method, name: str
) -> tuple[PackedWeight, str]:
    """The packed form of weight * scaling, and any recovery that it took."""
    hessian, pull = seen.hessian, seen.pull
    if scaling is not None:
        weight, hessian = weight * scaling, (hessian / scaling).div_(scaling[:, None])
        pull = None if pull is None else pull / scaling[:, None]
    if method.name == "awq" and not method.best:
        return round_to_nearest(weight, method.grid, hessian.diagonal()), ""
    factored = factor(hessian, name)
    if pull is not None:
        move = factored.solve(pull).T.mul_(CORRECTION)
        # A layer with small outputs must not be torn up to undo the error of one with huge ones.
        allowed = LONGEST_MOVE * weight.norm(dim=1) / move.norm(dim=1).clamp(min=1e-30)
        weight = move.mul_(allowed.clamp(max=1)[:, None]).add_(weight)
    return gptq.solve(weight, factored, method.grid, refine=method.best), factored.recovery


def relative_error(weight: torch.Tensor, quantized: torch.Tensor, hessian: torch.Tensor) -> float:
    """In the layer's output on the calibration tokens."""
    every = max(1, len(weight) // ROWS_SCORED)
    signal, noise = weight[::every], weight[::every] - quantized[::every]
    energy, error = (((rows @ hessian) * rows).sum().item() for rows in (signal, noise))
    return float(max(0.0, error / energy) ** 0.5) if energy > 0 else 0.0
