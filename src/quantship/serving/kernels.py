"""Which of vLLM's kernels take a scheme, and the shapes that they need of a rank's share.

Where GPUs differ in that, the strictest counts. Which GPU has a kernel at all is in gpus.py.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import E4M3, E8M0, EVERY_ROW, PER_CHANNEL, Scheme
from quantship.serving.layers import INPUTS, OUTPUTS, Layer, Segment
from quantship.serving.versions import GROUP_SIZES, Kernels, Rules

MARLIN_TILES = ((64, 128), (128, 64))  # outputs x inputs
MARLIN_EXPERT_INPUTS = 128
BLOCK = 128  # the side of an FP8 block, and of W4AFP8's tiles
CUTLASS_INT8 = 16
NEED_BFLOAT16: tuple[Kernels, ...] = ("W4AFP8", "MXFP4")
# What experts' hidden size, and a rank's share of their width, must be multiples of.
_EXPERT_MULTIPLES: dict[Kernels, tuple[int, int]] = {
    "W8A8": (1, 1),
    "FP8": (64, 1),
    "FP8_BLOCK": (BLOCK, BLOCK),
    "NVFP4": (64, 16),
    "MXFP4": (128, 128),
    "W4AFP8": (256, 256),
}
_CUTLASS_NVFP4_EXPERTS = 64  # it cannot pad between gate and up

Fault = tuple[str, str]  # a problem's code and its cause


def kernels_for(scheme: Scheme) -> Kernels | None:
    """The kernels that vLLM picks for a scheme, or None if the rules do not know of any."""
    inputs, grid = scheme.inputs, (scheme.bits, scheme.rows, scheme.group_size)
    rounded = inputs and (inputs.type, inputs.bits)
    is_by_rows = grid in ((8, 1, PER_CHANNEL), (8, EVERY_ROW, PER_CHANNEL))
    if scheme.type == "int":
        if not rounded:
            return "WNA16"
        if (scheme.bits, rounded) == (4, ("float", 8)):
            return "W4AFP8"
        return "W8A8" if rounded == ("int", 8) and is_by_rows else None
    if scheme.bits == 4:
        kinds: dict[object, Kernels] = {(16, E4M3): "NVFP4", (32, E8M0): "MXFP4"}
        is_alike = rounded in (None, ("float", 4))
        return kinds.get((scheme.group_size, scheme.scale_dtype)) if is_alike else None
    if rounded not in (None, ("float", 8)):
        return None
    return "FP8" if is_by_rows else "FP8_BLOCK" if grid == (8, BLOCK, BLOCK) else None


@dataclass(frozen=True)
class _Shard:
    """One rank's share of a segment, with the arithmetic that gave it."""

    outputs: int
    inputs: int
    shown: tuple[str, ...]
    is_split: bool  # whether its outputs are divided, or would be if they were not shared


def _shard(layer: Layer, segment: Segment, ranks: int) -> _Shard:
    sizes, shown = list(layer.shape), list(map(str, layer.shape))
    sizes[layer.axis] = size = segment.size // segment.pieces
    shown[layer.axis] = f"{segment.size} / {segment.pieces} = {size}"
    if segment.pieces == 1:
        shown[layer.axis] = str(size)
    is_split = layer.axis == OUTPUTS and ranks > 1 and not layer.is_replicated
    return _Shard(sizes[OUTPUTS], sizes[INPUTS], tuple(shown), is_split)


def _joined(layers: tuple[Layer, ...], ranks: int) -> _Shard:
    """One rank's share of the matrix that these layers' segments make together."""
    shards = [_shard(x, segment, ranks) for x in layers for segment in x.segments(ranks)]
    outputs = sum(shard.outputs for shard in shards)
    total = f"{' + '.join(str(shard.outputs) for shard in shards)} = {outputs}"
    shown = (total, shards[0].shown[INPUTS]) if shards[1:] else shards[0].shown
    return replace(shards[0], outputs=outputs, shown=shown)


def faults(layer: Layer, segment: Segment, ranks: int, rules: Rules) -> Iterator[Fault]:
    """Yield the reasons that a rank cannot load, or compute with, its share of a packed layer."""
    packing, shard = layer.packing, _shard(layer, segment, ranks)
    assert packing
    kernels, group = kernels_for(packing.scheme), packing.scheme.group_size
    if packing.format == "mxfp4":
        return  # gpt-oss's loader gives each rank whole groups, and pads them
    if packing.format == "bitsandbytes":
        if (shard.outputs, shard.inputs) != layer.shape:
            yield "format", "vLLM cannot split a bitsandbytes checkpoint"
    elif kernels == "WNA16":
        yield from _integer_faults(layer, packing, shard, rules)
    elif kernels and layer.kind == "experts":
        yield from _expert_faults(layer, packing, kernels, shard, rules)
    elif kernels:
        if group != PER_CHANNEL and shard.inputs % group:
            yield _cut_group(shard, group)
        # Only the last block of a whole module may be short.
        is_last = layer.is_last and segment.start + segment.size == layer.shape[OUTPUTS]
        is_cut = layer.axis == OUTPUTS and (shard.is_split or not is_last)
        if kernels == "FP8_BLOCK" and is_cut and shard.outputs % BLOCK:
            yield "group", f"{shard.shown[OUTPUTS]} outputs do not fill blocks of {BLOCK}"
        if kernels == "W4AFP8" and (whole := _joined(layer.module_layers, ranks)).outputs % BLOCK:
            yield "group", f"{whole.shown[OUTPUTS]} outputs do not fill W4AFP8's tiles of {BLOCK}"


