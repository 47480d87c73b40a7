"""Calibration activations on their way through one block, a stage at a time.

A linear is solved on inputs that have passed through the already quantized linears before it.
To get them, the block runs until that linear is called and is then stopped. Finished sublayers
are replaced by their recorded output, so no product is ever computed twice. Inputs that a server
would round are held, and the linear is fed the rounded ones when the block runs on.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from quantship.model.experts import as_result
from quantship.model.replay import BlockCall, State, Stop, stubbed
from quantship.model.rounding import intercept_inputs
from quantship.model.skeleton import within
from quantship.model.structure import Mixture, Stage, Sublayer
from quantship.model.workspace import Activation, Workspace


@dataclass(frozen=True)
class Captured:
    """One batch as it reaches a stage, and the residual stream that the stage's output joins."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    residual: torch.Tensor | None

    @property
    def inputs(self) -> torch.Tensor:
        first: torch.Tensor = (*self.args, *self.kwargs.values())[0]
        return first


class Stream:
    """A block and its calls. If the block `is_exact`, its weights are never going to change."""

    def __init__(
        self, block: nn.Module, calls: list[BlockCall], workspace: Workspace, is_exact: bool = False
    ) -> None:
        self.block, self._calls, self._workspace, self._is_exact = block, calls, workspace, is_exact
        # The inputs of the current sublayer's last linear or, if it is exact, its outputs.
        self._pending: list[Activation] = []
        self._finished: dict[Sublayer | Mixture, list[Activation]] = {}
        self._fed: dict[str, list[Activation]] = {}  # by a linear's path, in place of its inputs
        self.running = 0  # the number of the batch that is in the block

    def module(self, path: str) -> Any:
        return self.block.get_submodule(path)

    def capture(self, stage: Stage | Mixture) -> Iterator[Captured]:
        """Run each batch as far as the stage."""
        self._pending = []
        for number in range(len(self._calls)):
            captured = self._run_until(stage, number)
            if isinstance(stage, Stage) and stage.ends:
                kept = captured.inputs
                kept = self.module(stage.paths[0])(kept) if self._is_exact else kept
                self._pending.append(self._workspace.store(kept))
            yield captured

    def hold(self, stage: Stage, residual: bool) -> tuple[list[Activation], list[Activation]]:
        """Keep each batch's inputs to the stage and, if asked, its residual, to go over again."""
        inputs, residuals, store = [], [], self._workspace.store
        for captured in self.capture(stage):
            inputs.append(self._pending.pop() if stage.ends else store(captured.inputs))
            if residual and captured.residual is not None:
                residuals.append(store(captured.residual))
        if stage.ends:
            self._stop_feeding(stage.ends)
        return inputs, residuals

    def feed(self, stage: Stage, paths: Sequence[str], inputs: list[Activation]) -> None:
        """From now on, give some of a stage's linears these inputs in place of their own."""
        if stage.ends:
            self._pending = inputs
        else:
            self._fed |= dict.fromkeys(paths, inputs)

    def finish(self, stage: Stage) -> None:
        """Record the output of the sublayer that a stage ends, now that it has its last weights."""
        if not stage.ends:
            return
        if not self._pending:  # it was left unquantized
            for _ in self.capture(stage):
                pass
        outputs, self._pending = self._pending, []
        if not self._is_exact:
            last = self.module(stage.paths[0])
            for number, inputs in enumerate(outputs):
                outputs[number] = self._workspace.store(last(inputs()))
        self._finished[stage.ends] = outputs
        self._stop_feeding(stage.ends)

    def finish_with(self, mixture: Mixture, outputs: Iterable[torch.Tensor]) -> None:
        """Record the experts' output for each batch, which was computed elsewhere."""
        self._finished[mixture] = [self._workspace.store(output) for output in outputs]

    def advance(self) -> list[State]:
        """The states that the block leaves. Each batch's input is dropped as its output is made."""
        states = []
        for number in range(len(self._calls)):
            with self._shortcuts(number):
                states.append(self._calls.pop(0)(self.block))
        self._finished.clear()
        self._fed.clear()
        return states

    def _stop_feeding(self, done: Sublayer) -> None:
        self._fed = {path: x for path, x in self._fed.items() if not within(path, done.path)}

    def _run_until(self, stage: Stage | Mixture, number: int) -> Captured:
        residuals: list[torch.Tensor] = []
        captured = []

        def stop(*args: Any, **kwargs: Any) -> None:
            captured.append(Captured(args, kwargs, residuals[0] if residuals else None))
            raise Stop

        def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            residuals.append((*args, *kwargs.values())[0])

        with self._shortcuts(number), ExitStack() as stack, suppress(Stop):
            path = stage.paths[0] if isinstance(stage, Stage) else stage.path
            stack.enter_context(stubbed(self.module(path), stop))
            if isinstance(stage, Stage) and stage.residual:
                reader = self.module(stage.residual)
                stack.enter_context(reader.register_forward_pre_hook(note, with_kwargs=True))
            self._calls[number](self.block)
        return captured[0]

    @contextmanager
    def _shortcuts(self, number: int) -> Iterator[None]:
        self.running = number
        with ExitStack() as stack:
            for path, inputs in self._fed.items():
                fed = partial(_instead, inputs[number])
                stack.enter_context(intercept_inputs(self.module(path), fed))
            for part, outputs in self._finished.items():
                replay = partial(_replay, part, outputs[number])
                stack.enter_context(stubbed(self.module(part.path), replay))
                if isinstance(part, Sublayer) and part.norm:
                    stack.enter_context(stubbed(self.module(part.norm), lambda states: states))
            yield


def _instead(inputs: Activation, _: torch.Tensor) -> torch.Tensor:
    return inputs()


def _replay(part: Sublayer | Mixture, output: Activation, *args: Any, **kwargs: Any) -> object:
    if isinstance(part, Mixture):
        return as_result(output(), (*args, *kwargs.values())[0])
    result = output().clone()  # the block may add to it in place
    return (result, *[None] * (part.results - 1)) if part.results else result
