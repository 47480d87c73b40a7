"""Exact repairs, their cost and the layout that they lead to, worked out from shapes alone."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from quantship.checkpoint.description import ModelInfo, as_dense, with_method, without_quantization
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import DTYPES, FLOATS
from quantship.checkpoint.packed import PER_CHANNEL, Packing, Scheme
from quantship.model.families import REWRITABLE, width_key
from quantship.model.layout import packed_layout
from quantship.serving.config_rules import reorders_columns, unsupported_reason
from quantship.serving.rules import ShardChecker, layer_problems
from quantship.serving.tensor_parallel import OUTPUTS, Layer, layers
from quantship.serving.versions import GROUP_SIZES

Strategy = Literal["auto", "pad", "split"]
_BEYOND_REPAIR = "heads kv-heads experts vocabulary vision too-new fused tensors".split()
_PADDED = {"mlp": "the MLP", "experts": "the experts"}
_STRICTEST = "compressed-tensors"  # what serves in this format serves in any


@dataclass(frozen=True)
class Repair:
    """A change of layout that leaves what the model computes as it is."""

    changes: tuple[str, ...] = ()
    added_bytes: int = 0
    widths: Mapping[str, int] = field(default_factory=dict)  # by the layers' kind
    format: str | None = None  # with the scheme: how to pack it again, if at all
    scheme: Scheme | None = None
    group_size: int = PER_CHANNEL

    def __str__(self) -> str:
        return ", ".join(self.changes) or "nothing to repair"


def repairs(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy = "auto",
    group_size: int | None = None,
) -> list[Repair]:
    """List every repair that makes the model serve at all the sizes, cheapest first.

    For a dense model with a `group_size`, it must serve once it is quantized with that size. A
    `group_size` of 0 stands for whichever size costs least.
    """
    model = checker.model
    codes = {problem.code for ranks in sizes for problem in checker.problems(ranks)}
    if not checker.is_known or codes.intersection(_BEYOND_REPAIR):
        return []
    rewriting: tuple[str, ...] = ()
    if checker.model_type in REWRITABLE:
        rewriting = (f"rewrite {checker.model_type} as {model.config['model_type']}",)
    if not model.packed:
        found = _for_dense(checker, sizes, strategy, group_size)
        if checker.given.declared:
            rewriting = (*rewriting, "remove the stale quantization config")
    elif _can_repack(checker):
        found = _for_packed(checker, sizes, strategy, group_size, bool(codes or rewriting))
    else:
        return [] if codes or rewriting else [Repair()]
    return [replace(repair, changes=(*rewriting, *repair.changes)) for repair in found]


def aligned_layout(checker: ShardChecker, repair: Repair) -> ModelInfo:
    """Describe the checkpoint that a repair will write."""
    model = checker.model
    if not repair.changes:
        declared = {"quantization_config": model.declared} if model.packed else {}
        return replace(model, config={**declared, **model.config})
    dense = as_dense(model, model.dtype)
    config, tensors = copy.deepcopy(without_quantization(model.config)), dict(dense.tensors)
    for layer in layers(model, checker.family):
        if layer.kind in repair.widths:
            shape = layer.widened(repair.widths[layer.kind]).shape
            for part, grown in (("weight", shape), ("bias", shape[:1])):
                name = f"{layer.module}.{part}"
                if name in tensors and (part == "weight" or layer.axis == OUTPUTS):
                    tensors[name] = replace(tensors[name], shape=grown)
    for kind, width in repair.widths.items():
        key, nested = width_key(model, kind), config.get("text_config")
        for settings in ([nested] if nested else []) + (
            [config] if key in config or not nested else []
        ):
            settings[key] = width
    # Unlike `dequantize`, this leaves every type as it is.
    for name in tensors.keys() & model.tensors.keys():
        tensors[name] = replace(tensors[name], dtype=model.tensors[name].dtype)
    padded = replace(dense, config=config, tensors=tensors)
    if not (repair.format and repair.scheme):
        return padded
    packed = packed_layout(padded, WRITABLE[repair.format], repair.scheme, list(model.packed))
    # float16 cannot hold every bfloat16 scale.
    module, packing = next(iter(model.packed.items()))
    stored = (model.tensors[f"{module}.{part}"].dtype for part in packing.parts)
    dtype = next(dtype for dtype in stored if dtype in FLOATS)
    scales = {
        name: replace(tensor, dtype=dtype)
        for name, tensor in packed.tensors.items()
        if tensor.dtype in FLOATS and name not in tensors
    }
    # A new format and declaration would lose, or misstate, the evidence of the method.
    return with_method(replace(packed, tensors={**packed.tensors, **scales}), str(model.method))


def _can_repack(checker: ShardChecker) -> bool:
    model = checker.model
    in_layers = sum(count for layer, count in checker.layers.items() if layer.packing)
    formats = {packing.format for packing in model.packed.values()}
    return (
        in_layers == len(model.packed)
        and formats <= WRITABLE.keys()
        and not reorders_columns(model)
    )


def _for_dense(
    checker: ShardChecker, sizes: Sequence[int], strategy: Strategy, group_size: int | None
) -> list[Repair]:
    groups = (group_size,) if group_size else GROUP_SIZES if group_size == 0 else ()
    ranked = []
    for group in (group for group in groups if group != PER_CHANNEL):
        scheme = Scheme(4, group, symmetric=True)
        packed = {
            replace(layer, packing=Packing(_STRICTEST, layer.shape, scheme, ())): count
            for layer, count in checker.layers.items()
        }
        if (widths := _widths(checker, list(packed), sizes, strategy)) is not None:
            cost = sum(n * _bytes(_padded(layer, widths), 2) for layer, n in packed.items())
            ranked.append((cost, _repair(checker, widths, None, None, group)))
    if ranked or (group_size and group_size != PER_CHANNEL):
        ranked = ranked if strategy == "pad" else sorted(ranked, key=lambda entry: entry[0])
        return [repair for _, repair in ranked]
    widths = _widths(checker, list(checker.layers), sizes, strategy)
    return [] if widths is None else [_repair(checker, widths, None, None, PER_CHANNEL)]


def _for_packed(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy,
    group_size: int | None,
    must_act: bool,
) -> list[Repair]:
    packings = list(dict.fromkeys(checker.model.packed.values()))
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
        if found := list(_packed_as(checker, sizes, strategy, format, schemes)):
            return sorted(found, key=lambda repair: repair.added_bytes)
    return []


def _packed_as(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy,
    format: str,
    schemes: Iterator[Scheme],
) -> Iterator[Repair]:
    skips = any(not layer.packing for layer in checker.layers) or checker.family.towers
    if skips and not checker.rules.formats[format].can_skip:
        return
    for scheme in schemes:
        if not unsupported_reason(Packing(format, (), scheme, ()), checker.rules):
            repacked = [_repacked(layer, format, scheme) for layer in checker.layers]
            if (widths := _widths(checker, repacked, sizes, strategy)) is not None:
                yield _repair(checker, widths, format, scheme, scheme.group_size)


def _widths(
    checker: ShardChecker, every: Sequence[Layer], sizes: Sequence[int], strategy: Strategy
) -> dict[str, int] | None:
    """Find the narrowest MLP and experts with which all the layers serve, or None."""
    widths = {}
    for kind in dict.fromkeys(layer.kind for layer in every):
        own = [layer for layer in every if layer.kind == kind]
        if not layer_problems(own, sizes, checker.rules):
            continue
        if kind not in _PADDED or strategy == "split":
            return None
        steps = [math.lcm(*sizes) * multiple for multiple in (1, 8, 32, 64, 128, 256)]
        for width in (-(-own[0].width // step) * step for step in steps):
            if not layer_problems([layer.widened(width) for layer in own], sizes, checker.rules):
                widths[kind] = width
                break
        else:
            return None
    return widths


def _repair(
    checker: ShardChecker,
    widths: Mapping[str, int],
    format: str | None,
    scheme: Scheme | None,
    group: int,
) -> Repair:
    before = {layer.kind: layer.width for layer in checker.layers}
    changes = [f"pad {_PADDED[k]} from {before[k]} to {width}" for k, width in widths.items()]
    if format and scheme:
        packings = set(checker.model.packed.values())
        if others := {packing.scheme.group_size for packing in packings} - {group}:
            changes.append(f"split groups of {max(others)} into {group}")
        if any(
            (p.format, p.scheme.bits) != (format, scheme.bits) or p.variant in ("gemv", "gptq_v2")
            for p in packings
        ):
            changes.append(f"repack as {scheme.bits}-bit {format}")
        if not changes and checker.model_type not in REWRITABLE:
            changes.append("correct the quantization config")
    value = DTYPES[checker.model.dtype][1]
    added = sum(
        count
        * (_bytes(_padded(_repacked(layer, format, scheme), widths), value) - _bytes(layer, value))
        for layer, count in checker.layers.items()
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
