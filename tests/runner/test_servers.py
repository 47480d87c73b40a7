"""When a server is shared between checks, and when it ends. test_examples.py shares real vLLM."""

import json
from contextlib import suppress

import psutil
import pytest

from quantship.planner.plan import make_plan

from support import idle_server
from support.gpus import Card, fake_cuda_build, fake_gpus
from support.project import MERGE, PUBLISH, ROUND, statuses, survivors, wait_for

SHOW = """printf '{"url": "%s", "gpus": "%s"}' "$OPENAI_BASE_URL" "$CUDA_VISIBLE_DEVICES" """
SMOKE = {"uses": "smoke"}
EVALUATE = {"uses": "evaluate", "data": "heldout.jsonl"}


def served(id, **options):
    return {"uses": "run", "id": id, "command": f"{SHOW} # {id}", "serve": True, **options}


@pytest.fixture
def starts(tmp_path):
    return tmp_path / "starts"


@pytest.fixture
def first(starts):
    return served("a", serve={"command": idle_server.command(starts)})


def running(starts):
    processes = []
    for pid in idle_server.started(starts):
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return survivors(processes)


@pytest.mark.parametrize(
    ("steps", "chains"),
    [
        ([served("a"), served("b"), served("c")], {"a b c"}),
        ([served("a"), {"uses": "check-shards"}, served("b"), EVALUATE], {"a check-shards b"}),
        ([served("a"), served("b", needs="a", **{"from": "model"})], {"a b"}),
        ([served("a"), served("b"), ROUND, served("c"), served("d")], {"a b", "c d"}),
        ([served("a"), EVALUATE, served("b")], set()),  # which needs the GPU
        ([served("a"), served("b", serve={"args": "--seed 1"}), served("c")], {"b c"}),
        ([served("a"), served("b", **{"from": "model"})], set()),
        ([SMOKE | {"id": "a", "args": "--seed 1"}, served("b"), SMOKE], {"a b"}),
        (
            [served("a"), MERGE | {"from": "model"}, served("b", needs="merge", **{"from": "a"})],
            set(),
        ),
    ],
)
def test_checks_in_a_row_on_one_checkpoint_form_a_chain(
    project, tmp_path, monkeypatch, steps, chains
):
    fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa")])
    fake_cuda_build(tmp_path, monkeypatch)
    planned = make_plan(project.write(*steps), project.store).steps.values()
    assert {" ".join(step.server_chain) for step in planned} - {""} == chains


@pytest.mark.slow
def test_a_chain_has_one_server_and_its_gpu_under_prefect(
    project, server, tmp_path, monkeypatch, starts, first
):
    fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa")])
    fake_cuda_build(tmp_path, monkeypatch)
    alone = first | {"id": "alone", "from": "model", "command": SHOW}
    gate = {"uses": "run", "id": "gate", "command": "sleep 2; false", "from": "model"}
    twin = {"uses": "align", "from": "b"}
    project.write(first, served("b"), alone, gate, twin, PUBLISH)
    done = project.cli("run", "--json", env=server.variables)
    steps = json.loads(done.stdout)["steps"]
    assert steps["a"]["metrics"]["url"] == steps["b"]["metrics"]["url"], done.stderr
    assert steps["a"]["metrics"]["gpus"] == steps["b"]["metrics"]["gpus"] != ""
    assert (steps["alone"]["status"], len(idle_server.started(starts))) == ("done", 2)
    assert not running(starts)
    assert "`gate` did not pass" in steps["publish"]["summary"]


def test_a_direct_run_finishes_a_chain_before_a_branch_that_needs_its_memory(
    project, monkeypatch, starts, first
):
    monkeypatch.setenv("QUANTSHIP_MEMORY", "1MB")
    project.write(first, ROUND | {"from": "model"}, served("b", **{"from": "a"}))
    assert set(statuses(project.run_here()).values()) == {"done"}
    assert (len(idle_server.started(starts)), running(starts)) == (1, [])


def test_a_failed_or_cached_check_ends_the_server_before_other_steps_go_on(project, starts, first):
    ended = f"! kill -0 $(tail -1 '{starts}') || grep -q zombie /proc/$(tail -1 '{starts}')/status"
    other = {"uses": "run", "id": "other", "command": ended, "from": "model"}
    project.write(first, served("b", command="false"), served("c"), other)
    assert list(statuses(project.run_here("failed")).values()) == [
        "done",
        "failed",
        "skipped",
        "done",
    ]
    project.write(first, served("b"), other)
    project.run_here()
    assert statuses(project.run_here(force=["a", "other"]))["b"] == "cached"
    assert len(idle_server.started(starts)) == 3
    project.run_here()
    assert len(idle_server.started(starts)) == 3, "nothing to run, so nothing to serve"


def test_a_server_that_died_between_checks_is_started_again(project, starts, first):
    project.write(first, {"uses": "run", "command": f"kill $(cat '{starts}')"}, served("b"))
    project.run_here()
    assert (len(idle_server.started(starts)), running(starts)) == (2, [])


def test_kill_9_of_the_run_ends_a_server_that_an_earlier_step_started(project, starts, first):
    project.write(first, served("b", command="touch waiting; sleep 600"))
    with project.started("--direct") as run:
        wait_for((project.folder / "waiting").exists)
        assert len(running(starts)) == len(idle_server.started(starts)) == 1
        run.kill()
    wait_for(lambda: not running(starts), seconds=20)
    project.write(PUBLISH)
    project.run_here()
    assert not list(project.store.glob("staging/*"))
