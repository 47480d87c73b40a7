"""Round to nearest, which needs no calibration."""

from collections.abc import Iterator

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.workspace import Workspace
from quantship.quantization.export import PackedBlock, SolvedBlock, packed_by_block, require_finite
from quantship.quantization.grid import Grid, round_to_nearest


def round_blocks(
    model: DenseModel, grid: Grid, planned: ModelInfo, workspace: Workspace
) -> Iterator[PackedBlock]:
    """Every block in order. The errors are those of the weights, since there are no inputs."""
    for modules in packed_by_block(planned):
        solved = SolvedBlock()
        for module in modules:
            weight = model.load(f"{module}.weight").to(workspace.device).float()[None]
            require_finite(weight, module)
            solved.packed[module,] = packed = round_to_nearest(weight, grid)
            error = torch.dist(packed.dequantize(), weight) / weight.norm().clamp(min=1e-30)
            solved.errors[module,] = error[None]
        yield solved.pack(planned, workspace.hardware)
