"""One byte a weight, FP8 or int8, times a scale for the tensor, each row, group or block.

Scales for activations are dropped: they describe how to compute, not the weights.
"""

from __future__ import annotations

from dataclasses import replace

from quantship.checkpoint.packed import Candidate, Format, Note, Packing, Parts
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.system.lazy import torch

_SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
_OTHERS = ("weight_zero_point", "input_scale", "input_zero_point", "activation_scale")


def _recognize(candidate: Candidate, name: str, dtype: str) -> Packing | None:
    parts = candidate.parts
    scale = next((part for part in _SCALES if part in parts), None)
    if not candidate.has_matrices(weight=dtype) or parts["weight"].dtype == "uint8" or not scale:
        return None
    shape, counts = parts["weight"].shape, (*parts[scale].shape, 1, 1)[:2]
    if not parts[scale].dtype.startswith(("float16", "bfloat16", "float32")) or 0 in counts:
        return None
    block = _declared_block(candidate)
    if not block or tuple(-(-n // b) for n, b in zip(shape, block, strict=True)) != counts:
        if any(n % count for n, count in zip(shape, counts, strict=True)):
            return None
        block = [n // count for n, count in zip(shape, counts, strict=True)]
    present = ("weight", scale, *(part for part in _OTHERS if part in parts))
    scheme = Scheme(
        8, PER_CHANNEL if counts[1] == 1 else block[1], "weight_zero_point" not in parts
    )
    return Packing(name, shape, scheme, present, variant=f"{block[0]}x{block[1]}")


def _declared_block(candidate: Candidate) -> list[int] | None:
    """Needed where the last block is a short one."""
    groups = (candidate.declared.get("config_groups") or {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return next(filter(None, [candidate.declared.get("weight_block_size"), *blocks]), None)


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    height, width = map(int, packing.variant.split("x"))
    outputs, inputs = packing.shape

    def spread(values: torch.Tensor) -> torch.Tensor:
        grid = values.float().reshape(-(-outputs // height), -1)
        rows = grid.repeat_interleave(height, 0)[:outputs]
        return rows if width >= inputs else rows.repeat_interleave(width, 1)[:, :inputs]

    weight = parts["weight"].float()
    if "weight_zero_point" in parts:
        weight -= spread(parts["weight_zero_point"])
    return weight.mul_(spread(parts[packing.parts[1]]))


FP8 = Format(
    name="fp8",
    methods=("fp8", "fbgemm_fp8", "compressed-tensors"),
    recognize=lambda candidate: _recognize(candidate, "fp8", "float8"),
    dequantize=dequantize,
)
INT8 = replace(
    FP8,
    name="int8",
    methods=("compressed-tensors",),
    recognize=lambda candidate: _recognize(candidate, "int8", "int8"),
)
