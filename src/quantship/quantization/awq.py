"""AWQ's channel scaling (Lin et al., 2023), with candidates scored from the Hessian.

Weights that meet large inputs are scaled up before rounding, and whatever produces those inputs is
scaled down to match. An error E costs tr(E H E'), so the search needs no forward pass. Weights and
Hessians are stacks, and a scaling is stack x inputs.
"""

from collections.abc import Callable

import torch

from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.hessian import diagonal

STRENGTHS = tuple(step / 10 for step in range(10))  # 0 is no scaling at all
ROWS_SCORED = 256
WIDEST = 32.0  # the most that a channel is scaled either way, which keeps float16 in range

Tie = Callable[[torch.Tensor], torch.Tensor]  # makes equal the channels that must scale together


def search_scaling(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    grid: Grid,
    tie: Tie = lambda values: values,
    undoable: Tie = lambda scaling: scaling,
) -> torch.Tensor:
    """The factor for each input channel with which rounding costs the least.

    `undoable` gives the nearest scaling to a candidate that the feeding module can undo.
    """
    rows = weight[:, :: max(1, weight.shape[1] // ROWS_SCORED)]
    activity = relative(tie(diagonal(hessian)).sqrt())
    size = relative(tie(weight.square().mean(1)).sqrt())
    candidates = [centred(activity**strength) for strength in STRENGTHS]
    candidates += [
        centred(activity**strength / size ** (1 - strength)) for strength in STRENGTHS[2:7]
    ]
    scalings, costs = torch.stack(list(map(undoable, candidates))), []
    for scaling in scalings[:, :, None]:
        error = round_to_nearest(rows * scaling, grid).dequantize().div_(scaling).sub_(rows)
        costs.append(((error @ hessian) * error).sum((1, 2)))
    best = torch.stack(costs).nan_to_num(torch.inf).argmin(0)
    return scalings.take_along_dim(best[None, :, None], 0)[0]


def relative(values: torch.Tensor) -> torch.Tensor:
    """Values over their mean, with a floor so that a dead channel divides nothing by zero."""
    return (values / values.mean(1, keepdim=True).clamp(min=1e-30)).clamp(min=1e-3)


def centred(scaling: torch.Tensor) -> torch.Tensor:
    return (scaling / scaling.log().mean(1, keepdim=True).exp()).clamp(1 / WIDEST, WIDEST)


def fold_into_norm(
    wanted: torch.Tensor, norm: torch.Tensor, offset: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest scaling that a norm stored in `dtype` undoes exactly, and that norm."""
    gain = norm + offset
    stored = (gain / wanted - offset).to(dtype).float()
    scaling = gain / (stored + offset)
    usable = scaling.isfinite() & (scaling > 0)
    return scaling.where(usable, 1.0), stored.where(usable, norm)


def tie_heads(heads: tuple[int, int]) -> Tie:
    """Give one scaling to the query heads that share a value head."""

    def tie(values: torch.Tensor) -> torch.Tensor:
        shared = _by_head(values, heads)
        return shared.mean(2, keepdim=True).expand_as(shared).flatten(1)

    return tie


def row_divisors(scaling: torch.Tensor, rows: int, heads: tuple[int, int]) -> torch.Tensor:
    """What undoes a scaling in the `rows` of the linear before, whose last ones feed this one."""
    divisors = _by_head(scaling, heads)[:, :, 0].flatten(1)
    return torch.nn.functional.pad(divisors, (rows - divisors.shape[1], 0), value=1.0)


def _by_head(values: torch.Tensor, heads: tuple[int, int]) -> torch.Tensor:
    queries, shared = heads
    return values.reshape(len(values), shared, queries // shared, -1)
