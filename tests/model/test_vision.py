from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace

from support import models, vision
from support.steps import check_step, run_step


@pytest.fixture
def rows(tmp_path):
    return vision.image_rows(tmp_path / "data")


# Qwen3-VL adds features between its blocks, Gemma 3 lets an image see all of itself, and Gemma 4
# has embeddings for each block, and blocks that borrow keys and values.
@pytest.mark.parametrize(
    "model_type",
    [
        *vision.TOWERS,
        "qwen3_vl",
        "gemma3",
        "gemma4",
        *(pytest.param(t, marks=pytest.mark.slow) for t in ("qwen3_vl_moe", "qwen3_5", "mistral3")),
    ],
)
def test_replayed_blocks_give_what_the_whole_model_gives(tmp_path, rows, model_type):
    base = Checkpoint(vision.seeing_model(model_type, tmp_path / "base"))
    encoded = list(map(Encoder(base).encode, read_rows(rows)))[:4]
    encoded[-1] = replace(encoded[-1], ids=(*encoded[-1].ids, 5, 6))  # as `smoke` adds a reply
    streamed = StreamedModel(base.dense(), Workspace(torch.device("cpu"), tmp_path))
    whole = AutoModelForImageTextToText.from_pretrained(base.path, dtype=torch.float32)
    for row, found in zip(encoded, token_log_probabilities(streamed, encoded), strict=True):
        ids = torch.tensor([row.ids])
        inputs = row.image_inputs(ids) if row.image_inputs else {"input_ids": ids}
        scores = whole(**inputs).logits[0].log_softmax(-1)
        expected = {at: scores[at - 1, row.ids[at]].item() for at in found}
        assert found == pytest.approx(expected, abs=1e-4)
        assert (len(found) < len(row.ids) - 1) == bool(row.image_inputs), (
            "placeholders are not scored"
        )


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("model_type", [*vision.TOWERS, "minicpmv"])
def test_image_rows_calibrate_the_language_model_and_the_towers_are_untouched(
    tmp_path, rows, model_type, method, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    base, trust = tmp_path / "base", {"trust_remote_code": model_type == "minicpmv"}
    vision.minicpm_v(base) if model_type == "minicpmv" else vision.qwen_vl(model_type, base)
    ran = run_step("quantize", base, tmp_path, method=method, calibration=str(rows), **trust)
    assert (ran.metrics["calibration_rows_with_images"], ran.metrics["layers"]) == (6, 14)
    rounded = run_step("quantize", base, tmp_path, method="rtn")
    ours, plain = (
        run_step("evaluate", r, tmp_path, data=rows, require={"min_top1": None}, **trust)
        for r in (ran, rounded)
    )
    assert ours.metrics["kl"] < 0.5 * plain.metrics["kl"]

    before, after = (load_file(folder / "model.safetensors") for folder in (base, ran.path))
    towers = [name for name in before if name.startswith(("visual.", "vpm.", "resampler."))]
    assert towers
    assert all(torch.equal(before[name], after[name]) for name in towers)


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "model_type", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "mistral3"]
)
def test_images_calibrate_and_evaluate_this_years_models(tmp_path, rows, model_type):
    base = vision.seeing_model(model_type, tmp_path / "base")
    ran = run_step("quantize", base, tmp_path, calibration=str(rows))
    assert ran.metrics["calibration_rows_with_images"] == 6
    ours, plain = (
        run_step("evaluate", r, tmp_path, data=rows, require={"min_top1": None, "max_kl": None})
        for r in (ran, run_step("quantize", base, tmp_path, method="rtn"))
    )
    assert ours.metrics["kl"] < 0.5 * plain.metrics["kl"]


def test_minicpm_v_runs_its_own_code_only_for_images_and_only_when_trusted(inputs, tmp_path, rows):
    base = vision.minicpm_v(tmp_path / "base")
    (base / "remote_minicpmv.py").write_text("raise SystemExit('remote code ran')")
    ran = run_step("quantize", base, tmp_path, calibration=str(inputs / "calibration.jsonl"))
    assert run_step("evaluate", ran, tmp_path, data=inputs / "heldout.jsonl").metrics["kl"] < 0.05
    with pytest.raises(RefusedError, match="trust_remote_code: true"):
        check_step("quantize", base, calibration=str(rows))


def test_images_are_inputs_and_their_faults_name_the_row(inputs, tmp_path, rows):
    base, image = vision.qwen_vl("qwen2_vl", tmp_path / "base"), rows.parent / "images" / "0.png"
    assert image in check_step("quantize", base, calibration=str(rows)).inputs.values()
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: .* cannot see images"):
        check_step("quantize", inputs / "base", calibration=str(rows))
    Image.new("RGB", (560, 560)).save(image)
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: `max_length: 99` would cut an image"):
        run_step("quantize", base, tmp_path, calibration={"data": rows, "max_length": 99})
    image.write_text("not an image")
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: the image cannot be read"):
        run_step("quantize", base, tmp_path, calibration=str(rows))
    image.unlink()
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: there is no image"):
        check_step("quantize", base, calibration=str(rows))
    models.write_rows(rows, [{"messages": models.chat("<image><image>", "No"), "image": "1.png"}])
    with pytest.raises(RefusedError, match="do not match their places"):
        check_step("quantize", base, calibration=str(rows))
