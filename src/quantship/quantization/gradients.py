"""Gradients of a model's output, taken back through it one block at a time.

Each output is given a random direction whose covariance is its Fisher matrix. Half the square of a
change's effect along that direction is then, on average, the KL divergence that the change causes.
The forward pass keeps each block's input, and the backward pass runs the block again from it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantship.evaluation.kinds import Output, output_of
from quantship.evaluation.pooling import embedder, read_pooling
from quantship.model.batches import Batch
from quantship.model.replay import State, loaded
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Activation, Workspace
from quantship.progress import Progress, tracked


class Backward:
    """A backward pass over some batches, which is taken through each block from the last."""

    def __init__(self, model: StreamedModel, batches: Sequence[Batch], progress: Progress) -> None:
        self._model, self._batches = model, batches
        self._in_graph = _InGraph(model.workspace.device, Path())
        self._replays, states = model.embed(batches)
        self._states = [[state] for state in states]  # each batch's, before each block
        for index in tracked(range(model.depth), "measuring the model's outputs", progress):
            block = model.block(index)
            for replay, own in zip(self._replays, self._states, strict=True):
                own.append(model.calls(index, [replay], own[-1:])[0](block))
            del block
        self.predictions = 0  # over which the divergence is a mean
        with model.head() as head, torch.enable_grad():
            self._gradients = [self._start(number, head) for number in range(len(batches))]

    def through(self, index: int, block: nn.Module, number: int) -> None:
        """Take one batch's gradient back through a block, whose hooks then see it."""
        replay = replace(self._replays[number], workspace=self._in_graph)
        state, leaves = _as_leaves(self._states[number].pop())
        # A model may make its first block's input anew, which then depends on no leaf.
        zero = torch.zeros((), device=self._in_graph.device, requires_grad=True)

        def run(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return block(hidden + zero, *args, **kwargs)

        with torch.enable_grad():
            after = self._model.calls(index, [replay], [state])[0](cast(nn.Module, run))
            pairs = zip(_floats(_tree(after)), self._gradients[number], strict=True)
            reached = [(t, gradient()) for t, gradient in pairs if gradient and t.requires_grad]
            outputs, gradients = zip(*reached, strict=True)
            torch.autograd.backward(outputs, gradients)
        self._gradients[number] = self._kept(leaves)

    def _start(
        self, number: int, head: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[Activation | None]:
        """The gradient at what the last block left."""
        model, batch = self._model, self._batches[number]
        state, leaves = _as_leaves(self._states[number].pop())
        final = batch.tokens(model.finish(self._replays[number], state))
        tokens, output = final.detach().requires_grad_(), output_of(model.weights.info)
        for values in _outputs(model, output, batch, tokens, head):
            generator = torch.Generator(values.device).manual_seed(self.predictions)
            values.backward(_direction(output, values.detach(), generator))
            self.predictions += values.numel() if output == "labels" else len(values)
        final.backward(tokens.grad)
        return self._kept(leaves)

    def _kept(self, leaves: Sequence[torch.Tensor]) -> list[Activation | None]:
        store = self._model.workspace.store
        return [None if leaf.grad is None else store(leaf.grad) for leaf in leaves]


def _outputs(
    model: StreamedModel,
    output: Output,
    batch: Batch,
    tokens: torch.Tensor,
    head: Callable[[torch.Tensor], torch.Tensor],
) -> Iterator[torch.Tensor]:
    """What the model makes of last hidden states, a few predictions at a time."""
    if output == "tokens":
        yield from map(head, tokens.split(model.tokens_per_chunk))
        return
    rows = tokens.split([len(row.ids) for row in batch.rows])
    if output == "embedding":
        embed = embedder(read_pooling(model.weights.info))
        yield nn.functional.normalize(torch.stack([embed(states) for states in rows]))
        return
    logits = torch.cat([model.outputs(states[None, -1:]) for states in rows]).float()
    yield logits.log_softmax(-1) if output == "class" else logits


def _direction(output: Output, values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Random signs, scaled. Labels drawn from the model would do, but rare ones make them noisy."""
    signs = torch.empty_like(values).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
    if output in ("tokens", "class"):
        return signs.mul_((values / 2).exp_())
    if output == "labels":
        return signs.mul_((values.sigmoid() * (-values).sigmoid()).sqrt_())
    # For scores the measure is the squared error. For embeddings half of it is 1 less the cosine.
    return signs.mul_(2**0.5) if output == "scores" else signs


class _InGraph(Workspace):
    """Leaves tensors where they are, so that gradients pass through."""

    def store(self, tensor: torch.Tensor) -> Activation:
        return Activation(lambda: tensor)


def _tree(state: State) -> Any:
    return loaded([state.hidden, state.rest, dict(state.shared)])


def _floats(tree: Any) -> list[torch.Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def _as_leaves(state: State) -> tuple[State, list[torch.Tensor]]:
    """The same state on the device, and its tensors, which now gather gradients."""
    tree = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), _tree(state)
    )
    hidden, rest, shared = tree
    return State(Activation(lambda: hidden), rest, shared), _floats(tree)
