"""A verdict is about the bytes that a gate saw, whatever the branch or the moment."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

import quantship
from quantship.errors import RefusedError
from quantship.runner import attempt

from support import project as projects
from support.project import MERGE, PUBLISH, ROUND, statuses

PASSES = {"uses": "run", "id": "gate", "command": "true"}
FAILS = PASSES | {"command": "false"}


def cause(step):
    return step["problems"][0]["message"]


@pytest.mark.parametrize(
    "steps",
    [
        [ROUND, FAILS, {"uses": "align", "from": "quantize"}, PUBLISH],
        [ROUND, {"uses": "align"}, PUBLISH, FAILS | {"from": "quantize"}],
        [FAILS, {"uses": "align", "from": "model"}, PUBLISH],
        [ROUND, PUBLISH, ROUND | {"id": "twin", "from": "model"}, FAILS],
        [ROUND, {"uses": "align"}, FAILS, PUBLISH | {"from": "quantize"}],
    ],
    ids=["aligned", "gate listed last", "the user's own model", "twin", "gate after align"],
)
def test_a_gate_that_failed_on_the_same_bytes_blocks_them_on_another_branch(project, steps):
    project.write(*steps)
    publish = project.run_here("failed")["publish"]
    assert "`gate` did not pass, and its checkpoint has these same weights" in cause(publish)
    assert not (project.folder / "exports").exists()


def test_other_side_files_do_not_get_the_same_weights_past_a_gate(project):
    other = shutil.copytree(project.folder / "adapter", project.folder / "other")
    template = (project.folder / "base" / "chat_template.jinja").read_text()
    (other / "chat_template.jinja").write_text(f"{template}{{# edited #}}")
    project.write(
        MERGE, FAILS, MERGE | {"id": "twin", "from": "model", "adapter": "other"}, PUBLISH
    )
    steps = project.run_here("failed")
    assert "edited" in Path(steps["twin"]["checkpoint"], "chat_template.jinja").read_text()
    assert "these same weights" in cause(steps["publish"])


def test_a_gate_that_failed_on_other_bytes_of_the_same_size_blocks_nothing(project):
    other = ROUND | {"id": "other", "from": "model"}
    project.write(MERGE, ROUND, PUBLISH, other, FAILS)
    assert statuses(project.run_here("failed"))["publish"] == "done"


def test_two_branches_that_each_check_after_publishing_do_not_wait_for_each_other(project):
    second = [ROUND | {"id": "twin", "from": "model"}, PUBLISH | {"id": "again", "to": "more"}]
    project.write(ROUND, PUBLISH, PASSES, *second, PASSES | {"id": "last"})
    assert len(project.run_here()) == 6


def test_a_gate_that_fails_when_forced_does_not_pass_from_the_store_afterwards(project):
    project.write(PASSES | {"command": "test ! -e closed"}, PUBLISH)
    project.run_here()
    (project.folder / "closed").touch()
    project.run_here("failed", force=["gate"])
    assert statuses(project.run_here("failed")) == {"gate": "failed", "publish": "skipped"}


def interfering(when, uses, change):
    """Make a change just before or just after the first run of a step."""
    run_step, waiting = projects._in_this_process, [change]

    def supervise(name, options, job, *rest):
        if name == uses and when == "before" and waiting:
            waiting.pop()(job)
        outcome = run_step(name, options, job, *rest)
        if name == uses and waiting:
            waiting.pop()(job)
        return outcome

    return mock.patch.object(projects, "_in_this_process", supervise)


def flip(job):
    with (job.given.path / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\x01\x02")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (flip, "this file changed during the run"),
        (lambda job: (job.given.path / "config.json").unlink(), "this file changed during the run"),
        (lambda job: (job.given.path / "vocab.txt").touch(), "this file appeared during the run"),
    ],
)
def test_no_verdict_is_kept_on_a_checkpoint_that_changed_under_its_gate(project, change, said):
    project.write(ROUND, PASSES, PUBLISH)
    with interfering("before", "run", change):
        assert cause(project.run_here("failed")["gate"]) == said
    assert set(statuses(project.run_here()).values()) == {"done"}


def test_a_gate_is_run_again_if_its_checkpoint_was_swapped_and_put_back(project, monkeypatch):
    def swap_and_restore(job):
        sound = shutil.copy2(job.given.path / "model.safetensors", project.folder / "sound")
        flip(job)
        shutil.copy2(sound, job.given.path / "model.safetensors")

    monkeypatch.setattr(attempt, "FIRST_PAUSE", 0)
    project.write(PASSES, PUBLISH)
    with interfering("after", "run", swap_and_restore):
        assert project.run_here()["gate"]["attempts"] == 2


def test_a_model_overwritten_between_its_gate_and_a_publish_from_it_is_stopped(project):
    overwrite = {"uses": "check-shards", "from": "quantize", "needs": "gate"}
    rounded = ROUND | {"from": "model"}
    project.write(PASSES, rounded, overwrite, PUBLISH | {"from": "model", "needs": "check-shards"})
    readme = project.folder / "base" / "README.md"
    readme.write_text("one")
    with interfering("after", "check-shards", lambda job: readme.write_text("two")):
        publish = project.run_here("failed")["publish"]
    assert cause(publish) == "the model changed after `gate` had seen it"


@pytest.mark.parametrize("spelling", ["exports", "./exports/", "link"])
def test_two_steps_with_one_destination_are_refused_by_plan(project, spelling):
    (project.folder / "link").symlink_to("exports")
    project.write(PUBLISH, ROUND, PUBLISH | {"id": "second", "to": spelling})
    with pytest.raises(
        RefusedError, match=r"spec.yaml:\d+: second: `publish` publishes to the same"
    ):
        quantship.plan(project.spec, store=project.store)


@pytest.mark.parametrize(
    "edit", [{"name": "renamed"}, {"model": "copy"}, {"target": {"serve": {"max_model_len": 64}}}]
)
def test_what_a_published_file_says_is_in_the_key(project, edit):
    shutil.copytree(project.folder / "base", project.folder / "copy")
    project.write(PUBLISH)
    project.run_here()
    project.write(PUBLISH, **edit)
    assert not quantship.plan(project.spec, store=project.store).steps["publish"].cached
    assert project.run_here()["publish"]["metrics"]["version"] == "v0002"
    assert quantship.plan(project.spec, store=project.store).steps["publish"].cached
