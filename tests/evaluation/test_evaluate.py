import pytest
import torch
from peft import PeftModel

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import FailedError, RefusedError
from quantship.model.hardware import Cpu

from support import models
from support.schemes import write_quantized
from support.steps import check_step, run_step


@pytest.fixture
def quantized(inputs, tmp_path):
    merged = run_step("merge", inputs / "base", tmp_path, adapter=inputs / "adapter")
    return run_step("quantize", merged, tmp_path, method="rtn")


def test_the_figures_are_those_of_whole_models_against_live_peft(inputs, quantized, tmp_path):
    rows = models.token_rows(6, 30)
    data = models.write_rows(tmp_path / "rows", [{"input_ids": row.tolist()} for row in rows])
    metrics = run_step("evaluate", quantized, tmp_path, data=data).metrics

    live = PeftModel.from_pretrained(models.load_model(inputs / "base"), inputs / "adapter")
    reloaded, dense = models.load_model(inputs / "base"), Checkpoint(quantized.path).dense()
    reloaded.load_state_dict({name: dense.load(name) for name in dense.info.tensors})
    p, q = (models.logits(m, rows)[:, :-1].flatten(0, 1).log_softmax(-1) for m in (live, reloaded))
    perplexity = lambda s: torch.nn.functional.nll_loss(s, rows[:, 1:].flatten()).exp()  # noqa: E731
    expected = {
        "kl": (p.exp() * (p - q)).sum(-1).mean(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
        "perplexity": perplexity(q),
        "reference_perplexity": perplexity(p),
    }
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), rel=1e-3)


def reverse_rows(tensors):
    for name in tensors:
        if name.endswith("qweight"):
            tensors[name] = tensors[name].flip(0)


def poison(tensors):
    tensors["model.layers.0.mlp.up_proj.scales"][0, 0] = torch.nan


@pytest.mark.parametrize(("ruin", "cause"), [(reverse_rows, "max_kl"), (poison, "not finite")])
def test_the_default_limits_stop_a_ruined_model(inputs, quantized, tmp_path, ruin, cause):
    data = inputs / "heldout.jsonl"
    assert run_step("evaluate", quantized, tmp_path, data=data).metrics["kl"] < 0.1
    models.edit_tensors(quantized.path / "model.safetensors", ruin)
    with pytest.raises(FailedError, match=cause):
        run_step("evaluate", quantized, tmp_path, data=data)


def test_every_missed_limit_is_reported_with_the_figures(inputs, quantized, tmp_path):
    require = {"max_kl": 0, "max_perplexity_ratio": 0.5}
    with pytest.raises(FailedError) as raised:
        run_step("evaluate", quantized, tmp_path, data=inputs / "heldout.jsonl", require=require)
    assert len(raised.value.problems) == 2
    assert raised.value.metrics["kl"] > 0


def test_rows_that_the_adapter_does_not_touch_cannot_prove_retention(inputs, tmp_path):
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [383], "size": 0}
    live = models.random_adapter(models.load_model(inputs / "base"), **options)
    live.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data += 1
    live.save_pretrained(tmp_path / "adapter")
    merged = run_step("merge", inputs / "base", tmp_path, adapter=tmp_path / "adapter")
    data = inputs / "heldout.jsonl"
    assert "cannot be measured" in run_step("evaluate", merged, tmp_path, data=data).notes
    with pytest.raises(RefusedError, match="cannot be measured"):
        run_step("evaluate", merged, tmp_path, data=data, require={"min_retention": 0.9})


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(Cpu, "is_gpu", True)
        monkeypatch.setattr(Cpu, "compute_dtype", lambda *_: torch.bfloat16)

    return switch


def test_16_bits_give_the_figures_of_float32(tmp_path, as_on_a_gpu):
    base = models.save_model(models.make_model(), tmp_path / "base", torch.bfloat16)
    models.random_adapter(models.load_model(base)).save_pretrained(tmp_path / "adapter")
    merged = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter")
    rounded = run_step("quantize", merged, tmp_path, method="rtn")
    data = models.write_rows(
        tmp_path / "rows", [{"input_ids": r} for r in models.token_rows(32).tolist()]
    )
    options = {"data": data, "require": {"min_top1": None}}
    exact = run_step("evaluate", rounded, tmp_path, **options).metrics
    as_on_a_gpu()
    quick = run_step("evaluate", rounded, tmp_path, **options).metrics
    assert (exact["compute_dtype"], quick["compute_dtype"]) == ("float32", "bfloat16")
    for name in ("kl", "base_kl", "perplexity", "retention"):
        assert quick[name] == pytest.approx(exact[name], rel=0.03), name


def test_models_too_close_for_16_bits_are_compared_in_float32(inputs, tmp_path, as_on_a_gpu):
    rounded = run_step("quantize", inputs / "base", tmp_path, method="rtn", bits=8)
    exact = run_step("evaluate", rounded, tmp_path, data=inputs / "heldout.jsonl").metrics
    as_on_a_gpu()
    assert run_step("evaluate", rounded, tmp_path, data=inputs / "heldout.jsonl").metrics == exact


@pytest.mark.parametrize(
    ("scheme", "rounds_on", "not_on"), [("NVFP4", "b200", "h100"), ("MXFP4A16", "b200", None)]
)
def test_activations_are_rounded_only_where_the_gpu_rounds_them(
    inputs, tmp_path, scheme, rounds_on, not_on
):
    folder = write_quantized(inputs / "base", tmp_path / "out", scheme)
    options = {"data": inputs / "heldout.jsonl", "samples": 4}
    rounded, plain = (
        run_step("evaluate", folder, tmp_path, {"gpu": gpu}, **options)
        for gpu in (rounds_on, not_on)
    )
    assert plain.metrics["kl"] == pytest.approx(0, abs=1e-6)
    assert "inputs_rounded" not in plain.metrics
    assert rounded.metrics["kl"] > 1e-4
    assert rounded.metrics["inputs_rounded"] == 14
    facts = [
        check_step("evaluate", folder, {"gpu": g}, **options).facts for g in (rounds_on, not_on)
    ]
    assert facts[0] != facts[1]
