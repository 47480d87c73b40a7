"""GPTQ, as AutoGPTQ and GPTQModel store it.

qweight  int32  inputs * bits / 32 x outputs
qzeros   int32  groups x outputs * bits / 32; version 1 stores each zero point minus one
scales   float  groups x outputs
g_idx    int32  the group of each input
"""

from __future__ import annotations

from typing import Any

from quantship.checkpoint.bits import pack_bits, unpack_bits, words_for
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import (
    Candidate,
    Note,
    PackedWeight,
    Packing,
    Parts,
    Selection,
    WritableFormat,
    infer_group_size,
    name_pattern,
)
from quantship.checkpoint.schemes import Scheme
from quantship.system.lazy import torch

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
# Version 1 as GPTQModel writes it: a zero point of 0 borrows from the next one in its word.
_BORROWING = "gptq, borrowing"


def recognize(candidate: Candidate) -> Packing | None:
    parts, declared = candidate.parts, candidate.declared
    if not candidate.has_matrices(qweight="int32", qzeros="int32", scales="float"):
        return None
    (words, outputs), (groups, zero_words) = parts["qweight"].shape, parts["qzeros"].shape
    bits = zero_words * 32 // outputs
    if parts["scales"].shape != (groups, outputs) or bits not in (2, 3, 4, 8):
        return None
    if bits == 4 and words == groups:  # GEMV AWQ can have these shapes, and GPTQ never does
        return None
    inputs = parts["g_idx"].count if "g_idx" in parts else words * 32 // bits
    group_size = infer_group_size(inputs, groups, declared.get("group_size"))
    if words != words_for(inputs, bits) or group_size is None:
        return None
    label = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
    if label not in ("gptq", "gptq_v2"):
        if str(declared.get("quant_method", "gptq")).lower() == "gptq":
            return None  # a kernel's own order, such as Marlin's
        label = "gptq"
    if label == "gptq" and "gptqmodel" in str(declared.get("meta")).lower() and bits != 3:
        label = _BORROWING
    symmetric = bool(declared.get("sym", True))
    scheme = Scheme(bits, group_size, symmetric, scale_dtype=parts["scales"].dtype)
    return Packing("gptq", (outputs, inputs), scheme, candidate.present(*_PARTS), label)


def unpack(parts: Parts, packing: Packing, note: Note) -> PackedWeight:
    (_, inputs), scheme = packing.shape, packing.scheme
    codes = unpack_bits(parts["qweight"].T, scheme.bits, inputs)
    zeros = _zero_points(parts["qzeros"], packing, note).T
    weight = PackedWeight(codes, parts["scales"].T.float(), zeros, scheme)
    return weight.with_groups(parts.get("g_idx"), note)


def _zero_points(qzeros: torch.Tensor, packing: Packing, note: Note) -> torch.Tensor:
    bits = packing.scheme.bits
    stored = unpack_bits(qzeros, bits, packing.shape[0])
    middle, label = 1 << (bits - 1), packing.variant.partition(",")[0]
    # A symmetric grid has one possible zero point, so there the data shows the version.
    for version, value in (("gptq", middle - 1), ("gptq_v2", middle)):
        if bool((stored == value).all()):
            if version != label:
                note(f"the config says {label}, but the zero points are {version}'s")
            return torch.full_like(stored, middle)
    if packing.scheme.symmetric:
        note("the config says symmetric, but the zero points vary; the stored ones were used")
    if packing.variant == _BORROWING:
        return unpack_bits(
            qzeros + pack_bits(torch.ones_like(stored), bits), bits, packing.shape[0]
        )
    return stored if packing.variant == "gptq_v2" else (stored + 1) & ((1 << bits) - 1)


def pack(weight: PackedWeight) -> Parts:
    bits = weight.scheme.bits
    return {
        "qweight": pack_bits(weight.codes, bits).mT,
        "qzeros": pack_bits((weight.zeros.mT - 1) & ((1 << bits) - 1), bits),
        "scales": weight.stored_scales().mT,
        "g_idx": weight.group_of_each_column().int(),
    }


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    groups = scheme.groups(inputs)
    return {
        "qweight": TensorInfo("int32", (words_for(inputs, scheme.bits), outputs)),
        "qzeros": TensorInfo("int32", (groups, words_for(outputs, scheme.bits))),
        "scales": TensorInfo(scheme.scale_dtype, (groups, outputs)),
        "g_idx": TensorInfo("int32", (inputs,)),
    }


def declare(scheme: Scheme, selection: Selection) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        **_settings(scheme),
        "desc_act": False,
        **_exceptions(scheme, selection),
    }


def _settings(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def _exceptions(main: Scheme, selection: Selection) -> dict[str, Any]:
    """transformers reads the list, SGLang the patterns, and vLLM both."""
    others = {
        f"+:{pattern}": _settings(scheme)
        for scheme, patterns in selection.schemes.items()
        for pattern in patterns
        if scheme != main
    }
    if not selection.packed:
        return {"dynamic": others} if others else {}
    return {
        "modules_in_block_to_quantize": [[name] for name in selection.packed],
        "dynamic": {f"-:{name_pattern(name)}": {} for name in selection.dense} | others,
    }


GPTQ = WritableFormat(
    name="gptq",
    methods=("gptq",),
    recognize=recognize,
    dequantize=lambda parts, packing, note: unpack(parts, packing, note).dequantize(),
    bits=(4, 8),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=declare,
    output_axis=1,
)
