"""A model's structure: its blocks, the linears that share an input, and its experts.

A *name* is a module's full name in the checkpoint's files. A *path* leads to one of transformers'
modules, from its block if it is in one. Sizes are not here: they are in the description.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Task = Literal["generate", "classify", "embed"]

_UP_TO_A_NUMBER = re.compile(r"(.*?\.)??\d+(?=\.|$)")


@dataclass(frozen=True)
class Sublayer:
    """A module, such as attention or an MLP, whose result is that of its last linear."""

    path: str
    results: int = 0  # the length of the tuple that it returns, or 0 for a bare tensor
    norm: str = ""  # the path of a norm that feeds it and nothing else


@dataclass(frozen=True)
class Stage:
    """Linears that read the same input, in the order that they run."""

    linears: tuple[str, ...]  # names
    paths: tuple[str, ...]  # one for each name, unless they are `converted`
    converted: bool = False  # whether transformers joins, splits or reorders rows as it loads them
    ends: Sublayer | None = None
    residual: str = ""  # the path of the module that reads the stream to which its output is added
    # What AWQ may fold a scale into, once it has shown that to be exact: (name, path) of each.
    norm: tuple[str, str] | None = None
    feeders: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Stack:
    """One stored tensor that holds a weight, or a bias, for every expert."""

    tensor: str
    linears: tuple[str, ...]  # that it holds, such as gate_proj and up_proj
    part: str = "weight"
    interleaved: bool = False  # whether the linears' rows alternate
    transposed: bool = False  # experts x inputs x outputs


@dataclass(frozen=True)
class Mixture:
    """Routed experts. Expert N's linears are named `<name>.<N>.<linear>`.

    If the files hold `stacks`, those are the names that they take when they are packed.
    """

    name: str
    path: str
    count: int
    inputs: tuple[str, ...]  # gate and up, or up alone
    output: str
    stacks: tuple[Stack, ...] = ()
    # How to stack them again, if they are stored one by one and transformers cannot read that.
    restacked: tuple[Stack, ...] = ()
    # As in Llama 4: every expert gets every token, times the router's weight for it.
    broadcast: bool = False
    picks: int = 1  # how many experts the router chooses for a token

    def expert(self, number: int) -> tuple[str, ...]:
        """The names of one expert's linears, the output last."""
        return tuple(f"{self.name}.{number}.{linear}" for linear in (*self.inputs, self.output))

    @cached_property
    def linears(self) -> tuple[str, ...]:
        return tuple(name for number in range(self.count) for name in self.expert(number))


@dataclass(frozen=True)
class Block:
    """One of the language model's layers."""

    names: tuple[str, ...]  # what its tensors' names start with; nearly always just one
    path: str
    stages: tuple[Stage | Mixture, ...]  # in the order that they run
    routers: tuple[str, ...] = ()  # names of the matrices that choose experts or tokens
    others: tuple[str, ...] = ()  # names of its other matrices, which cannot be calibrated

    @property
    def mixtures(self) -> Iterator[Mixture]:
        return (stage for stage in self.stages if isinstance(stage, Mixture))

    @property
    def linears(self) -> list[str]:
        """Every linear that can be quantized, each expert's included."""
        return [name for stage in self.stages for name in stage.linears]


@dataclass(frozen=True)
class Structure:
    """What running transformers' own model showed. `structure_of` in catalog.py gives it."""

    task: Task
    blocks: tuple[Block, ...]
    embedding: str
    head: str  # a tied model need not store it, and one that embeds has none
    tied: bool
    decoder: str  # the path of the module that runs the blocks
    towers: tuple[str, ...] = ()  # names of the modules that only images or sound pass through
    carried: tuple[str, ...] = ()  # names of the modules that transformers does not load, as MTP
    others: tuple[str, ...] = ()  # names of the language model's matrices outside its blocks
    tower_paths: tuple[str, ...] = ()
    # Whether a block hands on more than hidden states of rows x positions x features.
    stateful: bool = False
    shared: tuple[str, ...] = ()  # keyword arguments in which blocks leave tensors for later ones
    results: int = 0  # the length of the tuple that a block returns, or 0 for a bare tensor

    @property
    def mixtures(self) -> Iterator[Mixture]:
        return (mixture for block in self.blocks for mixture in block.mixtures)

    @property
    def linears(self) -> list[str]:
        return [name for block in self.blocks for name in block.linears]

    def in_a_tower(self, name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{tower}." for tower in self.towers))

    def block_of(self, name: str) -> int | None:
        """The index of the block that a tensor or module belongs to."""
        return self._indices.get(block_name(name))

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, block in enumerate(self.blocks) for name in block.names}


def block_name(name: str) -> str:
    """The start of a name as far as its first number, as in `model.layers.3`; or nothing."""
    numbered = _UP_TO_A_NUMBER.match(name)
    return numbered[0] if numbered else ""
