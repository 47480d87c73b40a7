"""How vLLM divides each linear layer among its ranks, and whether the sizes divide.

Only these rules depend on the tensor-parallel size.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from quantship.checkpoint.conventions import Config, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PER_CHANNEL, Packing
from quantship.errors import Problem
from quantship.model.families import Family, expert_count, head_counts, linear_shape, units
from quantship.serving.versions import GROUP_SIZES, VOCABULARY_PADDING, Rules

OUTPUTS, INPUTS = 0, 1
MARLIN_TILES = ((64, 128), (128, 64))  # outputs x inputs


@dataclass(frozen=True)
class Segment:
    """A whole layer, or q, k, v, gate or up within a fused one. Each is divided on its own."""

    start: int
    size: int
    pieces: int  # fewer than the ranks where they share a key and value head


@dataclass(frozen=True)
class Layer:
    """A linear layer as vLLM shards it. Two that differ only in name are equal."""

    module: str = field(compare=False)
    kind: str  # attention, mlp or experts
    axis: int  # the one that is divided
    shape: tuple[int, ...]
    packing: Packing | None
    # For each segment: its share of the axis, and the most pieces that it can be cut into.
    shares: tuple[tuple[int, int | None], ...] = ((1, None),)

    @property
    def width(self) -> int:
        """The width of the MLP or expert that the layer belongs to."""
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


def model_problems(model: ModelInfo, ranks: int) -> Iterator[Problem]:
    """Yield the counts of heads, experts and tokens that do not divide among the ranks."""
    heads, kv_heads = head_counts(model)
    if heads % ranks:
        yield Problem(f"{heads} attention heads do not divide by {ranks}", code="heads")
    elif kv_heads % ranks and ranks % kv_heads:
        cause = f"{kv_heads} key and value heads neither divide by {ranks} nor divide it"
        yield Problem(cause, code="kv-heads")
    if model.config["model_type"] == "qwen3_moe" and ranks > expert_count(model):
        yield Problem(f"{expert_count(model)} experts are fewer than {ranks} ranks", code="experts")
    padded = -(-text_config(model.config)["vocab_size"] // VOCABULARY_PADDING) * VOCABULARY_PADDING
    if padded % ranks:
        cause = f"the vocabulary, padded to {padded}, does not divide by {ranks}"
        yield Problem(cause, code="vocabulary")


def tower_problems(config: Config, ranks: int) -> Iterator[Problem]:
    if not (vision := config.get("vision_config")):
        return
    heads = vision.get("num_heads") or vision.get("num_attention_heads") or 16
    width = vision.get("intermediate_size", 3420 if config["model_type"] == "qwen2_5_vl" else 3072)
    if config["model_type"] == "qwen2_vl":
        width = int(vision.get("embed_dim", 1280) * vision.get("mlp_ratio", 4))
    for count, what in ((heads, "heads"), (width, "MLP channels")):
        if count % ranks:
            cause = f"the vision tower's {count} {what} do not divide by {ranks}"
            yield Problem(cause, code="vision")


def layer_problems(layer: Layer, ranks: int, rules: Rules) -> Iterator[Problem]:
    """Yield the reasons that a rank cannot load its shard of the layer."""
    for segment in layer.segments(ranks):
        if segment.size % segment.pieces:
            what = "inputs" if layer.axis == INPUTS else "outputs"
            cause = f"{segment.size} {what} do not divide by {segment.pieces}"
            yield Problem(cause, layer.module, code="width")
        elif layer.packing and layer.packing.format in rules.formats:
            faults = _faults(layer, layer.packing, _shard(layer, segment), rules)
            yield from (Problem(cause, layer.module, code=code) for code, cause in faults)


def slow_kernel(layer: Layer, ranks: int, rules: Rules) -> str | None:
    """Say why the fast kernel cannot take a layer that loads, or return None if it can."""
    if not layer.packing or layer.packing.format not in WRITABLE:
        return None
    shards = [_shard(layer, segment) for segment in layer.segments(ranks)]
    whole = _Shard(sum(shard.outputs for shard in shards), shards[0].inputs, shards[0].shown)
    size = f"a rank's {whole.outputs} x {whole.inputs}"
    if layer.kind == "experts":
        group, hidden = layer.packing.scheme.group_size, layer.shape[1 - layer.axis]
        if whole.inputs % group or hidden % 128:
            return f"{size} at group {group} needs the slower fallback kernel for experts"
    elif not _fills_tiles(whole, rules):
        remedy = "is padded, which wastes some work" if rules.pads_tiles else "needs a slow kernel"
        return f"{size} does not fill Marlin's tiles, and {remedy}"
    return None


@dataclass(frozen=True)
class _Shard:
    """One rank's share of a segment, with the arithmetic that gave it."""

    outputs: int
    inputs: int
    shown: tuple[str, ...]


def _shard(layer: Layer, segment: Segment) -> _Shard:
    sizes, shown = list(layer.shape), list(map(str, layer.shape))
    sizes[layer.axis] = size = segment.size // segment.pieces
    shown[layer.axis] = f"{segment.size} / {segment.pieces} = {size}"
    if segment.pieces == 1:
        shown[layer.axis] = str(size)
    return _Shard(sizes[OUTPUTS], sizes[INPUTS], tuple(shown))


def _faults(
    layer: Layer, packing: Packing, shard: _Shard, rules: Rules
) -> Iterator[tuple[str, str]]:
    group, inputs = packing.scheme.group_size, shard.shown[INPUTS]
    is_cut = shard.inputs != layer.shape[INPUTS]
    if packing.format == "bitsandbytes":
        if (shard.outputs, shard.inputs) != layer.shape:
            yield "format", "vLLM cannot split a bitsandbytes checkpoint"
        return
    if layer.kind == "experts" and packing.format in WRITABLE:
        yield from _expert_faults(layer, packing, shard, rules)
    elif group != PER_CHANNEL and shard.inputs % group:
        yield "group", f"{inputs} inputs are not a multiple of the group size {group}"
    if group == PER_CHANNEL and packing.format == "awq" and is_cut:
        yield "group", "vLLM cannot split AWQ that has one group a row"
    if packing.format not in WRITABLE:
        height = int(packing.variant.partition("x")[0] or 1)
        if group != PER_CHANNEL and shard.outputs % height:
            yield "group", f"{shard.shown[OUTPUTS]} outputs do not fill blocks of {height}"
        return
    per_word = 32 if packing.scheme.bits == 3 else 32 // packing.scheme.bits
    for size, shown, what in zip(
        (shard.outputs, shard.inputs), shard.shown, ("outputs", "inputs"), strict=True
    ):
        if size % per_word:
            yield "packing", f"{shown} {what} do not fill words of {per_word} values"


def _expert_faults(
    layer: Layer, packing: Packing, shard: _Shard, rules: Rules
) -> Iterator[tuple[str, str]]:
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
        yield "group", f"{inputs} inputs are not a multiple of the group size {group}"
    elif not rules.pads_tiles and not _fills_tiles(shard, rules):
        yield "group", f"a rank's {' x '.join(shard.shown)} does not fill Marlin's tiles"


def _fills_tiles(shard: _Shard, rules: Rules) -> bool:
    tiles = MARLIN_TILES if rules.pads_tiles else MARLIN_TILES[:1]
    return any(shard.outputs % n == 0 and shard.inputs % k == 0 for n, k in tiles)
