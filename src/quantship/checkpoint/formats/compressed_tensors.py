"""compressed-tensors' packed integers. Its unpacked int8 and FP8 are in scaled.py.

weight_packed      int32  outputs x inputs * bits / 32
weight_scale       float  outputs x groups
weight_zero_point  int32  outputs * bits / 32 x groups, if asymmetric; int8 in early releases
weight_shape       int64  outputs, inputs
weight_g_idx       int32  the group of each input, with `actorder: group`
"""

from __future__ import annotations

import struct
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
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.system.lazy import torch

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
    bits = next((b for b in (4, 8) if packed == (outputs, words_for(inputs, b))), None)
    group_size = infer_group_size(inputs, groups, _declared_weights(candidate).get("group_size"))
    symmetric = "weight_zero_point" not in parts
    if not bits or not group_size or rows != outputs:
        return None
    if symmetric and _declared_weights(candidate).get("symmetric") is False:
        return None  # early releases left the zero points out of the file
    present = tuple(part for part in _PARTS if part in parts)
    return Packing(
        "compressed-tensors", (outputs, inputs), Scheme(bits, group_size, symmetric), present
    )


def _declared_weights(candidate: Candidate) -> dict[str, Any]:
    """The config's scheme, if it has only one."""
    groups = list((candidate.declared.get("config_groups") or {}).values())
    return groups[0].get("weights") or {} if len(groups) == 1 else {}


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
        "weight_scale": weight.scales.half(),
        "weight_shape": torch.tensor(weight.codes.shape[-2:]),
    }
    if not weight.scheme.symmetric:
        parts["weight_zero_point"] = pack_bits(weight.zeros.mT, weight.scheme.bits).mT
    return parts


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    groups = scheme.groups(inputs)
    parts = {
        "weight_packed": TensorInfo("int32", (outputs, words_for(inputs, scheme.bits))),
        "weight_scale": TensorInfo("float16", (outputs, groups)),
        "weight_shape": TensorInfo("int64", (2,)),
    }
    if not scheme.symmetric:
        parts["weight_zero_point"] = TensorInfo("int32", (words_for(outputs, scheme.bits), groups))
    return parts


def declare(scheme: Scheme, selection: Selection) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": scheme.bits, "symmetric": scheme.symmetric}
    if scheme.group_size == PER_CHANNEL:
        weights |= {"strategy": "channel"}
    else:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:{name_pattern(name)}" for name in ("lm_head", *selection.dense)],
    }


COMPRESSED_TENSORS = WritableFormat(
    name="compressed-tensors",
    methods=("compressed-tensors",),
    recognize=recognize,
    dequantize=lambda parts, packing, note: unpack(parts, packing, note).dequantize(),
    bits=(4, 8),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=declare,
    output_axis=0,
)
