"""Each group's scale and zero point, and plain rounding onto them."""

from dataclasses import dataclass

import torch

from quantship.checkpoint.packed import PackedWeight, Scheme

CLIPPINGS = tuple(1 - 0.03 * step for step in range(8))
WEIGHTS_PER_CHUNK = 1 << 18  # on a CPU, what stays in cache through all the clippings
SMALLEST_SCALE = 2.0**-24  # float16's, so that an all-zero group divides safely


@dataclass(frozen=True)
class Grid:
    """The scheme, and the type that scales will be served in."""

    scheme: Scheme
    dtype: torch.dtype

    @property
    def top(self) -> int:
        return (1 << self.scheme.bits) - 1

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        """Files hold float16 and vLLM casts that to the model's type. Neither may move a scale."""
        return scales.clamp(min=SMALLEST_SCALE).to(self.dtype).half().float()

    def grouped(self, values: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(values, -1, (self.scheme.groups(values.shape[-1]), -1))


def fit_grid(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zeros: the full range, or the clipping with the least weighted error."""
    if importance is None:
        groups = grid.grouped(weight)
        scales, zeros = _spanning(*_extremes(groups), grid)
        return scales[..., 0], zeros[..., 0]
    rows = max(1, WEIGHTS_PER_CHUNK // weight.shape[1]) if weight.is_cpu else len(weight)
    fits = [
        _best_clipping(grid.grouped(w), grid.grouped(importance), grid) for w in weight.split(rows)
    ]
    return torch.cat([scales for scales, _ in fits]), torch.cat([zeros for _, zeros in fits])


def round_to_nearest(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None
) -> PackedWeight:
    scales, zeros = fit_grid(weight, grid, importance)
    codes = (grid.grouped(weight) / scales[..., None]).round_().add_(zeros[..., None])
    return PackedWeight(
        codes.clamp_(0, grid.top).flatten(1).byte(), scales, zeros.byte(), grid.scheme
    )


def _extremes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _spanning(
    low: torch.Tensor, high: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    if grid.scheme.symmetric:
        middle = (grid.top + 1) // 2  # there is one more step below zero than above it
        scales = grid.storable(torch.maximum(-low / middle, high / (middle - 1)))
        return scales, torch.full_like(scales, middle)
    scales = grid.storable((high - low) / grid.top)
    return scales, (-low / scales).round().clamp(0, grid.top)


def _best_clipping(
    groups: torch.Tensor, importance: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = _extremes(groups)
    clippings = torch.tensor(CLIPPINGS, device=groups.device)[:, None, None, None]
    scales, zeros = _spanning(low * clippings, high * clippings, grid)
    errors = []
    for scale, zero in zip(scales, zeros, strict=True):
        steps = (groups / scale).round_().add_(zero).clamp_(0, grid.top).sub_(zero)
        miss = steps.mul_(scale).sub_(groups)
        errors.append(miss.square_().mul_(importance).sum(-1, keepdim=True))
    best = torch.stack(errors).min(0, keepdim=True).indices
    return scales.gather(0, best)[0, ..., 0], zeros.gather(0, best)[0, ..., 0]
