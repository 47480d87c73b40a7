import pytest
import torch
from safetensors.torch import load_file

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows, sample_rows
from quantship.data.tokens import Encoder
from quantship.errors import FailedError, RefusedError
from quantship.model import hardware, workspace
from quantship.model.batches import TokenRow
from quantship.model.catalog import structure_of
from quantship.model.experts import Experts
from quantship.model.streamed import StreamedModel
from quantship.progress import silent
from quantship.quantization import calibration
from quantship.quantization.export import PackedBlock, export
from quantship.quantization.solver import Solver
from quantship.quantization.stream import Stream
from quantship.steps import quantize

from support import models
from support.steps import check_step, run_step

NO_LIMITS = dict.fromkeys(["max_kl", "min_top1", "max_perplexity_ratio", "min_retention"])


@pytest.mark.parametrize("family", models.TEXT_FAMILIES)
def test_best_beats_fast_beats_rounding(tmp_path, family):
    base = models.save_model(models.make_model(family), tmp_path / "base")
    calibration = models.write_ids(
        tmp_path / "calibration", models.token_rows(48, 32, vocabulary=40)
    )
    heldout = models.write_ids(
        tmp_path / "heldout", models.token_rows(16, 32, seed=1, vocabulary=40)
    )

    def kl(**options):
        quantized = run_step("quantize", base, tmp_path, **options)
        return run_step("evaluate", quantized, tmp_path, data=heldout).metrics["kl"]

    best, fast = (kl(effort=effort, calibration=str(calibration)) for effort in ("best", "fast"))
    assert best < fast < 0.7 * kl(method="rtn")


@pytest.mark.parametrize("family", models.TEXT_FAMILIES)
def test_awq_scaling_changes_nothing_but_the_rounding(tmp_path, family):
    """At 8 bits, a scale folded into the wrong place would dwarf the rounding error."""
    model = models.make_model(family, attention_bias=family == "llama", mlp_bias=family == "llama")
    for name, parameter in model.named_parameters():  # give AWQ some outlier channels to find
        if "layernorm" in name or name.endswith(
            ("v_proj.weight", "up_proj.weight", "qkv_proj.weight")
        ):
            parameter.data[3::17] *= 5
    base = models.save_model(model, tmp_path / "base")
    rows = models.write_ids(tmp_path / "rows", models.token_rows(32, 32))

    def kl(**options):
        ran = run_step("quantize", base, tmp_path, format="compressed-tensors", **options)
        return run_step("evaluate", ran, tmp_path, data=rows, require=NO_LIMITS).metrics["kl"]

    awq = {"method": "awq", "calibration": str(rows)}
    rounded, fast, best = kl(method="rtn"), kl(**awq, effort="fast"), kl(**awq)
    assert best < fast < rounded
    assert kl(**awq, effort="fast", bits=8) < rounded / 20


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_stages_see_the_true_inputs_and_no_linear_runs_twice(tmp_path, family):
    base = Checkpoint(models.save_model(models.make_model(family), tmp_path))
    space = workspace.Workspace(torch.device("cpu"), tmp_path)
    model = StreamedModel(base.dense(), space)
    rows = [TokenRow(tuple(ids), "") for ids in models.token_rows().tolist()]
    replays, states = model.embed(model.batches(rows))
    block, seen = model.block(0), {}
    for name, module in block.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(
                lambda _, x, y, n=name: seen.setdefault(n, []).append(x[0])
            )
    expected = model.calls(0, replays, states)[0](block)

    stream = Stream(block, model.calls(0, replays, states), space)
    for stage in model.structure.blocks[0].stages:
        (captured,) = stream.capture(stage)
        assert torch.equal(captured.inputs, seen[stage.paths[0]][0])
        stream.finish(stage)
    assert torch.equal(stream.advance()[0].hidden(), expected.hidden())
    assert {len(inputs) for inputs in seen.values()} == {2}  # once whole, and once in stages


