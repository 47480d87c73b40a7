"""Calibrating for rounded inputs and an FP8 cache: static scales, smoothing, and what is solved."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import preset
from quantship.errors import FailedError, RefusedError
from quantship.model import workspace
from quantship.model.batches import TokenRow
from quantship.model.rounding import round_inputs, with_rounding
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import silent
from quantship.quantization import block, calibration, journal, layers, observers, smoothing
from quantship.quantization.grid import Grid
from quantship.quantization.memory import footprint
from quantship.quantization.workers import Team

from support import architectures, models
from support.schemes import WHOLE_BLOCKS
from support.steps import check_step, run_step

ROWS = [row[: 20 + n] for n, row in enumerate(models.token_rows(12, 32))]  # so some are padded
OTHER_ROWS = list(models.token_rows(12, 32, seed=1))
FAST = {"effort": "fast"}
KV = {"kv_cache": "fp8"}


def with_outliers(model):
    """Some channels of every linear's input are large, as in a trained model."""
    for name, parameter in model.named_parameters():
        if "layernorm" in name or name.endswith(("v_proj.weight", "up_proj.weight")):
            parameter.data[3::37] *= 12
        elif name.endswith("gate_up_proj"):
            parameter.data[:, -3::] *= 12
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            parameter.data[:, 3::37] /= 12
    return model


@pytest.fixture
def quantize(tmp_path):
    def run(base, rows=ROWS, **options):
        data = str(models.write_ids(tmp_path / "rows", rows))
        return run_step("quantize", base, tmp_path, calibration=data, **options)

    return run


@pytest.fixture
def save(tmp_path):
    return partial(models.save_model, folder=tmp_path / "base")


def streamed(folder, rows):
    space = Workspace(torch.device("cpu"), folder.parent)
    model = StreamedModel(with_rounding(Checkpoint(folder)), space)
    return model, model.batches([TokenRow(tuple(row.tolist()), "") for row in rows])


def miss(ran, base, rows=OTHER_ROWS):
    """The squared error of the served model's last hidden states."""
    found, expected = (
        torch.cat([state() for state in model.final_states(batches, "", silent)])
        for model, batches in (streamed(folder, rows) for folder in (ran.path, base))
    )
    return ((found - expected).square().sum() / expected.square().sum()).item()


def assert_served_as_calibrated(quantize, monkeypatch, base, tolerance=2e-5, **options):
    """The written files must compute what the solver believed, folds and scales and all."""
    solve, believed = calibration.Calibrator._solve, {}

    def noting(self, index, replays, states, batches):
        before, solved = list(states[0]), solve(self, index, replays, states, batches)
        believed[index] = before, list(states[0]), replays, batches
        return solved

    monkeypatch.setattr(calibration.Calibrator, "_solve", noting)
    monkeypatch.setattr("quantship.model.hardware.cpu_has_bfloat16", lambda: False)
    ran = quantize(base, **options)
    served, _ = streamed(ran.path, ROWS)
    for index, (before, after, replays, batches) in believed.items():
        calls, own = served.calls(index, replays, before), served.block(index)
        for call, state, batch in zip(calls, after, batches, strict=True):
            found, expected = (batch.tokens(each.hidden()) for each in (call(own), state))
            # A value at a tie may round either way, which moves the rest of its row.
            errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.quantile(0.4) < tolerance
    return ran


MIX = [{"match": ["gate_proj", "up_proj"], "scheme": "NVFP4"}, {"match": "o_proj", "scheme": "FP8"}]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"scheme": "W8A8"}),
        ("llama", {"scheme": "W8A8", "overrides": MIX} | FAST | KV),
        ("llama", {"scheme": "MXFP4A16", "method": "awq"} | FAST),
        ("phi3", {"scheme": "NVFP4", "method": "awq"} | FAST | KV),
        ("qwen3_moe", {"scheme": "NVFP4"} | KV),
        ("mixtral", {"scheme": "FP8", "method": "rtn"}),
    ],
)
def test_the_export_is_served_as_it_was_calibrated(quantize, save, monkeypatch, family, options):
    base = save(with_outliers(models.make_model(family, num_hidden_layers=1)), dtype=torch.bfloat16)
    monkeypatch.setattr(calibration, "CPU_STACK_BYTES", 2**21)  # so experts go in several stacks
    assert_served_as_calibrated(quantize, monkeypatch, base, **options)


