"""The edits that an adapter makes to a base tensor. Each holds where its values are stored."""

from dataclasses import dataclass

from quantship.checkpoint.headers import StoredTensor


@dataclass(frozen=True)
class Replacement:
    """A whole new value. A frozen one is PEFT's copy of an embedding or head, left untrained."""

    value: StoredTensor
    frozen: bool = False


@dataclass(frozen=True)
class NewRows:
    """Trainable tokens: new values for some rows."""

    rows: tuple[int, ...]
    values: StoredTensor


@dataclass(frozen=True)
class Experts:
    """One pair of factors that holds an update for each of `count` experts."""

    count: int
    rank: int
    index: int | None  # the one that the target is, or None if it stacks them all


@dataclass(frozen=True)
class InStack:
    """The one expert that an update is for, in a target that stacks them all."""

    expert: int
    transposed: bool  # the stack is experts x inputs x outputs


@dataclass(frozen=True)
class LowRank:
    """The update `weight += scale * up @ down`. DoRA then scales each row to its magnitude."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    magnitude: StoredTensor | None = None
    transposed: bool = False  # the update is the target's transpose
    source_rows: tuple[int, int, int] | None = None  # the target is start to stop of so many rows
    target_rows: range | None = None  # the update is for only these outputs of the target
    experts: Experts | None = None
    in_stack: InStack | None = None


@dataclass(frozen=True)
class Offset:
    """The update `bias += scale * value`."""

    value: StoredTensor
    scale: float


Edit = Replacement | NewRows | LowRank | Offset
IN_ORDER = (Replacement, NewRows, LowRank, Offset)
