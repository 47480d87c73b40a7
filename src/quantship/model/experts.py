"""Running a mixture's experts all at once, on indexed tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import signature
from itertools import pairwise
from typing import Any, cast

import torch

from quantship.model.batches import Batch
from quantship.model.sources import stacks_in_memory
from quantship.model.structure import Mixture, Stack

BACKGROUND_SHARE = 0.05  # of a routed token's
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")

Round = Callable[[torch.Tensor], torch.Tensor]


def unrounded(values: torch.Tensor) -> torch.Tensor:
    return values


@dataclass(frozen=True)
class Routing:
    """What a model's own router chose. Each has one row for each token."""

    inputs: torch.Tensor  # x features; or x picks x features, if each pick has its own
    picks: torch.Tensor  # x picks: the experts
    shares: torch.Tensor  # x picks: the weights of their outputs

    def of(self, batch: Batch) -> "Routing":
        """The same without the batch's padding."""
        if batch.real is None:
            return self
        return Routing(*(each.index_select(0, batch.real) for each in vars(self).values()))


@dataclass(frozen=True)
class Routes:
    """The pairs of a token and an expert in one batch, sorted by expert."""

    tokens: torch.Tensor  # each route's row of the inputs
    experts: torch.Tensor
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


def grouped_linear(
    inputs: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """Each expert's linear on its own tokens, with one row of output for each of `tokens`.

    `tokens` lists rows of `inputs`, and expert e has those from offsets[e] to offsets[e + 1].
    """
    spans = zip(weights, pairwise(offsets.tolist()), strict=True)
    return torch.cat([inputs[tokens[start:stop]] @ weight.T for weight, (start, stop) in spans])


@dataclass(frozen=True)
class Experts:
    """One of transformers' modules of stacked experts."""

    module: Any
    mixture: Mixture
    grouped_linear: Callable[..., torch.Tensor] = grouped_linear
    # What becomes of the inputs of each of its two weights on their way in.
    rounding: tuple[Round, Round] = (unrounded, unrounded)

    @property
    def stacks(self) -> tuple[tuple[str, Stack], ...]:
        """The names and layouts of its two weights, in the order that they run."""
        held = stacks_in_memory(self.module, self.mixture)
        return tuple((name, held[name]) for name in _WEIGHTS if name in held)

    def routing(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Routing:
        """Read the arguments with which the model calls the module."""
        if not self.mixture.broadcast:
            given = signature(type(self.module).forward).bind(None, hidden_states, *args, **kwargs)
            return Routing(*(each.flatten(0, -2) for each in [*given.arguments.values()][1:4]))
        copies = hidden_states.unflatten(0, (self.mixture.count, -1)).transpose(0, 1)
        picks = copies.abs().amax(2).topk(self.mixture.picks).indices  # the others are all zeros
        inputs = copies.take_along_dim(picks[..., None], 1)
        return Routing(inputs, picks, torch.ones_like(picks, dtype=inputs.dtype))

    def route(self, routing: Routing, background: int = 0) -> Routes:
        """Sort the picks, and also send `background` evenly spaced tokens to every expert."""
        picks, experts = routing.picks, self.mixture.count
        (count, each), device = picks.shape, picks.device
        rows = count * each if routing.inputs.ndim == 3 else count
        numbers = torch.arange(experts + 1, device=device)
        spaced = (2 * torch.arange(background, device=device) + 1) * rows // (2 * background or 1)
        own = torch.arange(count * each, device=device) // (count * each // rows)
        tokens = torch.cat([own, spaced.repeat(experts)])
        faint = torch.full((experts * background,), BACKGROUND_SHARE / each, device=device)
        shares = torch.cat([routing.shares.flatten().float(), faint])
        everyone = numbers[:-1, None].expand(-1, background).flatten()
        targets, order = torch.cat([picks.flatten(), everyone]).sort(stable=True)
        chosen = order.argsort()[: count * each].view(count, each)
        offsets = torch.searchsorted(targets, numbers)
        return Routes(tokens[order], targets, shares[order], offsets, chosen, background)

    def activate(self, projected: torch.Tensor) -> torch.Tensor:
        """The input of the down projections, from the output of those before them."""
        if len(self.mixture.inputs) == 1:
            return cast(torch.Tensor, self.module.act_fn(projected))
        if hasattr(self.module, "_apply_gate"):
            return cast(torch.Tensor, self.module._apply_gate(projected))
        gate, up = projected.chunk(2, -1)
        return cast(torch.Tensor, self.module.act_fn(gate) * up)

    def expand(self, inputs: torch.Tensor, routes: Routes) -> torch.Tensor:
        """The input of the experts' down projections, with one row for each route."""
        return self.activate(self._project(0, inputs, routes))

    def combine(self, inner: torch.Tensor, routes: Routes) -> torch.Tensor:
        """The experts' weighted output for each token, from what `expand` gave."""
        outputs = self._project(1, inner, routes.onward())
        if getattr(self.module, "has_post_expert_norm", False):
            outputs = self.module._apply_post_expert_norm(outputs, routes.experts)
        shares = routes.shares[routes.chosen].to(outputs.dtype)
        return outputs[routes.chosen].mul_(shares[..., None]).sum(1)

    def forward(self, routing: Routing) -> torch.Tensor:
        """The experts' weighted output for each token."""
        routes = self.route(routing)
        return self.combine(self.expand(routing.inputs.flatten(0, -2), routes), routes)

    def _project(self, which: int, inputs: torch.Tensor, routes: Routes) -> torch.Tensor:
        name, stack = self.stacks[which]
        weights = oriented(getattr(self.module, name), stack)
        outputs = self.grouped_linear(
            self.rounding[which](inputs), weights, routes.tokens, routes.offsets
        )
        biases = getattr(self.module, f"{name}_bias", None)
        return outputs if biases is None else outputs.add_(biases[routes.experts])


def oriented(weights: torch.Tensor, stack: Stack) -> torch.Tensor:
    """A stack as experts x outputs x inputs, or the other way back."""
    return weights.mT if stack.transposed else weights


def as_result(outputs: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Tokens' outputs in the shape of the module's input. Broadcast experts' are summed later."""
    flat = outputs.flatten(0, -2)
    missing = given.numel() // given.shape[-1] - len(flat)
    return torch.nn.functional.pad(flat, (0, 0, 0, missing)).view(*given.shape[:-1], -1)
