"""Running a model on fake tensors, to see what is computed from what.

A fake tensor is a single zero with a shape, so nothing is computed and no memory is taken. Whole
numbers, such as positions, stay real, and code that branches on a value sees zeros.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from quantship.model.skeleton import Skeleton, within
from quantship.model.sources import is_experts

ROWS, POSITIONS = 2, 7
# These change at most the type, or how tokens are arranged in rows.
_COPIES = frozenset("view _unsafe_view reshape _to_copy clone alias detach".split())
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(eq=False)
class Value:
    """A tensor, with all of its copies and casts."""

    operation: str
    inputs: tuple["Value", ...]
    module: str  # the path of the innermost one that was running
    parameter: str = ""  # its path, if it is one
    readers: list["Value"] = field(default_factory=list)


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    module: nn.Module
    inputs: list[Value]  # the hidden states, if it takes any, first
    shapes: list[tuple[int, ...]]
    outputs: list[Value] = field(default_factory=list)
    output_shape: tuple[int, ...] = ()
    results: int = 0  # the length of the tuple that it returned, or 0
    filled: tuple[str, ...] = ()  # keyword arguments into which it put tensors

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0] if self.shapes else ()


@dataclass(frozen=True)
class Trace:
    values: list[Value]  # in the order that they were made
    calls: Mapping[str, list[Call]]  # by path, in the order of each one's first call
    parameters: Mapping[str, Value]


def ancestors(
    values: Iterable[Value], inside: str, through_products: bool = True, until: Iterable[Value] = ()
) -> list[Value]:
    """These values, and those that they are computed from within a module."""
    seen, stops = dict.fromkeys(values), set(until)
    waiting = list(seen)
    while waiting:
        value = waiting.pop()
        if value in stops or not within(value.module, inside):
            continue
        inputs = value.inputs
        if value.operation in _PRODUCTS and not through_products:
            inputs = inputs[-1:]  # the weight
        waiting += (new := [each for each in inputs if each not in seen])
        seen |= dict.fromkeys(new)
    return list(seen)


def fake(like: torch.Tensor) -> torch.Tensor:
    if like.is_floating_point() or like.is_complex():
        return torch.zeros((), dtype=like.dtype).expand(like.shape)
    return torch.zeros(like.shape, dtype=like.dtype)


def trace(skeleton: Skeleton) -> Trace:
    """Run a few tokens of text through a skeleton on the meta device, which this uses up."""
    tracer = _Tracer()
    with ExitStack() as stack:
        for path, module in skeleton.named_modules():
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None:
                    held = module._parameters if name in module._parameters else module._buffers
                    held[name] = tracer.parameter(fake(tensor), f"{path}.{name}".lstrip("."))
            if is_experts(module):  # which ones run depends on values
                module.forward = _fake_experts
            enter, leave = partial(tracer.enter, path), tracer.leave
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        with tracer, torch.no_grad():
            skeleton(input_ids=torch.full((ROWS, POSITIONS), 5), use_cache=False)
    return Trace(tracer.values, dict(tracer.calls), tracer.parameters)


def _fake_experts(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return hidden_states + sum(routing.sum() for routing in _tensors((args, kwargs)))


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    for each in tree_leaves(tree):
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, Mapping):
            yield from _tensors(list(each.values()))


def _entries(kwargs: Mapping[str, Any]) -> dict[str, list[int]]:
    return {k: list(map(id, _tensors(v))) for k, v in kwargs.items() if isinstance(v, Mapping)}


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values: list[Value] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.parameters: dict[str, Value] = {}
        self._running: list[tuple[Call, dict[str, list[int]]]] = []
        self._known: dict[int, tuple[torch.Tensor, Value]] = {}  # an id lasts only with its tensor

    def parameter(self, tensor: torch.Tensor, path: str) -> Any:
        self.parameters[path] = value = Value("parameter", (), "", path)
        self._known[id(tensor)] = tensor, value
        return tensor

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = list(_tensors((args, kwargs.get("hidden_states"), kwargs)))
        shapes = {self._value(tensor): tuple(tensor.shape) for tensor in given}
        call = Call(path, module, list(shapes), list(shapes.values()))
        self.calls[path].append(call)
        self._running.append((call, _entries(kwargs)))

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        (call, before), made = self._running.pop(), list(_tensors(output))
        call.outputs = [*map(self._value, made)]
        call.output_shape = tuple(made[0].shape) if made else ()
        call.results = len(output) if isinstance(output, tuple) else 0
        call.filled = tuple(k for k, now in _entries(kwargs).items() if now != before.get(k))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(_tensors((args, kwargs)))
        result = _run(func, args, kwargs or {}, given)
        name, inputs = func.overloadpacket.__name__, tuple(map(self._value, given))
        for tensor in _tensors(result):
            if name in _COPIES and tensor.shape[-1:] == given[0].shape[-1:]:
                value = inputs[0]
            else:
                value = Value(name, inputs, self._running[-1][0].path if self._running else "")
                self.values.append(value)
                for each in inputs:
                    each.readers.append(value)
            self._known[id(tensor)] = tensor, value
        return result

    def _value(self, tensor: torch.Tensor) -> Value:
        return self._known.setdefault(id(tensor), (tensor, Value("constant", (), "")))[1]


def _run(func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
    is_view = func.is_view and "complex" not in func.__name__  # that one needs real strides
    if is_view or not any(t.is_floating_point() or t.is_complex() for t in given):
        return func(*args, **kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    on_meta = tree_map_only(
        torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs)
    )
    try:
        shapes = func(
            *on_meta[0], **on_meta[1] | ({"device": "meta"} if "device" in kwargs else {})
        )
    except (NotImplementedError, RuntimeError):  # its result's shape depends on values
        return func(*args, **kwargs)
    return tree_map_only(torch.Tensor, fake, shapes)
