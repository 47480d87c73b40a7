"""Versions in a folder: adding, the card, the gate against the last one, and going back."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

import quantship
from quantship.errors import FailedError, RefusedError, TransientError
from quantship.progress import silent
from quantship.steps import STEPS
from quantship.steps.common.contract import Ancestor
from quantship.steps.common.previous import published_version
from quantship.steps.common.served import Served
from quantship.storage.destinations import open_destination
from quantship.storage.digests import Digests
from quantship.storage.releases import roll_back
from quantship.storage.store import Entry, Store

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
    assert "above `max_regression: 0.05`" in str(steps["evaluate"]["problems"])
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


def test_a_file_put_into_a_stored_checkpoint_is_not_published(shop):
    shop.write(MERGE)
    stored = Path(shop.run_here()["merge"]["checkpoint"])
    (stored / ".DS_Store").touch()
    assert isinstance(Store(shop.store).find(stored.parent.name), Entry)
    (stored / "notes.txt").write_text("Mine.")
    shop.write(MERGE, PUBLISH)
    assert "notes.txt was damaged" in shop.run_here()["merge"]["notes"][0]
    latest = shop.folder / "exports" / "latest"
    assert visible(latest) == sorted([*assert_whole(latest)["files"], "manifest.json"])
    assert "notes.txt" not in visible(latest)


@pytest.mark.parametrize("card", [None, "---\nlicense: mit\n---\nThe base."])
def test_a_version_published_again_gets_a_card_a_report_and_a_manifest_of_its_own(shop, card):
    if card:
        (shop.folder / "base" / "README.md").write_text(card)
    (shop.folder / "base" / "trainer_state.json").write_text("{}")
    publish(shop)
    first, again = shop.folder / "exports" / "v0001", shop.folder / "again"
    (first / "withdrawn.json").write_text("{}")  # as the hub's `main` holds it
    run_step("publish", first, shop.folder, to=again)
    before, after = assert_whole(first)["files"], assert_whole(again / "latest")["files"]
    assert visible(again / "latest") == sorted([*before, "manifest.json"])
    assert ("BASE_README.md" in after, "trainer_state.json" in after) == (bool(card), False)
    assert after.get("BASE_README.md") == before.get("BASE_README.md")
    assert ModelCard.load(again / "latest" / "README.md").data.license == (card and "mit")


def test_the_serve_line_follows_the_name_and_the_target(shop):
    def serve_line(**top):
        shop.write(PUBLISH, **top)
        return shop.run_here()["publish"]

    assert "--served-model-name tiny " in serve_line()["metrics"]["serve"]
    assert "--served-model-name bot " in serve_line(name="bot")["metrics"]["serve"]
    target = {"serve": {"max_model_len": 64, "chat_template_kwargs": {"persona": "a red kite"}}}
    line = serve_line(name="bot", target=target)["metrics"]["serve"]
    assert "--max-model-len 64" in line
    assert "a red kite" in line
    manifest = assert_whole(shop.folder / "exports" / "v0003")
    assert "--max-model-len 64" in manifest["serve"]
    assert "a red kite" not in json.dumps(manifest)

    again = serve_line(name="bot", target=target)
    assert (again["status"], again["metrics"]["serve"]) == ("cached", line)
    shutil.rmtree(shop.store)
    again = serve_line(name="bot", target=target)["metrics"]
    assert (again["version"], again["serve"]) == ("v0003", line)


def test_any_check_that_served_these_bytes_proves_the_serve_line(shop):
    work = shop.folder
    merged = run_step("merge", work / "base", work, adapter=work / "adapter")
    (maker,) = merged.ancestors

    def served(options, given, ranks):
        flags = ["--tensor-parallel-size", str(ranks)]
        record = maker.record | {"uses": "run", "options": {}, "metrics": {"serve_flags": flags}}
        return Ancestor(f"at-{ranks}", options, given, given, False, record)

    def metrics(*gates):
        gated = replace(merged, ancestors=(maker, *gates))
        return run_step("publish", gated, work, to=work / "exports").metrics

    run = STEPS["run"].options
    earlier, unserved = (
        served(Served(), maker.given, 8),
        served(run(command="true"), maker.yielded, 4),
    )
    assert not metrics(earlier, unserved)["serve_proved"]
    command = served(run(command="true", serve=True), maker.yielded, 2)
    proved = metrics(earlier, unserved, served(Served(), maker.yielded, 1), command)
    assert proved["serve_proved"]
    assert proved["serve"].endswith("--tensor-parallel-size 2")


@pytest.mark.parametrize("copy", ["exports/hotfix", "elsewhere/v0002"])
def test_latest_linked_by_hand_is_named_and_its_target_is_left_alone(shop, copy):
    to = open_destination(shop.folder / "exports")
    for _ in range(2):
        publish(shop)

    def link_by_hand():
        (to.root / "latest").unlink()
        (to.root / "latest").symlink_to(shop.folder / copy)

    shutil.copytree(to.root / "v0002", shop.folder / copy)
    link_by_hand()
    with pytest.raises(RefusedError, match="was set to this by hand"):
        roll_back(to)
    assert roll_back(to, "v0001")[0].endswith(copy.removeprefix("exports/"))
    link_by_hand()
    (shop.folder / "base" / "model.safetensors").write_bytes(
        run_step("merge", shop.folder / "base", shop.folder, adapter=shop.folder / "good").weights
    )
    assert "by hand" in publish(shop, keep=1).notes
    assert to.latest() == "v0003"
    assert_whole(shop.folder / copy)

    (to.root / "latest").unlink()
    with pytest.raises(RefusedError, match="`latest` is missing"):
        roll_back(to)
    assert roll_back(to, "v0003")[0] == "missing"
    (to.root / "latest").unlink()
    shutil.copytree(to.root / "v0003", to.root / "latest")
    assert to.latest() == "latest"
    with pytest.raises(RefusedError, match="quantship keeps a link here"):
        roll_back(to, "v0003")


def test_a_damaged_latest_is_published_again_with_a_note(shop):
    shop.write(PUBLISH)
    shop.run_here()
    (shop.folder / "exports" / "v0001" / "manifest.json").write_text('{"format": 1}')
    assert "v0001 was latest, and is damaged" in shop.run_here()["publish"]["notes"][0]
    assert assert_whole(shop.folder / "exports" / "latest")["version"] == "v0002"


def test_a_comparison_reads_only_a_versions_own_files_and_survives_its_removal(shop):
    publish(shop)
    to = shop.folder / "exports"
    (to / "v0001" / "added_tokens.json").write_text("{}")
    job = SimpleNamespace(digests=Digests(None), scratch=shop.folder, progress=silent)
    with pytest.raises(RefusedError, match="`previous` names a version"):
        published_version(to / "latest", job).__enter__()
    with pytest.raises(TransientError, match="`keep` removed"), published_version(to, job) as found:
        assert visible(found.folder) == sorted(found.manifest["files"])
        publish(shop, keep=1)
