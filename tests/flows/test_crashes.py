"""Kills and cancels in every stage of a deployed export. Nothing may be lost, or left running."""

import json
import shutil

import psutil
import pytest

from quantship.storage.history import past_runs
from quantship.storage.store import Store

from support.orchestration import PREFECT
from support.project import (
    MERGE,
    PUBLISH,
    Project,
    assert_whole,
    descendants,
    retrain,
    step_processes,
    survivors,
    wait_for,
)

pytestmark = pytest.mark.slow

STEPS = (
    MERGE,
    {"uses": "quantize", "calibration": "calibration.jsonl"},
    {"uses": "check-shards"},
    {"uses": "evaluate", "data": "heldout.jsonl"},
    {"uses": "smoke", "max_tokens": 16},
    PUBLISH,
)
STAGES = [step["uses"] for step in STEPS]


@pytest.fixture(scope="module")
def expected(inputs, tmp_path_factory):
    project = Project(shutil.copytree(inputs, tmp_path_factory.mktemp("unbroken") / "project"))
    retrain(project.folder / "adapter", 0.99)
    project.write(*STEPS[:2])
    return project.weights(project.run()["quantize"])


@pytest.fixture
def latest(project):
    """Last week's version is in place, and there is a new adapter."""
    project.write(PUBLISH)
    project.run()
    retrain(project.folder / "adapter", 0.99)
    return project.folder / "exports" / "latest"


def caught_in(stage, root):
    """The stage's process, held still once it is under way."""
    (process,) = wait_for(lambda: step_processes(root, stage), seconds=300, pause=0.005)
    if stage == "smoke":
        wait_for(lambda: descendants(process, "serve"))
    process.suspend()
    return process


def test_kill_9_of_the_step(project, server, latest, expected):
    project.write(*STEPS)
    with project.started(env=server.variables) as run:
        for stage in STAGES:
            family = descendants(step := caught_in(stage, run))
            step.kill()
            wait_for(lambda: not survivors([step, *family]), seconds=30)  # noqa: B023
            assert_whole(latest)
        steps = json.loads(run.communicate()[0])["steps"]
    assert [(s["status"], s["attempts"]) for s in steps.values()] == [("done", 2)] * len(STAGES)
    assert (latest / "model.safetensors").read_bytes() == expected


def test_kill_9_of_the_flow(project, server, latest, expected):
    project.write(*STEPS, name="flow-killed")
    server.deploy(project, "flow-killed")
    with server.worker("flow-killed") as worker:
        for stage in STAGES:
            run = server.start("flow-killed")
            flow = caught_in(stage, worker).parent()
            family = descendants(flow)
            flow.kill()
            assert server.ending(run)["type"] == "CRASHED"
            wait_for(lambda: not survivors(family), seconds=30)  # noqa: B023
            assert_whole(latest)
            folder, record = past_runs(Store(project.store))[0]
            assert (record["status"], record["steps"][stage]["status"]) == ("killed", "running")
            assert "unfinished" in folder.report.read_text()
        assert server.ending(server.start("flow-killed"))["type"] == "COMPLETED"
    assert (latest / "model.safetensors").read_bytes() == expected
    assert not list(project.store.glob("staging/*"))


def test_kill_9_of_the_worker(project, server, latest, expected):
    project.write(*STEPS, name="worker-killed")
    server.deploy(project, "worker-killed")
    for stage in STAGES:
        with server.worker("worker-killed") as worker:
            server.start("worker-killed", force=[stage])
            step, family = caught_in(stage, worker), descendants(worker)
            worker.kill()
            step.resume()
            wait_for(lambda: not survivors(family), seconds=400, pause=0.2)  # noqa: B023
            assert_whole(latest)
    with server.worker("worker-killed"):
        assert server.ending(server.start("worker-killed"))["type"] == "COMPLETED"
    assert (latest / "model.safetensors").read_bytes() == expected


def test_a_cancel_and_a_timeout(project, server, latest, expected):
    project.write(
        *STEPS[:2],
        {"uses": "smoke", "command": ["sh", "-c", "sleep 600"]},
        PUBLISH,
        name="cancelled",
    )
    server.deploy(project, "cancelled")
    with server.worker("cancelled") as worker:
        run = server.start("cancelled")
        wait_for(lambda: descendants(worker, "sleep 600"), seconds=300)
        family = descendants(worker)
        server.call(*PREFECT, "flow-run", "cancel", run)
        assert server.ending(run)["type"] == "CANCELLED"
        wait_for(lambda: not survivors(family), seconds=60)

        run = server.start("cancelled", overrides=["smoke.timeout=5s", "smoke.retries=0"])
        assert "timed out" in server.ending(run)["message"]
        wait_for(lambda: not descendants(psutil.Process(worker.pid)), seconds=60)
        assert latest.readlink().name == "v0001"

        project.write(*STEPS[:2], PUBLISH, name="cancelled")
        assert server.ending(server.start("cancelled"))["type"] == "COMPLETED"
    assert (latest / "model.safetensors").read_bytes() == expected
