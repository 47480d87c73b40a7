"""Round to nearest, which needs no calibration."""

from collections.abc import Iterator

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.families import block_count, family_of
from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.solved import FinishedBlock, SolvedBlock, require_finite


def packed_by_block(planned: ModelInfo) -> Iterator[list[str]]:
    blocks = family_of(planned).blocks
    for index in range(block_count(planned)):
        yield [module for module in planned.packed if module.startswith(f"{blocks}.{index}.")]


def weight_error(weight: torch.Tensor, quantized: torch.Tensor) -> float:
    return float((quantized - weight).norm() / weight.norm().clamp(min=1e-30))


def round_blocks(
    model: DenseModel, grid: Grid, planned: ModelInfo, device: torch.device
) -> Iterator[FinishedBlock]:
    for modules in packed_by_block(planned):
        solved = SolvedBlock()
        for module in modules:
            weight = model.load(f"{module}.weight").to(device).float()
            require_finite(weight, module)
            solved.packed[module] = round_to_nearest(weight, grid)
            solved.errors[module] = weight_error(weight, solved.packed[module].dequantize())
        yield solved.finished(planned)
