"""Exact repairs and their cost, worked out from shapes alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from quantship.checkpoint.families import REWRITABLE
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import DTYPES
from quantship.checkpoint.packed import PER_CHANNEL, Packing, Scheme
from quantship.sharding.declaration import reorders_columns, unreadable
from quantship.sharding.layers import Layer
from quantship.sharding.rules import Judge, layer_problems
from quantship.sharding.versions import GROUP_SIZES

Strategy = Literal["auto", "pad", "split"]

_BEYOND_REPAIR = "heads kv-heads experts vocabulary vision too-new fused tensors".split()
_PADDED = {"mlp": "the MLP", "experts": "the experts"}
_STRICTEST = "compressed-tensors"  # what serves in this format serves in any


@dataclass(frozen=True)
class Repair:
    changes: tuple[str, ...] = ()
    added_bytes: int = 0
    widths: Mapping[str, int] = field(default_factory=dict)  # by the layers' kind
    format: str | None = None  # with the scheme: how to pack it again, if at all
    scheme: Scheme | None = None
    group_size: int = PER_CHANNEL

    def __str__(self) -> str:
        return ", ".join(self.changes) or "nothing to repair"


def repairs(
    judge: Judge, sizes: Sequence[int], strategy: Strategy = "auto", group_size: int | None = None
) -> list[Repair]:
    """Every way to serve at all the sizes, cheapest first. For a dense model, with a `group_size`,
    to serve once it is quantized with it; 0 there stands for whichever size costs least.
    """
    model = judge.model
    codes = {problem.code for ranks in sizes for problem in judge.problems(ranks)}
    if not judge.is_known or codes.intersection(_BEYOND_REPAIR):
        return []
    rewriting: tuple[str, ...] = ()
    if judge.model_type in REWRITABLE:
        rewriting = (f"rewrite {judge.model_type} as {model.config['model_type']}",)
    if not model.packed:
        found = _for_dense(judge, sizes, strategy, group_size)
        if judge.given.declared:
            rewriting = (*rewriting, "remove the stale quantization config")
    elif _can_repack(judge):
        found = _for_packed(judge, sizes, strategy, group_size, bool(codes or rewriting))
    else:
        return [] if codes or rewriting else [Repair()]
    return [replace(repair, changes=(*rewriting, *repair.changes)) for repair in found]


def _can_repack(judge: Judge) -> bool:
    model = judge.model
    in_layers = sum(count for layer, count in judge.layers.items() if layer.packing)
    formats = {packing.format for packing in model.packed.values()}
    return (
        in_layers == len(model.packed)
        and formats <= WRITABLE.keys()
        and not reorders_columns(model)
    )


def _for_dense(
    judge: Judge, sizes: Sequence[int], strategy: Strategy, group_size: int | None
) -> list[Repair]:
    groups = (group_size,) if group_size else GROUP_SIZES if group_size == 0 else ()
    ranked = []
    for group in (group for group in groups if group != PER_CHANNEL):
        scheme = Scheme(4, group, symmetric=True)
        packed = {
            replace(layer, packing=Packing(_STRICTEST, layer.shape, scheme, ())): count
            for layer, count in judge.layers.items()
        }
        if (widths := _widths(judge, list(packed), sizes, strategy)) is not None:
            cost = sum(n * _bytes(_padded(layer, widths), 2) for layer, n in packed.items())
            ranked.append((cost, _repair(judge, widths, None, None, group)))
    if ranked or (group_size and group_size != PER_CHANNEL):
        ranked = ranked if strategy == "pad" else sorted(ranked, key=lambda entry: entry[0])
        return [repair for _, repair in ranked]
    widths = _widths(judge, list(judge.layers), sizes, strategy)
    return [] if widths is None else [_repair(judge, widths, None, None, PER_CHANNEL)]


def _for_packed(
    judge: Judge, sizes: Sequence[int], strategy: Strategy, group_size: int | None, must_act: bool
) -> list[Repair]:
    packings = list(dict.fromkeys(judge.model.packed.values()))
    own = {packing.scheme.group_size for packing in packings}
    is_version_2 = any(packing.variant == "gptq_v2" for packing in packings)
    if not must_act and not is_version_2 and (not group_size or own == {group_size}):
        return [Repair(group_size=packings[0].scheme.group_size)]
    bits = max(4, *(packing.scheme.bits for packing in packings))
    symmetric = all(packing.scheme.symmetric for packing in packings)
    kept = tuple(own) if len(own) == 1 else ()
    groups = (group_size,) if group_size else kept if strategy == "pad" else (*kept, *GROUP_SIZES)
    # A group can be split by repeating its scale, and never joined to another.
    groups = tuple(g for g in groups if all(o in (g, PER_CHANNEL) or o % g == 0 < g for o in own))
    for format in dict.fromkeys((packings[0].format, *WRITABLE)):
        if format == "gptq" and not symmetric:
            continue  # version 1 cannot hold a zero point of 0
        schemes = (Scheme(bits, group, symmetric) for group in dict.fromkeys(groups))
        if found := list(_packed_as(judge, sizes, strategy, format, schemes)):
            return sorted(found, key=lambda repair: repair.added_bytes)
    return []


def _packed_as(
    judge: Judge, sizes: Sequence[int], strategy: Strategy, format: str, schemes: Iterator[Scheme]
) -> Iterator[Repair]:
    skips = any(not layer.packing for layer in judge.layers) or judge.family.towers
    if skips and not judge.rules.formats[format].can_skip:
        return
    for scheme in schemes:
        if not unreadable(Packing(format, (), scheme, ()), judge.rules):
            repacked = [_repacked(layer, format, scheme) for layer in judge.layers]
            if (widths := _widths(judge, repacked, sizes, strategy)) is not None:
                yield _repair(judge, widths, format, scheme, scheme.group_size)


def _widths(
    judge: Judge, every: Sequence[Layer], sizes: Sequence[int], strategy: Strategy
) -> dict[str, int] | None:
    """The narrowest MLP and experts with which all the layers serve, if there are any."""
    widths = {}
    for kind in dict.fromkeys(layer.kind for layer in every):
        own = [layer for layer in every if layer.kind == kind]
        if not layer_problems(own, sizes, judge.rules):
            continue
        if kind not in _PADDED or strategy == "split":
            return None
        steps = [math.lcm(*sizes) * multiple for multiple in (1, 8, 32, 64, 128, 256)]
        for width in (-(-own[0].width // step) * step for step in steps):
            if not layer_problems([layer.widened(width) for layer in own], sizes, judge.rules):
                widths[kind] = width
                break
        else:
            return None
    return widths


def _repair(
    judge: Judge, widths: Mapping[str, int], format: str | None, scheme: Scheme | None, group: int
) -> Repair:
    before = {layer.kind: layer.width for layer in judge.layers}
    changes = [f"pad {_PADDED[k]} from {before[k]} to {width}" for k, width in widths.items()]
    if format and scheme:
        packings = set(judge.model.packed.values())
        if others := {packing.scheme.group_size for packing in packings} - {group}:
            changes.append(f"split groups of {max(others)} into {group}")
        if any(
            (p.format, p.scheme.bits) != (format, scheme.bits) or p.variant in ("gemv", "gptq_v2")
            for p in packings
        ):
            changes.append(f"repack as {scheme.bits}-bit {format}")
        if not changes and judge.model_type not in REWRITABLE:
            changes.append("correct the quantization config")
    value = DTYPES[judge.model.dtype][1]
    added = sum(
        count
        * (_bytes(_padded(_repacked(layer, format, scheme), widths), value) - _bytes(layer, value))
        for layer, count in judge.layers.items()
    )
    return Repair(tuple(changes), added, widths, format, scheme, group)


def _repacked(layer: Layer, format: str | None, scheme: Scheme | None) -> Layer:
    if not (layer.packing and format and scheme):
        return layer
    return replace(layer, packing=Packing(format, layer.shape, scheme, ()))


def _padded(layer: Layer, widths: Mapping[str, int]) -> Layer:
    return layer.widened(widths[layer.kind]) if layer.kind in widths else layer


def _bytes(layer: Layer, per_dense_value: int) -> int:
    if not layer.packing:
        return math.prod(layer.shape) * per_dense_value
    outputs, inputs = layer.shape
    parts = WRITABLE[layer.packing.format].layout(outputs, inputs, layer.packing.scheme)
    return sum(part.size for part in parts.values())
