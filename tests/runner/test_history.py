"""What runs leave behind: reports, the list of runs, and garbage."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from quantship.errors import RefusedError
from quantship.planner.plan import make_plan
from quantship.runner.results import Finished, StepResult
from quantship.runner.run import Run
from quantship.spec.loading import load_spec
from quantship.storage.gc import collect
from quantship.storage.store import Store

from support import pages
from support.project import (
    MERGE,
    PUBLISH,
    QUANTSHIP,
    ROUND,
    assert_whole,
    descendants,
    retrain,
    statuses,
    wait_for,
)

MARKUP = '</td><script>alert(1)</script><img src="x" onerror="alert(2)">'


def cli(project, *arguments):
    command = [*QUANTSHIP, *arguments, "--store", project.store]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def test_a_failed_run_leaves_a_whole_report_and_is_listed(project):
    gate = {"uses": "evaluate", "data": "heldout.jsonl", "require": {"max_kl": 1e-9}}
    project.write(
        MERGE, ROUND, {"uses": "check-shards"}, gate, PUBLISH, target={"tensor_parallel": [1, 2]}
    )
    steps = project.run_here(status="failed")
    (run,) = json.loads(cli(project, "runs", "tiny", "--json").stdout)
    assert (run["status"], run["format"]) == ("failed", 1)
    assert "evaluate: kl is" in cli(project, "runs").stderr
    page = pages.report(run["report"])
    text = page.text
    assert f"max_kl 1e-09 {steps['evaluate']['metrics']['kl']:.4g} failed" in text
    assert "2 split" in text
    assert steps["merge"]["inputs"]["adapter/adapter_model.safetensors"] in text
    assert (page.tags.count("rect"), page.tags.count("circle")) == (6, 14)
    assert not {"src", "href"} & page.attributes


def test_prompts_and_replies_stay_text(project):
    project.write({"uses": "smoke", "command": "false", "prompts": MARKUP})
    reply = {"probe": "prompt 1", "ask": MARKUP, "reply": MARKUP, "stopped": True}
    result = StepResult("done", MARKUP, metrics={"replies": [reply]}, notes=[MARKUP], attempts=1)
    run = Run(make_plan(project.spec, project.store), print)
    page = pages.report(run.execute(lambda run: run.on_event(Finished("smoke", result))).report)
    assert page.text.count(MARKUP) == 5
    assert not {"script", "img"} & set(page.tags)


def test_a_token_that_a_command_prints_reaches_no_file_or_message(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "a-token-of-no-known-form")
    server = {"command": ["sh", "-c", "echo ValueError: bad $HF_TOKEN; exit 1"]}
    project.write({"uses": "run", "command": "true", "serve": server})
    done = project.cli("run", "--direct", "--json")
    assert "ValueError: bad ***" in done.stderr
    written = [file.read_text() for file in project.store.rglob("*") if file.is_file()]
    assert secret not in "".join([done.stdout, done.stderr, *written])
    for value in (
        secret,
        "hf_" + "x" * 34,
        "s3://me:hunter2@bucket/x",
        "s3://b/x?X-Amz-Signature=1",
    ):
        with pytest.raises(RefusedError, match="holds a token or a password") as raised:
            load_spec(project.write(PUBLISH | {"to": value}))
        assert value not in str(raised.value)


def test_gc_keeps_what_is_published_newest_or_in_use(project):
    store = Store(project.store)
    with pytest.raises(RefusedError, match="no store here"):
        collect(store, 1, dry_run=False)
    project.write(MERGE, PUBLISH)
    old = Path(project.run_here()["merge"]["checkpoint"])
    retrain(project.folder / "adapter", 0.9)
    new = Path(project.run_here()["merge"]["checkpoint"])
    (stale := store.mirrors / ("a" * 16)).mkdir(parents=True)
    os.utime(stale, (0, 0))
    assert "Would free" in cli(project, "gc", "--dry-run").stderr
    assert (old.exists(), stale.exists()) == (True, True)
    cli(project, "gc")
    assert (old.exists(), stale.exists()) == (False, False)
    assert set(statuses(project.run_here()).values()) == {"cached"}

    project.write(MERGE, {"uses": "run", "command": "sleep 600"})
    with project.started("--direct") as run:
        wait_for(lambda: descendants(run, "sleep 600"))
        assert collect(store, 0, dry_run=False).folders == 0
        assert json.loads(cli(project, "runs", "--json").stdout)[0]["status"] == "running"
    assert json.loads(cli(project, "runs", "--json").stdout)[0]["status"] == "killed"
    assert collect(store, 0, dry_run=False).bytes > 0
    assert not new.exists()
    for version in ("v0001", "v0002"):
        assert_whole(project.folder / "exports" / version)
