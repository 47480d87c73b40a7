"""Exact repairs and their cost, worked out from shapes alone."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from quantship.checkpoint.formats import OUTPUT_FORMATS, WRITABLE, holds, storage
from quantship.checkpoint.headers import DTYPES
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.model.kinds import REWRITABLE
from quantship.model.layout import is_thin
from quantship.serving.config_rules import reorders_columns, unsupported_reason, weights_of
from quantship.serving.kernels import kernels_for
from quantship.serving.layers import Layer
from quantship.serving.parts import WITHOUT_WORDS
from quantship.serving.repaired import PADDED, Repair, common_scheme, padded
from quantship.serving.rules import ShardChecker, repacked
from quantship.serving.versions import GROUP_SIZES

Strategy = Literal["auto", "pad", "split"]
_BEYOND_REPAIR = {
    *("heads", "kv-heads", "experts", "vocabulary", "vision", "projector", "head", "mamba"),
    *("too-new", "fused", "tensors", "packed-experts", "stacks", "kv-cache"),
}
_PADDING_REPAIRS = {"width", "group"}
_STRICTEST = "compressed-tensors"  # whose groups, if they serve, serve in any format


def repairs(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy = "auto",
    group_size: int | None = None,
    rewriting: tuple[str, ...] = (),
    schemes: Collection[Scheme] = (),
) -> list[Repair]:
    """List every repair that makes the model serve at all the sizes, cheapest first.

    For a dense model with a `group_size`, it must serve once it is quantized with that size. A
    `group_size` of 0 stands for whichever size costs least. Its MLPs and experts are also padded
    for each of `schemes` that padding can make them hold. `rewriting` names the changes that led
    to the checker's model.
    """
    model = checker.model
    codes = {problem.code for ranks in sizes for problem in checker.problems(ranks)}
    if checker.uncovered or codes & _BEYOND_REPAIR:
        return []
    if checker.model_type in REWRITABLE:
        rewriting = (f"rewrite {checker.model_type} as {model.config['model_type']}",)
    if "as-saved" in codes:
        rewriting = (*rewriting, *(correction.change for correction in checker.given.corrections))
    is_parted = any(checker.parts_experts(checker.layers, ranks) for ranks in sizes)
    if not model.packed:
        if model.kv_cache and codes - _PADDING_REPAIRS:
            return []
        later = list(_later_layers(checker, sizes, schemes))
        found = _for_dense(checker, later, sizes, strategy, group_size)
        if checker.given.declared and not model.kv_cache:
            rewriting = (*rewriting, "remove the stale quantization config")
    elif _can_repack(checker):
        must_act = bool(codes or rewriting) or is_parted
        found = _for_packed(checker, sizes, strategy, group_size, must_act)
    else:
        can_pad = not rewriting and codes <= _PADDING_REPAIRS and _can_pad_as_stored(checker)
        if can_pad and (widths := _widths(checker, list(checker.layers), sizes, strategy)):
            return [_repair(checker, widths, _finest_group(checker))]
        return [] if codes or rewriting else [Repair()]
    return [_with_every_change(repair, rewriting) for repair in found]


def _with_every_change(repair: Repair, rewriting: tuple[str, ...]) -> Repair:
    changes = (*rewriting, *repair.changes)
    if repair.format and not changes:  # it is packed again, and only the config comes out different
        changes = ("correct the quantization config",)
    return replace(repair, changes=changes)


def _can_repack(checker: ShardChecker) -> bool:
    """Whether we can declare the model afresh, with every scale that it has."""

    def is_ours(packing: Packing) -> bool:
        if packing.format not in WRITABLE or not kernels_for(packing.scheme):
            return False
        if packing.format not in WITHOUT_WORDS:
            return True
        outputs, inputs = packing.shape
        parts = WRITABLE[packing.format].layout(outputs, inputs, packing.scheme)
        return not packing.variant and set(packing.parts) == parts.keys()

    model = checker.model
    in_layers = sum(count for layer, count in checker.layers.items() if layer.packing)
    return (
        in_layers == len(model.packed)
        and all(map(is_ours, model.packings))
        and not reorders_columns(model)
    )


def _can_pad_as_stored(checker: ShardChecker) -> bool:
    return all(packing.format in WITHOUT_WORDS for packing in checker.model.packings)


def _finest_group(checker: ShardChecker) -> int:
    groups = {packing.scheme.group_size for packing in checker.model.packings}
    return min(groups - {PER_CHANNEL}, default=PER_CHANNEL)


def _later_layers(
    checker: ShardChecker, sizes: Sequence[int], schemes: Collection[Scheme]
) -> Iterator[Layer]:
    """Yield a dense model's MLPs and experts in each scheme that some width lets them hold."""
    settings = checker.architecture.widths
    for scheme in schemes:
        for key in dict.fromkeys(settings.values()):
            own = (layer for layer in checker.layers if settings.get(layer.kind) == key)
            layers = [_as_quantized(checker, layer, scheme) for layer in own]
            if _widths(checker, layers, sizes, "pad") is not None:
                yield from layers


