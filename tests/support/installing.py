"""Fresh environments, at the locked versions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from filelock import FileLock

from quantship.system.machine import cache_folder

ROOT = Path(__file__).parent.parent.parent


def install(folder, *requirements, locked=ROOT / "requirements.lock"):
    """Returns the environment's bin folder."""
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    for arguments in (
        ["venv", "-p", sys.executable, folder],
        ["pip", "install", "-p", folder, "-c", locked, *links, *requirements],
    ):
        subprocess.run([uv.find_uv_bin(), *arguments], check=True)
    return folder / "bin"


def conda_program(name, package):
    """From PATH, or else from conda-forge."""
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
