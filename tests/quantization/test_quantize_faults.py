"""What makes other quantizers crash, or quietly write a bad model."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quantship.errors import FailedError, RefusedError
from quantship.model.hardware import Cpu
from quantship.quantization import block

from support import models
from support.steps import check_step, run_step


@pytest.fixture
def rows(tmp_path):
    tokens = [{"input_ids": row.tolist()} for row in models.token_rows(16, 32)]
    return str(models.write_rows(tmp_path / "rows.jsonl", tokens))


def layers(model):
    return model.model.layers


def large_queries_and_keys(model):
    for name in ("q_proj", "k_proj"):
        getattr(layers(model)[0].self_attn, name).bias.data[:4] = 300


def large_mlp_output(model):
    layers(model)[0].mlp.up_proj.weight.data *= 300
    layers(model)[0].mlp.down_proj.weight.data *= 300


@pytest.mark.parametrize(
    ("change", "dtype"),
    [(large_queries_and_keys, "bfloat16"), (large_mlp_output, "bfloat16"), (layers, "float16")],
)
def test_a_model_that_overflows_float16_calibrates_and_is_served_in_bfloat16(
    tmp_path, rows, change, dtype
):
    change(model := models.make_model("qwen2"))
    ran = run_step(
        "quantize", models.save_model(model, tmp_path / "base"), tmp_path, calibration=rows
    )
    assert json.loads((ran.path / "config.json").read_text())["dtype"] == dtype
    assert ("unsafe in float16" in ran.notes) == (dtype == "bfloat16")
    assert max(ran.metrics["layer_errors"].values()) < 1
    scales = [
        t for name, t in load_file(ran.path / "model.safetensors").items() if "scales" in name
    ]
    unmoved = [torch.equal(stored.bfloat16().half(), stored) for stored in scales]
    assert unmoved == [dtype == "bfloat16"] * 14, "the server's cast must not move a scale"


def test_blocks_that_overflow_while_they_run_in_float16_are_run_again(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(Cpu, "compute_dtype", lambda _, served: served)  # as on a GPU
    model = models.make_model()
    layers(model)[1].mlp.gate_proj.weight.data *= 400
    layers(model)[1].mlp.up_proj.weight.data *= 400
    base = models.save_model(model, tmp_path / "base")
    ran = run_step("quantize", base, tmp_path, calibration=rows)
    assert (ran.metrics["dtype"], ran.metrics["compute_dtype"]) == ("bfloat16", "bfloat16")
    assert "activations reach inf" in ran.notes


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_zero_padding_gives_no_nan_and_stays_zero(tmp_path, rows, method, effort):
    model = models.make_model()
    for layer in layers(model):
        layer.input_layernorm.weight.data[5] = 0
        layer.mlp.gate_proj.weight.data[128:] = layer.mlp.up_proj.weight.data[128:] = 0
        layer.mlp.down_proj.weight.data[:, 128:] = 0
    base = models.save_model(model, tmp_path / "base")
    ran = run_step("quantize", base, tmp_path, method=method, effort=effort, calibration=rows)
    assert run_step("evaluate", ran, tmp_path, data=rows).metrics["kl"] < 0.05
    dense = load_file(run_step("dequantize", ran, tmp_path).path / "model.safetensors")
    assert not dense["model.layers.1.mlp.up_proj.weight"][128:].any()
    assert not dense["model.layers.1.mlp.down_proj.weight"][:, 128:].any()


def test_every_expert_is_calibrated_and_the_router_is_left_alone(tmp_path, rows):
    model = models.make_model("qwen3_moe", num_hidden_layers=1)
    model.model.embed_tokens.weight.data[:, 0] = 3  # a feature that every token has
    layers(model)[0].mlp.gate.weight.data[3] = -5 * torch.eye(128)[0]
    base, unused = models.save_model(model, tmp_path / "base"), "model.layers.0.mlp.experts.3"
    ran = run_step("quantize", base, tmp_path, calibration=rows)
    assert "never picked" in ran.metrics["recoveries"][unused]
    assert 0 < ran.metrics["layer_errors"][f"{unused}.up_proj"] < 0.05  # rounding gives 0.1
    before, after = (load_file(folder / "model.safetensors") for folder in (base, ran.path))
    assert torch.equal(*(tensors["model.layers.0.mlp.gate.weight"] for tensors in (before, after)))
    assert sum(name.endswith("qweight") for name in after) == 4 + 4 * 3


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_skip(inputs, tmp_path, rows, method):
    skip = ["layers.0.self_attn", "down_proj", "lm_head"]
    ran = run_step(
        "quantize", inputs / "base", tmp_path, method=method, calibration=rows, skip=skip
    )
    assert ran.metrics["layers"] == 14 - 4 - 2
    assert run_step("evaluate", ran, tmp_path, data=rows).metrics["kl"] < 0.02


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": "down_prj"}, "matches no module\n  Did you mean `down_proj`"),
        ({"skip": "q_proj"}, "Add k_proj, v_proj to `skip`"),
        ({"skip": "layers"}, "leaves nothing"),
        ({"format": "awq", "bits": 8}, "cannot hold 8 bits"),
        ({"method": "rtn", "workers": 2}, "Leave `workers` out"),
        ({"symmetric": False}, "only if it is symmetric"),
        ({"engine": "auto-gptq", "device": "cpu"}, "needs a CUDA device"),
        ({"engine": "autoawq", "method": "gptq"}, "needs `method: awq`"),
    ],
)
def test_options_that_cannot_work_are_refused_in_plan(inputs, rows, options, cause):
    with pytest.raises(RefusedError, match=cause):
        check_step("quantize", inputs / "base", calibration=rows, **options)


def test_out_of_memory_goes_on_with_smaller_batches(inputs, tmp_path, rows, monkeypatch):
    whole = run_step("quantize", inputs / "base", tmp_path, calibration=rows)
    solve = block.BlockSolver.solve

    def within(limit):
        def solve_within(self):
            if self.index == 1 and max(batch.ids.numel() for batch in self.batches) > limit:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return solve(self)

        monkeypatch.setattr(block.BlockSolver, "solve", solve_within)
        return run_step("quantize", inputs / "base", tmp_path, calibration=rows)

    cut = within(128)
    assert "batches were cut to 1/8" in cut.metrics["recoveries"]["batches"]
    assert cut.metrics["layer_errors"] == pytest.approx(whole.metrics["layer_errors"], rel=0.1)
    with pytest.raises(torch.OutOfMemoryError):
        within(1)


def test_rounding_a_small_update_back_onto_its_grid_fails_the_gate(inputs, tmp_path, rows):
    rounding = {"method": "rtn", "format": "awq", "group_size": 32}
    base = run_step("quantize", inputs / "base", tmp_path, **rounding).path
    dense = run_step("dequantize", base, tmp_path).path
    models.random_adapter(models.load_model(dense), size=0.003).save_pretrained(
        tmp_path / "adapter"
    )
    merged = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter")

    def evaluate(checkpoint):
        return run_step("evaluate", checkpoint, tmp_path, data=rows).metrics["retention"]

    assert evaluate(merged) == pytest.approx(1, abs=0.05)
    with pytest.raises(FailedError, match="below `min_retention") as raised:
        evaluate(run_step("quantize", merged, tmp_path, **rounding))
    assert len(raised.value.problems) == 1, "KL and perplexity cannot see it"
    assert raised.value.metrics["retention"] < 0.3


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
def test_retention_is_the_share_of_the_adapter_that_is_there(inputs, tmp_path, rows, share):
    live = models.random_adapter(models.load_model(inputs / "base"), size=0.005)
    live.save_pretrained(tmp_path / "adapter")
    whole, part = (
        run_step(
            "merge", inputs / "base", tmp_path, adapter={"path": tmp_path / "adapter", "weight": w}
        )
        for w in (1, share)
    )
    (part.path / "model.safetensors").replace(whole.path / "model.safetensors")
    ran = run_step("evaluate", whole, tmp_path, data=rows, require={"min_retention": None})
    assert ran.metrics["retention"] == pytest.approx(share, abs=0.05)


def test_a_retention_limit_with_no_adapter_is_refused(inputs, rows):
    with pytest.raises(RefusedError, match="no `merge` comes before"):
        check_step("evaluate", inputs / "base", data=rows, require={"min_retention": 0.9})
