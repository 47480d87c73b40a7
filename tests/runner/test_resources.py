"""Sharing a machine. A script stands in for nvidia-smi, and the locks and processes are real."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from quantship.runner.resources import reserved
from quantship.steps.common.contract import Gpus

from support.project import MERGE, descendants, wait_for

HOLDER = """
import time
from quantship.runner.resources import reserved, Gpus
with reserved(900, Gpus(2), print):
    print("held", flush=True)
    time.sleep(600)
"""


class WouldWaitError(Exception):
    pass


def now(memory=0, *gpus):
    def give_up(reason):
        raise WouldWaitError(reason)

    return reserved(memory, Gpus(*gpus), give_up)


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-aa)'\necho 'GPU 1: B (UUID: GPU-bb)'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("QUANTSHIP_LOCKS", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_one_step_for_each_gpu_however_it_is_named(two_gpus, monkeypatch):
    with now(0, 1) as first:
        with pytest.raises(WouldWaitError, match="a GPU"), now(0, 2):
            pass
        with pytest.raises(WouldWaitError), now(0, 1, 0):
            pass
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa,GPU-bb")
        with now(0, 1) as second, now(0, 0) as third:
            assert [v.get("CUDA_VISIBLE_DEVICES") for v in (first, second, third)] == [
                "0",
                "GPU-bb",
                None,
            ]


def test_memory_is_shared_and_a_step_too_large_runs_alone(two_gpus, monkeypatch):
    monkeypatch.setenv("QUANTSHIP_MEMORY", "1000")
    with now(600), now(400), pytest.raises(WouldWaitError, match="1 B of memory"), now(1):
        pass
    with now(5000) as variables:
        assert variables == {}


def test_a_killed_holder_leaves_nothing_stuck(two_gpus, monkeypatch):
    monkeypatch.setenv("QUANTSHIP_MEMORY", "1000")
    with ExitStack() as stack:
        holder = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", HOLDER], stdout=subprocess.PIPE)
        )
        stack.callback(holder.kill)
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(WouldWaitError), now(0, 1):
            pass
    with now(900, 2) as variables:
        assert variables == {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.slow
def test_branches_run_side_by_side_each_on_its_own_gpu(project, two_gpus, server):
    stuck = {"uses": "smoke", "from": "model", "command": ["sh", "-c", "sleep 600"], "retries": 0}
    project.write(
        *(stuck | {"id": id, "max_tokens": n} for n, id in enumerate("abc", 1)),
        MERGE | {"from": "model"},
    )
    with project.started(env=server.variables) as run:
        servers = lambda: [p for p in descendants(run, "sleep 600") if p.name() == "sleep"]  # noqa: E731
        wait_for(lambda: len(servers()) == 2 and list(project.store.glob("entries/*")))
        gpus = {process.environ()["CUDA_VISIBLE_DEVICES"]: process for process in servers()}
        assert sorted(gpus) == ["0", "1"]
        gpus["1"].kill()
        third = wait_for(lambda: set(servers()) - set(gpus.values())).pop()
        assert third.environ()["CUDA_VISIBLE_DEVICES"] == "1"
        for process in (third, gpus["0"]):
            process.kill()
        assert json.loads(run.communicate()[0])["steps"]["merge"]["status"] == "done"
