"""Find the model in a folder that a trainer wrote."""

from pathlib import Path

from quantship.checkpoint.description import read_folder
from quantship.checkpoint.folder import CONFIG, PICKLED_WEIGHTS, WEIGHTS, local_folder
from quantship.lora.folders import FoundSave, newest_save, step_of

_WEIGHTS = tuple(
    name + index for name in (WEIGHTS, PICKLED_WEIGHTS) for index in ("", ".index.json")
)
_GATHERED = ("actor/huggingface", "huggingface")  # where verl puts the model, beside its shards


def find_model_save(path: Path) -> FoundSave:
    """Find the model: the folder itself if it is one, or else its newest complete checkpoint.

    A folder with neither is given back, for `describe` to say what it lacks.
    """
    if (path / CONFIG).exists() and all(step_of(child) is None for child in path.glob("*")):
        return FoundSave(path, ())
    found = newest_save(path, CONFIG, _WEIGHTS, lambda f: read_folder(local_folder(_gathered(f))))
    found = found or FoundSave(path, ())
    return FoundSave(_gathered(found.folder), found.passed_over)


def _gathered(folder: Path) -> Path:
    places = (folder, *(folder / name for name in _GATHERED))
    return next((p for p in places if any((p / name).exists() for name in _WEIGHTS)), folder)
