"""Copies of the folders that real trainers wrote, to change and merge again."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.saved_runs import FIXTURES
from support.steps import run_step


def copy_run(name, to):
    return Path(shutil.copytree(FIXTURES / name / "run", to))


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def merged_weights(base, adapter, work, **options):
    """`base` is a folder, or the name of one among the fixtures."""
    ran = run_step("merge", FIXTURES / base, work, adapter=adapter, dtype="float32", **options)
    return load_file(ran.path / "model.safetensors")


def assert_merges_like(name, base, adapter, work, **options):
    """The adapter gives the weights of a fixture, which are checked against its live model."""
    wanted = merged_weights(base, FIXTURES / name / "run", work, **options)
    torch.testing.assert_close(merged_weights(base, adapter, work), wanted)