@pytest.mark.slow
@pytest.mark.sweep(5)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("method", "effort"), [("gptq", "fast"), ("gptq", "max"), ("awq", "fast"), ("awq", "best")]
)
@pytest.mark.parametrize(
    "scheme", ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "W4AFP8"]
)
def test_every_scheme_is_served_as_calibrated(
    quantize, save, monkeypatch, family, method, effort, scheme
):
    settings = WHOLE_BLOCKS | {"moe_intermediate_size": 256, "num_hidden_layers": 1}
    settings["hidden_size"] = 256 if scheme == "W4AFP8" else 128  # as its kernel needs
    base = save(with_outliers(models.make_model(family, **settings)), dtype=torch.bfloat16)
    # `max` walks more than once, and the last walk need not be the one that it keeps.
    check = partial(assert_served_as_calibrated, quantize, monkeypatch)
    ran = (quantize if effort == "max" else check)(
        base, scheme=scheme, method=method, effort=effort, **KV
    )
    assert miss(ran, base) < (0.4 if "4" in scheme else 0.06)  # a ruined model has more than 1


@pytest.mark.slow
@pytest.mark.sweep(3)
@pytest.mark.parametrize("model_type", architectures.LISTED)
def test_every_architecture_is_served_as_calibrated(quantize, save, monkeypatch, model_type):
    model = architectures.tiny_model(model_type)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):  # a folded one would be rounded to 16 bits
            parameter.data.zero_()
    base, options = save(model), {"scheme": "W8A8"} | KV
    if model_type in ("qwen3_next", "qwen3_5_moe"):  # norms of 1 + w hold no exact power of two
        options["tolerance"] = 2e-3
    ran = assert_served_as_calibrated(quantize, monkeypatch, base, **options)
    written = Checkpoint(ran.path)
    scales = [written.read(name).item() for name in sorted(written.info.cache_scales)]
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        assert set(scales) == {1}
    elif model_type == "deepseek_v3":
        assert scales[::2] == scales[1::2]


@pytest.mark.slow
def test_linears_that_share_an_input_and_are_not_fused_keep_their_own_schemes(
    quantize, save, monkeypatch
):
    base = save(architectures.tiny_model("deepseek_v3", q_lora_rank=None))
    overrides = [{"match": "kv_a_proj_with_mqa", "scheme": "FP8"}]
    ran = assert_served_as_calibrated(
        quantize, monkeypatch, base, scheme="W8A8", overrides=overrides
    )
    packed, name = Checkpoint(ran.path).info.packed, "model.layers.0.self_attn.{}"
    found = [packed[name.format(each)].scheme.preset for each in ("q_proj", "kv_a_proj_with_mqa")]
    assert found == ["W8A8", "FP8"]


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4"])
def test_static_scales_span_the_real_tokens_with_headroom(quantize, save, monkeypatch, scheme):
    model = with_outliers(models.make_model(num_hidden_layers=1))
    model.model.embed_tokens.weight.data[0] = torch.eye(128)[3]  # padding has the largest inputs
    for name in ("k_proj", "v_proj"):
        getattr(model.model.layers[0].self_attn, name).weight.data[:, 3] *= 12
    ran, peaks = quantize(save(model), scheme=scheme, **FAST, **KV), defaultdict(float)

    def noting(values, scheme, stored_scale, zero_point=0):
        key = (scheme.dynamic, stored_scale.item())
        peaks[key] = max(peaks[key], values.abs().max().item())
        return round_inputs(values, scheme, stored_scale, zero_point)

    monkeypatch.setattr("quantship.model.rounding.round_inputs", noting)
    served, _ = streamed(ran.path, ROWS)
    for row in ROWS:  # alone, so with no padding
        served.final_states(served.batches([TokenRow(tuple(row.tolist()), "")]), "", silent)
    stored = load_file(ran.path / "model.safetensors")
    scales = {n: t.item() for n, t in stored.items() if "input_" in n and n.endswith("scale")}
    scales |= {name: stored[name].item() for name in Checkpoint(ran.path).info.cache_scales}
    assert len(scales) == 9
    for name, scale in scales.items():
        reach = 448 * 6 / scale if "global" in name else 448 * scale
        headroom = reach / peaks["global" in name, scale]
        assert 1.48 < headroom < 3.01, name


@pytest.mark.parametrize("constant", [5.0, 5.3, 7.7])
def test_an_input_scale_puts_a_large_constant_channel_on_a_level(constant):
    torch.manual_seed(0)
    tokens, scheme = torch.randn(64, 32) / 10, preset("FP8", "bfloat16").inputs
    tokens[:, 3] = constant
    scale = observers.search_input_scale(torch.tensor(9.0), [tokens, tokens[:0]], scheme, Team())
    assert round_inputs(tokens, scheme, scale)[0, 3].item() == pytest.approx(constant, rel=0.01)
    assert 1.49 < 448 * scale / 9 < 3


