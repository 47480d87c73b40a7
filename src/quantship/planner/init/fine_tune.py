"""What a folder holds: an adapter and its base, or a whole fine-tuned model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import CONFIG, local_folder
from quantship.checkpoint.unfinished import refuse_shards
from quantship.errors import RefusedError, refusal
from quantship.lora import adapter
from quantship.lora.bases import find_base
from quantship.lora.folders import run_folders
from quantship.lora.trainers import TRAINERS, record_of
from quantship.lora.trainers.entry import Run, TrainerRecord
from quantship.planner.saves import find_model_save

_NAME_THE_BASE = "Name the base with `--model`: a folder, or a hub `owner/name`."


@dataclass(frozen=True)
class FineTune:
    given: Path
    save: Path  # the newest complete one in there
    record: TrainerRecord
    base: str | None  # an adapter's: a folder, or a hub name
    whole: ModelInfo | None = None  # the model, if it is no adapter

    @property
    def run(self) -> list[Path]:
        """The save's folder, then those above it that belong to the same run."""
        return list(run_folders(self.save))

    @property
    def output(self) -> Path:
        """The folder that the trainer was told to write to."""
        last, patterns = self.run[-1], (trainer.runs for trainer in TRAINERS if trainer.runs)
        return last.parent if any(re.fullmatch(p, last.name) for p in patterns) else last


def find_fine_tune(folder: Path, base: str | None, spec_folder: Path) -> FineTune:
    """Look for an adapter first, since some trainers save its base beside it."""
    try:
        save = adapter.find_adapter(folder).folder
    except RefusedError:
        if any(any(folder.glob("*/" * depth + adapter.CONFIG)) for depth in range(5)):
            raise
        return _whole_model(folder, base)
    return FineTune(folder, save, adapter.read_record(save), base or _base(save, spec_folder))


def _base(save: Path, spec_folder: Path) -> str:
    try:
        return find_base(save, spec_folder)
    except RefusedError as error:
        problem = error.problems[0]
        cause = problem.message.removeprefix("`model` is missing, and ")
        raise RefusedError(replace(problem, message=cause, remedy=_NAME_THE_BASE)) from None


def _whole_model(folder: Path, base: str | None) -> FineTune:
    save = find_model_save(folder).folder
    if not (save / CONFIG).exists():
        refuse_shards(local_folder(save))
        cause = f"there is no {adapter.CONFIG} or {CONFIG} here, and no checkpoint-N"
        remedy = "Give an adapter, a fine-tuned model, or a trainer's output folder."
        raise refusal(cause, folder, remedy)
    if base:
        cause = f"it names an adapter's base, and {folder} holds a whole model"
        raise refusal(cause, "--model", "Leave it out.")
    record = record_of(Run(tuple(run_folders(save)), {}, {}))
    return FineTune(folder, save, record, None, describe(local_folder(save)))
