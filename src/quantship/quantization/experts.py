"""Calibration inputs for each expert of a mixture.

An expert sees the tokens routed to it, weighted as the router weights them. It also sees, faintly,
a share of all tokens, so that one that is seldom or never picked is calibrated too.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from quantship.model.workspace import Activation, Workspace
from quantship.quantization.hessian import Sample

BACKGROUND_WEIGHT = 0.05
BACKGROUND_TOKENS = 256  # at least so many from each batch


@dataclass(frozen=True)
class Expert:
    stacks: Sequence[Any]  # each stream's module of stacked experts
    number: int
    tokens: Sequence[tuple[Activation, Sequence[Activation]]]  # weights, and each stream's inputs
    tokens_routed: int

    @property
    def inputs(self) -> Sequence[torch.Tensor]:
        """The gate and up weights, as views into the stack."""
        return tuple(self.stacks[0].gate_up_proj[self.number].chunk(2))

    @property
    def output(self) -> torch.Tensor:
        weight: torch.Tensor = self.stacks[0].down_proj[self.number]
        return weight

    def entering(self) -> Iterator[Sample]:
        for weights, streams in self.tokens:
            yield Sample(*(inputs() for inputs in streams)).weighted(weights())

    def leaving(self) -> Iterator[Sample]:
        for weights, streams in self.tokens:
            pairs = zip(self.stacks, streams, strict=True)
            yield Sample(*(self._inner(stack, x()) for stack, x in pairs)).weighted(weights())

    def _inner(self, stack: Any, inputs: torch.Tensor) -> torch.Tensor:
        gate, up = (inputs @ stack.gate_up_proj[self.number].T).chunk(2, -1)
        inner: torch.Tensor = stack.act_fn(gate) * up
        return inner


def routed_experts(
    mixtures: Sequence[Any], samples: Iterable[Sample], workspace: Workspace
) -> list[Expert]:
    """Routing follows the quantized stream, since that is the one that will be served."""
    stacks = [mixture.experts for mixture in mixtures]
    count = len(stacks[0].down_proj)
    tokens: list[list[tuple[Activation, list[Activation]]]] = [[] for _ in range(count)]
    routed = torch.zeros(count, dtype=torch.long, device=workspace.device)
    for sample in samples:
        _, shares, chosen = mixtures[0].gate(sample.inputs)
        weights = shares.new_zeros(len(shares), count).scatter_(1, chosen, shares)
        routed += (weights > 0).sum(0)
        background = weights[:: max(1, len(weights) // BACKGROUND_TOKENS)]
        background.clamp_(min=BACKGROUND_WEIGHT / chosen.shape[1])
        streams = [sample.inputs] if sample.exact is None else [sample.inputs, sample.exact]
        for kept, column in zip(tokens, weights.T, strict=True):
            rows = column.nonzero()[:, 0]
            kept.append(
                (workspace.keep(column[rows, None]), [workspace.keep(x[rows]) for x in streams])
            )
    return [Expert(stacks, number, tokens[number], n) for number, n in enumerate(routed.tolist())]
