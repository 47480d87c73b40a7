"""compressed-tensors' packed integers. Its unpacked int8 and FP8 are in scaled.py.

weight_packed      int32  outputs x inputs * bits / 32
weight_scale       float  outputs x groups
weight_zero_point  int32  outputs * bits / 32 x groups, if asymmetric; int8 in early releases
weight_shape       int64  outputs, inputs
weight_g_idx       int32  the group of each input, with `actorder: group`
"""

from __future__ import annotations

import struct

from quantship.checkpoint import config_groups
from quantship.checkpoint.bits import pack_bits, unpack_bits, words_for
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.packed import (
    Candidate,
    Note,
    PackedWeight,
    Packing,
    Parts,
    WritableFormat,
    infer_group_size,
    input_layout,
)
from quantship.checkpoint.schemes import Scheme
from quantship.system.lazy import torch

BITS = (4, 8, 2, 3, 5, 6, 7)  # the commonest first
_PARTS = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")


def recognize(candidate: Candidate) -> Packing | None:
    parts = candidate.parts
    stated = parts.get("weight_shape")
    if not candidate.has_matrices(weight_packed="int32", weight_scale="float"):
        return None
    if not stated or stated.shape != (2,) or stated.dtype not in ("int32", "int64"):
        return None
    outputs, inputs = struct.unpack(
        "<2q" if stated.size == 16 else "<2i", candidate.peek("weight_shape")
    )
    packed, (rows, groups) = parts["weight_packed"].shape, parts["weight_scale"].shape
    bits = next((b for b in BITS if packed == (outputs, words_for(inputs, b))), None)
    declared, dtype = candidate.scheme, parts["weight_scale"].dtype
    group_size = infer_group_size(inputs, groups, declared and declared.group_size)
    symmetric = "weight_zero_point" not in parts
    if not bits or not group_size or rows != outputs or dtype not in FLOATS:
        return None
    if symmetric and declared and not declared.symmetric:
        return None  # early releases left the zero points out of the file
    scheme, present = Scheme(bits, group_size, symmetric, scale_dtype=dtype), candidate.present
    return candidate.packing("compressed-tensors", (outputs, inputs), scheme, present(*_PARTS))


def unpack(parts: Parts, packing: Packing, note: Note) -> PackedWeight:
    (outputs, inputs), scheme = packing.shape, packing.scheme
    codes = unpack_bits(parts["weight_packed"], scheme.bits, inputs)
    scales, middle = parts["weight_scale"].float(), 1 << (scheme.bits - 1)
    # Signed values are packed with the middle added, which makes them our unsigned codes.
    if (stored := parts.get("weight_zero_point")) is None:
        zeros = torch.full(scales.shape, middle, dtype=torch.uint8)
    elif stored.dtype == torch.int32:
        zeros = unpack_bits(stored.T, scheme.bits, outputs).T
    else:
        zeros = (stored.int() + middle).byte()
    return PackedWeight(codes, scales, zeros, scheme).with_groups(parts.get("weight_g_idx"), note)


def pack(weight: PackedWeight) -> Parts:
    parts = {
        "weight_packed": pack_bits(weight.codes, weight.scheme.bits),
        "weight_scale": weight.stored_scales(),
        "weight_shape": torch.tensor(weight.codes.shape[-2:]),
    }
    if not weight.scheme.symmetric:
        parts["weight_zero_point"] = pack_bits(weight.zeros.mT, weight.scheme.bits).mT
    return parts


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    groups = scheme.groups(inputs)
    parts = {
        "weight_packed": TensorInfo("int32", (outputs, words_for(inputs, scheme.bits))),
        "weight_scale": TensorInfo(scheme.scale_dtype, (outputs, groups)),
        "weight_shape": TensorInfo("int64", (2,)),
    }
    if not scheme.symmetric:
        parts["weight_zero_point"] = TensorInfo("int32", (words_for(outputs, scheme.bits), groups))
    return parts | input_layout(scheme)


COMPRESSED_TENSORS = WritableFormat(
    name="compressed-tensors",
    methods=("compressed-tensors",),
    recognize=recognize,
    dequantize=lambda parts, packing, note: unpack(parts, packing, note).dequantize(),
    bits=tuple(sorted(BITS)),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=config_groups.declare,
    output_axis=0,
)
