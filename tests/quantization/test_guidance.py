from types import SimpleNamespace

import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import silent
from quantship.quantization import guidance
from quantship.quantization.solver import Solver
from quantship.quantization.workers import Team

from support import models, vision
from support.steps import run_step


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "mixtral"])
def test_max_beats_best(tmp_path, family):
    model = models.make_model(family)
    model.lm_head.weight.data[:, 24:] = 0  # as in a trained model, some directions matter more
    base = models.save_model(model, tmp_path / "base")
    calibration = str(models.write_ids(tmp_path / "rows", models.token_rows(64, 48)))
    heldout = models.write_ids(tmp_path / "heldout", models.token_rows(32, 32, seed=1))
    runs = [
        run_step("quantize", base, tmp_path, effort=e, calibration=calibration)
        for e in ("max", "best")
    ]
    ours, theirs = (
        run_step("evaluate", ran, tmp_path, data=heldout, require={"min_top1": None}).metrics["kl"]
        for ran in runs
    )
    assert ours < theirs
    facts = [
        runs[0].metrics[name] for name in ("effort_kept", "rows_held_back", "rows_model_written")
    ]
    assert facts == ["max", 8, 224]


def test_when_it_does_not_beat_best_on_the_held_back_rows_it_gives_bests_bytes(
    inputs, tmp_path, monkeypatch
):
    solve = Solver.solve

    def worse(self, weight, seen, layers, fisher, parts):
        return solve(self, weight if fisher is None else weight * 0.7, seen, layers, fisher, parts)

    monkeypatch.setattr(Solver, "solve", worse)
    options = {"calibration": str(inputs / "calibration.jsonl")}
    ran = run_step("quantize", inputs / "base", tmp_path, effort="max", **options)
    assert ran.metrics["effort_kept"] == "best"
    assert "did not beat `best` on the 4 rows held back" in ran.notes
    assert ran.weights == run_step("quantize", inputs / "base", tmp_path, **options).weights


def test_one_row_is_too_few_to_hold_any_back(inputs, tmp_path):
    rows = str(models.write_ids(tmp_path / "rows", models.token_rows(1)))
    ran = run_step("quantize", inputs / "base", tmp_path, effort="max", calibration=rows)
    assert "had no row to hold back" in ran.notes


def test_rows_with_images_guide_it_too(tmp_path):
    base, rows = vision.qwen_vl("qwen2_vl", tmp_path / "base"), vision.image_rows(tmp_path / "data")
    ran = run_step("quantize", base, tmp_path, method="awq", effort="max", calibration=str(rows))
    assert ran.metrics["rows_model_written"] == 4  # from the one row of text
    assert 0 < ran.metrics["held_back_kl"]["max"] < 0.2


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_written_rows_continue_the_users_as_the_model_would(tmp_path, monkeypatch, family):
    model = models.make_model(family, sliding_window=8)
    base = Checkpoint(models.save_model(model, tmp_path, torch.float32))
    streamed = StreamedModel(base.dense(), Workspace(torch.device("cpu"), tmp_path))
    rows, seen = [TokenRow(tuple(ids), "") for ids in models.token_rows(2, 20).tolist()], []
    draw = guidance._draw
    monkeypatch.setattr(guidance, "_draw", lambda x, dice: seen.append(x) or draw(x, dice))
    calibrator = SimpleNamespace(model=streamed, solver=SimpleNamespace(team=Team()))
    headed = []
    with streamed.whole() as (whole, _):
        whole.lm_head.register_forward_pre_hook(lambda _, args: headed.append(args[0]))
        written = guidance.write_rows(calibrator, whole, rows, silent)

    # On a strided input, a bfloat16 head is copied for each row: 12 GiB for a 360M model.
    assert [(x.shape[1], x.is_contiguous()) for x in headed] == [(1, True)] * 10
    assert [(len(row.ids), row.weight) for row in written] == [(20, 0.25)] * 8
    assert [row.ids[:10] for row in written[:2]] == [row.ids[:10] for row in rows]
    expected = models.logits(model, torch.tensor([row.ids for row in written]))[:, 9:-1]
    torch.testing.assert_close(torch.stack(seen, 1), expected, atol=1e-4, rtol=1e-4)


def test_tokens_are_drawn_by_their_probabilities():
    chances = torch.tensor([0.1, 0.0, 0.6, 0.3])
    drawn = guidance._draw(chances.log().expand(20000, 4), torch.Generator().manual_seed(0))
    assert (drawn.flatten().bincount() / 20000).tolist() == pytest.approx(
        chances.tolist(), abs=0.01
    )


def test_a_model_that_does_not_fit_whole_is_refused(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(guidance, "available_memory", lambda: 1000)
    rows = str(inputs / "calibration.jsonl")
    with pytest.raises(RefusedError, match=r"holds the whole model.*\n.*`effort: best`"):
        run_step("quantize", inputs / "base", tmp_path, effort="max", calibration=rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gradient_keeps_its_direction_at_the_root_of_its_length(dtype):
    gradients = torch.tensor([[0, 4096], [0, 0], [-0.25, 0]], dtype=dtype)  # padding's is zero
    assert guidance._tempered(gradients).tolist() == [[0, 64], [0, 0], [-0.5, 0]]
