"""AWQ, as AutoAWQ stores it. Always 4 bits.

         GEMM (read and written)       GEMV (read only)
qweight  inputs x outputs / 8          outputs x inputs / 8
qzeros   groups x outputs / 8          outputs x groups / 8, padded
scales   groups x outputs              outputs x groups, padded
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
)
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.system.lazy import torch

_PARTS = ("qweight", "qzeros", "scales")


def recognize(candidate: Candidate) -> Packing | None:
    if not candidate.has_matrices(qweight="int32", qzeros="int32", scales="float"):
        return None
    qweight, qzeros, scales = (candidate.parts[part].shape for part in _PARTS)
    declared = candidate.declared.get("group_size", candidate.declared.get("q_group_size"))
    if scales != (qzeros[0], qzeros[1] * 8):
        return None
    if qweight[0] == scales[0]:
        shape, variant = (qweight[0], qweight[1] * 8), "gemv"
        group_size: int | None = _gemv_group_size(shape[1], qzeros[1], declared)
    elif qweight[1] == qzeros[1]:
        shape, variant = (scales[1], qweight[0]), "gemm"
        group_size = infer_group_size(shape[1], scales[0], declared)
    else:
        return None
    if not group_size:
        return None
    scheme = Scheme(4, group_size, False, scale_dtype=candidate.parts["scales"].dtype)
    return Packing("awq", shape, scheme, _PARTS, variant)


def _gemv_group_size(inputs: int, zero_words: int, declared: object) -> int:
    """Padding hides it, so here the config has to say."""
    if isinstance(declared, int) and declared:
        size = inputs if declared == PER_CHANNEL else declared
        multiple = max(1, 128 // size)
        if -(-words_for(inputs // size, 4) // multiple) * multiple == zero_words:
            return declared
    cause = f"this is GEMV AWQ, and the config's group size ({declared}) does not fit it"
    raise refusal(cause, remedy="Use the config.json that was saved with the weights.")


def unpack(parts: Parts, packing: Packing, note: Note) -> PackedWeight:
    (outputs, inputs), scheme = packing.shape, packing.scheme
    if packing.variant == "gemv":
        groups = scheme.groups(inputs)
        codes, zeros = (
            unpack_bits(parts["qweight"], 4, inputs),
            unpack_bits(parts["qzeros"], 4, groups),
        )
        if parts["scales"][:, groups:].any() or not parts["scales"][:, groups - 1].any():
            cause = f"the scales of this GEMV layer are not for groups of {scheme.group_size}"
            raise refusal(cause, remedy="Use the config.json that was saved with the weights.")
        return PackedWeight(codes, parts["scales"][:, :groups].float(), zeros, scheme)
    codes, zeros = (_shuffled(unpack_bits(parts[p], 4, outputs), 2).T for p in _PARTS[:2])
    return PackedWeight(codes.contiguous(), parts["scales"].T.float(), zeros, scheme)


def pack(weight: PackedWeight) -> Parts:
    return {
        "qweight": pack_bits(_shuffled(weight.codes.mT, 4), 4),
        "qzeros": pack_bits(_shuffled(weight.zeros.mT, 4), 4),
        "scales": weight.stored_scales().mT,
    }


def _shuffled(values: torch.Tensor, rows: int) -> torch.Tensor:
    """GEMM words hold outputs 0 2 4 6 1 3 5 7. Transposing 4 x 2 gives that; 2 x 4 undoes it."""
    return torch.unflatten(values, -1, (-1, rows, 8 // rows)).mT.flatten(-3)


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    groups, words = scheme.groups(inputs), words_for(outputs, 4)
    return {
        "qweight": TensorInfo("int32", (inputs, words)),
        "qzeros": TensorInfo("int32", (groups, words)),
        "scales": TensorInfo(scheme.scale_dtype, (groups, outputs)),
    }


def declare(scheme: Scheme, selection: Selection) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": scheme.group_size,
        "zero_point": True,  # a symmetric grid stores its zero points too
        "modules_to_not_convert": ["lm_head", *selection.dense],
    }


AWQ = WritableFormat(
    name="awq",
    methods=("awq",),
    recognize=recognize,
    dequantize=lambda parts, packing, note: unpack(parts, packing, note).dequantize(),
    bits=(4,),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=declare,
    output_axis=1,
)
