"""Running a model's blocks one at a time, with the arguments that its own code gives them.

The model's forward pass runs with every block stubbed, which shows what it passes to each. So
masks, rotary tables, scaling and image features are always transformers' own. Where it changes the
hidden states between two blocks, or hands on more than those, it runs again with the stubs
returning the earlier block's real result, as far as the later one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from quantship.model.structure import Structure
from quantship.model.workspace import Activation, Workspace

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # with activations in place of large tensors


class Stop(Exception):  # noqa: N818 - control flow, not an error
    """Raised by a stub, to end a forward pass early."""


@contextmanager
def stubbed(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """Replace a module's forward pass for a while."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


@contextmanager
def blocks_stubbed(blocks: Sequence[nn.Module], forward: Callable[..., object]) -> Iterator[None]:
    """Call `forward(index, hidden_states, *args, **kwargs)` in place of each block."""
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(stubbed(block, partial(forward, index)))
        yield


def stored(tree: Any, workspace: Workspace) -> Any:
    """Nested tuples and dicts, with each tensor of three or more axes put in the workspace."""
    return tree_map_only(torch.Tensor, lambda t: workspace.store(t) if t.ndim > 2 else t, tree)


def loaded(tree: Any) -> Any:
    return tree_map_only(Activation, Activation.__call__, tree)


@dataclass(frozen=True)
class State:
    """What one batch takes from a block to the next."""

    hidden: Activation
    rest: tuple[Any, ...] | None = None  # the block's other results, if it returns a tuple
    # What blocks have left for later ones, such as keys and values, by the argument's name.
    shared: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)

    def as_result(self) -> Any:
        """What the block returned. It is a copy, since models add to their states in place."""
        hidden = self.hidden().clone()
        return hidden if self.rest is None else (hidden, *loaded(self.rest))


class BlockCall:
    """One batch's call of a block, which may be made many times, whole or in part."""

    def __init__(
        self, before: State, arguments: Arguments, structure: Structure, workspace: Workspace
    ) -> None:
        self._hidden, self._arguments = before.hidden, arguments
        self._shared = {name: dict(before.shared.get(name, {})) for name in structure.shared}
        self._stateful, self._workspace = structure.stateful, workspace

    def __call__(self, block: nn.Module) -> State:
        (args, kwargs), shared = loaded(self._arguments), loaded(self._shared)
        given = {name: dict(entries) for name, entries in shared.items()}
        try:
            result = block(self._hidden().clone(), *args, **kwargs | shared)
        finally:  # a later call may skip the module that left them
            for name, entries in shared.items():
                new = {key: e for key, e in entries.items() if e is not given[name].get(key)}
                self._shared[name] |= stored(new, self._workspace)
        if isinstance(result, torch.Tensor):
            return State(self._workspace.store(result), None, self._shared)
        rest = tuple(result[1:]) if self._stateful else (None,) * (len(result) - 1)
        return State(self._workspace.store(result[0]), stored(rest, self._workspace), self._shared)


@dataclass(frozen=True)
class Replay:
    """One batch's way through the decoder."""

    decoder: nn.Module
    blocks: Sequence[nn.Module]
    structure: Structure
    workspace: Workspace
    arguments: Arguments  # the decoder's
    recorded: Sequence[Arguments]  # each block's, unless the structure is stateful
    changed: frozenset[int]  # blocks whose input is not the output of the one before

    def call(self, index: int, state: State) -> BlockCall:
        """A block's call, given the state that the one before it left."""
        if not self.structure.stateful and index not in self.changed:
            return BlockCall(state, self.recorded[index], self.structure, self.workspace)
        seen: list[Any] = []

        def stub(number: int, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if number < index:
                return state.as_result()
            kwargs = {name: v for name, v in kwargs.items() if name not in self.structure.shared}
            seen.extend([hidden_states, (args, kwargs)])
            raise Stop

        with suppress(Stop):
            self._run(stub)
        before = State(self.workspace.store(seen[0]), shared=state.shared)
        own = stored(seen[1], self.workspace) if self.structure.stateful else self.recorded[index]
        return BlockCall(before, own, self.structure, self.workspace)

    def finish(self, state: State) -> Any:
        """The decoder's output, given the state that the last block left."""
        result = state.as_result()
        return self._run(lambda *_, **__: result)

    def _run(self, stub: Callable[..., object]) -> Any:
        args, kwargs = loaded(self.arguments)
        with blocks_stubbed(self.blocks, stub):
            return self.decoder(*args, **kwargs)


def record(
    forward: Callable[[], object],
    decoder: nn.Module,
    blocks: Sequence[nn.Module],
    structure: Structure,
    workspace: Workspace,
) -> tuple[Replay, State]:
    """Run `forward` without blocks. Give the batch's replay, and the first block's input."""
    given: list[Arguments] = []
    recorded: list[Arguments] = []
    first: list[State] = []
    changed = set()
    handed: tuple[torch.Tensor, int] | None = None  # what a stub returned, and its count of edits

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kept = stored((args, kwargs), workspace)
        if not structure.stateful and (embedded := kwargs.get("inputs_embeds")) is not None:
            kept[1]["inputs_embeds"] = embedded.new_zeros(()).expand_as(embedded)  # only its shape
        given.append(kept)

    def stub(index: int, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal handed
        if not handed:
            first.append(State(workspace.store(hidden_states.clone())))
        elif hidden_states is not handed[0] or hidden_states._version != handed[1]:
            changed.add(index)
        recorded.append((args, kwargs))
        if structure.stateful or index + 1 == len(blocks):
            raise Stop
        handed, rest = (hidden_states, hidden_states._version), [None] * (structure.results - 1)
        return (hidden_states, *rest) if structure.results else hidden_states

    with (
        decoder.register_forward_pre_hook(note, with_kwargs=True),
        blocks_stubbed(blocks, stub),
        suppress(Stop),
    ):
        forward()
    own = () if structure.stateful else recorded
    replay = Replay(decoder, blocks, structure, workspace, given[0], own, frozenset(changed))
    return replay, first[0]
