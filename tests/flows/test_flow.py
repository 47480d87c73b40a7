"""Runs on a real, embedded Prefect server, checked against what its database recorded."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from quantship.system.machine import free_port

from support.project import (
    MERGE,
    PUBLISH,
    descendants,
    statuses,
    step_processes,
    survivors,
    wait_for,
)


def recorded(name):
    """The flow run's state, and each task's state and number of attempts."""
    with closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"]) / "prefect.db")) as database:
        query = "select id, state_type from flow_run where name = ?"
        ((flow_run, state),) = database.execute(query, [name])
        query = "select name, state_type, run_count from task_run where flow_run_id = ?"
        tasks = database.execute(query, [flow_run]).fetchall()
    return state, {name: (state, count) for name, state, count in tasks if count}


def test_each_step_is_a_task_and_only_transient_failures_are_retried(project):
    project.write(
        MERGE | {"retries": 1},
        PUBLISH,
        {"uses": "smoke", "from": "model", "command": "false"},
        PUBLISH | {"id": "gated", "to": "gated"},
        name="retried",
    )
    with project.started() as run:
        wait_for(lambda: step_processes(run, "merge"))[0].kill()
        server = descendants(run, "uvicorn")
        output, errors = run.communicate()
    assert run.returncode == 1
    assert statuses(json.loads(output)["steps"]) == {
        "merge": "done",
        "publish": "done",
        "smoke": "failed",
        "gated": "skipped",
    }
    tasks = {"merge": ("COMPLETED", 2), "publish": ("COMPLETED", 1), "smoke": ("FAILED", 1)}
    assert recorded("retried") == ("FAILED", tasks)
    assert len(server) == 1
    assert not survivors(server)
    for noise in ("Traceback", "| INFO", "Flow run", "Warning"):
        assert noise not in errors


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_step_and_the_server(project, ending):
    project.write(
        {"uses": "smoke", "command": ["sh", "-c", "sleep 600"]}, PUBLISH, name=ending.name
    )
    with project.started() as run:
        wait_for(lambda: descendants(run, "sleep 600"))
        family = descendants(run)
        os.killpg(run.pid, ending)
        _, errors = run.communicate(timeout=60)
    assert (run.returncode, survivors(family)) == (130, [])
    assert "Traceback" not in errors
    assert recorded(ending.name)[0] == "CRASHED"
    assert not list(project.store.glob("staging/*"))


def test_a_configured_server_that_is_down_is_named(project):
    project.write(PUBLISH)
    variables = {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}
    done = project.cli("run", env=os.environ | variables)
    assert done.returncode == 1
    assert "the Prefect server does not answer" in done.stderr
    assert "Traceback" not in done.stderr
