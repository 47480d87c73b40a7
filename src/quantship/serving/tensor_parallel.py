"""Whether a model's sizes divide among vLLM's ranks.

Only these rules, and those of kernels.py, depend on the tensor-parallel size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import Scheme
from quantship.errors import Problem
from quantship.model.sizes import head_counts, table_shape
from quantship.model.structure import Structure
from quantship.serving.architectures import Architecture
from quantship.serving.kernels import faults, kernels_for
from quantship.serving.layers import EVENLY, INPUTS, Layer, mamba_counts
from quantship.serving.versions import VOCABULARY_PADDING, Rules

# Linears beside the blocks whose outputs are divided: in a tower, and even where that is copied.
_IN_TOWERS = ("fc1", "linear_fc1", "gate_proj", "0", "linear")
_ALWAYS_DIVIDED = ("multi_modal_projector.linear_1.weight", "per_layer_model_projection.weight")


def head_problems(
    model: ModelInfo, layers: Iterable[Layer], architecture: Architecture, ranks: int
) -> Iterator[Problem]:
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
        elif count < ranks and not architecture.shares_kv_heads:
            cause = f"{count} key and value heads are fewer than {ranks} ranks"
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
    # vLLM repeats a lone group for each rank, with a loader that knows only whole rows.
    is_repeated = layer.role == "in_proj" and ranks > 1 and layer.shares[2][1] == 1
    if is_repeated and layer.packing and not _is_plain_rows(layer.packing.scheme):
        cause = "vLLM cannot split a quantized Mamba layer that has one group of heads"
        yield Problem(cause, layer.module, code="mamba")
        return
    for segment in layer.segments(ranks):
        if segment.size % segment.pieces:
            what = "inputs" if layer.axis == INPUTS else "outputs"
            cause = f"{segment.size} {what} do not divide by {segment.pieces}"
            yield Problem(cause, layer.module, code="width")
        elif layer.packing and layer.packing.format in rules.formats:
            found = faults(layer, segment, ranks, rules)
            yield from (Problem(cause, layer.module, code=code) for code, cause in found)
    # With fewer key heads than ranks, the Transformers backend cuts Phi-3's as one plain matrix.
    if layer.packing and layer.role == "qkv_proj" and (layer.shares[-1][1] or ranks) < ranks:
        yield from layer_problems(replace(layer, shares=EVENLY), ranks, rules)


def _is_plain_rows(scheme: Scheme) -> bool:
    """Whether all that it stores is a byte for each weight, and a scale for each row."""
    return kernels_for(scheme) in ("W8A8", "FP8") and scheme.rows == 1 and not scheme.input_scale
