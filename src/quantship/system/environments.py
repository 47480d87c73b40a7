"""Pinned environments for other programs, built with uv on first use and kept for later runs."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import uv
from filelock import FileLock

from quantship.errors import Problem, TransientError
from quantship.progress import Progress
from quantship.system.machine import cache_folder

ENVIRONMENT_BYTES = 10 * 2**30  # nearly all of it CUDA, which uv shares between environments


@dataclass(frozen=True)
class Environment:
    name: str
    lock: Path
    size: int = ENVIRONMENT_BYTES

    @property
    def recipe(self) -> str:
        """A digest of its pins, for the key of a step whose result depends on them."""
        return hashlib.sha256(self.lock.read_bytes()).hexdigest()

    @property
    def folder(self) -> Path:
        digest = hashlib.sha256(self.lock.read_bytes() + sys.base_prefix.encode()).hexdigest()
        return cache_folder() / "environments" / f"{self.lock.stem}-{digest[:12]}"

    @property
    def is_built(self) -> bool:
        return (self.folder / "complete").exists()

    @property
    def disk_needed(self) -> dict[Path, int]:
        return {} if self.is_built else {self.folder: self.size}

    def program(self, name: str, progress: Progress) -> str:
        """Return the path of one of the environment's programs, building it on first use."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_built:
            progress(self._activity)
            with FileLock(self.folder.with_suffix(".lock")):
                if not self.is_built:
                    self._build(progress)
        return str(self.folder / "bin" / name)

    @property
    def _activity(self) -> str:
        return f"installing {self.name} (first use only)"

    def _build(self, progress: Progress) -> None:
        """Build the environment in place, since it cannot be moved, and write its marker last."""
        folder = str(self.folder)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            self._uv(["venv", "--python", sys.executable, folder], progress)
            self._uv(["pip", "install", "-p", folder, "--no-deps", "-r", str(self.lock)], progress)
            (self.folder / "complete").touch()
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _uv(self, arguments: Sequence[str], progress: Progress) -> None:
        variables = dict(os.environ)
        if "PIP_INDEX_URL" in variables:  # a mirror that pip was told of
            variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
        command = [uv.find_uv_bin(), "--color", "never", *arguments]
        begun = ended = 0
        errors: list[str] = []
        with subprocess.Popen(
            command, cwd=self.folder.parent, env=variables, stderr=subprocess.PIPE, text=True
        ) as process:
            for line in map(str.strip, process.stderr or ()):
                print(line)
                begun += line.startswith("Downloading ")
                ended += line.startswith("Downloaded ")
                if errors or line.startswith(("error", "\N{MULTIPLICATION SIGN}")):
                    errors.append(line)
                progress(self._activity, *((ended, begun) if ended < begun else ()))
        if process.returncode:
            cause = f"uv could not install {self.name}: {' '.join(errors[:4])}"
            raise TransientError(
                Problem(cause, str(self.folder), "Check the network and the disk.")
            )
