"""Experts that are quantized in their stacks, which we only read.

The packed module is the one that holds the experts, and has two stacks.

gpt-oss's MXFP4  `<stack>_blocks`, experts x outputs x groups x 16 bytes, and `<stack>_scales`
official FP8     `<stack>` in the dense shape, and `<stack>_scale_inv` for each square block
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from quantship.checkpoint.formats.fp4 import pairs_by_byte
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.numbers import FP8, powers_of_two
from quantship.checkpoint.packed import Candidate, Format, Note, Packing, Parts
from quantship.checkpoint.schemes import E4M3, PRESETS
from quantship.system.lazy import torch

GROUP = 32
STACKS = ("gate_up_proj", "down_proj")
_MXFP4_PARTS, _FP8_PARTS = ("_blocks", "_scales"), ("", "_scale_inv")


def _recognize_mxfp4(candidate: Candidate) -> Packing | None:
    parts = candidate.parts
    for stack in STACKS:
        blocks, scales = (parts.get(stack + part) for part in _MXFP4_PARTS)
        if not scales or scales.dtype != "uint8" or len(scales.shape) != 3:
            return None
        if blocks != TensorInfo("uint8", (*scales.shape, GROUP // 2)):
            return None
    _, outputs, groups = parts["down_proj_scales"].shape
    names = tuple(stack + part for stack in STACKS for part in _MXFP4_PARTS)
    return Packing("mxfp4", (outputs, groups * GROUP), PRESETS["MXFP4A16"], names)


def recognize_fp8(candidate: Candidate) -> Packing | None:
    parts, scheme = candidate.parts, candidate.scheme
    if not scheme or not 1 < scheme.rows == scheme.group_size:
        return None
    for stack in STACKS:
        codes, scales = (parts.get(stack + part) for part in _FP8_PARTS)
        if not codes or not scales or codes.dtype != E4M3 or len(codes.shape) != 3:
            return None
        if scales.shape != (codes.shape[0], *map(scheme.blocks, codes.shape[1:])):
            return None
        if scales.dtype not in FLOATS:
            return None
    first, last = (parts[stack].shape[1:] for stack in STACKS)
    shape = last if first[1] == last[0] else last[::-1]  # Qwen3-VL stores the inputs first
    names = tuple(stack + part for stack in STACKS for part in _FP8_PARTS)
    return candidate.packing("fp8", shape, scheme.with_scales_in(parts[names[1]].dtype), names)


def mxfp4_layout(stack: str, shape: tuple[int, ...]) -> dict[str, TensorInfo]:
    """The tensors that hold a dense stack of experts x inputs x outputs."""
    experts, inputs, outputs = shape
    groups = (experts, outputs, -(-inputs // GROUP))
    return {
        f"{stack}_blocks": TensorInfo("uint8", (*groups, GROUP // 2)),
        f"{stack}_scales": TensorInfo("uint8", groups),
    }


def dense_stacks(
    module: str, tensors: Mapping[str, TensorInfo], dtype: str
) -> dict[str, TensorInfo]:
    """The module's stacks as a 16-bit checkpoint has them."""

    def shape(name: str) -> tuple[int, ...]:
        if name in tensors:
            return tensors[name].shape
        experts, outputs, groups = tensors[f"{name}_scales"].shape
        return experts, groups * GROUP, outputs

    return {name: TensorInfo(dtype, shape(name)) for name in (f"{module}.{s}" for s in STACKS)}


def dequantize_stack(
    name: str, packing: Packing, read: Callable[[str], torch.Tensor], note: Note
) -> torch.Tensor:
    """One stack, by its dense name."""
    if packing.format == MXFP4.name:
        return MXFP4.dequantize({part: read(name + part) for part in _MXFP4_PARTS}, packing, note)
    codes, scales = (read(name + part) for part in _FP8_PARTS)
    stack, size = torch.empty(codes.shape), packing.scheme.rows
    for dense, own, blocks in zip(stack, codes, scales.float(), strict=True):
        spread = blocks.repeat_interleave(size, 0).repeat_interleave(size, 1)
        values = FP8.decode(own.view(torch.uint8))
        torch.mul(values, spread[: len(own), : own.shape[1]], out=dense)
    return stack


def _dequantize_mxfp4(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    """A stack of experts x inputs x outputs in bfloat16, which holds every value exactly."""
    blocks, scales = (parts[part] for part in _MXFP4_PARTS)
    pairs = pairs_by_byte().bfloat16()
    experts, outputs, groups = scales.shape
    stack = torch.empty(experts, groups * GROUP, outputs, dtype=torch.bfloat16)
    for dense, codes, exponents in zip(stack, blocks, scales, strict=True):
        grouped = pairs.index_select(0, codes.flatten().int()).view(outputs, groups, GROUP)
        dense.copy_(grouped.mul_(powers_of_two(exponents).bfloat16()[..., None]).flatten(1).T)
    return stack


MXFP4 = Format("mxfp4", ("mxfp4",), _recognize_mxfp4, _dequantize_mxfp4)
