import json
import os
import shutil
import signal
import time

import pytest
import torch

from quantship.model import hardware, workspace
from quantship.quantization import block, journal
from quantship.quantization.workers import Team

from support import architectures, models
from support.project import descendants, wait_for
from support.steps import run_step


@pytest.fixture
def quantize(tmp_path, monkeypatch):
    """Runs with one journal. With `until`, the run is interrupted when it comes to that block."""
    model = models.make_model(num_hidden_layers=3)
    base = models.save_model(model, tmp_path / "base", torch.bfloat16)
    ragged = [{"input_ids": r[: 12 + n]} for n, r in enumerate(models.token_rows(20, 32).tolist())]
    rows, solve = models.write_rows(tmp_path / "rows", ragged), block.BlockSolver.solve
    monkeypatch.setattr(journal, "TIME_SHARE", 1e6)
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: False)

    def run(until=None, meddle=lambda index: None, **options):
        def solve_or_stop(self):
            meddle(self.index)
            if self.index == until:
                raise KeyboardInterrupt
            return solve(self)

        monkeypatch.setattr(block.BlockSolver, "solve", solve_or_stop)
        options = {"calibration": str(rows), "journal": tmp_path / "journal"} | options
        if until is None:
            return run_step("quantize", base, tmp_path, **options)
        with pytest.raises(KeyboardInterrupt):
            run_step("quantize", base, tmp_path, **options)
        return tmp_path / "journal" / "blocks"

    return run


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def from_a_later_release(folder):
    fields = json.loads((folder / "journal.json").read_text()) | {"format": 3}
    del fields["checksum"]
    (folder / "journal.json").write_text(
        json.dumps(fields | {"checksum": journal._checksum(fields)})
    )


@pytest.mark.parametrize(
    ("harm", "note"),
    [
        (lambda folder: None, ""),
        (lambda folder: flip_a_bit(folder / "block-1"), "its block-1 is damaged"),
        (lambda folder: os.truncate(folder / "block-1", 100), "its block-1 is damaged"),
        (lambda folder: (folder / "block-0").unlink(), "its block-0 is damaged"),
        (lambda folder: flip_a_bit(next(folder.glob("after-2/1-*"))), "its after-2/1-"),
        (lambda folder: (folder / "journal.json").write_text('{"blo'), "journal.json is damaged"),
        (lambda folder: models.edit_json(folder / "journal.json", blocks=1), "json is damaged"),
        (from_a_later_release, "another release"),
    ],
)
def test_a_whole_journal_is_resumed_and_a_damaged_one_is_dropped_with_a_note(quantize, harm, note):
    harm(quantize(until=2))
    ran = quantize()
    assert ran.metrics["blocks_resumed"] == (0 if note else 2)
    assert (note in ran.notes, "journal was dropped" in ran.notes) == (True, bool(note))
    assert ran.weights == quantize(journal=None).weights


@pytest.mark.parametrize("change", ["option", "rows", "weights"])
def test_a_journal_of_other_input_is_dropped_with_a_note(quantize, tmp_path, change):
    quantize(until=2)
    if change == "rows":
        models.write_rows(
            tmp_path / "rows", [{"input_ids": r} for r in models.token_rows().tolist()]
        )
    if change == "weights":
        flip_a_bit(tmp_path / "base" / "model.safetensors")
    ran = quantize(**{"group_size": 32} if change == "option" else {})
    assert ran.metrics["blocks_resumed"] == 0
    assert "it is of another model, other rows or other options" in ran.notes


def test_blocks_solved_while_the_input_was_overwritten_are_not_resumed(quantize, tmp_path):
    file, whole = tmp_path / "base" / "model.safetensors", quantize(journal=None)
    other = models.make_model(num_hidden_layers=3, seed=1)
    other = models.save_model(other, tmp_path / "other", torch.bfloat16) / file.name
    original, overwritten = file.read_bytes(), other.read_bytes()
    with file.open("r+b", buffering=0) as stream:  # in place, for the writer may be reading it
        quantize(until=2, meddle=lambda index: index == 1 and stream.write(overwritten))
    file.write_bytes(original)
    resumed = quantize()
    assert (resumed.metrics["blocks_resumed"], resumed.weights) == (1, whole.weights)


def test_a_run_that_had_turned_to_bfloat16_resumes_in_it(quantize, tmp_path):
    model = models.make_model(num_hidden_layers=3)
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    models.save_model(model, tmp_path / "base", torch.float16)
    quantize(until=2)
    ran = quantize()
    assert (ran.metrics["blocks_resumed"], ran.metrics["dtype"]) == (2, "bfloat16")
    assert "unsafe in float16" in ran.notes
    assert ran.weights == quantize(journal=None).weights


def test_a_run_resumes_where_numbers_and_batches_are_of_another_size(quantize, monkeypatch):
    whole = quantize(journal=None)
    quantize(until=2)
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(workspace, "CPU_BATCH_TOKENS", 100)
    moved = quantize()
    assert (moved.metrics["blocks_resumed"], moved.metrics["compute_dtype"]) == (2, "bfloat16")
    assert moved.metrics["layer_errors"] == pytest.approx(whole.metrics["layer_errors"], rel=0.15)


@pytest.mark.parametrize(("block_seconds", "snapshots"), [(1, 0), (20, 6), (200, 32)])
def test_snapshots_are_as_frequent_as_5_percent_allows(
    tmp_path, monkeypatch, block_seconds, snapshots
):
    now, taken, cost = [0.0], [], 4.0
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    record = journal.Journal(journal.Journals(tmp_path, "input", "float16", Team(), 0), "blocks")

    def snapshot(blocks, *_):
        taken.append(blocks)
        now[0] += cost

    monkeypatch.setattr(record, "snapshot", snapshot)
    for blocks in range(1, 33):
        now[0] += block_seconds
        record.snapshot_if_due(blocks, [], [], size=10**9)
    assert len(taken) == snapshots
    assert len(taken) * cost < 0.05 * now[0]


def test_a_killed_run_resumes_to_the_same_bytes(project):
    models.save_model(models.make_model(num_hidden_layers=12), project.folder / "base")
    project.write({"uses": "quantize", "method": "awq", "calibration": "calibration.jsonl"})
    with project.started("--direct") as run:
        wait_for(lambda: list(project.store.glob("journals/*/blocks/journal.json")))
        for process in (*descendants(run, "quantship.runner.child"), run):
            os.kill(process.pid, signal.SIGKILL)
    resumed = project.run()["quantize"]
    first = project.weights(resumed)
    assert 1 <= resumed["metrics"]["blocks_resumed"] < 12
    assert not list(project.store.glob("journals/*"))
    again = project.run("--force", "quantize")["quantize"]
    assert again["metrics"]["blocks_resumed"] == 0
    assert project.weights(again) == first


def test_keys_and_values_that_later_blocks_borrow_are_journalled(quantize, tmp_path, monkeypatch):
    shutil.rmtree(tmp_path / "base")
    models.save_model(architectures.tiny_model("gemma4_text"), tmp_path / "base", torch.bfloat16)
    whole = quantize(journal=tmp_path / "another")
    quantize(until=3)
    resumed = quantize()
    assert (resumed.metrics["blocks_resumed"], resumed.weights) == (3, whole.weights)

    monkeypatch.setattr(workspace, "CPU_BATCH_TOKENS", 64)
    assert "in other batches" in quantize().notes
