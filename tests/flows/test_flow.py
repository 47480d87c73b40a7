"""Runs on a real, embedded Prefect server, checked against what its database recorded."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

import quantship
from quantship.runner.run import Run
from quantship.system.machine import free_port

from support import canaries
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
    project = canaries.planted(project)
    project.write(
        MERGE | {"retries": 1},
        PUBLISH,
        {"uses": "smoke", "from": "model", "command": "false"},
        PUBLISH | {"id": "gated", "to": "gated"},
        {"uses": "run", "from": "model", "command": [*canaries.COMMAND, "fail"]},
        name="retried",
    )
    with project.started("--set", f"smoke.system={canaries.CANARY}") as run:
        wait_for(lambda: step_processes(run, "merge"))[0].kill()
        server = descendants(run, "uvicorn")
        output, errors = run.communicate()
    assert run.returncode == 1
    assert statuses(json.loads(output)["steps"]) == {
        "merge": "done",
        "publish": "done",
        "smoke": "failed",
        "gated": "skipped",
        "run": "failed",
    }
    tasks = {"merge": ("COMPLETED", 2), "publish": ("COMPLETED", 1), "smoke": ("FAILED", 1)}
    assert recorded("retried") == ("FAILED", tasks | {"run": ("FAILED", 1)})
    assert len(server) == 1
    assert not survivors(server)
    for noise in ("Traceback", "| INFO", "Flow run", "Warning"):
        assert noise not in errors

    # The terminal has what the command said, and the server has only the way to the report.
    stored = canaries.stored_by_prefect(os.environ["PREFECT_HOME"])
    assert canaries.REPLY in errors
    assert not canaries.in_rows(stored)
    report = Path(json.loads(output)["report"]).relative_to(project.store)
    assert any(f"report: {report}," in row["message"] for table, row in stored if table == "log")
    assert any("0.75" in row["data"] for table, row in stored if table == "artifact")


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


@pytest.mark.slow
def test_a_bug_reaches_the_caller_whole_and_the_server_only_by_its_type(
    project, server, monkeypatch
):
    def bug(*arguments):
        raise KeyError(f"{canaries.REPLY} {project.folder}")

    project.write(PUBLISH, name="buggy")
    monkeypatch.setattr(Run, "attempt", bug)
    with temporary_settings({PREFECT_API_URL: server.api}):
        with pytest.raises(KeyError, match=canaries.REPLY):
            quantship.run(project.spec, store=project.store)
        APILogWorker.drain_all()
    (run,) = server.post("/flow_runs/filter", flow_runs={"name": {"any_": ["buggy"]}})
    assert "KeyError\n  This is a bug" in run["state"]["message"]
    ours = [found for found in canaries.stored_by_prefect(server.home) if run["id"] in str(found)]
    assert any("KeyError" in row["message"] for table, row in ours if table == "log")
    assert not canaries.in_rows(ours)


def test_a_configured_server_that_is_down_is_named(project):
    project.write(PUBLISH)
    variables = {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}
    done = project.cli("run", env=os.environ | variables)
    assert done.returncode == 1
    assert "the Prefect server does not answer" in done.stderr
    assert "Traceback" not in done.stderr
