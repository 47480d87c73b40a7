"""Several workers in one step, as real processes joined by gloo."""

import json
import os
import signal

import pytest
import torch

from quantship.errors import FailedError
from quantship.quantization import job

from support import models
from support.project import descendants, survivors, wait_for
from support.steps import run_step


def test_by_default_each_gpu_that_the_step_holds_has_a_worker(monkeypatch):
    monkeypatch.setattr(job, "visible_gpus", lambda: ["a", "b", "c"])
    assert list(map(str, job._devices("auto", None))) == ["cuda:0", "cuda:1", "cuda:2"]
    assert list(map(str, job._devices("cuda", 2))) == ["cuda:0", "cuda:1"]
    assert list(map(str, job._devices("cpu", None))) == ["cpu"]


@pytest.mark.parametrize(
    ("family", "method", "workers"),
    [("llama", "gptq", 2), pytest.param("qwen3_moe", "awq", 3, marks=pytest.mark.slow)],
)
def test_workers_come_within_2_percent_of_one_workers_kl(tmp_path, family, method, workers):
    # Each worker's row has tokens of its own, so a Hessian that lacked one would show.
    base, kls = models.save_model(models.make_model(family), tmp_path / "base"), {}
    rows = models.token_rows(workers, 1024, vocabulary=30) + 30 * torch.arange(workers)[:, None]
    options = {"method": method, "calibration": str(models.write_ids(tmp_path / "rows", rows))}
    heldout = models.write_ids(tmp_path / "heldout", rows.view(-1, 64).flip(1))
    for count in (1, workers):
        ran = run_step("quantize", base, tmp_path, workers=count, **options)
        scored = run_step("evaluate", ran, tmp_path, data=heldout, require={"min_top1": None})
        kls[ran.metrics["workers"]] = scored.metrics["kl"]
    assert kls[workers] == pytest.approx(kls[1], rel=0.02)


@pytest.mark.slow
def test_a_dead_worker_is_survived_by_resuming_and_the_bytes_repeat(project):
    models.save_model(models.make_model(num_hidden_layers=16), project.folder / "base")
    project.write(
        {"uses": "quantize", "calibration": "calibration.jsonl", "workers": 2, "retries": 1}
    )
    with project.started("--direct") as run:
        wait_for(lambda: list(project.store.glob("journals/*/blocks/journal.json")))
        workers = descendants(run, "spawn_main")
        os.kill(workers[1].pid, signal.SIGKILL)
        output, errors = run.communicate()
    assert run.returncode == 0, errors
    assert "of 2 died (Killed)" in errors
    assert (len(workers), survivors(workers)) == (2, [])
    resumed = json.loads(output)["steps"]["quantize"]
    assert (resumed["attempts"], resumed["metrics"]["workers"]) == (2, 2)
    assert 1 <= resumed["metrics"]["blocks_resumed"] < 16
    first = project.weights(resumed)
    assert project.weights(project.run("--force", "quantize")["quantize"]) == first


@pytest.mark.slow
def test_a_fault_on_one_workers_row_is_named(tmp_path):
    rows = models.token_rows(2, vocabulary=100)
    rows[1, 5] = 200
    base = models.save_model(models.blown_up_by(200), tmp_path / "base", torch.bfloat16)
    calibration = str(models.write_ids(tmp_path / "rows", rows))
    with pytest.raises(FailedError, match=r"layers\.0\.self_attn\.q_proj: .* row at .*rows:2"):
        run_step("quantize", base, tmp_path, calibration=calibration, workers=3)  # one has no row


@pytest.mark.slow
def test_workers_share_max_and_agree_on_bfloat16(tmp_path):
    model = models.make_model("qwen3_moe")
    model.model.layers[1].self_attn.q_norm.weight.data *= 1e4
    base, rows = models.save_model(model, tmp_path / "base"), models.token_rows(16, 32)
    options = {"effort": "max", "calibration": str(models.write_ids(tmp_path / "rows", rows))}
    metrics = run_step("quantize", base, tmp_path, workers=2, **options).metrics
    assert (metrics["dtype"], metrics["rows_model_written"]) == ("bfloat16", 56)
    assert 0 < metrics["mean_layer_error"] < 0.3
