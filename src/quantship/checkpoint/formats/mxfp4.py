"""gpt-oss's MXFP4: stacks of experts in 4-bit floats, with a power of two for every 32 inputs.

The packed module is the one that holds the experts, and has two stacks. Each is stored as
`<stack>_blocks` (experts x outputs x groups x 16 bytes) and `<stack>_scales`.
"""

from __future__ import annotations

from collections.abc import Mapping

from quantship.checkpoint.formats.fp4 import pairs_by_byte
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.numbers import powers_of_two
from quantship.checkpoint.packed import Candidate, Format, Note, Packing, Parts
from quantship.checkpoint.schemes import PRESETS
from quantship.system.lazy import torch

GROUP = 32
STACKS = ("gate_up_proj", "down_proj")


def _recognize(candidate: Candidate) -> Packing | None:
    parts = candidate.parts
    for stack in STACKS:
        blocks, scales = parts.get(f"{stack}_blocks"), parts.get(f"{stack}_scales")
        if not scales or scales.dtype != "uint8" or len(scales.shape) != 3:
            return None
        if blocks != TensorInfo("uint8", (*scales.shape, GROUP // 2)):
            return None
    _, outputs, groups = parts["down_proj_scales"].shape
    names = tuple(f"{stack}_{part}" for stack in STACKS for part in ("blocks", "scales"))
    return Packing("mxfp4", (outputs, groups * GROUP), PRESETS["MXFP4A16"], names)


def dense_stacks(
    module: str, tensors: Mapping[str, TensorInfo], dtype: str
) -> dict[str, TensorInfo]:
    """The module's stacks as transformers holds them: experts x inputs x outputs."""
    shapes = {f"{module}.{stack}": tensors[f"{module}.{stack}_scales"].shape for stack in STACKS}
    return {
        name: TensorInfo(dtype, (experts, groups * GROUP, outputs))
        for name, (experts, outputs, groups) in shapes.items()
    }


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    """One stack from its `blocks` and `scales`, in bfloat16, which holds every value exactly."""
    blocks, scales = parts["blocks"], parts["scales"]
    pairs = pairs_by_byte().bfloat16()
    experts, outputs, groups = scales.shape
    stack = torch.empty(experts, groups * GROUP, outputs, dtype=torch.bfloat16)
    for dense, codes, exponents in zip(stack, blocks, scales, strict=True):
        grouped = pairs.index_select(0, codes.flatten().int()).view(outputs, groups, GROUP)
        dense.copy_(grouped.mul_(powers_of_two(exponents).bfloat16()[..., None]).flatten(1).T)
    return stack


MXFP4 = Format(name="mxfp4", methods=("mxfp4",), recognize=_recognize, dequantize=dequantize)