def test_smoothing_keeps_the_small_channels_of_a_sink_that_has_huge_outputs():
    torch.manual_seed(0)
    grid = Grid(preset("W8A8", "bfloat16"), torch.bfloat16)
    tokens, sinks = torch.randn(1, 512, 960), torch.randn(1, 32, 960) / 4
    weight = torch.randn(1, 256, 960)
    sinks[..., 7], weight[0, 1, 7] = 90, 30

    def error(**given):
        scaling = smoothing.search_scaling(tokens, {grid: [weight]}, Team(), **given)
        return (round_inputs(sinks / scaling, grid.scheme.inputs) * scaling - sinks).norm()

    assert error(sinks=sinks) < 0.5 * error()


@pytest.mark.parametrize("size", [2e-4, 2e3])
def test_calibrated_scales_reach_what_a_scale_of_one_cannot(quantize, save, monkeypatch, size):
    model = models.make_model(num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data *= size
    attention.o_proj.weight.data /= size
    base = save(model, dtype=torch.bfloat16)
    only = [{"match": "o_proj", "scheme": "FP8"}]
    run = partial(quantize, base, scheme="FP8_DYNAMIC", overrides=only, method="rtn", **KV)
    calibrated = miss(run(), base)
    for name in ("input_scale", "cache_scale"):
        with monkeypatch.context() as patch:
            patch.setattr(observers, name, lambda peak, *_: torch.ones_like(peak))
            assert miss(run(), base) > 5 * calibrated


def test_an_expert_that_no_token_reached_has_the_scales_of_the_others(quantize, save):
    base = save(
        models.make_model("qwen3_moe", num_hidden_layers=1, num_local_experts=8, num_experts=8)
    )
    ran = quantize(base, [ROWS[0][:2]], scheme="FP8", method="rtn")
    assert "the router never picked it" in ran.notes
    stored, scales = load_file(ran.path / "model.safetensors"), defaultdict(list)
    for name in (name for name in stored if ".experts." in name and "input_scale" in name):
        scales["down" in name].append(stored[name].item())
    assert [(len(each), len(set(each))) for each in (scales[False], scales[True])] == [
        (16, 1),
        (8, 1),
    ]
    assert miss(ran, base) < 0.03


def test_rounding_to_nearest_observes_ranges_and_sums_no_hessian(quantize, save, monkeypatch):
    base = save(models.make_model("qwen3_moe", num_hidden_layers=1))
    for name in ("accumulate", "accumulate_experts"):
        monkeypatch.setattr(block, name, lambda *_, **__: pytest.fail("a Hessian was summed"))
    static = quantize(base, scheme="NVFP4", method="rtn", effort="max", **KV)
    data_free = run_step(
        "quantize", base, base.parent, scheme="NVFP4A16", method="rtn", effort="fast"
    )
    ours, theirs = (Checkpoint(ran.path).dense() for ran in (static, data_free))
    assert all(torch.equal(ours.load(name), theirs.load(name)) for name in theirs.info.tensors)
    assert Checkpoint(static.path).info.rescaled_by is None


@pytest.mark.parametrize("options", [{"scheme": "FP8"}, {"scheme": "W8A16"} | KV])
def test_observers_stop_at_what_is_not_finite(quantize, save, options):
    rows = models.token_rows(4, vocabulary=100)
    rows[2, 5] = 200
    with pytest.raises(FailedError, match=r"layers\.0\.self_attn.*: its .* overflow"):
        quantize(save(models.blown_up_by(200), dtype=torch.bfloat16), rows, method="rtn", **options)


@pytest.mark.parametrize(
    ("family", "scheme", "share", "outliers"),
    [
        ("llama", "W8A8", 0.5, "layernorm.weight"),
        ("llama", "W8A8", 0.5, "up_proj.weight"),
        ("llama", "NVFP4", 0.92, "layernorm.weight"),
        ("qwen3_moe", "W8A8", 0.5, "layernorm.weight"),
        ("qwen3_moe", "W8A8", 0.7, "gate_up_proj"),
    ],
)
def test_smoothing_lowers_the_error(quantize, save, monkeypatch, family, scheme, share, outliers):
    model = models.make_model(family, num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        if name.endswith(outliers):
            (parameter.data[:, -3:] if parameter.ndim == 3 else parameter.data[-3:]).mul_(20)
    base, options = save(model), {"scheme": scheme, "skip": ["self_attn"]} | FAST
    smoothed = miss(quantize(base, **options), base)
    monkeypatch.setattr(smoothing, "STRENGTHS", [(0, 0)])
    assert smoothed < share * miss(quantize(base, **options), base)


def test_the_strength_of_smoothing_follows_the_error():
    """Where weights are the coarser, large inputs must be moved onto them less far."""
    torch.manual_seed(0)
    sizes = torch.randn(256).exp()
    tokens, weight = torch.randn(1, 512, 256) * sizes, torch.randn(1, 128, 256)

    def strength(scheme):
        scaling = smoothing.search_scaling(tokens, {Grid(scheme, torch.float16): [weight]}, Team())
        return (scaling.log().std() / sizes.log().std()).item()

    balanced, coarse_inputs = preset("W8A8", "float16"), preset("MXFP4", "float16").inputs
    assert strength(balanced) == pytest.approx(0.5, abs=0.05)
    assert strength(replace(balanced, inputs=coarse_inputs)) > 0.6
    assert strength(replace(balanced, inputs=None, bits=3)) < 0.4


@pytest.mark.slow
def test_smoothing_is_recorded_and_the_originals_adapter_is_refused(quantize, save, tmp_path):
    model = models.make_model(num_hidden_layers=1)
    base = save(model)
    models.random_adapter(models.load_model(base)).save_pretrained(tmp_path / "adapter")
    smoothed, plain = (quantize(base, scheme=scheme, **FAST) for scheme in ("W8A8", "FP8_DYNAMIC"))
    assert Checkpoint(smoothed.path).info.rescaled_by == "smoothquant"
    with pytest.raises(RefusedError, match="SmoothQuant"):
        check_step("merge", smoothed.path, adapter=str(tmp_path / "adapter"))
    norm = "model.layers.0.input_layernorm.weight"
    assert Checkpoint(plain.path).info.rescaled_by is None
    assert torch.equal(Checkpoint(plain.path).read(norm), Checkpoint(base).read(norm))


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_solving_against_rounded_inputs_lowers_the_error(quantize, save, monkeypatch, effort):
    """Inputs that lie near a few directions leave room to filter their rounding noise out."""
    model = models.make_model(num_hidden_layers=1)
    model.model.embed_tokens.weight.data = (
        torch.randn(models.VOCABULARY, 8) @ torch.randn(8, 128) / 50
    )
    base = save(model)
    options = {"scheme": "NVFP4", "effort": effort, "skip": ["mlp", "o_proj"]}
    rows = models.token_rows(32, 64)
    aware = miss(quantize(base, rows, **options), base)
    monkeypatch.setattr(layers, "round_inputs", lambda values, *_: values)
    assert aware < 0.93 * miss(quantize(base, rows, **options), base)


@pytest.mark.parametrize(("effort", "streams"), [("fast", 1), ("best", 2)])
def test_held_inputs_stay_within_the_planned_memory(quantize, save, monkeypatch, effort, streams):
    base, counted, used = save(models.make_model(num_hidden_layers=1)), Workspace._counted, []

    def noting(self, activation, place, size):
        used.append(self._room[place] - size)
        return counted(self, activation, place, size)

    monkeypatch.setattr(Workspace, "_counted", noting)
    monkeypatch.setattr(workspace, "CPU_BATCH_TOKENS", 32)
    quantize(base, OTHER_ROWS, scheme="FP8", effort=effort)
    planned = footprint(Checkpoint(base).info, streams, 4).features_per_token + 2 * 32  # and RoPE's
    assert 0.75 < (max(used) - min(used)) / (4 * 12 * 32 * planned) < 1.05


@pytest.mark.slow
def test_a_run_resumes_with_its_scales_and_not_under_another_cache(quantize, save, monkeypatch):
    base, solve = save(with_outliers(models.make_model())), block.BlockSolver.solve
    run = partial(quantize, base, scheme="NVFP4", journal=base.with_name("journal"), **FAST)
    monkeypatch.setattr(journal, "TIME_SHARE", 1e6)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(block.BlockSolver, "solve", lambda self: 1 / 0 if self.index else solve(self))
        run(**KV)
    resumed = run(**KV)
    assert resumed.metrics["blocks_resumed"] == 1
    assert resumed.weights == run(journal=None, **KV).weights
    assert "journal was dropped" in run().notes


@pytest.mark.slow
def test_workers_share_ranges_and_smoothing(quantize, save):
    base = save(with_outliers(models.make_model("qwen3_moe", num_hidden_layers=1)))
    rows = models.token_rows(2, 256, vocabulary=100) + 100 * torch.arange(2)[:, None]
    mix = [{"match": "self_attn", "scheme": "FP8"}]
    one, three = (  # one of which has no row
        quantize(base, rows, scheme="NVFP4", overrides=mix, workers=n, **KV) for n in (1, 3)
    )
    ours, theirs = (load_file(ran.path / "model.safetensors") for ran in (one, three))
    names = (f"model.layers.0.self_attn.{n}_scale" for n in ("q_proj.input", "k", "v"))
    inputs, keys, values = (float(ours[name] / theirs[name]) for name in names)
    assert keys == values == 1
    assert 0.5 < inputs < 2, "each searches a sample of its own, over one doubling"
    assert miss(three, base) == pytest.approx(miss(one, base), rel=0.15)
