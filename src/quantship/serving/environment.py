"""The pinned vLLM environment, built with uv on first use and kept for later runs."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import uv
from filelock import FileLock

from quantship.errors import Problem, TransientError
from quantship.machine import cache_folder
from quantship.progress import Progress

LOCK = Path(__file__).with_name("vllm.lock")
ENVIRONMENT_BYTES = 10 * 2**30
_ACTIVITY = "installing vLLM (first use only)"


def environment_folder() -> Path:
    recipe = hashlib.sha256(LOCK.read_bytes() + sys.base_prefix.encode()).hexdigest()
    return cache_folder() / "environments" / f"vllm-{recipe[:12]}"


def is_built() -> bool:
    return (environment_folder() / "complete").exists()


def vllm_command(progress: Progress) -> list[str]:
    folder = environment_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    if not is_built():
        progress(_ACTIVITY)
        with FileLock(folder.with_suffix(".lock")):
            if not is_built():
                _build(folder, progress)
    return [str(folder / "bin" / "vllm"), "serve"]


def _build(folder: Path, progress: Progress) -> None:
    """In place, because an environment cannot be moved. The marker comes last."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _uv(["venv", "--python", sys.executable, str(folder)], folder.parent, progress)
        install = ["pip", "install", "--python", str(folder), "--no-deps", "-r", str(LOCK)]
        _uv(install, folder.parent, progress)
        (folder / "complete").touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _uv(arguments: Sequence[str], cwd: Path, progress: Progress) -> None:
    variables = dict(os.environ)
    if "PIP_INDEX_URL" in variables:  # a mirror that pip was told of
        variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
    command = [uv.find_uv_bin(), "--color", "never", *arguments]
    begun = ended = 0
    errors: list[str] = []
    with subprocess.Popen(
        command, cwd=cwd, env=variables, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            print(line, end="")
            begun += line.lstrip().startswith("Downloading ")
            ended += line.lstrip().startswith("Downloaded ")
            if errors or line.lstrip().startswith(("error", "\N{MULTIPLICATION SIGN}")):
                errors.append(line.strip())
            progress(_ACTIVITY, *((ended, begun) if ended < begun else ()))
    if process.returncode:
        remedy = "Check the network and the disk, or give `smoke` a `command` for your own vLLM."
        cause = f"uv could not install vLLM: {' '.join(errors[:4])}"
        raise TransientError(Problem(cause, str(cwd), remedy))
