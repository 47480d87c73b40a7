"""Wall time and peak memory of whole processes, shared by the benchmarks."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import yaml

from quantship.system.machine import NO_TELEMETRY, visible_gpus


@dataclass(frozen=True)
class Measured:
    seconds: float
    gib: float  # the peak of resident memory, summed over the process and its descendants
    output: str
    gpu_gib: float = 0.0  # the peak over all GPUs, above what was in use at the start


@contextmanager
def watching_gpus():
    """Gives a list, which afterwards holds the MiB in use on all GPUs at each moment."""
    totals = []
    if not (gpus := visible_gpus()):
        yield totals
        return
    cards = sorted({str(gpu.index) for gpu in gpus})
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={','.join(cards)}"]
    totals.append(sum(map(int, subprocess.check_output(["nvidia-smi", *query]).split())))
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(["nvidia-smi", *query, "--loop-ms=100"], stdout=log) as watcher:
            try:
                yield totals
            finally:
                watcher.terminate()
        log.seek(0)
        used = list(map(int, log.read().split()))
    totals += [sum(used[n : n + len(cards)]) for n in range(0, len(used), len(cards))]


def measure(command, threads, cwd=None, **settings):
    """With no `threads`, the program chooses. `settings` are more environment variables."""
    with watching_gpus() as used:
        variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        run = _measure(command, cwd, os.environ | NO_TELEMETRY | variables | settings)
    return replace(run, gpu_gib=(max(used) - used[0]) / 1024) if used else run


def _measure(command, cwd, variables):
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    os.sync()  # so that nobody pays for the last run's writes
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=variables, stdout=output, stderr=errors
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.1)
        seconds = time.monotonic() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{errors.read()[-4000:]}")
        return Measured(seconds, peak / 2**30, output.read())


def quantship(work, model, *steps):
    """The command that runs these steps from nothing, in the folder `work`."""
    work.mkdir(parents=True)
    (work / "spec.yaml").write_text(yaml.safe_dump({"model": str(model), "steps": list(steps)}))
    options = ["--direct", "--json", "--store", work / "store"]
    return [sys.executable, "-m", "quantship", "run", work / "spec.yaml", *options]


def machine(threads):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((x.partition(": ")[2] for x in lines if "model name" in x), platform.machine())
    return f"{name}, {os.cpu_count()} cores, {threads} threads for each tool"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
