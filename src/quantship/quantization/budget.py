"""A size budget, and the schemes among which each unit may choose. It needs only shapes."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import storage
from quantship.checkpoint.schemes import Scheme
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused, plain_linears
from quantship.model.layout import packed_layout
from quantship.model.sizes import table_shape

FORMAT = "compressed-tensors"  # the only one in which modules may differ
MARLIN_BITS = (4, 8)  # vLLM gives integers of any other width to its Humming kernels
FEWEST_TOKENS, MOST_TOKENS = 2**12, 2**15  # that are measured, if there are so many


@dataclass(frozen=True)
class Candidate:
    """One way to store a unit."""

    scheme: Scheme
    size: int  # the bytes of its codes, scales and zero points
    inputs: Scheme | None = None  # what the target GPU really rounds its inputs to


@dataclass(frozen=True)
class Unit:
    """Linears that vLLM fuses, or a block's experts. They must share a scheme."""

    name: str
    linears: tuple[str, ...]
    weights: int
    candidates: tuple[Candidate, ...]  # from the smallest up

    def bits(self, candidate: Candidate) -> float:
        return 8 * candidate.size / self.weights


Mix = Sequence[Candidate]  # one for each unit


@dataclass(frozen=True)
class Budget:
    """So many `bits` for each quantized weight, on average over the units."""

    bits: float
    dense: ModelInfo
    units: tuple[Unit, ...]
    kv_cache: bool = False

    @property
    def weights(self) -> int:
        return sum(unit.weights for unit in self.units)

    @property
    def room(self) -> int:
        """The bytes that all units may take together."""
        return Fraction(str(self.bits)) * self.weights // 8

    def average(self, mix: Mix) -> float:
        return 8 * sum(candidate.size for candidate in mix) / self.weights

    @property
    def facts(self) -> dict[str, str]:
        """For the step's key: the target decides the candidates, and so the result."""
        described = repr([(unit.name, unit.candidates) for unit in self.units])
        return {"candidate schemes": hashlib.sha256(described.encode()).hexdigest()}

    def layout(self, mix: Mix) -> ModelInfo:
        pairs = zip(self.units, mix, strict=True)
        schemes = {name: taken.scheme for unit, taken in pairs for name in unit.linears}
        in_order = {n: schemes[n] for n in structure_of(self.dense).linears if n in schemes}
        return packed_layout(self.dense, FORMAT, in_order, self.kv_cache)

    @cached_property
    def stand_in(self) -> ModelInfo:
        """For planning, before anything is measured: an even mix that spends the budget.

        Some unit has each kind of scheme that could be chosen, since later steps' checks and keys
        depend on which kinds there are.
        """
        mix = [unit.candidates[0] for unit in self.units]
        spare, shown = self.room - sum(each.size for each in mix), dict[object, int]()
        steps = [(n, each) for n, unit in enumerate(self.units) for each in unit.candidates]
        for number, each in sorted(steps, key=lambda step: step[1].size - mix[step[0]].size):
            is_new = _kind(each) not in shown and number not in shown.values()
            if is_new and (added := each.size - mix[number].size) <= spare:
                mix[number], spare, shown[_kind(each)] = each, spare - added, number
        for number, each in sorted(steps, key=lambda step: self.units[step[0]].bits(step[1])):
            may_change = number not in shown.values() or shown.get(_kind(each)) == number
            if may_change and 0 < (added := each.size - mix[number].size) <= spare:
                mix[number], spare = each, spare - added
        return self.layout(mix)

    def kept_bytes(self, tokens: int, itemsize: int) -> int:
        """The activations that measuring keeps, of so many calibration tokens."""
        structure = structure_of(self.dense)
        width = table_shape(self.dense, structure)[1] * itemsize
        return measured_tokens(tokens) * (len(structure.blocks) + 2) * width


def _kind(candidate: Candidate) -> object:
    scheme = candidate.scheme
    return scheme if scheme.inputs or scheme.type == "float" else scheme.type


def measured_tokens(tokens: int) -> int:
    """How many of the calibration tokens to measure on. Each costs three forward passes."""
    return min(tokens, MOST_TOKENS, max(FEWEST_TOKENS, tokens // 4))


def unit_linears(model: ModelInfo, packed: Collection[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the name of each unit that is packed, and its linears, block by block."""
    for block in structure_of(model).blocks:
        experts = {mixture.name: mixture.linears for mixture in block.mixtures}
        for name, linears in {**fused(plain_linears(block)), **experts}.items():
            if linears[0] in packed:
                yield name, linears


@cache
def stored_size(shape: tuple[int, ...], scheme: Scheme) -> int:
    """A linear's bytes, without the few that it has whatever its size, such as its shape."""
    parts = storage(FORMAT, scheme).layout(shape[0], shape[1], scheme).values()
    return sum(part.size for part in parts if len(part.shape) == 2)


def mix_metrics(planned: ModelInfo, dense: ModelInfo | None = None) -> dict[str, Any]:
    """Each unit's scheme and size, if they differ or if `dense`, the source, is given."""
    if not dense and len({packing.scheme for packing in planned.packings}) < 2:
        return {}
    units, total = dict[str, dict[str, Any]](), 0
    for name, linears in unit_linears(dense or planned, planned.packed):
        packings = [planned.packed[linear] for linear in linears]
        size = sum(stored_size(packing.shape, packing.scheme) for packing in packings)
        total += (weights := sum(packing.shape[0] * packing.shape[1] for packing in packings))
        units[name] = {
            "scheme": packings[0].scheme.label,
            "bits": 8 * size / weights,
            "bytes": size,
        }
    average = 8 * sum(unit["bytes"] for unit in units.values()) / total
    return {"average_bits": average, "mix": {"units": units}}
