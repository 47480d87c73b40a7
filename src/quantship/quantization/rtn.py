"""Round to nearest, which needs no calibration, and so takes a model one tensor at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from quantship.checkpoint.conventions import is_conv1d
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.schemes import EVERY_ROW
from quantship.checkpoint.writer import rewrite_checkpoint
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused, plain_linears
from quantship.model.structure import Block
from quantship.progress import Progress
from quantship.quantization.export import Exported, planned_loader, require_finite
from quantship.quantization.grid import Grid, join_rows, round_to_nearest

WEIGHTS_FOR_EACH_THREAD = 1 << 18  # that are rounded at once, so that they stay in its cache
WEIGHTS_ON_A_GPU = 1 << 26
ROWS_SCORED = 32  # of each layer, for its reported error


def round_model(
    source: DenseModel, planned: ModelInfo, device: torch.device, folder: Path, progress: Progress
) -> Exported:
    """Write the checkpoint. The errors are those of the weights, since there are no inputs."""
    structure, dtype = structure_of(source.info), getattr(torch, planned.dtype)
    units = {m: unit for block in structure.blocks for unit in _units(block, planned) for m in unit}
    read = planned_loader(source, planned)
    ready: dict[str, torch.Tensor] = {}
    errors: dict[str, float] = {}

    def load(module: str) -> torch.Tensor:
        weight = read(f"{module}.weight").to(device)
        require_finite(weight, module)
        return weight.T.contiguous() if is_conv1d(planned.config, module) else weight

    def round_unit(modules: Sequence[str]) -> None:
        weights = list(map(load, modules))
        grids = _sharing(weights, [Grid(planned.packed[m].scheme, dtype) for m in modules])
        for module, grid in zip(modules, grids, strict=True):
            packed = _round_in_pieces(weights[0], grid)
            errors[module] = _relative_error(weights.pop(0), packed)
            parts = WRITABLE[planned.packed[module].format].pack(packed)
            ready.update((f"{module}.{part}", tensor) for part, tensor in parts.items())

    def produce(name: str) -> torch.Tensor:
        module = name.rpartition(".")[0]
        if module in units and module not in errors:
            round_unit(units[module])
        return ready.pop(name) if name in ready else read(name)

    digests = rewrite_checkpoint(folder, planned, produce, progress)
    return Exported(digests, {module: errors[module] for module in units})


def _units(block: Block, planned: ModelInfo) -> Iterator[Sequence[str]]:
    """The modules to round together: those that vLLM joins under one scale, or else each alone."""
    joined: list[Sequence[str]] = list(fused(plain_linears(block)).values())
    for mixture in block.mixtures:
        for *inputs, output in map(mixture.expert, range(mixture.count)):
            joined += [inputs, [output]]
    for modules in joined:
        if not (packed := [module for module in modules if module in planned.packed]):
            continue
        scheme = planned.packed[packed[0]].scheme
        shares = scheme.has_global_scale or scheme.rows == EVERY_ROW
        yield from [packed] if shares else ([module] for module in packed)


def _sharing(weights: Sequence[torch.Tensor], grids: Sequence[Grid]) -> list[Grid]:
    """The weights' grids, with one scale for the tensor or one global scale among them all."""
    grids = [grid.shared_by(weight) for weight, grid in zip(weights, grids, strict=True)]
    if not grids[1:]:
        return grids
    peak = torch.stack([grid.peaks[0] for grid in grids if grid.peaks is not None]).amax(0)
    return [grid.map(peak.expand_as) for grid in grids]


def _round_in_pieces(weight: torch.Tensor, grid: Grid) -> PackedWeight:
    """Round a few rows at a time, so that there is never a float32 copy of them all."""
    room = WEIGHTS_FOR_EACH_THREAD * torch.get_num_threads() if weight.is_cpu else WEIGHTS_ON_A_GPU
    count = max(1, room // weight.shape[1])
    pieces = (slice(start, start + count) for start in range(0, len(weight), count))
    return join_rows([round_to_nearest(weight[at].float(), grid.rows(at)) for at in pieces])


def _relative_error(weight: torch.Tensor, packed: PackedWeight) -> float:
    every = max(1, len(weight) // ROWS_SCORED)
    rows, rounded = weight[::every].float(), packed.map(lambda part: part[::every]).dequantize()
    return float(torch.dist(rounded, rows) / rows.norm().clamp(min=1e-30))
