"""Each quantizer as a whole process, and one way to score the files that any of them saves."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch
import uv
from measure import measure, quantship

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows
from quantship.data.tokens import Encoder
from quantship.evaluation.comparison import References
from quantship.evaluation.fidelity import compare
from quantship.model.device import choose_device
from quantship.model.hardware import hardware_for
from quantship.model.workspace import Workspace
from quantship.system.machine import cache_folder

PEERS = {
    "llmcompressor": ["llmcompressor==0.15.0"],
    "autoround": ["auto-round==0.16.1"],
    "gptqmodel": ["gptqmodel==7.6.0"],
    "autoawq": ["autoawq==0.2.9", "transformers==4.51.3", "datasets>=3.6"],
}


@dataclass(frozen=True)
class Result:
    folder: Path
    seconds: float
    gib: float
    gpu_gib: float


def peer_python(name):
    """An environment of its own, with the same torch as ours, and warmed so imports are fair."""
    folder, tool = cache_folder() / "benchmarks" / name, uv.find_uv_bin()
    if not (folder / "complete").exists():
        links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
        wanted = [*PEERS[name], f"torch=={metadata.version('torch')}", *links]
        subprocess.run([tool, "venv", "-q", "--clear", "-p", sys.executable, folder], check=True)
        subprocess.run(
            [tool, "pip", "install", "-q", "--compile", "-p", folder, *wanted], check=True
        )
        (folder / "complete").touch()
    return folder / "bin" / "python"


@dataclass(frozen=True)
class Bench:
    work: Path
    threads: int | None
    group_size: int = 64
    variables: dict = field(default_factory=dict)  # for quantship's environment

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.work)) / "out"

    def peer(self, name, model, rows, *settings):
        output, script = self.folder(), Path(__file__).parent / "peers" / f"run_{name}.py"
        run = measure(
            [peer_python(name), script, model, rows, output, *settings], self.threads, output.parent
        )
        return Result(output, run.seconds, run.gib, run.gpu_gib)

    def llmcompressor(self, model, rows, grid):
        """In its faster type: the model's own where the hardware has instructions for it."""
        served = getattr(torch, Checkpoint(model).info.dtype)
        dtype = hardware_for(choose_device("auto")).compute_dtype(served)
        settings = (grid, str(dtype).removeprefix("torch."), self.group_size)
        return self.peer("llmcompressor", model, rows, *settings)

    def steps(self, model, *steps):
        run = measure(quantship(self.folder(), model, *steps), self.threads, **self.variables)
        *_, last = json.loads(run.output)["steps"].values()
        return Result(Path(last["checkpoint"]), run.seconds, run.gib, run.gpu_gib)

    def options(self, rows, method, effort, grid="asymmetric"):
        return {
            "method": method,
            "effort": effort,
            "format": "compressed-tensors",
            "group_size": self.group_size,
            "symmetric": grid == "symmetric",
            "calibration": {"data": str(rows), "samples": len(rows.read_text().splitlines())},
        }

    def ours(self, model, *settings):
        return self.steps(model, {"uses": "quantize"} | self.options(*settings))

    def score(self, folder, reference, heldout, base=None):
        space = Workspace(choose_device("auto"), self.work)
        encoder = Encoder(Checkpoint(reference))
        rows = [encoder.encode(row) for row in read_rows(heldout)]
        ours, *others = (path and Checkpoint(path).dense() for path in (folder, reference, base))
        return compare(ours, References(*others), rows, space).figures
