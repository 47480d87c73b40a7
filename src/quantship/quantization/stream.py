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

from quantship.checkpoint.conventions import plain_name
from quantship.model.families import Sublayer
from quantship.model.streamed import BlockCall, stubbed
from quantship.model.workspace import Activation, Workspace


@dataclass(frozen=True)
class Arrival:
    """One batch as it reaches a module, and the residual stream where its sublayer began."""

    inputs: torch.Tensor
    residual: torch.Tensor


class _Arrived(Exception):  # noqa: N818 - control flow, not an error
    pass


class Stream:
    def __init__(
        self,
        block: nn.Module,
        hidden: list[Activation],
        calls: Sequence[BlockCall],
        workspace: Workspace,
    ) -> None:
        self.block = block
        self._hidden, self._calls, self._workspace = hidden, calls, workspace
        self._closing: list[Activation] = []  # inputs of the module that ends the current sublayer
        self._finished: dict[Sublayer, list[Activation]] = {}

    def module(self, path: str) -> Any:
        """By the name that the files give it."""
        return self.block.get_submodule(plain_name(path))

    def arrivals(self, sublayer: Sublayer, path: str) -> Iterator[Arrival]:
        closes = path == _closer(sublayer)
        self._closing = []
        for number in range(len(self._hidden)):
            arrival = self._run_until(sublayer, path, number)
            if closes:
                self._closing.append(self._workspace.keep(arrival.inputs))
            yield arrival

    def finish(self, sublayer: Sublayer) -> None:
        """Record the sublayer's output, now that it has its final weights."""
        closer = self.module(_closer(sublayer))
        if not self._closing:  # its last linear was left unquantized
            for _ in self.arrivals(sublayer, _closer(sublayer)):
                pass
        outputs, self._closing = self._closing, []
        for number, inputs in enumerate(outputs):
            outputs[number] = self._workspace.keep(closer(inputs()))
        self._finished[sublayer] = outputs

    def advance(self) -> None:
        """Replace the block's inputs, in the caller's list, by its outputs."""
        for number, call in enumerate(self._calls):
            with self._shortcuts(number):
                self._hidden[number] = self._workspace.keep(
                    call(self.block, self._hidden[number]())
                )

    def _run_until(self, sublayer: Sublayer, path: str, number: int) -> Arrival:
        seen: list[torch.Tensor] = []

        def stop(inputs: torch.Tensor) -> None:
            seen.append(inputs)
            raise _Arrived

        with (
            self._shortcuts(number),
            self.module(sublayer.norm).register_forward_pre_hook(
                lambda _, args: seen.append(args[0])
            ),
            stubbed(self.module(path), stop),
            suppress(_Arrived),
        ):
            self._calls[number](self.block, self._hidden[number]())
        residual, inputs = seen
        return Arrival(inputs, residual)

    @contextmanager
    def _shortcuts(self, number: int) -> Iterator[None]:
        with ExitStack() as stack:
            for sublayer, outputs in self._finished.items():
                replay = _replay(sublayer, outputs[number])
                stack.enter_context(stubbed(self.module(sublayer.module), replay))
                stack.enter_context(stubbed(self.module(sublayer.norm), lambda states: states))
            yield


def _closer(sublayer: Sublayer) -> str:
    return sublayer.module if sublayer.kind == "experts" else sublayer.output_path


def _replay(sublayer: Sublayer, output: Activation) -> Callable[..., object]:
    def forward(*args: Any, **kwargs: Any) -> object:
        return (output(), None) if sublayer.kind == "attention" else output()

    return forward
