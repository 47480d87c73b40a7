"""SmoothQuant's channel scaling (Xiao et al., 2023), with the strength that measures best.

Large input channels are scaled down before they are rounded, and the weights that meet them up.
Each candidate is scored by rounding a few tokens and a few rows, so the scaling is known before the
Hessian of the rounded inputs is summed. Everything is a stack, and a scaling is stack x inputs.
"""

from collections.abc import Mapping, Sequence

import torch

from quantship.checkpoint.schemes import Scheme
from quantship.model.rounding import round_inputs
from quantship.quantization.awq import Tie, centred, relative
from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.observers import input_scale
from quantship.quantization.workers import Team

# The powers of a channel's inputs and of its weights. The first is no scaling at all.
STRENGTHS = ((0, 0), (0.15, 0.15), (0.3, 0.3), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2))
SAMPLE_TOKENS, EXPERT_TOKENS = 2048, 512  # over all the batches: a dense layer's, each expert's
TOKENS_SCORED = ROWS_SCORED = 64
SAMPLE_SINKS, SINKS_SCORED = 32, 8
SINK_SHARE = 1 / 256  # of all tokens, as if rows were so long
EXPERT_ROWS = 32  # of each expert, for a scaling that they all share
LONGEST_TOKEN = 3  # times the median's length
GOLDEN_RATIO = (1 + 5**0.5) / 2  # whose multiples' fractions are spread evenly, with no period

Members = torch.Tensor | int  # which of a stack each token goes to, or all of them


def scaled(
    values: torch.Tensor, scaling: torch.Tensor | None, members: Members = 0
) -> torch.Tensor:
    """Inputs as they are once a scaling is folded into what makes them."""
    return values if scaling is None else (values / scaling[members]).to(values.dtype)


def scattered(tokens: torch.Tensor, count: int) -> torch.Tensor:
    """At most `count` tokens. A fixed stride might take every row's first, which is unusual."""
    if (total := tokens.shape[-2]) <= count:
        return tokens
    steps = torch.arange(1, count + 1, device=tokens.device, dtype=torch.float64)
    return tokens.index_select(-2, (steps * GOLDEN_RATIO % 1 * total).long())


def tempered(tokens: torch.Tensor) -> torch.Tensor:
    """Tokens with the longest cut short. Otherwise an attention sink would decide the scaling."""
    lengths: torch.Tensor = tokens.float().norm(dim=-1, keepdim=True)
    allowed = LONGEST_TOKEN * lengths.sort(-2).values[..., lengths.shape[-2] // 2, None, :]
    return tokens * (allowed / lengths.clamp(min=1e-30)).clamp(max=1)


def search_scaling(
    tokens: torch.Tensor,
    readers: Mapping[Grid, Sequence[torch.Tensor]],
    team: Team,
    tie: Tie = lambda values: values,
    undoable: Tie = lambda scaling: scaling,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """The factor for each input channel with which rounding inputs and weights costs the least.

    `tokens` is this worker's sample, and `readers` are the weights that multiply it, by their grid.
    `sinks` are rows' first tokens, which a sample is likely to miss.
    """
    weights = [weight for each in readers.values() for weight in each]
    few = scattered(tokens, -(-TOKENS_SCORED // team.size))
    if sinks is not None and sinks.numel():
        tokens = tempered(torch.cat([tokens, scattered(sinks, -(-SAMPLE_SINKS // team.size))], 1))
        few = _with_sinks(few, scattered(sinks, -(-SINKS_SCORED // team.size)), weights)

    # The fourth power lies between the peak, which sets the step, and the energy, which it costs.
    team.sum(moments := tokens.square().square_().sum(1))
    activity = relative(tie(moments).pow(0.25))
    norms = [torch.linalg.vector_norm(w, dim=1, dtype=torch.float32) for w in weights]
    size = relative(tie(torch.stack(norms).square().sum(0)).sqrt())
    candidates = [undoable(centred(activity**a / size**b)) for a, b in STRENGTHS]
    scalings = team.agreed(torch.stack(candidates))

    every = max(1, sum(weight.shape[1] for weight in weights) // ROWS_SCORED)
    costs = scalings.new_zeros(scalings.shape[:2])
    for grid, each in readers.items() if few.numel() else ():
        rows = torch.cat([weight[:, ::every] for weight in each], 1).float()
        exact = few @ rows.mT
        for cost, scaling in zip(costs, scalings[:, :, None], strict=True):
            rounded = round_to_nearest(rows * scaling, grid).dequantize()
            cost += (_rounded(few / scaling, grid.scheme) @ rounded.mT - exact).square().sum((1, 2))
    team.sum(costs)
    best = costs.nan_to_num(torch.inf).argmin(0)
    return scalings.take_along_dim(best[None, :, None], 0)[0]


def _with_sinks(
    tokens: torch.Tensor, sinks: torch.Tensor, weights: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Tokens and then sinks, whose lengths say how much their errors count.

    A sink is one huge channel, beside which the others round to zero. That matters little, except
    in the MLPs that make or cancel it. There it has huge outputs, which multiply each other.
    """
    count, both = tokens.shape[1], tempered(torch.cat([tokens, sinks], 1))
    outputs = torch.cat([both @ weight.float().mT for weight in weights], 2)
    peaks = outputs.abs_().amax(2, keepdim=True)
    gains = peaks[:, count:] / peaks[:, :count].median().clamp(min=1e-30)
    both[:, count:] *= gains * (SINK_SHARE * count / sinks.shape[1]) ** 0.5
    return both


def _rounded(tokens: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if not scheme.inputs:
        return tokens
    scale = input_scale(tokens.abs().max(), scheme.inputs) if scheme.input_scale else None
    return round_inputs(tokens, scheme.inputs, scale)
