"""The calibration statistics of a mixture's experts.

An expert is calibrated on the tokens routed to it, weighted as the router weights them. It also
sees, faintly, a few of all tokens, so that one that is seldom or never picked is calibrated too.
"""

from collections.abc import Iterable

import torch

from quantship.model.experts import Routes
from quantship.quantization.hessian import Sample, Statistics
from quantship.quantization.ops import Ops

BACKGROUND_TOKENS = 1024  # over all the batches


def sample_routes(routes: Routes, count: int) -> torch.Tensor:
    """Evenly spaced routes of each expert: experts x count. Every expert has some background."""
    steps = 2 * torch.arange(count, device=routes.offsets.device) + 1
    return routes.offsets[:-1, None] + steps * routes.offsets.diff()[:, None] // (2 * count)


def accumulate_experts(
    samples: Iterable[tuple[Sample, Routes]],
    weight: torch.Tensor,
    experts: slice,
    corrects: bool,
    ops: Ops,
) -> Statistics:
    """Sum the statistics of some experts, whose weights are given. Hessians are upper halves."""
    count, outputs, inputs = weight.shape
    hessian = weight.new_zeros(count, inputs, inputs)
    cross = torch.zeros_like(hessian) if corrects else None
    tokens = weight.new_zeros(count)
    for sample, routes in samples:
        tokens += routes.counts[experts] * sample.weight
        shares = routes.shares * sample.weight**0.5
        where = (routes.tokens, shares, routes.offsets[experts.start : experts.stop + 1])
        ops.add_grouped_product(hessian, sample.inputs, None, *where)
        if cross is not None:
            ops.add_grouped_product(cross, sample.inputs, sample.input_error, *where)
    if cross is not None and outputs < inputs:  # the narrower one is quicker to solve for
        return Statistics(hessian, tokens, output_cross=cross @ weight.mT)
    return Statistics(hessian, tokens, input_cross=cross)
