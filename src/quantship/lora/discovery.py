"""Finding the adapter in a folder as a trainer left it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship.checkpoint.folder import local_folder, tensors_in
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import RefusedError, refusal
from quantship.files import read_json
from quantship.lora.settings import CONFIG
from quantship.text import natural_order

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
STATE = "trainer_state.json"  # transformers' Trainer writes it after the weights
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SWIFT_RUN = re.compile(r"v\d+-\d{8}-\d{6}")
_INNER = ("default", "pissa_converted")


@dataclass(frozen=True)
class Found:
    folder: Path
    passed_over: tuple[str, ...]  # newer checkpoints, and why each was not taken


def adapter_tensors(folder: Path) -> Mapping[str, StoredTensor]:
    files = local_folder(folder)
    if file := next((name for name in WEIGHTS if name in files.names), None):
        return tensors_in(files, file)
    remedy = "Copy the whole folder, or let training finish saving it."
    raise refusal(f"there is no {WEIGHTS[0]} beside {CONFIG}", folder, remedy)


def find_adapter(path: Path) -> Found:
    """The folder itself if it is an adapter, or else its newest complete checkpoint."""
    if (path / "pissa_init").is_dir() and not (path / "pissa_converted").is_dir():
        cause = "this PiSSA run has no pissa_converted, so its adapter does not fit the plain base"
        raise refusal(cause, path, "Train with `pissa_convert: true`, and let the run finish.")
    candidates = list(_newest_first(path))
    if not candidates:
        remedy = "Point `adapter` at a PEFT adapter, or at a trainer's output folder."
        raise refusal(f"there is no {CONFIG} here, and no checkpoint-N", path, remedy)
    has_states = any((c / STATE).exists() for c in candidates if _CHECKPOINT.fullmatch(c.name))
    faults: list[RefusedError] = []
    for candidate in candidates:
        folder = next((candidate / n for n in _INNER if (candidate / n).is_dir()), candidate)
        try:
            read_json(folder / CONFIG)
            adapter_tensors(folder)
            if has_states and candidate != path and _CHECKPOINT.fullmatch(candidate.name):
                read_json(candidate / STATE)
        except RefusedError as fault:
            faults.append(fault)
        else:
            skipped = (fault.problems[0] for fault in faults)
            return Found(
                folder, tuple(f"{problem.place} ({problem.message})" for problem in skipped)
            )
    raise faults[0]


def _newest_first(folder: Path, depth: int = 2) -> Iterator[Path]:
    children = [child for child in folder.iterdir() if child.is_dir()]
    children.sort(key=lambda child: natural_order(child.name), reverse=True)
    steps = {c: int(found[1]) for c in children if (found := _CHECKPOINT.fullmatch(c.name))}
    if any(
        (folder / name).exists() for name in (CONFIG, *WEIGHTS, *(f"{n}/{CONFIG}" for n in _INNER))
    ):
        # The final save is the trainer's own choice, unless training has since been resumed.
        final = _final_step(folder)
        yield from (child for child, step in steps.items() if final is not None and step > final)
        yield folder
    elif steps:
        yield from steps
    elif depth:
        runs = [child for child in children if _SWIFT_RUN.fullmatch(child.name)]
        others = [c for c in children if not c.name.startswith(".")]
        for run in runs or (others if len(others) == 1 else ()):  # ms-swift 2 adds the model's name
            yield from _newest_first(run, depth - 1)


def _final_step(folder: Path) -> int | None:
    step = read_json(folder / STATE).get("global_step") if (folder / STATE).exists() else None
    return step if isinstance(step, int) else None


def run_folders(adapter: Path) -> Iterator[Path]:
    """The adapter's folder, then those above it that belong to the same training run."""
    yield adapter
    while adapter.name in _INNER or _CHECKPOINT.fullmatch(adapter.name):
        yield (adapter := adapter.parent)
