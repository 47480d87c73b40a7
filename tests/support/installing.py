"""Fresh environments, at the locked versions or at the oldest that we support."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import uv
from filelock import FileLock

from quantship.system.machine import cache_folder

ROOT = Path(__file__).parent.parent.parent


def install(folder, *requirements, locked=ROOT / "requirements.lock"):
    """Install into a new environment, within the versions in `locked`. Returns its bin folder."""
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    for arguments in (
        ["venv", "-p", sys.executable, folder],
        ["pip", "install", "-p", folder, "-c", locked, *links, *requirements],
    ):
        subprocess.run([uv.find_uv_bin(), *arguments], check=True)
    return folder / "bin"


def floors(*names):
    """The oldest version of each of these that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = dict(line.partition(",")[0].split(">=") for line in project["dependencies"])
    return {name: bounds[name] for name in names}


def lock_with(versions, file):
    """Write the lock with these versions, and without the CUDA packages that torch pins itself."""
    loose = (*(f"{name}==" for name in versions), "nvidia-", "cuda-", "triton==", "setuptools==")
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(loose)]
    file.write_text("\n".join([*kept, *(f"{name}=={v}" for name, v in versions.items())]))
    return file


def conda_program(name, package):
    """The path of a program: from PATH, or else installed from conda-forge."""
    folder = cache_folder() / "test-programs" / package
    if found := shutil.which(name):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"needs {name}, or micromamba to install it")
    with FileLock(folder.parent / "install.lock"):
        if not any(folder.glob(f"**/{name}")):
            create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package]
            subprocess.run(create, check=True)
    return next(file for file in folder.glob(f"**/{name}") if file.is_file())
