"""One whole quantization, by whichever method, and what there is to say about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.data.tokens import token_counts
from quantship.model.batches import TokenRow
from quantship.model.workspace import Workspace, choose_device
from quantship.progress import Progress
from quantship.quantization.engines import Engine
from quantship.quantization.engines.bridge import run_engine
from quantship.quantization.export import export
from quantship.quantization.gptq import sweep_for
from quantship.quantization.grid import Grid
from quantship.quantization.journal import Journal
from quantship.quantization.layer import Method
from quantship.quantization.rounding import round_blocks
from quantship.system.text import listed


@dataclass(frozen=True)
class Quantized:
    digests: dict[str, str]
    metrics: dict[str, Any]
    notes: list[str]


def quantize(
    source: DenseModel,
    planned: ModelInfo,
    rows: Sequence[TokenRow],
    *,
    method: str | Engine,
    best: bool,
    device: str,
    output: Path,
    scratch: Path,
    journal: Path,
    progress: Progress,
) -> Quantized:
    grid = Grid(next(iter(planned.packed.values())).scheme, getattr(torch, planned.dtype))
    workspace, record = Workspace(choose_device(device), scratch), Journal(journal)
    resumed = record.position().blocks
    notes: list[str] = []
    if isinstance(method, Engine):
        blocks = run_engine(method, source, rows, planned, str(workspace.device), scratch, progress)
    elif method == "rtn":
        blocks = round_blocks(source, grid, planned, workspace.device)
    else:
        from quantship.model.streamed import StreamedModel
        from quantship.quantization.calibration import solve_blocks  # loads transformers' models

        model = StreamedModel(source, workspace)
        blocks = solve_blocks(model, rows, Method(method, best, grid), planned, record)
        notes += filter(None, [sweep_for(workspace.device.type)[1]])
    try:
        done = export(source, blocks, planned, output, progress)
    finally:
        record.wait()

    for how in dict.fromkeys(done.recoveries.values()):
        notes.append(f"{listed(at for at, same in done.recoveries.items() if same == how)}: {how}")
    metrics = {
        **{f"calibration_{name}": count for name, count in token_counts(rows).items()},
        "dtype": done.dtype,
        "device": str(workspace.device),
        "layers": len(planned.packed),
        "bytes": planned.size,
        "blocks_resumed": resumed,
        "spilled_to_disk": workspace.spilled,
        "recoveries": done.recoveries,
        "mean_layer_error": fmean(done.errors.values()) if done.errors else None,
        "layer_errors": done.errors,
    }
    return Quantized(done.digests, metrics, notes)
