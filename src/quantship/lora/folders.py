"""Find the newest complete save in a trainer's output folder."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import RefusedError
from quantship.lora.trainers import TRAINERS
from quantship.system.files import read_json
from quantship.system.text import natural_order

_TRAINER_STATE = "trainer_state.json"  # transformers' Trainer writes it after the weights
_INNER = tuple(Path(name) for trainer in TRAINERS for name in trainer.inner)
_TOKENIZER_FOLDERS = tuple(t.tokenizer_folder for t in TRAINERS if t.tokenizer_folder)
_INSIDE_BASE = tuple(trainer.inside_base for trainer in TRAINERS if trainer.inside_base)


@dataclass(frozen=True)
class FoundSave:
    folder: Path
    passed_over: tuple[str, ...]  # newer checkpoints, and why each was not taken


def newest_save(
    path: Path, config: str, weights: Collection[str], check: Callable[[Path], object]
) -> FoundSave | None:
    """Find the folder's own save, or else its newest checkpoint that `check` does not refuse.

    `config` and `weights` are the names of a save's files. None means that there is no save.
    """
    for trainer in TRAINERS:
        trainer.check_output(path)
    candidates = list(_newest_first(path, config, weights))
    numbered = [c for c in candidates if step_of(c) is not None]
    has_states = any((checkpoint / _TRAINER_STATE).exists() for checkpoint in numbered)
    faults: list[RefusedError] = []
    for candidate in candidates:
        inner = (*_INNER, *(() if (candidate / config).exists() else map(Path, _INSIDE_BASE)))
        folder = next(
            (candidate / name for name in inner if (candidate / name).is_dir()), candidate
        )
        try:
            check(folder)
            for trainer in TRAINERS if candidate in numbered and candidate != path else ():
                trainer.check_checkpoint(candidate)
            if has_states and candidate != path and candidate in numbered:
                read_json(candidate / _TRAINER_STATE)
        except RefusedError as fault:
            faults.append(fault)
        else:
            skipped = (fault.problems[0] for fault in faults)
            return FoundSave(folder, tuple(f"{p.place} ({p.message})" for p in skipped))
    if faults:
        raise faults[0]
    return None


def step_of(folder: Path) -> int | None:
    """The training step in a checkpoint's name."""
    patterns = (trainer.checkpoints for trainer in TRAINERS if trainer.checkpoints)
    return next((int(found[1]) for p in patterns if (found := re.fullmatch(p, folder.name))), None)


def _newest_first(
    folder: Path, config: str, weights: Collection[str], depth: int = 2
) -> Iterator[Path]:
    def holds(*names: str) -> bool:
        return any(
            (folder / inner / name).exists() for inner in (Path(), *_INNER) for name in names
        )

    children = [child for child in folder.iterdir() if child.is_dir()]
    children.sort(key=lambda child: natural_order(child.name), reverse=True)
    steps = {child: step for child in children if (step := step_of(child)) is not None}
    if holds(*weights):
        # The final save is the trainer's own choice, unless training has since been resumed.
        final = _final_step(folder)
        yield from (child for child, step in steps.items() if final is not None and step > final)
        yield folder
    elif steps:  # some trainers write the config at the top before they start
        yield from steps
    elif holds(config):
        yield folder
    elif depth:
        patterns = [trainer.runs for trainer in TRAINERS if trainer.runs]
        runs = [c for c in children if any(re.fullmatch(p, c.name) for p in patterns)]
        others = [c for c in children if not c.name.startswith(".")]
        others = [c for c in others if c.name not in _TOKENIZER_FOLDERS] or others
        for run in runs or (others if len(others) == 1 else ()):  # ms-swift 2 adds the model's name
            yield from _newest_first(run, config, weights, depth - 1)


def _final_step(folder: Path) -> int | None:
    state = read_json(folder / _TRAINER_STATE) if (folder / _TRAINER_STATE).exists() else {}
    return step if isinstance(step := state.get("global_step"), int) else None


def save_folders(adapter: Path) -> Iterator[Path]:
    """Yield the adapter's folder, then those above it that were saved at the same step."""
    yield adapter
    depths = (
        len(inner.parts) for inner in _INNER if adapter.parts[-len(inner.parts) :] == inner.parts
    )
    is_in_base = adapter.name in _INSIDE_BASE and adapter.with_name("config.json").is_file()
    yield from adapter.parents[: max(depths, default=int(is_in_base))]


def run_folders(adapter: Path) -> Iterator[Path]:
    """Yield the adapter's folder, then those above it that belong to the same training run."""
    yield from (folders := list(save_folders(adapter)))
    beside = (adapter.parent / name for name in _TOKENIZER_FOLDERS)
    yield from (folder for folder in beside if folders[1:] and folder.is_dir())
    if step_of(folders[-1]) is not None:
        yield folders[-1].parent
