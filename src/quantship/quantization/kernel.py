"""The column loop of gptq.py as a Triton kernel. Each program takes a few outputs."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

WIDTH, OUTPUTS_PER_PROGRAM = 64, 32


@triton.jit  # type: ignore[untyped-decorator]
def sweep_kernel(
    targets: tl.tensor,
    base: tl.tensor,
    coupling: tl.tensor,
    scales: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    changes: tl.tensor,
    columns: tl.int32,
    outputs: tl.int32,
    width: tl.constexpr,
    share: tl.constexpr,
) -> None:
    column = tl.arange(0, width)
    output = tl.program_id(0) * share + tl.arange(0, share)
    real = output < outputs
    # The panel's targets stay in registers, and each column's change is pushed to the later ones.
    inside = (column < columns)[:, None] & real[None, :]
    tile = tl.load(targets + column[:, None] * outputs + output[None, :], inside, other=0.0)
    for j in range(width):
        here, at = real & (j < columns), j * outputs + output
        target = tl.sum(tl.where(column[:, None] == j, tile, 0.0), axis=0)
        scale = tl.load(scales + at, here, other=1.0)
        steps = tl.maximum(tl.floor(target / scale + 0.5), tl.load(lowest + at, here, other=0.0))
        steps = tl.minimum(steps, tl.load(highest + at, here, other=0.0))
        change = tl.load(base + at, here, other=0.0) - steps * scale
        tl.store(changes + at, change, here)
        later = (column > j) & (column < columns)
        tile += (
            tl.load(coupling + column * columns + j, later, other=0.0)[:, None] * change[None, :]
        )


def sweep_in_triton(panel: Sequence[torch.Tensor]) -> torch.Tensor:
    columns, outputs = panel[0].shape
    changes = panel[0].new_empty(columns, outputs)
    programs = (triton.cdiv(outputs, OUTPUTS_PER_PROGRAM),)
    tensors = (tensor.contiguous() for tensor in panel)
    sweep_kernel[programs](*tensors, changes, columns, outputs, WIDTH, OUTPUTS_PER_PROGRAM)
    return changes
