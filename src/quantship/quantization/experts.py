"""Running and calibrating a mixture's experts all at once, on indexed tokens.

An expert is calibrated on the tokens routed to it, weighted as the router weights them. It also
sees, faintly, a few of all tokens, so that one that is seldom or never picked is calibrated too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantship.quantization.hessian import Sample, Statistics
from quantship.quantization.ops import Ops

BACKGROUND_SHARE = 0.05  # of a routed token's
BACKGROUND_TOKENS = 1024  # over all the batches


@dataclass(frozen=True)
class Routes:
    """The pairs of a token and an expert in one batch, sorted by expert."""

    tokens: torch.Tensor  # each route's row of the inputs
    shares: torch.Tensor  # the router's weight for it, in float32
    offsets: torch.Tensor  # where each expert's routes start, and where the last one's end
    chosen: torch.Tensor  # tokens x picks: the routes that the router chose for each token
    background: int  # how many more routes each expert has

    @property
    def counts(self) -> torch.Tensor:
        """How many tokens the router sent to each expert."""
        return self.offsets.diff() - self.background

    def onward(self) -> "Routes":
        """The same routes, for inputs that already have one row for each."""
        return replace(self, tokens=torch.arange(len(self.tokens), device=self.tokens.device))


def route(mixture: Any, inputs: torch.Tensor, background: int = 0) -> Routes:
    """Ask the mixture's router, and also send `background` evenly spaced tokens to every expert."""
    _, shares, picks = mixture.gate(inputs)
    (count, each), experts, device = picks.shape, len(mixture.experts.down_proj), inputs.device
    numbers = torch.arange(experts + 1, device=device)
    spaced = (2 * torch.arange(background, device=device) + 1) * count // (2 * background or 1)
    tokens = torch.cat([torch.arange(count * each, device=device) // each, spaced.repeat(experts)])
    faint = torch.full((experts * background,), BACKGROUND_SHARE / each, device=device)
    shares = torch.cat([shares.flatten().float(), faint])
    everyone = numbers[:-1, None].expand(-1, background).flatten()
    targets, order = torch.cat([picks.flatten(), everyone]).sort(stable=True)
    chosen = order.argsort()[: count * each].view(count, each)
    offsets = torch.searchsorted(targets, numbers)
    return Routes(tokens[order], shares[order], offsets, chosen, background)


def expand(mixture: Any, inputs: torch.Tensor, routes: Routes, ops: Ops) -> torch.Tensor:
    """The input of the experts' down projections, with one row for each route."""
    stack = mixture.experts
    projected = ops.grouped_linear(inputs, stack.gate_up_proj, routes.tokens, routes.offsets)
    gate, up = projected.chunk(2, -1)
    inner: torch.Tensor = stack.act_fn(gate) * up
    return inner


def combine(mixture: Any, inner: torch.Tensor, routes: Routes, ops: Ops) -> torch.Tensor:
    """The mixture's output for each token, from what `expand` gave."""
    rows = routes.onward().tokens
    outputs = ops.grouped_linear(inner, mixture.experts.down_proj, rows, routes.offsets)
    shares = routes.shares[routes.chosen].to(outputs.dtype)
    return outputs[routes.chosen].mul_(shares[..., None]).sum(1)


def forward(mixture: Any, inputs: torch.Tensor, ops: Ops) -> torch.Tensor:
    """The mixture's output for each token."""
    routes = route(mixture, inputs)
    return combine(mixture, expand(mixture, inputs, routes, ops), routes, ops)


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
