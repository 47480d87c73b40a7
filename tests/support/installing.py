"""Fresh environments, at the locked versions."""

import os
import subprocess
import sys
from pathlib import Path

import uv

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
