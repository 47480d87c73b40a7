"""Calibration activations on their way through one block, a stage at a time.

A linear is solved on inputs that have passed through the already quantized linears before it.
To get them, the block runs until that linear is called and is then stopped. Finished sublayers
are replaced by their recorded output, so no product is ever computed twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantship.checkpoint.conventions import canonical_name
from quantship.model.families import Sublayer
from quantship.model.streamed import BlockCall, stubbed
from quantship.model.workspace import Activation, Workspace


@dataclass(frozen=True)
class Captured:
    """One batch as it reaches a module, and the residual stream where its sublayer began."""

    inputs: torch.Tensor
    residual: torch.Tensor


class _Stop(Exception):  # noqa: N818 - control flow, not an error
    pass


class Stream:
    """A block and its inputs. If the block `is_exact`, its weights are never going to change."""

    def __init__(
        self,
        block: nn.Module,
        hidden: list[Activation],
        calls: Sequence[BlockCall],
        workspace: Workspace,
        is_exact: bool = False,
    ) -> None:
        self.block = block
        self._hidden, self._calls, self._workspace = hidden, calls, workspace
        self._is_exact = is_exact
        # The inputs of the current sublayer's last linear or, if it is exact, its outputs.
        self._pending: list[Activation] = []
        self._finished: dict[Sublayer, list[Activation]] = {}

    def module(self, path: str) -> Any:
        """One of the block's modules, by the name that the files give it."""
        return self.block.get_submodule(canonical_name(path))

    def capture(self, sublayer: Sublayer, path: str) -> Iterator[Captured]:
        """Run each batch as far as the module at `path`."""
        self._pending = []
        for number in range(len(self._hidden)):
            captured = self._run_until(sublayer, path, number)
            if path == sublayer.output_path:
                kept = self.module(path)(captured.inputs) if self._is_exact else captured.inputs
                self._pending.append(self._workspace.store(kept))
            yield captured

    def finish(self, sublayer: Sublayer) -> None:
        """Record the output of attention or an MLP, now that it has its final weights."""
        if not self._pending:  # its last linear was left unquantized
            for _ in self.capture(sublayer, sublayer.output_path):
                pass
        outputs, self._pending = self._pending, []
        if not self._is_exact:
            last = self.module(sublayer.output_path)
            for number, inputs in enumerate(outputs):
                outputs[number] = self._workspace.store(last(inputs()))
        self._finished[sublayer] = outputs

    def finish_with(self, sublayer: Sublayer, outputs: Iterable[torch.Tensor]) -> None:
        """Record a sublayer's output, for one that was computed elsewhere."""
        self._finished[sublayer] = [self._workspace.store(output) for output in outputs]

    def advance(self) -> None:
        """Replace the block's inputs, in the caller's list, by its outputs."""
        for number, call in enumerate(self._calls):
            with self._shortcuts(number):
                output = call(self.block, self._hidden[number]())
            self._hidden[number] = self._workspace.store(output)
        self._finished.clear()

    def _run_until(self, sublayer: Sublayer, path: str, number: int) -> Captured:
        seen: list[torch.Tensor] = []

        def stop(inputs: torch.Tensor) -> None:
            seen.append(inputs)
            raise _Stop

        with (
            self._shortcuts(number),
            self.module(sublayer.norm).register_forward_pre_hook(
                lambda _, args: seen.append(args[0])
            ),
            stubbed(self.module(path), stop),
            suppress(_Stop),
        ):
            self._calls[number](self.block, self._hidden[number]())
        residual, inputs = seen
        return Captured(inputs, residual)

    @contextmanager
    def _shortcuts(self, number: int) -> Iterator[None]:
        with ExitStack() as stack:
            for sublayer, outputs in self._finished.items():
                replay = _replay(sublayer, outputs[number])
                stack.enter_context(stubbed(self.module(sublayer.module), replay))
                stack.enter_context(stubbed(self.module(sublayer.norm), lambda states: states))
            yield


def _replay(sublayer: Sublayer, output: Activation) -> Callable[..., object]:
    def forward(*args: Any, **kwargs: Any) -> object:
        return (output(), None) if sublayer.kind == "attention" else output()

    return forward
