"""Each quantizer as a whole process, and one way to score the files that any of them saves."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch
import uv
from huggingface_hub import snapshot_download
from measure import machine, measure, quantship

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows
from quantship.data.tokens import Encoder
from quantship.evaluation.comparison import References
from quantship.evaluation.fidelity import compare, predictions
from quantship.model.device import choose_device
from quantship.model.hardware import hardware_for
from quantship.model.rounding import with_rounding
from quantship.model.streamed import StreamedModel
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


def all_of(rows):
    return {"data": str(rows), "samples": len(rows.read_text().splitlines())}


@dataclass(frozen=True)
class Bench:
    work: Path
    threads: int | None
    group_size: int = 64
    variables: dict = field(default_factory=dict)  # for quantship's environment

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.work)) / "out"

    def peer(self, name, model, rows, *settings, script=None):
        output = self.folder()
        script = Path(__file__).parent / "peers" / f"run_{script or name}.py"
        run = measure(
            [peer_python(name), script, model, rows, output, *settings], self.threads, output.parent
        )
        return Result(output, run.seconds, run.gib, run.gpu_gib)

    def peer_dtype(self, model):
        """llm-compressor's faster type: the model's own where the hardware has instructions."""
        served = getattr(torch, Checkpoint(model).info.dtype)
        return str(hardware_for(choose_device("auto")).compute_dtype(served)).removeprefix("torch.")

    def llmcompressor(self, model, rows, grid):
        settings = (grid, self.peer_dtype(model), self.group_size)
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
            "calibration": all_of(rows),
        }

    def ours(self, model, *settings):
        return self.steps(model, {"uses": "quantize"} | self.options(*settings))

    def quantize(self, model, rows, **options):
        return self.steps(model, {"uses": "quantize", "calibration": all_of(rows)} | options)

    def score(self, folder, reference, heldout, base=None):
        space, rows = Workspace(choose_device("auto"), self.work), encoded(heldout, reference)
        others = (path and Checkpoint(path).dense() for path in (reference, base))
        return compare(with_rounding(Checkpoint(folder)), References(*others), rows, space).figures

    def kls(self, folders, reference, heldout):
        """Each folder's KL, with one run of the reference for all."""
        space, rows = Workspace(choose_device("auto"), self.work), encoded(heldout, reference)
        paths = (reference, *folders)
        models = {str(p): StreamedModel(with_rounding(Checkpoint(p)), space) for p in paths}
        sums, count = torch.zeros(len(folders), dtype=torch.float64), 0
        for tokens, (truth, *others) in predictions(models, rows):
            sums += torch.stack([(truth.exp() * (truth - each)).sum() for each in others]).cpu()
            count += len(tokens)
        return (sums / count).tolist()


def encoded(file, model):
    encoder = Encoder(Checkpoint(model))
    return [encoder.encode(row) for row in read_rows(file)]


def argument_parser(description, parts):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--heldout", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    return parser


@contextmanager
def prepared(arguments):
    """Gives a bench, the model's folder, and rows of tokens that are the same for every tool."""
    files = ["*.json", "*.txt", "*.safetensors"]
    model = Path(snapshot_download(arguments.model, allow_patterns=files))
    torch.set_num_threads(arguments.threads)
    print(arguments.model, "on", machine(arguments.threads))
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work), arguments.threads)
        rows, tokens = bench.folder(), encoded(arguments.calibration, model)
        rows.write_text("".join(json.dumps({"input_ids": row.ids}) + "\n" for row in tokens))
        yield bench, model, rows