def slow_kernel(layer: Layer, ranks: int, rules: Rules) -> str | None:
    """Say why the fast kernel cannot take a layer that loads, or return None if it can."""
    if not layer.packing or layer.packing.format in ("bitsandbytes", "mxfp4"):
        return None
    kernels, group = kernels_for(layer.packing.scheme), layer.packing.scheme.group_size
    is_fused = kernels == "W8A8" and layer.kind != "experts"
    whole = _joined(layer.module_layers if is_fused else (layer,), ranks)
    size = f"a rank's {whole.outputs} x {whole.inputs}"
    if layer.kind == "experts":
        hidden = layer.shape[1 - layer.axis]
        if kernels == "WNA16" and (whole.inputs % group or hidden % MARLIN_EXPERT_INPUTS):
            return f"{size} at group {group} needs the slower fallback kernel for experts"
    elif kernels == "WNA16" and not _fills_tiles(whole, rules):
        remedy = "is padded, which wastes some work" if rules.pads_tiles else "needs a slow kernel"
        return f"{size} does not fill Marlin's tiles, and {remedy}"
    elif kernels == "W8A8" and (whole.outputs % CUTLASS_INT8 or whole.inputs % CUTLASS_INT8):
        return f"{size} does not fill CUTLASS's tiles, and needs a slow kernel"
    return None


def _cut_group(shard: _Shard, group: int) -> Fault:
    return "group", f"{shard.shown[INPUTS]} inputs are not a multiple of the group size {group}"


def _expert_faults(
    layer: Layer, packing: Packing, kernels: Kernels, shard: _Shard, rules: Rules
) -> Iterator[Fault]:
    scheme, is_gated = packing.scheme, len({x.role for x in layer.module_layers}) > 2
    if reason := _unsupported_experts(packing, kernels, is_gated, rules):
        yield "format", f"vLLM {rules.version} {reason}"
        return
    hidden_multiple, multiple = _EXPERT_MULTIPLES[kernels]
    if kernels == "NVFP4" and scheme.inputs and is_gated:
        multiple = _CUTLASS_NVFP4_EXPERTS
    needs = f"which {scheme.preset or kernels} experts need"
    if (hidden := layer.shape[1 - layer.axis]) % hidden_multiple:
        yield "group", f"the hidden size {hidden} is not a multiple of {hidden_multiple}, {needs}"
    if layer.axis == INPUTS and shard.inputs % multiple:
        yield "group", f"{shard.shown[INPUTS]} inputs are not a multiple of {multiple}, {needs}"


def _unsupported_experts(packing: Packing, kernels: Kernels, is_gated: bool, rules: Rules) -> str:
    scheme, inputs = packing.scheme, packing.scheme.inputs
    if kernels in ("W4AFP8", "MXFP4") and not is_gated:
        return f"serves {kernels} experts only if they have a gate"
    if kernels not in ("W8A8", "FP8", "FP8_BLOCK"):
        return ""
    if not inputs:
        return "serves 8-bit experts only with their inputs in 8 bits"
    by_rows = scheme.rows == 1
    if not rules.scales_experts_by_row and (by_rows or kernels == "W8A8"):
        return f"does not serve {scheme.preset or kernels} experts"
    if (by_rows and not inputs.dynamic) or (kernels == "W8A8" and not by_rows):
        return f"serves these experts only as {'W8A8' if kernels == 'W8A8' else 'FP8_DYNAMIC'}"
    return ""


def _integer_faults(layer: Layer, packing: Packing, shard: _Shard, rules: Rules) -> Iterator[Fault]:
    group = packing.scheme.group_size
    if layer.kind == "experts":
        yield from _integer_expert_faults(layer, packing, shard, rules)
    elif group != PER_CHANNEL and shard.inputs % group:
        yield _cut_group(shard, group)
    if group == PER_CHANNEL and packing.format == "awq" and shard.inputs != layer.shape[INPUTS]:
        yield "group", "vLLM cannot split AWQ that has one group a row"
    per_word = 32 // math.gcd(32, packing.scheme.bits)
    sizes = {OUTPUTS: ("outputs", shard.outputs), INPUTS: ("inputs", shard.inputs)}
    if packing.format == "compressed-tensors" and packing.scheme.symmetric and rules.pads_tiles:
        del sizes[OUTPUTS]  # only zero points are packed along them
    for axis, (what, size) in sizes.items():
        if size % per_word:
            yield "packing", f"{shard.shown[axis]} {what} do not fill words of {per_word} values"


def _integer_expert_faults(
    layer: Layer, packing: Packing, shard: _Shard, rules: Rules
) -> Iterator[Fault]:
    group, inputs = packing.scheme.group_size, shard.shown[INPUTS]
    if packing.scheme.bits == 8 and not packing.scheme.symmetric:
        yield "format", "vLLM serves 8-bit experts only if they are symmetric"
    elif group == PER_CHANNEL:
        yield "group", "experts need groups of 32, 64 or 128, not one group a row"
    elif layer.shape[INPUTS] % group:
        yield "group", f"{layer.shape[INPUTS]} inputs are not a multiple of the group size {group}"
    elif rules.formats[packing.format].experts == "smaller groups":
        if shard.inputs % min(GROUP_SIZES):
            yield "group", f"{inputs} inputs are not a multiple of 32, the smallest group size"
    elif shard.inputs % group:
        yield _cut_group(shard, group)
    elif not rules.pads_tiles and not _fills_tiles(shard, rules):
        yield "group", f"a rank's {' x '.join(shard.shown)} does not fill Marlin's tiles"


def _fills_tiles(shard: _Shard, rules: Rules) -> bool:
    tiles = MARLIN_TILES if rules.pads_tiles else MARLIN_TILES[:1]
    return any(shard.outputs % n == 0 and shard.inputs % k == 0 for n, k in tiles)
