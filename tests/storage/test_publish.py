"""Versions in a folder: adding, the card, the gate against the last one, and going back."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

import quantship
from quantship.errors import FailedError, RefusedError
from quantship.storage.destinations import open_destination
from quantship.storage.releases import roll_back

from support import models
from support.project import MERGE, PUBLISH, QUANTSHIP, assert_whole, retrain, statuses
from support.steps import run_step

GATE = {"uses": "evaluate", "data": "heldout.jsonl", "require": {"max_regression": 0.05}}
KILLED_AT = """
import itertools, os, pathlib, sys
from quantship.storage import releases
from quantship.storage.destinations import open_destination
from quantship.storage.digests import Digests
source, to, calls = *map(pathlib.Path, sys.argv[1:3]), itertools.count()
def contents(version):
    record = source.with_name("manifest.json")
    record.write_text((source / "manifest.json").read_text().replace("v0001", version))
    files = {f.name: f for f in source.iterdir() if f.name != record.name} | {record.name: record}
    return files, {name: Digests(None).entry(file) for name, file in files.items()}
def die(event, _):
    is_change = event in ("os.rename", "os.symlink", "os.mkdir", "os.remove")
    if is_change and next(calls) == int(sys.argv[3]):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
releases.publish(open_destination(to), contents, 1, lambda *_: None)
"""


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def publish(project, **options):
    to = project.folder / "exports"
    return run_step("publish", project.folder / "base", project.folder, to=to, **options)


def test_keep_removes_only_our_oldest_versions(project):
    to = project.folder / "exports"
    (to / "v0001").mkdir(parents=True)
    (to / "notes.txt").touch()
    assert [publish(project, keep=2).metrics["version"] for _ in range(3)] == [
        "v0002",
        "v0003",
        "v0004",
    ]
    assert visible(to) == ["latest", "notes.txt", "v0001", "v0003", "v0004"]
    assert str((to / "latest").readlink()) == "v0004"


def test_latest_is_whole_after_a_kill_at_any_change_to_the_folder(project):
    to, other = project.folder / "exports", project.folder / "other"
    publish(project)
    run_step("publish", project.folder / "base", project.folder, to=other)
    for moment in range(1000):
        done = subprocess.run([sys.executable, "-c", KILLED_AT, other / "v0001", to, str(moment)])
        assert_whole(to / "latest")
        if not done.returncode:
            break
        assert done.returncode == -9
    assert moment > 10
    assert len(visible(to)) == 2


def test_the_card_keeps_the_bases_licence_and_says_what_was_not_proven(project):
    theirs = "---\nlicense: apache-2.0\nmodel-index: []\n---\nThe base."
    (project.folder / "base" / "README.md").write_text(theirs)
    project.write(MERGE, {"uses": "evaluate", "data": "heldout.jsonl"}, PUBLISH)
    kl = project.run_here()["evaluate"]["metrics"]["kl"]
    latest = project.folder / "exports" / "latest"
    card = ModelCard.load(latest / "README.md")
    assert card.data.license == "apache-2.0"
    for words in (f"kl {kl:.4g}", "vllm serve", "was not served by vLLM"):
        assert words in card.text
    assert (latest / "BASE_README.md").read_text() == theirs


def test_a_bad_retrain_never_becomes_latest_and_going_back_sticks(project):
    project.write(MERGE, GATE, PUBLISH)
    latest = project.folder / "exports" / "latest"
    assert "Nothing is published yet" in project.run_here()["evaluate"]["notes"][0]
    assert set(statuses(project.run_here()).values()) == {"cached"}

    retrain(project.folder / "adapter", 4)
    steps = project.run_here(status="failed")
    assert steps["evaluate"]["metrics"]["previous"] == "v0001"
    assert "above `max_regression: 0.05`" in steps["evaluate"]["summary"]
    assert latest.readlink().name == "v0001"

    retrain(project.folder / "adapter", 0.2475)
    metrics = project.run_here()["evaluate"]["metrics"]
    first = json.loads((latest.with_name("v0001") / "manifest.json").read_text())
    before = first["steps"]["evaluate"]["metrics"]["perplexity"]
    assert metrics["regression"] == pytest.approx(metrics["perplexity"] / before - 1, abs=1e-4)
    assert latest.readlink().name == "v0002"

    subprocess.run([*QUANTSHIP, "rollback", latest.parent], check=True)
    again = project.run_here()["publish"]
    assert (again["status"], latest.readlink().name) == ("cached", "v0001")
    assert "v0002, which was rolled back" in again["notes"][0]
    project.run_here(force=["publish"])
    assert latest.readlink().name == "v0003"


def test_a_verdict_against_one_version_does_not_hold_against_the_next(project):
    project.write(MERGE, GATE | {"previous": "exports"})
    assert project.run_here()["evaluate"]["metrics"]["previous"] is None
    publish(project)
    assert project.run_here()["evaluate"]["metrics"]["previous"] == "v0001"
    project.write(MERGE, GATE)
    with pytest.raises(RefusedError, match="Name its destination, with `previous`"):
        quantship.plan(project.spec, store=project.store)


def test_a_version_published_after_the_gate_stops_the_publish(project):
    work, to = project.folder, project.folder / "exports"
    merged = run_step("merge", work / "base", work, adapter=work / "adapter")
    gated = run_step("evaluate", merged, work, data=work / "heldout.jsonl", previous=to)
    publish(project)
    with pytest.raises(FailedError, match="v0001 became latest after `evaluate` had run"):
        run_step("publish", gated, work, to=to)


def test_going_back_takes_only_a_whole_version(project):
    to = open_destination(project.folder / "exports")
    with pytest.raises(RefusedError, match="nothing has been published"):
        roll_back(to)
    publish(project)
    with pytest.raises(RefusedError, match="no earlier version"):
        roll_back(to)
    publish(project)
    with pytest.raises(RefusedError, match="Did you mean `v0001`"):
        roll_back(to, "v001")
    models.edit_json(to.root / "v0001" / "config.json", vocab_size=1)
    with pytest.raises(RefusedError, match=r"config\.json is damaged"):
        roll_back(to, "v0001")
    models.edit_json(to.root / "v0002" / "manifest.json", format=2)
    with pytest.raises(RefusedError, match="Upgrade quantship"):
        roll_back(to, "v0002")
    assert to.latest() == "v0002"
