"""How vLLM divides each linear layer among its ranks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import Packing
from quantship.model.families import Family, head_counts, linear_shape, units

OUTPUTS, INPUTS = 0, 1


@dataclass(frozen=True)
class Segment:
    """A whole layer, or q, k, v, gate or up within a fused one. Each is divided on its own."""

    start: int
    size: int
    pieces: int  # fewer than the ranks where they share a key and value head


@dataclass(frozen=True)
class Layer:
    module: str = field(compare=False)
    kind: str  # attention, mlp or experts
    axis: int  # the one that is divided
    shape: tuple[int, ...]
    packing: Packing | None
    # For each segment: its share of the axis, and the most pieces that it can be cut into.
    shares: tuple[tuple[int, int | None], ...] = ((1, None),)

    @property
    def width(self) -> int:
        """Of the MLP or expert that it belongs to."""
        return self.shape[self.axis] // len(self.shares)

    def widened(self, width: int) -> "Layer":
        shape = list(self.shape)
        shape[self.axis] = width * len(self.shares)
        packing = self.packing and replace(self.packing, shape=tuple(shape))
        return replace(self, shape=tuple(shape), packing=packing)

    def segments(self, ranks: int) -> Iterator[Segment]:
        start, total = 0, sum(share for share, _ in self.shares)
        for share, most in self.shares:
            size = self.shape[self.axis] * share // total
            yield Segment(start, size, min(ranks, most or ranks))
            start += size


def layers(model: ModelInfo, family: Family) -> Iterator[Layer]:
    heads, kv_heads = head_counts(model)

    def layer(module: str, kind: str, axis: int) -> Layer:
        return Layer(module, kind, axis, linear_shape(model, module), model.packed.get(module))

    for unit in units(model, family):
        kind = "experts" if ".experts." in unit.module else unit.kind
        shares: list[tuple[int, int | None]] = [(1, None)] * 2
        if kind == "attention":
            shares = [(heads, None), (kv_heads, kv_heads), (kv_heads, kv_heads)]
        by_module = [shares] if len(unit.inputs) == 1 else [[share] for share in shares]
        for module, own in zip(unit.input_paths, by_module, strict=True):
            yield replace(layer(module, kind, OUTPUTS), shares=tuple(own))
        yield layer(unit.output_path, kind, INPUTS)


def distinct(every: Iterable[Layer]) -> Counter[Layer]:
    """The first layer of each kind and shape, and how many are like it."""
    return Counter(every)
