"""From finished blocks to a packed checkpoint on disk."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from quantship.checkpoint.description import ModelInfo, with_dtype
from quantship.checkpoint.folder import CONFIG
from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.writer import write_checkpoint
from quantship.model.families import block_count, family_of
from quantship.progress import Progress
from quantship.quantization.overflow import SAFE_PEAK
from quantship.quantization.solved import FinishedBlock
from quantship.system.files import write_json


@dataclass(frozen=True)
class Exported:
    digests: dict[str, str]
    errors: dict[str, float]  # by module
    recoveries: dict[str, str]
    dtype: str  # to serve in


def export(
    source: DenseModel,
    blocks: Iterator[FinishedBlock],
    planned: ModelInfo,
    folder: Path,
    progress: Progress,
) -> Exported:
    """The writer asks for tensors in layer order, which draws the solver on a block at a time."""
    in_a_block = re.compile(rf"{re.escape(family_of(planned).blocks)}\.(\d+)\.")
    ready: dict[str, torch.Tensor] = {}
    errors: dict[str, float] = {}
    recoveries: dict[str, str] = {}
    peaks: list[float] = []

    def produce(name: str) -> torch.Tensor:
        while (found := in_a_block.match(name)) and len(peaks) <= int(found[1]):
            progress("quantizing blocks", len(peaks), block_count(planned))
            block = next(blocks)
            ready.update(block.tensors)
            errors.update(block.errors)
            recoveries.update(block.recoveries)
            peaks.append(block.peak)
        return ready.pop(name) if name in ready else source.load(name)

    digests, dtype = write_checkpoint(folder, planned, produce), planned.dtype
    if max(peaks) > SAFE_PEAK:  # loaders cast to the config's type, so the tensors can stay
        dtype = "bfloat16"
        write_json(folder / CONFIG, with_dtype(planned.config, dtype))
        recoveries[CONFIG] = (
            f"activations reach {max(peaks):.3g}, unsafe in float16, so it says {dtype}"
        )
    return Exported(digests, errors, recoveries, dtype)
