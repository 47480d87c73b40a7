"""From a dense checkpoint to a packed one on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.writer import write_checkpoint
from quantship.progress import Progress
from quantship.quantization.calibration import Solved, require_finite
from quantship.quantization.grid import Grid, round_to_nearest


@dataclass(frozen=True)
class Exported:
    digests: dict[str, str]
    errors: dict[str, float]  # by module
    recoveries: dict[str, str]


def round_layers(
    model: DenseModel, modules: Sequence[str], grid: Grid, device: torch.device
) -> Iterator[Solved]:
    """Round to nearest. With no calibration, the error is that of the weight itself."""
    for module in modules:
        weight = model.load(f"{module}.weight").to(device).float()
        require_finite(weight, module)
        packed = round_to_nearest(weight, grid)
        error = (packed.dequantize() - weight).norm() / weight.norm().clamp(min=1e-30)
        yield Solved(module, packed, error.item())


def export(
    source: DenseModel,
    layers: Iterator[Solved],
    planned: ModelInfo,
    folder: Path,
    progress: Progress,
) -> Exported:
    """The writer asks for tensors in layer order, which draws the solver on a block at a time."""
    ready: dict[str, torch.Tensor] = {}
    errors: dict[str, float] = {}
    recoveries: dict[str, str] = {}

    def produce(name: str) -> torch.Tensor:
        module, _, part = name.rpartition(".")
        if module not in planned.packed or part not in planned.packed[module].parts:
            return source.load(name)
        while name not in ready:
            progress("quantizing layers", len(errors), len(planned.packed))
            layer = next(layers)
            parts = WRITABLE[planned.packed[layer.module].format].pack(layer.weight)
            ready.update({f"{layer.module}.{part}": t.cpu() for part, t in parts.items()})
            errors[layer.module] = layer.error
            if layer.recovery:
                recoveries[layer.module] = layer.recovery
        return ready.pop(name)

    return Exported(write_checkpoint(folder, planned, produce), errors, recoveries)
