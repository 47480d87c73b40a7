"""NVFP4 and MXFP4, as compressed-tensors stores them. Even inputs take a byte's low four bits.

                     NVFP4                               MXFP4
weight_packed        uint8          outputs x inputs / 2  the same
weight_scale         float8_e4m3fn  outputs x inputs / 16 uint8 exponents, outputs x inputs / 32
weight_global_scale  float32        one, which divides    none
input_global_scale   float32        one, unless A16       none

ModelOpt's NVFP4, which we only read, calls them `weight`, `weight_scale`, `weight_scale_2` and
`input_scale`. Its last two multiply.
"""

from __future__ import annotations

from dataclasses import replace

from quantship.checkpoint import config_groups
from quantship.checkpoint.bits import join_pairs, split_pairs
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.numbers import FP4 as E2M1
from quantship.checkpoint.numbers import powers_of_two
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
from quantship.checkpoint.schemes import E4M3, E8M0, PER_CHANNEL, Scheme
from quantship.system.lazy import torch

_OURS = ("weight_packed", "weight_scale", "weight_global_scale")
_MODELOPT = ("weight", "weight_scale", "weight_scale_2")


def recognize(candidate: Candidate) -> Packing | None:
    parts = candidate.parts
    codes, scales, overall = own = _MODELOPT if "weight_scale_2" in parts else _OURS
    if not candidate.has_matrices(**{codes: "uint8", scales: ""}):
        return None
    (outputs, pairs), (rows, groups) = parts[codes].shape, parts[scales].shape
    is_nvfp4 = parts[scales].dtype == E4M3
    size = infer_group_size(2 * pairs, groups, 16 if is_nvfp4 else 32)
    if rows != outputs or not size or size == PER_CHANNEL or 2 * pairs != size * groups:
        return None
    if is_nvfp4:
        if overall not in parts or parts[overall].count != 1 or parts[overall].dtype not in FLOATS:
            return None
    elif parts[scales].dtype != E8M0:
        return None
    scheme = Scheme(4, size, True, "float", scale_dtype=parts[scales].dtype)
    packing = candidate.packing("fp4", (outputs, 2 * pairs), scheme, own if is_nvfp4 else own[:2])
    return replace(packing, variant="modelopt") if own is _MODELOPT else packing


def _scales(parts: Parts, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each group's whole scale, and the global scale that is part of it."""
    stored = parts["weight_scale"]
    if not scheme.has_global_scale:
        return powers_of_two(stored), None
    if "weight_scale_2" in parts:
        inverse = parts["weight_scale_2"].float().reshape(1, 1)
        return stored.float() * inverse, 1 / inverse
    overall = parts["weight_global_scale"].float().reshape(1, 1)
    return stored.float() / overall, overall


def _octets(parts: Parts) -> torch.Tensor:
    return parts["weight_packed" if "weight_packed" in parts else "weight"]


def unpack(parts: Parts, packing: Packing, note: Note) -> PackedWeight:
    octets, (scales, overall) = _octets(parts), _scales(parts, packing.scheme)
    codes = split_pairs(octets, 4)
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    for_each_row = None if overall is None else overall.repeat(len(codes), 1)
    return PackedWeight(codes, scales, zeros, packing.scheme, global_scales=for_each_row)


def pairs_by_byte() -> torch.Tensor:
    """The two values that each of the 256 bytes stands for."""
    return E2M1.decode(split_pairs(torch.arange(256, dtype=torch.uint8), 4).view(256, 2))


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    scales, _ = _scales(parts, packing.scheme)
    words = pairs_by_byte().view(torch.int64).flatten()  # a pair is looked up as one word
    values = words.index_select(0, _octets(parts).flatten().int()).view(torch.float32)
    return values.view(*scales.shape, -1).mul_(scales[..., None]).flatten(1)


def pack(weight: PackedWeight) -> Parts:
    parts = {
        "weight_packed": join_pairs(weight.codes, 4),
        "weight_scale": weight.stored_scales(),
    }
    if weight.global_scales is not None:
        parts["weight_global_scale"] = weight.global_scales[..., 0, :]
    return parts


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    parts = {
        "weight_packed": TensorInfo("uint8", (outputs, -(-inputs // 2))),
        "weight_scale": TensorInfo(scheme.scale_dtype, (outputs, scheme.groups(inputs))),
    }
    if scheme.has_global_scale:
        parts["weight_global_scale"] = TensorInfo("float32", (1,))
    return parts | input_layout(scheme)


FP4 = WritableFormat(
    name="fp4",
    methods=("compressed-tensors", "modelopt"),
    recognize=recognize,
    dequantize=dequantize,
    bits=(4,),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=config_groups.declare,
    output_axis=0,
)
