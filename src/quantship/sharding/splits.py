"""How vLLM divides each linear layer among its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import Family, head_counts, linear_shape, units

OUTPUTS, INPUTS = 0, 1


@dataclass(frozen=True)
class Segment:
    """A whole layer, or q, k, v, gate or up within a fused one. Each is divided on its own."""

    start: int
    size: int
    pieces: int  # fewer than the ranks where they share a key and value head


@dataclass(frozen=True)
class Split:
    module: str
    axis: int
    segments: tuple[Segment, ...]


def splits(model: ModelInfo, family: Family, ranks: int) -> Iterator[Split]:
    heads, kv_heads = head_counts(model)
    shared = min(ranks, kv_heads)
    for unit in units(model, family):
        # Each output's share of a fused layer, and the pieces that it is cut into.
        roles = [(1, ranks)] * 2
        if unit.kind == "attention":
            roles = [(heads, ranks), (kv_heads, shared), (kv_heads, shared)]
        by_module = [roles] if len(unit.inputs) == 1 else [[role] for role in roles]
        for module, parts in zip(unit.input_paths, by_module, strict=True):
            rows, shares = linear_shape(model, module)[OUTPUTS], sum(share for share, _ in parts)
            segments: list[Segment] = []
            for share, pieces in parts:
                segments.append(
                    Segment(sum(s.size for s in segments), rows * share // shares, pieces)
                )
            yield Split(module, OUTPUTS, tuple(segments))
        inputs = linear_shape(model, unit.output_path)[INPUTS]
        yield Split(unit.output_path, INPUTS, (Segment(0, inputs, ranks),))