def _for_dense(
    checker: ShardChecker,
    later: Sequence[Layer],
    sizes: Sequence[int],
    strategy: Strategy,
    group_size: int | None,
) -> list[Repair]:
    groups = (group_size,) if group_size else GROUP_SIZES if group_size == 0 else ()
    ranked = []
    for group in (group for group in groups if group != PER_CHANNEL):
        scheme = Scheme(4, group, symmetric=True)
        packed = {_as_quantized(checker, layer, scheme): n for layer, n in checker.layers.items()}
        if (widths := _widths(checker, [*packed, *later], sizes, strategy)) is not None:
            cost = sum(n * _bytes(padded(checker, x, widths), 2) for x, n in packed.items())
            ranked.append((cost, _repair(checker, widths, group)))
    if ranked or (group_size and group_size != PER_CHANNEL):
        ranked = ranked if strategy == "pad" else sorted(ranked, key=lambda entry: entry[0])
        return [repair for _, repair in ranked]
    widths = _widths(checker, [*checker.layers, *later], sizes, strategy)
    return [] if widths is None else [_repair(checker, widths, PER_CHANNEL)]


def _as_quantized(checker: ShardChecker, layer: Layer, scheme: Scheme) -> Layer:
    """A dense layer as a later `quantize` will leave it."""
    is_unloadable = layer.kind == "experts" and checker.architecture.packed_experts == "none"
    if is_unloadable or (layer.kind != "experts" and is_thin(layer.module, *layer.shape)):
        return layer
    format = storage(_STRICTEST, scheme).name
    return replace(layer, packing=Packing(format, layer.shape, scheme, ()))


def _for_packed(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy,
    group_size: int | None,
    must_act: bool,
) -> list[Repair]:
    packings, by_scheme = checker.model.packings, dict[Scheme, list[Layer]]()
    for layer in (layer for layer in checker.layers if layer.packing):
        if not (common := common_scheme(layer)):
            return []
        by_scheme.setdefault(common, []).append(layer)
    own = {scheme.group_size for scheme in by_scheme if kernels_for(scheme) == "WNA16"}
    is_version_2 = any(packing.variant == "gptq_v2" for packing in packings)
    if not must_act and not is_version_2 and (not group_size or own == {group_size}):
        return [Repair(group_size=_finest_group(checker))]
    if group_size and not (own and all(_splits(size, group_size) for size in own)):
        return []
    stored = (packing.format for packing in packings)
    first = next((format for format in stored if format in OUTPUT_FORMATS), _STRICTEST)
    for format in dict.fromkeys((first, *OUTPUT_FORMATS)):
        found = []
        for schemes in _regroupings(checker, by_scheme, sizes, format, strategy, group_size):
            layers = [_stored_as(x, format, schemes[s]) for s in by_scheme for x in by_scheme[s]]
            layers += [layer for layer in checker.layers if not layer.packing]
            if (widths := _widths(checker, layers, sizes, strategy)) is not None:
                groups = {scheme.group_size for scheme in schemes.values()} - {PER_CHANNEL}
                group = min(groups, default=PER_CHANNEL)
                found.append(_repair(checker, widths, group, format, schemes))
        if found:
            return sorted(found, key=lambda repair: repair.added_bytes)
    return []


def _stored_as(layer: Layer, format: str, scheme: Scheme) -> Layer:
    """FP8, FP4 and int8 stay as they are stored."""
    stays = layer.packing and layer.packing.format == storage(format, scheme).name in WITHOUT_WORDS
    return layer if stays else repacked(layer, format, scheme)


def _splits(size: int, into: int) -> bool:
    """A group can be split by repeating its scale, and never joined to another."""
    return size in (into, PER_CHANNEL) or size % into == 0 < into


def _regroupings(
    checker: ShardChecker,
    by_scheme: Mapping[Scheme, Sequence[Layer]],
    sizes: Sequence[int],
    format: str,
    strategy: Strategy,
    group_size: int | None,
) -> Iterator[dict[Scheme, Scheme]]:
    """Yield each way to store the schemes in a format. Only integers' groups can be split."""

    def widened(scheme: Scheme) -> Scheme:
        """Other formats' 2 and 3 bits become 4, which have the quickest kernels."""
        stays = format == _STRICTEST == checker.model.packings[0].format
        if stays and scheme.bits in checker.rules.formats[format].bits:
            return scheme
        return replace(scheme, bits=4 if scheme.bits <= 4 else 8)

    def serves(scheme: Scheme) -> bool:
        layers = [repacked(layer, format, kept[scheme]) for layer in by_scheme[scheme]]
        is_split = not checker.layer_problems(layers, sizes, may_part_experts=False)
        return is_split and _is_storable(checker, format, [kept[scheme]])

    kept = {scheme: widened(scheme) for scheme in by_scheme}
    integers = [scheme for scheme in kept if kernels_for(scheme) == "WNA16"]
    loose = integers if group_size else [scheme for scheme in integers if not serves(scheme)]
    ways = [] if group_size else [kept]
    for group in (group_size,) if group_size else () if strategy == "pad" else GROUP_SIZES:
        split = (scheme for scheme in loose if _splits(scheme.group_size, group))
        way = kept | {scheme: replace(kept[scheme], group_size=group) for scheme in split}
        ways += [] if way in ways else [way]
    yield from (way for way in ways if _is_storable(checker, format, way.values()))


