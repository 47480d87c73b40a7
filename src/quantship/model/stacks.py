"""Experts that the files hold as stacks, seen as one linear each, and the other way round.

vLLM loads packed experts one by one, even for a model that is published with stacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import TensorInfo
from quantship.model.structure import Mixture, Stack
from quantship.system.lazy import torch

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel

STACKS_IN_A_BLOCK = 6  # at most: gate, up and down, each with a bias


def expert_shape(model: ModelInfo, mixture: Mixture) -> tuple[int, ...]:
    """The outputs and inputs of an expert's last linear."""
    name = mixture.expert(0)[-1]
    if packing := model.packed.get(name):
        return packing.shape
    if stored := model.tensors.get(f"{name}.weight"):
        return stored.shape
    stack = next(s for s in mixture.stacks if (s.linears, s.part) == ((mixture.output,), "weight"))
    return _member_info(model, stack).shape


def unstacked(model: ModelInfo, mixtures: Iterable[Mixture]) -> ModelInfo:
    """Describe the model with each of these mixtures' experts under its own names."""
    if not (stacks := _stored_stacks(model, mixtures)):
        return model
    tensors = dict(model.tensors)
    for mixture, stack in stacks:
        tensors |= dict.fromkeys(_members(mixture, stack), _member_info(model, stack))
        del tensors[stack.tensor]
    return replace(model, tensors=tensors)


def unstacked_weights(weights: DenseModel, mixtures: Iterable[Mixture]) -> DenseModel:
    """The weights of `unstacked`. A stack is read once while its block is under way."""
    mixtures = list(mixtures)
    places = {
        name: (stack, *divmod(at, len(stack.linears)))
        for mixture, stack in _stored_stacks(weights.info, mixtures)
        for at, name in enumerate(_members(mixture, stack))
    }
    load_stack = lru_cache(STACKS_IN_A_BLOCK)(weights.load)

    def load(name: str) -> torch.Tensor:
        if name not in places:
            return weights.load(name)
        stack, expert, linear = places[name]
        whole = load_stack(stack.tensor)[expert]
        rows = split_rows(whole.T if stack.transposed else whole, stack, axis=0)[linear]
        return rows.clone(memory_format=torch.contiguous_format)

    return replace(weights, info=unstacked(weights.info, mixtures), load=load)


def restacked(model: ModelInfo, mixtures: Iterable[Mixture]) -> ModelInfo:
    """Describe a dense model with stacks wherever transformers can read nothing else."""
    tensors = dict(model.tensors)
    for mixture in mixtures:
        for stack in mixture.restacked:
            first, *_ = [tensors.pop(name) for name in _members(mixture, stack)]
            shape = (len(stack.linears) * first.shape[0], *first.shape[1:])
            shape = shape[::-1] if stack.transposed else shape
            tensors[stack.tensor] = replace(first, shape=(mixture.count, *shape))
    return replace(model, tensors=tensors)


def restacked_weights(weights: DenseModel, mixtures: Iterable[Mixture]) -> DenseModel:
    """The weights of `restacked`."""
    mixtures = list(mixtures)
    stacks = {stack.tensor: (m, stack) for m in mixtures for stack in m.restacked}

    def load(name: str) -> torch.Tensor:
        if name not in stacks:
            return weights.load(name)
        mixture, stack = stacks[name]
        joined = torch.cat(member_weights(weights, mixture, stack))
        whole = torch.unflatten(joined, 0, (mixture.count, -1))
        return whole.mT if stack.transposed else whole

    return replace(weights, info=restacked(weights.info, mixtures), load=load)


def member_weights(weights: DenseModel, mixture: Mixture, stack: Stack) -> list[torch.Tensor]:
    """The pieces that, joined along their rows, make a stack of experts x outputs x inputs."""
    pieces = [weights.load(name) for name in _members(mixture, stack)]
    if stack.interleaved:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        return [torch.stack(pair, 1).flatten(0, 1) for pair in pairs]
    return pieces


def split_rows(joined: torch.Tensor, stack: Stack, axis: int) -> tuple[torch.Tensor, ...]:
    """Views of each of a stack's linears, whose rows are along `axis`."""
    count = len(stack.linears)
    if stack.interleaved:
        return torch.unflatten(joined, axis, (-1, count)).unbind(axis + 1)
    return joined.chunk(count, axis)


def _stored_stacks(model: ModelInfo, mixtures: Iterable[Mixture]) -> list[tuple[Mixture, Stack]]:
    return [(m, stack) for m in mixtures for stack in m.stacks if stack.tensor in model.tensors]


def _members(mixture: Mixture, stack: Stack) -> Iterator[str]:
    for number in range(mixture.count):
        for linear in stack.linears:
            yield f"{mixture.name}.{number}.{linear}.{stack.part}"


def _member_info(model: ModelInfo, stack: Stack) -> TensorInfo:
    stored = model.tensors[stack.tensor]
    rows, *columns = stored.shape[:0:-1] if stack.transposed else stored.shape[1:]
    return replace(stored, shape=(rows // len(stack.linears), *columns))
