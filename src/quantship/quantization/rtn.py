"""Round to nearest, which needs no calibration."""

from collections.abc import Iterator

import torch

from quantship.checkpoint.conventions import is_conv1d
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.workspace import Workspace
from quantship.quantization.export import (
    PackedBlock,
    SolvedBlock,
    as_planned,
    packed_by_block,
    require_finite,
)
from quantship.quantization.grid import Grid, round_to_nearest


def round_blocks(
    model: DenseModel, grid: Grid, planned: ModelInfo, workspace: Workspace
) -> Iterator[PackedBlock]:
    """Every block in order. The errors are those of the weights, since there are no inputs."""
    load = as_planned(model, planned).load
    for modules in packed_by_block(model.info, planned):
        solved = SolvedBlock()
        for module in modules:
            weight = load(f"{module}.weight").to(workspace.device).float()
            weight = (weight.T.contiguous() if is_conv1d(planned.config, module) else weight)[None]
            require_finite(weight, module)
            solved.packed[module,] = packed = round_to_nearest(weight, grid)
            error = torch.dist(packed.dequantize(), weight) / weight.norm().clamp(min=1e-30)
            solved.errors[module,] = error[None]
        yield solved.pack(planned, workspace.hardware)