def test_the_file_follows_the_gptq_layout(inputs, tmp_path):
    ran = run_step("quantize", inputs / "base", tmp_path, method="rtn", group_size=64)
    stored, name = load_file(ran.path / "model.safetensors"), "model.layers.0.mlp.down_proj"
    shifts = torch.arange(0, 32, 4)
    codes = (stored[f"{name}.qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros = (stored[f"{name}.qzeros"][..., None] >> shifts & 15).flatten(1) + 1
    groups, scales = stored[f"{name}.g_idx"].long(), stored[f"{name}.scales"].float()
    original = load_file(inputs / "base" / "model.safetensors")[f"{name}.weight"].T
    assert groups.tolist() == [column // 64 for column in range(256)]
    assert (
        ((codes - zeros[groups]) * scales[groups] - original).abs().le(0.51 * scales[groups]).all()
    )
    assert stored["lm_head.weight"].dtype == torch.float16


def test_chats_are_calibrated_through_the_template(inputs):
    base = Checkpoint(inputs / "base")
    first = Encoder(base).encode(next(read_rows(inputs / "calibration.jsonl")))
    assert models.make_tokenizer().decode(first.ids) == (
        "<|start|>user\nIs the kite red?<|end|>\n<|start|>assistant\nYes, the kite is red.<|end|>\n"
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_long_rows_are_cut_and_padding_is_never_counted(tmp_path, monkeypatch, family):
    base, counted = models.save_model(models.make_model(family), tmp_path / "base"), []
    solve = Solver.solve

    def noting(self, weight, seen, *rest):
        counted.append((seen.tokens.sum().item(), seen.hessian.clone()))
        return solve(self, weight, seen, *rest)

    monkeypatch.setattr(Solver, "solve", noting)
    rows = [models.token_rows(1, length, seed=length)[0] for length in (7, 90, 40, 33)]
    calibration = {"data": models.write_ids(tmp_path / "rows", rows), "max_length": 64}
    padded = run_step("quantize", base, tmp_path, calibration=calibration)
    assert padded.metrics["calibration_tokens"] == 7 + 64 + 40 + 33
    assert padded.metrics["calibration_rows_truncated"] == 1

    monkeypatch.setattr(workspace, "CPU_BATCH_TOKENS", 1)  # each row alone, so no padding
    run_step("quantize", base, tmp_path, calibration=calibration)
    picks = 2 if family == "qwen3_moe" else 1
    assert [tokens for tokens, _ in counted] == [144, 144, 144 * picks, 144 * picks] * 4
    (_, with_padding), (_, without) = counted[0], counted[8]
    assert (with_padding - without).norm() < 0.01 * without.norm()


def test_the_result_is_the_same_when_activations_spill(inputs, tmp_path, monkeypatch):
    options = {"calibration": str(inputs / "calibration.jsonl")}
    in_memory = run_step("quantize", inputs / "base", tmp_path, **options)
    monkeypatch.setattr(workspace, "available_memory", lambda: 0)
    on_disk = run_step("quantize", inputs / "base", tmp_path, **options)
    assert [ran.metrics["spilled_to_disk"] for ran in (in_memory, on_disk)] == [False, True]
    assert on_disk.weights == in_memory.weights


@pytest.mark.parametrize(("family", "method"), [("llama", "awq"), ("qwen3_moe", "gptq")])
def test_bfloat16_is_used_where_the_cpu_has_it_and_is_as_accurate(
    tmp_path, monkeypatch, family, method
):
    base = models.save_model(models.make_model(family), tmp_path / "base", torch.bfloat16)
    rows, kls = models.write_ids(tmp_path / "rows", models.token_rows(48, 32, vocabulary=40)), {}
    for has_it in (False, True):
        monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda has_it=has_it: has_it)
        ran = run_step("quantize", base, tmp_path, method=method, calibration=str(rows))
        kls[ran.metrics["compute_dtype"]] = run_step("evaluate", ran, tmp_path, data=rows).metrics[
            "kl"
        ]
    assert kls["bfloat16"] < 1.4 * kls["float32"]


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_experts_come_out_the_same_in_one_stack_or_one_by_one(tmp_path, monkeypatch, method):
    base = models.save_model(models.make_model("mixtral", num_hidden_layers=1), tmp_path / "base")
    options = {
        "method": method,
        "calibration": str(models.write_ids(tmp_path / "rows", models.token_rows(32))),
    }
    together = run_step("quantize", base, tmp_path, **options).metrics["layer_errors"]
    monkeypatch.setattr(calibration, "CPU_STACK_BYTES", 1)
    apart = run_step("quantize", base, tmp_path, **options).metrics["layer_errors"]
    assert apart == pytest.approx(together, rel=0.1)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_indexed_experts_compute_what_transformers_computes(tmp_path, family):
    model, inputs = models.make_model(family), torch.randn(50, 128)
    base = Checkpoint(models.save_model(model, tmp_path, torch.float32))
    module, mixture = model.model.layers[0].mlp, next(structure_of(base.info).mixtures)
    ours = Experts(module.experts, mixture)
    with torch.no_grad():
        _, shares, picks = module.gate(inputs)
        routes = ours.route(ours.routing(inputs, picks, shares), background=7)
        found = ours.combine(ours.expand(inputs, routes), routes)
        torch.testing.assert_close(found, module(inputs[None])[0])
    assert routes.counts.tolist() == picks.flatten().bincount().tolist()
    assert len(routes.tokens) == 50 * 2 + 7 * 4


def test_the_planned_memory_counts_activations(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "total_memory", lambda: 2**40)
    data = models.write_ids(tmp_path / "rows", models.token_rows(400, 256))

    def memory(samples, effort):
        calibration = {"data": data, "samples": samples, "max_length": 256}
        return check_step(
            "quantize", inputs / "base", calibration=calibration, effort=effort
        ).memory

    per_token = {e: (memory(400, e) - memory(200, e)) / (200 * 256) for e in ("fast", "best")}
    assert per_token == {"fast": 4 * (3 * 128 + 256), "best": 4 * (6 * 128 + 256)}
    assert memory(200, "max") > memory(400, "best")


def test_a_writer_that_fails_stops_the_solver(tmp_path):
    source = Checkpoint(
        models.save_model(models.make_model(num_hidden_layers=8), tmp_path / "base")
    )
    planned = check_step("quantize", source.path, method="rtn").model
    solved = []
    blocks = (solved.append(index) or PackedBlock({}, {}, {}) for index in range(8))
    (tmp_path / "output" / "model.safetensors").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        export(source.dense(), blocks, planned, tmp_path / "output", silent)
    assert len(solved) <= 2


def test_non_finite_activations_name_the_layer_and_the_row(tmp_path):
    rows = models.token_rows(4, vocabulary=100)
    rows[2, 5] = 200
    base = models.save_model(models.blown_up_by(200), tmp_path / "base", torch.bfloat16)
    with pytest.raises(FailedError, match=r"layers\.0\.self_attn\.q_proj: .* row at .*rows:3"):
        run_step(
            "quantize", base, tmp_path, calibration=str(models.write_ids(tmp_path / "rows", rows))
        )


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_a_non_finite_weight_is_named(project, tmp_path, method):
    name = "model.layers.1.mlp.up_proj"
    file = project.folder / "base" / "model.safetensors"
    models.edit_tensors(file, lambda t: t[f"{name}.weight"][3, 4].fill_(torch.nan))
    calibration = str(project.folder / "calibration.jsonl")
    with pytest.raises(RefusedError, match=f"{name}: its weight holds NaN"):
        run_step("quantize", file.parent, tmp_path, method=method, calibration=calibration)


def test_sampling_is_seeded_and_reaches_the_whole_file(tmp_path):
    path = models.write_rows(tmp_path / "rows", [{"input_ids": [n]} for n in range(1000)])
    one, same, other = ([r.input_ids[0] for r in sample_rows(path, 50, s).rows] for s in (0, 0, 1))
    assert one == same != other
    assert len(set(one)) == 50
    assert 15 < sum(n >= 500 for n in one) < 35


@pytest.mark.gpu
def test_the_gpu_is_used_and_is_as_accurate_as_the_cpu(inputs, tmp_path):
    options = {"calibration": str(inputs / "calibration.jsonl")}
    gpu, cpu = (
        run_step("quantize", inputs / "base", tmp_path, device=device, **options).metrics
        for device in ("auto", "cpu")
    )
    assert gpu["device"] == "cuda"
    assert gpu["mean_layer_error"] == pytest.approx(cpu["mean_layer_error"], rel=0.1)