def _is_storable(checker: ShardChecker, format: str, schemes: Collection[Scheme]) -> bool:
    """Whether a format holds these schemes and the rest of the model, in a way that vLLM reads."""
    skips = any(not layer.packing for layer in checker.layers) or checker.structure.towers
    if skips and not checker.rules.formats[format].can_skip:
        return False
    if format != _STRICTEST and (checker.model.kv_cache or len(set(schemes)) > 1):
        return False
    return all(
        holds(format, scheme)
        and (scheme.symmetric or format != "gptq")  # version 1 cannot hold a zero point of 0
        and not unsupported_reason(
            Packing(storage(format, scheme).name, (), scheme, ()), checker.rules
        )
        for scheme in schemes
    )


def _widths(
    checker: ShardChecker, every: Sequence[Layer], sizes: Sequence[int], strategy: Strategy
) -> dict[str, int] | None:
    """Find the narrowest MLP and experts with which all the layers serve, or None.

    A repair leaves no need for expert parallelism.
    """
    settings, widths = checker.architecture.widths, {}
    for key in dict.fromkeys(settings.get(layer.kind) for layer in every):
        own = [layer for layer in every if settings.get(layer.kind) == key]
        if not checker.layer_problems(own, sizes, may_part_experts=False):
            continue
        if not key or strategy == "split" or any(map(_shares_a_block, own)):
            return None
        steps = [math.lcm(*sizes) * multiple for multiple in (1, 8, 16, 32, 64, 128, 256)]
        for width in (-(-checker.base_width(key) // step) * step for step in steps):
            wider = [padded(checker, layer, {key: width}) for layer in own]
            if not checker.layer_problems(wider, sizes, may_part_experts=False):
                widths[key] = width
                break
        else:
            return None
    return widths


def _shares_a_block(layer: Layer) -> bool:
    """Whether stored gate and up rows lie in one block, which padding between them would part."""
    is_stored = bool(layer.packing and layer.packing.parts)
    height = layer.packing.scheme.rows if layer.packing and is_stored else 1
    return len(layer.shares) > 1 and layer.width % height > 0


def _repair(
    checker: ShardChecker,
    widths: Mapping[str, int],
    group: int,
    format: str | None = None,
    schemes: Mapping[Scheme, Scheme] | None = None,
) -> Repair:
    kinds = {layer.kind for layer in checker.layers}
    what = {
        key: kind
        for kind, key in reversed(list(checker.architecture.widths.items()))
        if kind in kinds
    }
    changes = [
        f"pad {PADDED[what[key]]} from {checker.base_width(key)} to {width}"
        for key, width in widths.items()
    ]
    value, added, repacking = DTYPES[checker.model.dtype][1], 0, list[tuple[Packing, Packing]]()
    for layer, count in checker.layers.items():
        new = layer
        if format and schemes and layer.packing and (common := common_scheme(layer)):
            new = _stored_as(layer, format, schemes[common])
            repacking += [(layer.packing, new.packing)] if new.packing else []
        added += count * (_bytes(padded(checker, new, widths), value) - _bytes(layer, value))
    changes += _repacking_changes(repacking)
    return Repair(tuple(changes), added, widths, format, schemes or {}, group)


def _repacking_changes(repacking: Sequence[tuple[Packing, Packing]]) -> list[str]:
    """Word the differences between packings before and after."""
    split, stored = dict[int, int](), dict[str, None]()
    for old, new in repacking:
        before, after = weights_of(old), weights_of(new)
        if (size := before.group_size) != after.group_size:
            split[after.group_size] = max(size, split.get(after.group_size, size))
        is_same = old.format == new.format and old.variant not in ("gemv", "gptq_v2")
        if not is_same or replace(before, group_size=after.group_size) != after:
            stored[f"repack as {after.bits}-bit {new.format}"] = None
    return [*(f"split groups of {size} into {into}" for into, size in split.items()), *stored]


def _bytes(layer: Layer, per_dense_value: int) -> int:
    if not layer.packing:
        return math.prod(layer.shape) * per_dense_value
    outputs, inputs = layer.shape
    parts = WRITABLE[layer.packing.format].layout(outputs, inputs, layer.packing.scheme)
    return sum(part.size for part in parts.values())
