"""MLX's affine format, which is only read. A weight is `scale * code + bias`.

weight  outputs x inputs * bits / 32    codes, end to end, in unsigned words
scales  outputs x groups
biases  outputs x groups
"""

from __future__ import annotations

from quantship.checkpoint.bits import unpack_bits
from quantship.checkpoint.packed import Candidate, Format, Note, Packing, Parts
from quantship.checkpoint.schemes import Scheme
from quantship.system.lazy import torch

_BITS = (2, 3, 4, 5, 6, 8)


def recognize(candidate: Candidate) -> Packing | None:
    if not candidate.has_matrices(weight="uint32", scales="float", biases="float"):
        return None
    weight, scales, biases = (candidate.parts[part] for part in ("weight", "scales", "biases"))
    (outputs, words), groups = weight.shape, scales.shape[1]
    # The shapes give only the product of these two, so the config has to say.
    bits, size = candidate.declared.get("bits"), candidate.declared.get("group_size")
    if type(bits) is not int or type(size) is not int or bits not in _BITS:
        return None
    if not scales.shape == biases.shape == (outputs, groups) or groups * size * bits != words * 32:
        return None
    scheme = Scheme(bits, size, False, scale_dtype=scales.dtype)
    return Packing("mlx", (outputs, groups * size), scheme, ("weight", "scales", "biases"))


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    codes = unpack_bits(parts["weight"].view(torch.int32), packing.scheme.bits, packing.shape[1])
    groups = torch.unflatten(codes.float(), 1, (-1, packing.scheme.group_size))
    return groups.mul_(parts["scales"][..., None]).add_(parts["biases"][..., None]).flatten(1)


MLX = Format(name="mlx", methods=("mlx",), recognize=recognize, dequantize=dequantize)
