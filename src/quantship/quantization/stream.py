"""Calibration activations on their way through one block, a stage at a time.

A linear is solved on inputs that have passed through the already quantized linears before it.
To get them, the block runs until that linear is called and is then stopped. Finished sublayers
are replaced by their recorded output, so no product is ever computed twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantship.checkpoint.families import Sublayer
from quantship.streaming.model import BlockCall, stubbed
from quantship.streaming.workspace import Kept, Workspace


@dataclass(frozen=True)
class Arrival:
    """One batch as it reaches a linear, and the residual stream where its sublayer began."""

    inputs: torch.Tensor
    residual: torch.Tensor


class _Arrived(Exception):  # noqa: N818 - control flow, not an error
    pass


class Stream:
    def __init__(
        self, block: nn.Module, hidden: list[Kept], calls: Sequence[BlockCall], workspace: Workspace
    ) -> None:
        self.block = block
        self._hidden, self._calls, self._workspace = hidden, calls, workspace
        self._closing: list[Kept] = []  # inputs of the current sublayer's output linear
        self._finished: dict[Sublayer, list[Kept]] = {}

    def arrivals(self, sublayer: Sublayer, linear: str) -> Iterator[Arrival]:
        for number in range(len(self._hidden)):
            arrival = self._run_until(sublayer, linear, number)
            if linear == sublayer.output_path:
                self._closing.append(self._workspace.keep(arrival.inputs))
            yield arrival

    def finish(self, sublayer: Sublayer) -> None:
        """Record the sublayer's output, now that its last linear has its final weights."""
        linear = self.block.get_submodule(sublayer.output_path)
        outputs, self._closing = self._closing, []
        for number, inputs in enumerate(outputs):
            outputs[number] = self._workspace.keep(linear(inputs()))
        self._finished[sublayer] = outputs

    def advance(self) -> None:
        """Replace the block's inputs, in the caller's list, by its outputs."""
        for number, call in enumerate(self._calls):
            with self._shortcuts(number):
                self._hidden[number] = self._workspace.keep(
                    call(self.block, self._hidden[number]())
                )

    def _run_until(self, sublayer: Sublayer, linear: str, number: int) -> Arrival:
        seen: list[torch.Tensor] = []

        def stop(inputs: torch.Tensor) -> None:
            seen.append(inputs)
            raise _Arrived

        norm = self.block.get_submodule(sublayer.norm)
        with (
            self._shortcuts(number),
            norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
            stubbed(self.block.get_submodule(linear), stop),
            suppress(_Arrived),
        ):
            self._calls[number](self.block, self._hidden[number]())
        residual, inputs = seen
        return Arrival(inputs, residual)

    @contextmanager
    def _shortcuts(self, number: int) -> Iterator[None]:
        with ExitStack() as stack:
            for sublayer, outputs in self._finished.items():
                module, norm = map(self.block.get_submodule, (sublayer.module, sublayer.norm))
                stack.enter_context(stubbed(module, _replay(sublayer, outputs[number])))
                stack.enter_context(stubbed(norm, lambda states: states))
            yield


def _replay(sublayer: Sublayer, output: Kept) -> Callable[..., object]:
    def forward(*args: Any, **kwargs: Any) -> object:
        return (output(), None) if sublayer.kind == "attention" else output()

    return forward
