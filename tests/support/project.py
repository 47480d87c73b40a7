"""A user's folder, and the real command line."""

import hashlib
import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml

import quantship
from quantship.runner import attempt

from support.models import edit_tensors
from support.steps import run_as_sent

QUANTSHIP = [sys.executable, "-m", "quantship"]
MERGE = {"uses": "merge", "adapter": "adapter"}
ROUND = {"uses": "quantize", "method": "rtn"}
PUBLISH = {"uses": "publish", "to": "exports"}


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def spec(self):
        return self.folder / "spec.yaml"

    @property
    def store(self):
        return self.folder / "store"

    def write(self, *steps, **top):
        spec = {"name": "tiny", "model": "base", **top, "steps": list(steps)}
        self.spec.write_text(yaml.safe_dump(spec, sort_keys=False))
        return self.spec

    def command(self, verb, *arguments):
        return [*QUANTSHIP, verb, str(self.spec), "--store", str(self.store), *arguments]

    def cli(self, verb, *arguments, **options):
        return subprocess.run(
            self.command(verb, *arguments), capture_output=True, text=True, **options
        )

    def run(self, *arguments, status=0):
        """The steps of `run --direct --json`."""
        done = self.cli("run", "--direct", "--json", *arguments)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)["steps"]

    def run_here(self, status="passed", **options):
        """The same from `quantship.run`, with no child to import torch again for each step."""
        with (
            mock.patch.object(attempt, "supervise", _in_this_process),
            mock.patch.object(attempt, "thread_variables", return_value={}),  # watches for 0.1 s
        ):
            result = quantship.run(self.spec, store=self.store, direct=True, **options)
        assert result.status == status, result.to_json()
        assert not any(step.refused for step in result.steps.values()), "bad input, not a failure"
        return json.loads(json.dumps(result.to_json()))["steps"]

    def weights(self, step):
        return (Path(step["checkpoint"]) / "model.safetensors").read_bytes()

    @contextmanager
    def started(self, *arguments, **options):
        pipe = subprocess.PIPE
        command = self.command("run", "--json", *arguments)
        process = subprocess.Popen(
            command, stdout=pipe, stderr=pipe, text=True, process_group=0, **options
        )
        try:
            yield process
        finally:
            process.kill()
            process.communicate()


def _in_this_process(uses, options, job, variables, log, timeout, progress):
    log.touch()
    return run_as_sent(uses, options, job)


def statuses(steps):
    return {id: step["status"] for id, step in steps.items()}


def retrain(adapter, factor):
    """Multiplies its update."""
    scale = lambda tensors: [t.mul_(factor) for name, t in tensors.items() if "lora_B" in name]  # noqa: E731
    edit_tensors(adapter / "adapter_model.safetensors", scale)


def assert_whole(version):
    manifest = json.loads((version / "manifest.json").read_text())
    assert "model.safetensors" in manifest["files"]
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((version / name).read_bytes()).hexdigest() == entry["sha256"]
    return manifest


def require_namespaces():
    if subprocess.run(["sh", "-c", "unshare -rmn true"]).returncode:
        pytest.skip("needs user namespaces")


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return value


def descendants(process, word=""):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if word in " ".join(child.cmdline()):
                found.append(child)
    return found


def step_processes(root, id):
    found = []
    for child in descendants(root, "quantship.runner.child"):
        with suppress(psutil.NoSuchProcess):
            found += [child] if child.cmdline()[-1:] == [id] else []
    return found


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
