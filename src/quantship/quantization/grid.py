"""The quantization grid: each group's scale and zero point, and plain rounding onto them.

Weights are ... x outputs x inputs, and scales and zeros are ... x outputs x groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from quantship.checkpoint.numbers import FP8, power_of_two_below
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.schemes import E8M0, EVERY_ROW, PER_CHANNEL, Scheme
from quantship.quantization.levels import Levels, levels_of
from quantship.quantization.ops import TORCH_OPS, Ops

CANDIDATES = 8  # scales that are tried for each group
CLIPPING_STEP = 0.03  # for integers, each candidate's range is so much narrower than the last
MXFP4_REACH = 7.25  # with no search, it is better to clip from here to 6 than to double the scale
SHORT_GROUP = 32  # below this, a CPU finds the largest of integers faster than that of floats
OUTLIER = 5  # a weight so many times its block's usual largest in a row is an outlier
SMALLEST_SCALE = 2.0**-24  # float16's, so that an all-zero group divides safely
# A global scale leaves room for a group's largest weight to take this level, and not the top one.
LOWEST_PEAK_LEVEL = 4


@dataclass(frozen=True)
class Grid:
    """The scheme, and the type that scales will be served in."""

    scheme: Scheme
    dtype: torch.dtype
    # Where rows share a scale: for each row, the size of weight that the scale has to reach.
    # It is ... x outputs x 1 for a global scale, and ... x outputs x groups otherwise.
    peaks: torch.Tensor | None = None

    @property
    def levels(self) -> Levels:
        return levels_of(self.scheme)

    @cached_property
    def global_scales(self) -> torch.Tensor | None:
        """NVFP4's, for each row. As a power of two it is exact however a server applies it."""
        if not self.scheme.has_global_scale:
            return None
        assert self.peaks is not None
        room = FP8.largest * LOWEST_PEAK_LEVEL / self.peaks.clamp(min=SMALLEST_SCALE)
        return power_of_two_below(room)

    @property
    def has_e4m3_ratios(self) -> bool:
        """Whether the server rounds each scale to e4m3, in units of its row's largest over 448."""
        return self.scheme.type == "int" and self.scheme.preset == "W4AFP8"

    @property
    def can_refit(self) -> bool:
        """Whether a scale is one row's own and can move by a little. Floats gain nothing by it."""
        return self.scheme.type == "int" and self.scheme.rows == 1 and not self.has_e4m3_ratios

    def group_size(self, columns: int) -> int:
        size = self.scheme.group_size
        return columns if size == PER_CHANNEL else min(size, columns)

    def grouped(self, values: torch.Tensor) -> torch.Tensor:
        """Values with an axis for their groups. A short last group is filled up with zeros."""
        size = self.group_size(values.shape[-1])
        if short := -values.shape[-1] % size:
            values = torch.nn.functional.pad(values, (0, short))
        return torch.unflatten(values, -1, (-1, size))

    def shared_by(self, weight: torch.Tensor, parts: Sequence[int] = ()) -> Grid:
        """The grid with the scales that rows share fixed, so that rows can be solved apart.

        `parts` are the heights of the linears that the matrix joins. No block spans two.
        """
        height, overall = self.scheme.rows, self.scheme.has_global_scale
        if self.peaks is not None or (height == 1 and not overall):
            return self
        groups = weight[..., None, :] if overall else self.grouped(weight)
        peaks = torch.maximum(groups.amax(-1), -groups.amin(-1)).float()
        if overall or height == EVERY_ROW:
            return replace(self, peaks=peaks.amax(-2, keepdim=True).expand_as(peaks))
        linears = torch.split(peaks, list(parts), -2) if parts else (peaks,)
        return replace(self, peaks=torch.cat([_block_peaks(p, self) for p in linears], -2))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Grid:
        """The grid of the rows that `change` takes from a weight."""
        return self if self.peaks is None else replace(self, peaks=change(self.peaks))

    def rows(self, at: slice) -> Grid:
        return self.map(lambda peaks: peaks[..., at, :])

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        """Round scales so that neither the file's type nor the server moves them."""
        if (overall := self.global_scales) is not None:
            # Marlin reads a subnormal scale as 0.
            return FP8.round_((scales * overall).clamp_(min=FP8.smallest_normal)).div_(overall)
        scales = scales.clamp(min=SMALLEST_SCALE)
        if self.scheme.scale_dtype == E8M0:
            return power_of_two_below(scales * 2**0.5)
        return scales.to(self.dtype).to(getattr(torch, self.scheme.scale_dtype)).float()

    def pack(self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> PackedWeight:
        return PackedWeight(codes, scales, zeros.byte(), self.scheme, None, self.global_scales)


def _block_peaks(peaks: torch.Tensor, grid: Grid) -> torch.Tensor:
    """What each block's scale reaches.

    A float's scale is a power of two, since DeepGEMM would round the weights again under any other.
    But a few outliers make a model's attention sinks, so a block's outlier gets the top level.
    """
    rows, height, top = peaks.shape[-2], grid.scheme.rows, grid.levels.top
    padded = torch.nn.functional.pad(peaks, (0, 0, 0, -rows % height))
    blocks = torch.unflatten(padded, -2, (-1, height))
    reach = blocks.amax(-2, keepdim=True)
    if grid.scheme.type == "float":
        usual = blocks.sum(-2, keepdim=True) / (blocks > 0).sum(-2, keepdim=True)
        reach = reach.where(reach > OUTLIER * usual, top * power_of_two_above(reach / top))
    return reach.expand_as(blocks).flatten(-3, -2)[..., :rows, :]


def fit_grid(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None, ops: Ops = TORCH_OPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zeros that span each group or, for a stack, give it the least error.

    `importance` is stack x inputs, and weights each column's squared error.
    """
    grid = grid.shared_by(weight)
    if grid.scheme.rows != 1:
        return _shared(grid)
    if importance is None:
        scales, zeros = _spanning(weight, grid)
        return _with_e4m3_ratios(scales, scales, grid) if grid.has_e4m3_ratios else scales, zeros
    scales, zeros = candidates(weight, grid)
    if grid.has_e4m3_ratios:
        wanted, _ = choose(weight, importance, (scales, zeros), grid, ops)
        scales = _with_e4m3_ratios(scales, wanted, grid)
    return choose(weight, importance, (scales, zeros), grid, ops)


def _spanning(weight: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    if grid.scheme.type == "int":
        return _integer_grid(*_range(weight, grid), grid)
    sizes = _sizes(weight, grid)
    if grid.scheme.scale_dtype == E8M0:
        return _float_grid(power_of_two_above(sizes / MXFP4_REACH), grid)
    return _float_grid(sizes / grid.levels.top, grid)


def candidates(weight: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zeros worth trying for each group of a stack, along a new first axis."""
    step = torch.arange(CANDIDATES, device=weight.device).view(-1, 1, 1, 1)
    if grid.scheme.type == "int":
        (low, high), kept = _range(weight, grid), 1 - CLIPPING_STEP * step
        return _integer_grid(low * kept, high * kept, grid)
    spanning = _sizes(weight, grid) / grid.levels.top
    if grid.scheme.scale_dtype == E8M0:  # the least that clips nothing, and its half
        return _float_grid(power_of_two_above(spanning) / 2 ** step[:2], grid)
    if grid.scheme.has_global_scale:
        # Neighbouring e4m3 values, from one that clips to those that put the largest weight at 4.
        bits = grid.storable(spanning).view(torch.int32) + ((step.int() - 1) << 23 - FP8.mantissa)
        return _float_grid(bits.view(torch.float32), grid)
    # FP8's levels repeat with each doubling, so it gains from a luckier fit and not from clipping.
    return _float_grid(spanning * 2 ** (step / CANDIDATES), grid)


def choose(
    weight: torch.Tensor,
    importance: torch.Tensor,
    among: Sequence[torch.Tensor],
    grid: Grid,
    ops: Ops,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group, the scale and zero among its `candidates` with the least weighted error."""
    scales, zeros = among
    groups, importance = grid.grouped(weight), grid.grouped(importance)
    errors = ops.clipping_errors(groups, importance, scales, zeros, grid.levels)
    best = errors.min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def round_to_nearest(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None, ops: Ops = TORCH_OPS
) -> PackedWeight:
    grid = grid.shared_by(weight)
    scales, zeros = fit_grid(weight, grid, importance, ops)
    codes = grid.levels.encode_(grid.grouped(weight) / scales[..., None], zeros[..., None])
    return grid.pack(codes.flatten(-2)[..., : weight.shape[-1]], scales, zeros)


def join_rows(parts: Sequence[PackedWeight]) -> PackedWeight:
    """The weight whose rows are those of the parts in turn."""
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, torch.Tensor)]
    joined: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts], -2) for n in names}
    return replace(parts[0], **joined)


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The smallest power of two that is no less than each value."""
    return power_of_two_below(values * (2 - 2**-23))


def _range(weight: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    groups = grid.grouped(weight)
    return groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)


def _sizes(weight: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The size of each group's largest weight."""
    groups = grid.grouped(weight).float()
    if groups.shape[-1] >= SHORT_GROUP:
        return torch.maximum(groups.amax(-1), -groups.amin(-1))
    return groups.abs().view(torch.int32).amax(-1).view(torch.float32)


def _shared(grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales of a tensor or of its blocks."""
    assert grid.peaks is not None
    if grid.scheme.type == "int":
        return _integer_grid(-grid.peaks, grid.peaks, grid)
    return _float_grid(grid.peaks / grid.levels.top, grid)


def _float_grid(scales: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    return grid.storable(scales), scales.new_zeros(()).expand_as(scales)


def _integer_grid(
    low: torch.Tensor, high: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zeros that span each range."""
    top = grid.levels.top
    if not grid.scheme.symmetric:
        scales = grid.storable((high - low) / top)
        return scales, (-low / scales).round_().clamp_(0, top)
    middle = (top + 1) // 2  # there is one more step below zero than above it
    scales = grid.storable(torch.maximum(-low / middle, high / (middle - 1)))
    return scales, torch.full_like(scales, middle)


def _with_e4m3_ratios(scales: torch.Tensor, wanted: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Make each row's scales e4m3 multiples of one unit. The largest `wanted` one is 448 units.

    The unit has four significant bits too, so that bfloat16 holds every product.
    """
    largest = wanted.amax(-1, keepdim=True)
    power = power_of_two_below(unit := largest / FP8.largest)
    unit = FP8.round_(unit / power).mul_(power)
    least = 8 * FP8.smallest_normal  # the server divides them by 8, in e4m3
    ratios = FP8.round_((scales / unit).clamp_(min=least))
    return grid.storable(ratios.masked_fill_(wanted == largest, FP8.largest).mul_(unit))
