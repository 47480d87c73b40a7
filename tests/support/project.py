"""A user's folder, and the real command line."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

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

    @contextmanager
    def started(self, *arguments):
        pipe = subprocess.PIPE
        command = self.command("run", "--json", *arguments)
        process = subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, process_group=0)
        try:
            yield process
        finally:
            process.kill()
            process.communicate()


def statuses(steps):
    return {id: step["status"] for id, step in steps.items()}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def descendants(process, word=""):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if word in " ".join(child.cmdline()):
                found.append(child)
    return found


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
