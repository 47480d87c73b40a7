"""Exact repairs, their cost and the layout that they lead to, worked out from shapes alone."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from quantship.checkpoint.description import ModelInfo, as_dense, with_method, without_quantization
from quantship.checkpoint.formats import OUTPUT_FORMATS, WRITABLE
from quantship.checkpoint.headers import DTYPES, FLOATS
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.model.kinds import REWRITABLE
from quantship.model.layout import is_thin, packed_layout
from quantship.model.structure import Structure
from quantship.serving.config_rules import reorders_columns, unsupported_reason
from quantship.serving.layers import OUTPUTS, Layer, every_layer, expert_layers
from quantship.serving.rules import ShardChecker, repacked
from quantship.serving.versions import GROUP_SIZES

Strategy = Literal["auto", "pad", "split"]
_BEYOND_REPAIR = {
    *("heads", "kv-heads", "experts", "vocabulary", "vision", "projector", "head", "mamba"),
    *("too-new", "fused", "tensors", "packed-experts", "stacks"),
}
_PADDED = {"mlp": "the MLP", "experts": "the experts", "shared expert": "the shared expert"}
_STRICTEST = "compressed-tensors"  # whose groups, if they serve, serve in any format


@dataclass(frozen=True)
class Repair:
    """A change of layout that leaves what the model computes as it is."""

    changes: tuple[str, ...] = ()
    added_bytes: int = 0
    widths: Mapping[str, int] = field(default_factory=dict)  # by the config's setting
    format: str | None = None  # with the scheme: how to pack it again, if at all
    scheme: Scheme | None = None
    group_size: int = PER_CHANNEL

    def __str__(self) -> str:
        return ", ".join(self.changes) or "nothing to repair"


@dataclass(frozen=True)
class Growth:
    """Where a tensor takes its padding: along an axis, at the end of each of so many equal runs."""

    layer: Layer
    axis: int
    runs: int


def repairs(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy = "auto",
    group_size: int | None = None,
    rewriting: tuple[str, ...] = (),
) -> list[Repair]:
    """List every repair that makes the model serve at all the sizes, cheapest first.

    For a dense model with a `group_size`, it must serve once it is quantized with that size. A
    `group_size` of 0 stands for whichever size costs least. `rewriting` names the changes that
    led to the checker's model.
    """
    model = checker.model
    codes = {problem.code for ranks in sizes for problem in checker.problems(ranks)}
    if checker.uncovered or codes & _BEYOND_REPAIR:
        return []
    if checker.model_type in REWRITABLE:
        rewriting = (f"rewrite {checker.model_type} as {model.config['model_type']}",)
    if not model.packed:
        found = _for_dense(checker, sizes, strategy, group_size)
        if checker.given.declared:
            rewriting = (*rewriting, "remove the stale quantization config")
    elif _can_repack(checker):
        must_act = bool(codes or rewriting) or any(
            checker.parts_experts(checker.layers, ranks) for ranks in sizes
        )
        found = _for_packed(checker, sizes, strategy, group_size, must_act)
    else:
        return [] if codes or rewriting else [Repair()]
    return [_with_every_change(repair, rewriting) for repair in found]


def _with_every_change(repair: Repair, rewriting: tuple[str, ...]) -> Repair:
    changes = (*rewriting, *repair.changes)
    if repair.scheme and not changes:  # it is packed again, and only the config comes out different
        changes = ("correct the quantization config",)
    return replace(repair, changes=changes)


def paddable(model: ModelInfo, structure: Structure) -> dict[str, Growth]:
    """The dense tensors that grow with an MLP's or an expert's width, by name."""
    found = {}
    for layer in (layer for layer in every_layer(model, structure) if layer.kind in _PADDED):
        found[f"{layer.module}.weight"] = growth = Growth(layer, layer.axis, len(layer.shares))
        found |= {f"{layer.module}.bias": growth} if layer.axis == OUTPUTS else {}
    for mixture in structure.mixtures:
        by_role = {layer.role: layer for layer in expert_layers(model, mixture)}
        for stack in mixture.stacks:
            layer = by_role[stack.linears[0]]
            if stack.part == "weight" or layer.axis == OUTPUTS:
                axis = 1 + (layer.axis ^ (stack.transposed and stack.part == "weight"))
                runs = 1 if stack.interleaved else len(stack.linears)
                found[stack.tensor] = Growth(layer, axis, runs)
    return found


def aligned_layout(checker: ShardChecker, repair: Repair) -> ModelInfo:
    """Describe the checkpoint that a repair will write."""
    model = checker.model
    if not repair.changes:
        declared = {"quantization_config": model.declared} if model.packed else {}
        return replace(model, config={**declared, **model.config})
    dense = as_dense(model, model.dtype)
    config, tensors = copy.deepcopy(without_quantization(model.config)), dict(dense.tensors)
    for name, growth in paddable(model, checker.structure).items():
        if name in tensors and checker.architecture.widths.get(growth.layer.kind) in repair.widths:
            shape, added = list(tensors[name].shape), _padded(checker, growth.layer, repair.widths)
            shape[growth.axis] = shape[growth.axis] * added.width // growth.layer.width
            tensors[name] = replace(tensors[name], shape=tuple(shape))
    for key, width in repair.widths.items():
        _set_width(config, key, width)
    # Unlike `dequantize`, this leaves every type as it is.
    for name in tensors.keys() & model.tensors.keys():
        tensors[name] = replace(tensors[name], dtype=model.tensors[name].dtype)
    padded = replace(dense, config=config, tensors=tensors)
    if not (repair.format and repair.scheme):
        return padded
    packed = packed_layout(padded, repair.format, dict.fromkeys(model.packed, repair.scheme))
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


def _set_width(config: dict[str, Any], key: str, width: int) -> None:
    nested = config.get("text_config")
    for settings in ([nested] if nested else []) + (
        [config] if key in config or not nested else []
    ):
        settings[key] = width
    if config["model_type"] == "lfm2":  # which has an older name for it, and would round it
        config |= {"block_ff_dim": width} if "block_ff_dim" in config else {}
        config["block_auto_adjust_ff_dim"] = False


def _can_repack(checker: ShardChecker) -> bool:
    model = checker.model
    in_layers = sum(count for layer, count in checker.layers.items() if layer.packing)
    formats = {packing.format for packing in model.packings}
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
        packed = {_as_quantized(checker, layer, scheme): n for layer, n in checker.layers.items()}
        if (widths := _widths(checker, list(packed), sizes, strategy)) is not None:
            cost = sum(n * _bytes(_padded(checker, x, widths), 2) for x, n in packed.items())
            ranked.append((cost, _repair(checker, widths, None, None, group)))
    if ranked or (group_size and group_size != PER_CHANNEL):
        ranked = ranked if strategy == "pad" else sorted(ranked, key=lambda entry: entry[0])
        return [repair for _, repair in ranked]
    widths = _widths(checker, list(checker.layers), sizes, strategy)
    return [] if widths is None else [_repair(checker, widths, None, None, PER_CHANNEL)]


def _as_quantized(checker: ShardChecker, layer: Layer, scheme: Scheme) -> Layer:
    """A dense layer as a later `quantize` will leave it."""
    is_unloadable = layer.kind == "experts" and checker.architecture.packed_experts == "none"
    if is_unloadable or (layer.kind != "experts" and is_thin(layer.module, *layer.shape)):
        return layer
    return replace(layer, packing=Packing(_STRICTEST, layer.shape, scheme, ()))


def _for_packed(
    checker: ShardChecker,
    sizes: Sequence[int],
    strategy: Strategy,
    group_size: int | None,
    must_act: bool,
) -> list[Repair]:
    packings = checker.model.packings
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
    for format in dict.fromkeys((packings[0].format, *OUTPUT_FORMATS)):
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
    skips = any(not layer.packing for layer in checker.layers) or checker.structure.towers
    if skips and not checker.rules.formats[format].can_skip:
        return
    for scheme in schemes:
        if not unsupported_reason(Packing(format, (), scheme, ()), checker.rules):
            layers = [repacked(layer, format, scheme) for layer in checker.layers]
            if (widths := _widths(checker, layers, sizes, strategy)) is not None:
                yield _repair(checker, widths, format, scheme, scheme.group_size)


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
        if not key or strategy == "split":
            return None
        steps = [math.lcm(*sizes) * multiple for multiple in (1, 8, 32, 64, 128, 256)]
        for width in (-(-checker.base_width(key) // step) * step for step in steps):
            padded = [_padded(checker, layer, {key: width}) for layer in own]
            if not checker.layer_problems(padded, sizes, may_part_experts=False):
                widths[key] = width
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
    kinds = {layer.kind for layer in checker.layers}
    what = {
        key: kind
        for kind, key in reversed(list(checker.architecture.widths.items()))
        if kind in kinds
    }
    changes = [
        f"pad {_PADDED[what[key]]} from {checker.base_width(key)} to {width}"
        for key, width in widths.items()
    ]
    if format and scheme:
        packings = checker.model.packings
        if others := {packing.scheme.group_size for packing in packings} - {group}:
            changes.append(f"split groups of {max(others)} into {group}")
        if any(
            (p.format, p.scheme.bits) != (format, scheme.bits) or p.variant in ("gemv", "gptq_v2")
            for p in packings
        ):
            changes.append(f"repack as {scheme.bits}-bit {format}")
    value = DTYPES[checker.model.dtype][1]
    added = 0
    for layer, count in checker.layers.items():
        new = repacked(layer, format, scheme) if format and scheme else layer
        added += count * (_bytes(_padded(checker, new, widths), value) - _bytes(layer, value))
    return Repair(tuple(changes), added, widths, format, scheme, group)


def _padded(checker: ShardChecker, layer: Layer, widths: Mapping[str, int]) -> Layer:
    """A shared expert, or a double MLP, stays the same multiple of its setting."""
    if (key := checker.architecture.widths.get(layer.kind, "")) not in widths:
        return layer
    return layer.widened(widths[key] * layer.width // checker.base_width(key))


def _bytes(layer: Layer, per_dense_value: int) -> int:
    if not layer.packing:
        return math.prod(layer.shape) * per_dense_value
    outputs, inputs = layer.shape
    parts = WRITABLE[layer.packing.format].layout(outputs, inputs, layer.packing.scheme)
    return sum(part.size for part in parts.values())
