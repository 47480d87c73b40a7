"""A real adapter among whatever files a test says that its trainer left."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures" / "trainers"
BASE = FIXTURES / "base"
ODD_VALUES = [True, -1, 1e400, "", "\0", "x" * 300, "{", [], [None, {}], {"type": []}, {"1": 2}]


def saved_adapter(folder, files=None):
    """Copy a bare adapter for `BASE` into `folder`, and write these texts there."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (FIXTURES / "llama-factory-command-line" / "run").glob("adapter_*"):
        shutil.copy(file, folder)
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
