"""What vLLM 0.35 needs of a checkpoint's shapes at a tensor-parallel size."""

import re
from collections.abc import Iterator

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import family_of, head_counts
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PER_CHANNEL, Packing
from quantship.errors import Problem
from quantship.sharding.splits import INPUTS, OUTPUTS, Segment, Split, splits

RULES_VERSION = "0.35"
GROUP_SIZES = (128, 64, 32)
VOCABULARY_PADDING = 64
_OTHER_SIZE = "Choose another size in `target.tensor_parallel`."
_REQUANTIZE = "Quantize it again from the 16-bit model"


def shard_problems(model: ModelInfo, ranks: int) -> list[Problem]:
    """Each fault once, at the first block that has it."""
    family = family_of(model)
    problems = [*_config_problems(model), *_whole_model_problems(model, ranks)]
    if not any(problem.code in ("heads", "kv-heads") for problem in problems):
        for split in splits(model, family, ranks):
            for segment in split.segments:
                problems += _layer_problems(split, segment, model.packed.get(split.module))
    first: dict[tuple[str, str], Problem] = {}
    for problem in problems:
        first.setdefault((problem.message, re.sub(r"\d+", "", problem.place)), problem)
    return [problem.within(f"at tensor parallel {ranks}") for problem in first.values()]


def _config_problems(model: ModelInfo) -> Iterator[Problem]:
    """vLLM believes the config, so it has to be true."""
    for warning in model.warnings:
        yield Problem(warning, "config.json", "Correct its `quantization_config`.", "config")
    declared = model.config.get("quantization_config") or {}
    for packing in model.packed.values():
        if reason := _unservable(packing, bool(declared.get("desc_act"))):
            yield Problem(f"vLLM {RULES_VERSION} {reason}", "", f"{_REQUANTIZE}.", "format")


def _unservable(packing: Packing, desc_act: bool) -> str | None:
    scheme = packing.scheme
    if packing.format not in WRITABLE or scheme.bits not in WRITABLE[packing.format].bits:
        return f"is not known to serve {scheme.bits}-bit {packing.format}"
    if scheme.group_size not in (*GROUP_SIZES, PER_CHANNEL):
        return f"takes groups of 32, 64, 128 or -1, not {scheme.group_size}"
    if packing.format == "gptq" and not scheme.symmetric:
        return "serves only symmetric GPTQ"
    if packing.variant == "gemv":
        return "would misread GEMV AWQ as GEMM"
    if (desc_act or "weight_g_idx" in packing.parts) and scheme.group_size != PER_CHANNEL:
        return "does not serve grouped `desc_act`"
    return None


def _whole_model_problems(model: ModelInfo, ranks: int) -> Iterator[Problem]:
    heads, kv_heads = head_counts(model)
    if heads % ranks:
        fitting = ", ".join(str(n) for n in range(1, min(heads, 16) + 1) if heads % n == 0)
        remedy = f"{_OTHER_SIZE} The heads allow {fitting}."
        yield Problem(f"{heads} attention heads do not divide by {ranks}", "", remedy, "heads")
    elif kv_heads % ranks and ranks % kv_heads:
        cause = f"{kv_heads} key and value heads neither divide by {ranks} nor divide it"
        yield Problem(cause, "", _OTHER_SIZE, "kv-heads")
    padded = -(-text_config(model.config)["vocab_size"] // VOCABULARY_PADDING) * VOCABULARY_PADDING
    if padded % ranks:
        cause = f"the vocabulary, padded to {padded}, does not divide by {ranks}"
        yield Problem(cause, "", _OTHER_SIZE, "vocabulary")


def _layer_problems(split: Split, segment: Segment, packing: Packing | None) -> Iterator[Problem]:
    what = "inputs" if split.axis == INPUTS else "outputs"
    if segment.size % segment.pieces:
        cause = f"{segment.size} {what} do not divide by {segment.pieces}"
        yield Problem(cause, split.module, _OTHER_SIZE, "width")
        return
    if not packing:
        return
    shard = list(packing.shape)
    shard[split.axis] = segment.size // segment.pieces
    arithmetic = [f"{size}" for size in shard]
    if segment.pieces > 1:
        arithmetic[split.axis] = f"{segment.size} / {segment.pieces} = {shard[split.axis]}"
    group = packing.scheme.group_size
    if group != PER_CHANNEL and shard[INPUTS] % group:
        fitting = [size for size in GROUP_SIZES if shard[INPUTS] % size == 0]
        yield Problem(
            f"{arithmetic[INPUTS]} inputs are not a multiple of the group size {group}",
            split.module,
            f"Quantize with `group_size: {fitting[0]}`." if fitting else _OTHER_SIZE,
            "group",
        )
    if (
        group == PER_CHANNEL
        and packing.format == "awq"
        and split.axis == INPUTS
        and segment.pieces > 1
    ):
        cause = "vLLM cannot split AWQ that has one group a row"
        yield Problem(cause, split.module, "Quantize with `group_size: auto`.", "group")
    per_word = 32 // packing.scheme.bits
    for axis, name in ((OUTPUTS, "outputs"), (INPUTS, "inputs")):
        if shard[axis] % per_word:
            cause = f"{arithmetic[axis]} {name} do not fill words of {per_word} values"
            yield Problem(cause, split.module, _OTHER_SIZE, "packing")
