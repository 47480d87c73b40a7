"""Whether a model's sizes divide among vLLM's ranks.

Only these rules depend on the tensor-parallel size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import PER_CHANNEL
from quantship.errors import Problem
from quantship.model.sizes import head_counts, table_shape
from quantship.model.structure import Structure
from quantship.serving.architectures import Architecture
from quantship.serving.layers import INPUTS, OUTPUTS, Layer, Segment, mamba_counts
from quantship.serving.versions import GROUP_SIZES, VOCABULARY_PADDING, Rules

MARLIN_TILES = ((64, 128), (128, 64))  # outputs x inputs
MARLIN_EXPERT_INPUTS = 128
# Linears beside the blocks whose outputs are divided: in a tower, and even where that is copied.
_IN_TOWERS = ("fc1", "linear_fc1", "gate_proj", "0", "linear")
_ALWAYS_DIVIDED = ("multi_modal_projector.linear_1.weight", "per_layer_model_projection.weight")


def head_problems(model: ModelInfo, layers: Iterable[Layer], ranks: int) -> Iterator[Problem]:
    """Yield the counts of heads that do not divide among the ranks."""
    config, by_role = text_config(model.config), {layer.role: layer for layer in layers}
    counts = {"attention heads": head_counts(model)[0]}
    if by_role.keys() & {"in_proj_qkv", "in_proj_qkvz"}:
        counts["linear-attention key heads"] = config.get("linear_num_key_heads", 16)
    if "in_proj" in by_role and len(by_role["in_proj"].shares) > 3:
        counts["Mamba heads"], groups = mamba_counts(config)
        counts |= {"groups of Mamba heads": groups} if groups > 1 else {}
    for what, count in counts.items():
        if count % ranks:
            yield Problem(f"{count} {what} do not divide by {ranks}", code="heads")
    if counts["attention heads"] % ranks:
        return
    keys = (layer for layer in layers if layer.role in ("k_proj", "qkv_proj"))
    for count in dict.fromkeys(layer.shares[-1][1] or 1 for layer in keys):
        if count % ranks and ranks % count:
            cause = f"{count} key and value heads neither divide by {ranks} nor divide it"
            yield Problem(cause, code="kv-heads")


def model_problems(
    model: ModelInfo, structure: Structure, architecture: Architecture, ranks: int
) -> Iterator[Problem]:
    """Yield the counts of experts, tokens and features that do not divide among the ranks."""
    experts = min((mixture.count for mixture in structure.mixtures), default=ranks)
    if architecture.expert_for_each_rank and experts < ranks:
        yield Problem(f"{experts} experts are fewer than {ranks} ranks", code="experts")
    padded = -(-table_shape(model, structure)[0] // VOCABULARY_PADDING) * VOCABULARY_PADDING
    if padded % ranks:
        cause = f"the vocabulary, padded to {padded}, does not divide by {ranks}"
        yield Problem(cause, code="vocabulary")


def beside_the_blocks(model: ModelInfo, structure: Structure) -> dict[str, tuple[int, ...]]:
    """The shapes of the matrices in towers, and of the language model's own outside its blocks."""
    starts = tuple(f"{name}." for name in (*structure.towers, *structure.others))
    found = ((n, t.shape) for n, t in model.tensors.items() if starts and n.startswith(starts))
    return {name: shape for name, shape in found if len(shape) == 2 and name.endswith(".weight")}


def projector_problems(matrices: dict[str, tuple[int, ...]], ranks: int) -> Iterator[Problem]:
    for name, (outputs, _) in matrices.items():
        if name.endswith(_ALWAYS_DIVIDED) and outputs % ranks:
            cause = f"{outputs} outputs do not divide by {ranks}"
            yield Problem(cause, name.removesuffix(".weight"), code="projector")


def tower_problems(
    model: ModelInfo, matrices: dict[str, tuple[int, ...]], architecture: Architecture, ranks: int
) -> Iterator[Problem]:
    """Yield the reasons that the vision tower cannot be split among the ranks."""
    vision = model.config.get("vision_config")
    if architecture.tower == "copied" or not (vision or architecture.decoder != "model"):
        return
    vision = vision or {}
    heads = vision.get("num_heads") or vision.get("num_attention_heads")
    counts = {(heads or architecture.tower_heads, "heads"): None}
    for name, (outputs, _) in matrices.items():
        if leaf(name.removesuffix(".weight")) in _IN_TOWERS:
            counts[outputs, "MLP channels"] = None
    if not matrices and vision.get("intermediate_size"):  # remote code, judged by its config
        counts[vision["intermediate_size"], "MLP channels"] = None
    for count, what in counts:
        if count % ranks:
            cause = f"the vision tower's {count} {what} do not divide by {ranks}"
            yield Problem(cause, code="vision")


def layer_problems(layer: Layer, ranks: int, rules: Rules) -> Iterator[Problem]:
    """Yield the reasons that a rank cannot load its shard of the layer."""
    # vLLM repeats a lone group for each rank, with a loader that knows only unpacked weights.
    if layer.packing and layer.role == "in_proj" and ranks > 1 and layer.shares[2][1] == 1:
        cause = "vLLM cannot split a quantized Mamba layer that has one group of heads"
        yield Problem(cause, layer.module, code="mamba")
        return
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
        if whole.inputs % group or hidden % MARLIN_EXPERT_INPUTS:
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
    elif group != PER_CHANNEL and shard.inputs % group and (is_cut or packing.format != "fp8"):
        yield "group", f"{inputs} inputs are not a multiple of the group size {group}"
    if group == PER_CHANNEL and packing.format == "awq" and is_cut:
        yield "group", "vLLM cannot split AWQ that has one group a row"
    if packing.format not in WRITABLE:
        height = int(packing.variant.partition("x")[0] or 1)
        is_last = (
            layer.role == "kv_a_proj_with_mqa"
        )  # of a whole layer, whose last block may be short
        if group != PER_CHANNEL and shard.outputs % height and not is_last:
            yield "group", f"{shard.shown[OUTPUTS]} outputs do not fill blocks of {height}"
        return
    per_word = 32 if packing.scheme.bits == 3 else 32 // packing.scheme.bits
    sizes = {"outputs": (shard.outputs, shard.shown[OUTPUTS]), "inputs": (shard.inputs, inputs)}
    if packing.format == "compressed-tensors" and packing.scheme.symmetric and rules.pads_tiles:
        del sizes["outputs"]  # only zero points are packed along them
    for what, (size, shown) in sizes.items():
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
