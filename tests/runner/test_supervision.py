"""Deadlines, retries and interrupts, with real processes and real signals."""

import json
import os
import signal

import psutil
import pytest

from support.project import MERGE, PUBLISH, descendants, statuses, survivors, wait_for

# A server that never comes up, with a worker of its own.
STUCK = {"uses": "run", "command": "true", "serve": {"command": "sh -c 'sleep 600 & sleep 601'"}}


def step_process(run):
    return wait_for(lambda: descendants(run, "quantship.runner.child"))[0]


def test_a_killed_step_is_retried_after_a_pause(project):
    project.write(MERGE | {"retries": 1})
    with project.started("--direct") as run:
        step_process(run).kill()
        output, errors = run.communicate()
    merge = json.loads(output)["steps"]["merge"]
    assert (run.returncode, merge["status"], merge["attempts"]) == (0, "done", 2)
    assert "retrying in 2.0s: the step was killed" in errors


def test_a_timeout_uses_up_the_retries_with_growing_pauses(project):
    project.write(MERGE | {"timeout": 0.05, "retries": 2}, PUBLISH)
    done = project.cli("run", "--direct", "--json")
    steps = json.loads(done.stdout)["steps"]
    assert (done.returncode, statuses(steps)) == (1, {"merge": "failed", "publish": "skipped"})
    assert steps["merge"]["attempts"] == 3
    assert "retrying in 2.0s: timed out" in done.stderr
    assert "retrying in 4.0s: timed out" in done.stderr
    assert not list(project.store.glob("staging/*"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_partial_output(project, ending):
    project.write(STUCK, PUBLISH)
    with project.started("--direct") as run:
        wait_for(lambda: len(descendants(run, "sleep 60")) >= 3)
        family = descendants(run)
        os.killpg(run.pid, ending)
        _, errors = run.communicate()
    assert (run.returncode, survivors(family)) == (130, [])
    assert "Traceback" not in errors
    assert not list(project.store.glob("entries/*")) + list(project.store.glob("staging/*"))
    assert not (project.folder / "exports").exists()
    assert "interrupted" in next(project.store.glob("runs/*/report.html")).read_text()


def test_even_kill_9_leaves_no_process_and_the_next_run_clears_up(project):
    project.write(STUCK)
    with project.started("--direct") as run:
        wait_for(lambda: len(descendants(run, "sleep 60")) >= 3)
        family = descendants(run)
        for process in (psutil.Process(run.pid), step_process(run)):
            process.kill()
    wait_for(lambda: not survivors(family), seconds=20)
    assert list(project.store.glob("staging/*"))
    project.write(PUBLISH)
    project.run()
    assert not list(project.store.glob("staging/*"))


def test_an_adapter_overwritten_mid_step_is_not_stored_under_the_old_key(project):
    project.write(MERGE)
    with project.started("--direct") as run:
        step = step_process(run)
        step.suspend()
        with (project.folder / "adapter" / "adapter_config.json").open("a") as file:
            file.write("\n")
        step.resume()
        _, errors = run.communicate()
    assert run.returncode == 1
    assert "adapter_config.json: this file changed during the run" in errors
    assert not list(project.store.glob("entries/*"))
