"""A store and a destination that the released quantship wrote must go on working."""

import json
import shutil
import subprocess

import pytest

import quantship
from quantship.progress import silent
from quantship.runner.results import StepResult
from quantship.steps import STEPS
from quantship.storage import releases
from quantship.storage.destinations import open_destination
from quantship.storage.gc import collect
from quantship.storage.store import Entry, Store

from support.project import QUANTSHIP, assert_whole
from support.released import released_project
from support.steps import run_step


@pytest.fixture
def project(tmp_path):
    return released_project(tmp_path)


def past_runs(project):
    command = [*QUANTSHIP, "runs", "--store", project.store, "--json"]
    return json.loads(subprocess.check_output(command))


def entries(project):
    return {folder.name for folder in (project.store / "entries").iterdir()}


def keys(*runs):
    return {s["key"] for run in runs for id, s in run["steps"].items() if id != "publish"} - {None}


def test_its_runs_are_listed_and_every_entry_is_whole(project):
    runs = past_runs(project)
    assert [run["status"] for run in runs] == ["failed", "passed", "passed", "passed"]
    gate = StepResult.from_json(runs[0]["steps"]["evaluate"])
    assert "above `max_kl: 0`" in gate.problems[0].message
    assert entries(project) == keys(*runs)
    assert {type(Store(project.store).find(key, silent)) for key in entries(project)} == {Entry}


def test_a_step_keeps_its_key_until_its_version_or_an_earlier_steps_is_raised(project):
    planned = quantship.plan(project.spec, store=project.store).steps
    expected = {}
    for id, step in planned.items():
        recorded = Store(project.store).last_ingredients("weekly", id)["code"]
        is_same = recorded == f"{step.uses} {STEPS[step.uses].version}"
        expected[id] = is_same and all(expected.get(n, True) for n in (step.source, *step.needs))
    assert any(expected.values())
    assert {id: step.cached for id, step in planned.items()} == expected


def test_gc_keeps_its_newest_run_and_its_newest_passed_run(project):
    runs, before = past_runs(project), entries(project)
    freed = collect(Store(project.store), 1, dry_run=False)
    assert entries(project) == keys(*runs[:2])
    assert freed.folders == len(before - entries(project)) > 0


def test_its_rollback_holds_and_can_go_further(project):
    to = open_destination(project.folder / "published")
    manifests = {version: assert_whole(to.root / version) for version in to.versions()}
    assert (list(manifests), to.latest()) == (["v0001", "v0002", "v0003"], "v0002")
    assert releases.withdrawn(to) == {"v0003": manifests["v0003"]["checkpoint"]}
    said = subprocess.run([*QUANTSHIP, "rollback", to.root], capture_output=True, text=True)
    assert "latest is v0001, and was v0002" in said.stderr
    assert (to.latest(), releases.withdrawn(to).keys()) == ("v0001", {"v0002", "v0003"})


def test_the_next_version_is_compared_with_its_latest_and_published_after_its_last(project):
    steps = project.run_here(overrides=["merge.adapter=[{path: adapter-1, weight: 0.5}]"])
    assert steps["evaluate"]["metrics"]["previous"] == "v0002"
    assert assert_whole(project.folder / "published" / "latest")["version"] == "v0004"
    assert [run["status"] for run in past_runs(project)[:2]] == ["passed", "failed"]


def test_what_it_rolled_back_stays_so_after_edits_and_after_keep_has_removed_it(project):
    to = project.folder / "published"
    weights = shutil.copytree(to / "v0003", project.folder / "withdrawn")
    (weights / "notes.txt").write_text("Edited.")

    def publish(model, **options):
        return run_step("publish", model, project.folder, to=to, **options).metrics

    assert publish(weights)["held_back_by"] == "v0003"
    assert publish(project.folder / "base", keep=1)["version"] == "v0004"
    assert open_destination(to).versions() == ["v0004"]
    assert publish(weights)["held_back_by"] == "v0003"


def test_a_rollback_holds_though_its_own_keep_removed_the_version(project):
    to = project.folder / "published"
    weights = (to / "v0003").rename(project.folder / "withdrawn")
    (weights / "notes.txt").write_text("Edited.")
    metrics = run_step("publish", weights, project.folder, to=to).metrics
    assert metrics["held_back_by"] == "v0003"
    assert (
        run_step("publish", project.folder / "base", project.folder, to=to).metrics["version"]
        == "v0004"
    )
