"""The quantization grid: each group's scale and zero point, and plain rounding onto them.

Weights are ... x outputs x inputs, and scales and zeros are ... x outputs x groups.
"""

from dataclasses import dataclass

import torch

from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.schemes import Scheme
from quantship.quantization.ops import TORCH_OPS, Ops

CLIPPINGS, CLIPPING_STEP = 8, 0.03  # each candidate's range is so much narrower than the last
SMALLEST_SCALE = 2.0**-24  # float16's, so that an all-zero group divides safely


@dataclass(frozen=True)
class Grid:
    """The scheme, and the type that scales will be served in."""

    scheme: Scheme
    dtype: torch.dtype

    @property
    def top(self) -> int:
        """The highest code."""
        return (1 << self.scheme.bits) - 1

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        """Round scales so that neither the file's float16 nor vLLM's cast to `dtype` moves them."""
        return scales.clamp(min=SMALLEST_SCALE).to(self.dtype).half().float()

    def grouped(self, values: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(values, -1, (self.scheme.groups(values.shape[-1]), -1))


def fit_grid(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None, ops: Ops = TORCH_OPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zeros that span each group or, for a stack, clip it for the least error.

    `importance` is stack x inputs, and weights each column's squared error.
    """
    groups = grid.grouped(weight)
    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
    if importance is None:
        return _spanning(low, high, grid)
    kept = 1 - CLIPPING_STEP * torch.arange(CLIPPINGS, device=weight.device).view(-1, 1, 1, 1)
    scales, zeros = _spanning(low * kept, high * kept, grid)
    errors = ops.clipping_errors(groups, grid.grouped(importance), scales, zeros, grid.top)
    best = errors.min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def round_to_nearest(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None, ops: Ops = TORCH_OPS
) -> PackedWeight:
    scales, zeros = fit_grid(weight, grid, importance, ops)
    codes = (grid.grouped(weight) / scales[..., None]).round_().add_(zeros[..., None])
    return PackedWeight(
        codes.clamp_(0, grid.top).flatten(-2).byte(), scales, zeros.byte(), grid.scheme
    )


def _spanning(
    low: torch.Tensor, high: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    if grid.scheme.symmetric:
        middle = (grid.top + 1) // 2  # there is one more step below zero than above it
        scales = grid.storable(torch.maximum(-low / middle, high / (middle - 1)))
        return scales, torch.full_like(scales, middle)
    scales = grid.storable((high - low) / grid.top)
    return scales, (-low / scales).round_().clamp_(0, grid.top)
