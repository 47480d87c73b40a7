"""AWQ's channel scaling (Lin et al., 2023), with candidates scored from the Hessian.

Weights that meet large inputs are scaled up before rounding, and whatever produces those inputs is
scaled down to match. An error E costs tr(E H E'), so the search needs no forward pass.
"""

from collections.abc import Callable

import torch

from quantship.quantization.grid import Grid, round_to_nearest

STRENGTHS = tuple(step / 10 for step in range(10))  # 0 is no scaling at all
ROWS_SCORED = 256
WIDEST = 32.0  # the most that a channel is scaled either way, which keeps float16 in range

Tie = Callable[[torch.Tensor], torch.Tensor]  # makes equal the channels that must scale together


def search_scaling(
    weight: torch.Tensor, hessian: torch.Tensor, grid: Grid, tie: Tie
) -> torch.Tensor:
    """A factor for each input channel."""
    rows = weight[:: max(1, len(weight) // ROWS_SCORED)]
    activity = _relative(tie(hessian.diagonal()).sqrt())
    size = _relative(tie(weight.square().mean(0)).sqrt())
    candidates = [_centred(activity**strength) for strength in STRENGTHS]
    candidates += [
        _centred(activity**strength / size ** (1 - strength)) for strength in STRENGTHS[2:7]
    ]
    costs = []
    for scaling in candidates:
        error = round_to_nearest(rows * scaling, grid).dequantize().div_(scaling).sub_(rows)
        costs.append(((error @ hessian) * error).sum())
    return candidates[int(torch.stack(costs).nan_to_num(torch.inf).argmin())]


def _relative(values: torch.Tensor) -> torch.Tensor:
    """To their mean, with a floor so that a dead channel divides nothing by zero."""
    return (values / values.mean().clamp(min=1e-30)).clamp(min=1e-3)


def _centred(scaling: torch.Tensor) -> torch.Tensor:
    return (scaling / scaling.log().mean().exp()).clamp(1 / WIDEST, WIDEST)


def fold_into_norm(
    weight: torch.Tensor, hessian: torch.Tensor, grid: Grid, norm: torch.Tensor, offset: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaling and the new norm. One is taken from the other, so rounding costs nothing."""
    gain = norm + offset
    wanted = search_scaling(weight, hessian, grid, lambda values: values)
    stored = (gain / wanted - offset).to(grid.dtype).float()
    scaling = gain / (stored + offset)
    usable = scaling.isfinite() & (scaling > 0)
    return scaling.where(usable, 1.0), stored.where(usable, norm)


def fold_into_rows(
    weight: torch.Tensor, hessian: torch.Tensor, grid: Grid, rows: int, heads: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaling, and a divisor for the `rows` of the linear before, whose last ones feed this.

    Query heads that share a value head have to share its scaling.
    """
    all_heads, shared = heads

    def by_head(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(shared, all_heads // shared, -1)

    def tie(values: torch.Tensor) -> torch.Tensor:
        return by_head(values).mean(1, keepdim=True).expand_as(by_head(values)).flatten()

    scaling = search_scaling(weight, hessian, grid, tie)
    divisor = by_head(scaling)[:, 0].flatten()
    return scaling, torch.nn.functional.pad(divisor, (rows - len(divisor), 0), value=1.0)
