"""Where each of an adapter's tensors lands in a base, worked out from headers alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.headers import StoredTensor, read_header
from quantship.errors import Problem, refuse_any
from quantship.lora.settings import read_settings
from quantship.text import listed

WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Update:
    """weight += scale * up @ down"""

    down: StoredTensor
    up: StoredTensor
    scale: float


def match_adapter(folder: Path, base: ModelInfo) -> Mapping[str, Update]:
    """The update of each base tensor. Every adapter tensor lands exactly once, or we refuse."""
    settings = read_settings(folder)
    with local_folder(folder).open(WEIGHTS) as stream:
        unused = read_header(stream, WEIGHTS, folder / WEIGHTS)
    updates, misfits = {}, []
    for key in [key for key in unused if key.endswith(".lora_A.weight")]:
        module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        partner, target = key.replace(".lora_A.", ".lora_B."), f"{module}.weight"
        if partner not in unused or target not in base.tensors:
            continue
        down, up = unused.pop(key), unused.pop(partner)
        (outputs, inputs), rank = base.tensors[target].shape, settings.rank_of(module)
        if (down.info.shape, up.info.shape) != ((rank, inputs), (outputs, rank)):
            misfits.append(module)
        updates[target] = Update(down, up, settings.scale_of(module))

    remedy = f"Check that it was trained on {base.label}."
    faults = {"have no place in the base": sorted(unused), "have the wrong shape": misfits}
    refuse_any(
        Problem(f"tensors {fault}: {listed(names)}", str(folder), remedy)
        for fault, names in faults.items()
        if names
    )
    return updates
