"""`evaluate` on classifiers, reward models and embedding models, against whole live models."""

import json

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import FailedError, RefusedError
from quantship.evaluation.pooling import embedder, read_pooling
from quantship.evaluation.scores import measure

from support import models, pooling
from support.steps import check_step, run_step

ROWS = [row[: 8 + number % 5] for number, row in enumerate(models.token_rows(16))]


@pytest.fixture
def base(tmp_path):
    return models.save_model(models.make_model("qwen3"), tmp_path / "base")


@pytest.fixture
def data(tmp_path):
    return models.write_ids(tmp_path / "rows.jsonl", ROWS)


def export(base, **options):
    merged = run_step("merge", base, base.parent, adapter=base.parent / "adapter")
    return run_step("quantize", merged, base.parent, **{"method": "rtn", "bits": 8} | options)


def with_weights(model, ran):
    dense, prefix = Checkpoint(ran.path).dense(), "" if hasattr(model, "score") else "model."
    model.load_state_dict({n.removeprefix(prefix): dense.load(n) for n in dense.info.tensors})
    return model


def spearman(one, other):
    return torch.corrcoef(torch.stack([one, other]).argsort().argsort().float())[0, 1]


def assert_metrics(metrics, expected):
    wanted = {name: float(value) for name, value in expected.items()}
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=2e-3)
    assert "perplexity" not in metrics
    figures = {name for name, value in metrics.items() if isinstance(value, float)}
    assert figures == metrics["intervals"].keys()
    assert all(low <= metrics[name] <= high for name, (low, high) in metrics["intervals"].items())


def test_a_classifier(base, data, tmp_path):
    live = pooling.save_adapter(pooling.classifier(base), tmp_path / "adapter", "SEQ_CLS")
    quantized = export(base, bits=4, group_size=32)
    ran = run_step("evaluate", quantized, tmp_path, data=data)
    p, q = (
        pooling.scores(model, ROWS).log_softmax(-1)
        for model in (live, with_weights(pooling.classifier(base), quantized))
    )
    expected = {
        "kl": (p.exp() * (p - q)).sum(-1).mean(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
    }
    assert_metrics(ran.metrics, expected)
    assert ran.outcome.summary.startswith("KL 0.0")
    assert "score error" in ran.outcome.summary


def test_a_reward_model(base, data, tmp_path):
    live = pooling.save_adapter(pooling.classifier(base, 1), tmp_path / "adapter", "SEQ_CLS")
    quantized = export(base, bits=4, group_size=32)
    metrics = run_step("evaluate", quantized, tmp_path, data=data).metrics
    start = pooling.classifier(base, 1)
    start.score = live.base_model.model.score.modules_to_save["default"]
    theirs, before, ours = (
        pooling.scores(model, ROWS)[:, 0]
        for model in (live, start, with_weights(pooling.classifier(base, 1), quantized))
    )
    expected = {
        "score_error": (ours - theirs).square().mean().sqrt() / theirs.std(correction=0),
        "rank_correlation": spearman(ours, theirs),
        "retention": (ours - before) @ (theirs - before) / (theirs - before).square().sum(),
    }
    assert_metrics(metrics, expected)
    worst = [f"{data}:{number + 1}" for number in (ours - theirs).abs().topk(2).indices]
    assert [row["place"] for row in metrics["worst_rows"][:2]] == worst


@pytest.mark.parametrize("modules", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_embedding_model(base, data, tmp_path, modules):
    live = pooling.save_adapter(pooling.bare(base), tmp_path / "adapter", "FEATURE_EXTRACTION")
    dense = pooling.add_modules(tmp_path / "adapter", dense=16) if modules else None
    quantized = export(base, method="gptq", effort="fast", bits=4, calibration=str(data))
    metrics = run_step("evaluate", quantized, tmp_path, data=data).metrics

    def embeddings(model):
        states = pooling.states(model, ROWS)
        rows = [dense(row.mean(0)).tanh() if modules else row[-1] for row in states]
        return normalize(torch.stack(rows)).detach()

    theirs, ours = map(embeddings, (live, with_weights(pooling.bare(base), quantized)))
    pairs = tuple(torch.triu_indices(len(ROWS), len(ROWS), 1))
    expected = {
        "cosine": cosine_similarity(ours, theirs).mean(),
        "rank_correlation": spearman((ours @ ours.T)[pairs], (theirs @ theirs.T)[pairs]),
    }
    assert_metrics(metrics, expected)
    assert 1 - metrics["cosine"] == pytest.approx(1 - expected["cosine"].item(), rel=0.01)


def reverse_rows(tensors):
    tensors |= {name: t.flip(0) for name, t in tensors.items() if name.endswith("qweight")}


def poison(tensors):
    next(t for name, t in tensors.items() if name.endswith("up_proj.scales"))[0, 0] = torch.nan


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("labels", "ruin", "cause"),
    [
        (2, reverse_rows, "max_score_error"),
        (1, reverse_rows, "min_rank_correlation"),
        (0, reverse_rows, "min_cosine"),
        (0, poison, "not finite"),
        (1, poison, "not finite"),
    ],
)
def test_the_default_limits_stop_a_ruined_model(base, data, tmp_path, labels, ruin, cause):
    whole = pooling.classifier(base, labels) if labels else pooling.bare(base)
    stored = models.save_model(whole, tmp_path / "whole")
    quantized = run_step("quantize", stored, tmp_path, method="rtn", bits=8)
    run_step("evaluate", quantized, tmp_path, data=data)
    models.edit_tensors(quantized.path / "model.safetensors", ruin)
    with pytest.raises(FailedError, match=cause):
        run_step("evaluate", quantized, tmp_path, data=data)


def test_each_label_of_many_is_a_choice_of_its_own():
    theirs = torch.tensor([[2.0, 1.0], [-1.0, 3.0]])
    assert measure("class", theirs + 5, theirs) == pytest.approx(
        {"score_error": 0, "kl": 0, "top1": 1}
    )
    shifted, bernoulli = measure("labels", theirs + 5, theirs), torch.distributions.Bernoulli
    kl = torch.distributions.kl_divergence(bernoulli(logits=theirs), bernoulli(logits=theirs + 5))
    assert (shifted["top1"], shifted["kl"]) == pytest.approx((0.75, kl.mean().item()))


def test_a_model_that_gives_one_score_to_all_rows_has_no_correlation():
    theirs = torch.arange(8.0)[:, None]
    assert measure("scores", torch.ones_like(theirs), theirs)["rank_correlation"] == 0


def test_what_cannot_be_measured_is_refused(base, data, tmp_path):
    reward = models.save_model(pooling.classifier(base, 1), tmp_path / "reward")
    for model, options, cause in [
        (reward, {"require": {"max_kl": 0.1}}, "`max_kl` cannot be measured on a reward"),
        (reward, {"require": {"max_regression": 0}}, "`max_regression` cannot be measured"),
        (reward, {"require": {"max_base_ratio": 2}}, "`max_base_ratio` cannot be measured"),
        (reward, {"previous": str(tmp_path)}, "`previous` compares perplexities"),
        (base, {"require": {"min_cosine": 0.9}}, "on a model that generates text"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            check_step("evaluate", model, data=data, **options)
    planned = check_step("evaluate", reward, data=data, require={"max_kl": None})
    assert planned.summary == "max_score_error 0.5, min_rank_correlation 0.5"
    with pytest.raises(RefusedError, match="needs 3 different rows, and there are 2"):
        run_step("evaluate", reward, tmp_path, data=data, samples=2)
    models.edit_tensors(reward / "model.safetensors", lambda t: t["score.weight"].zero_())
    with pytest.raises(RefusedError, match="gives every row the same result"):
        run_step("evaluate", reward, tmp_path, data=data)


def test_rows_that_end_in_padding_get_a_note(base, data, tmp_path):
    model = pooling.classifier(base, pad_token_id=int(ROWS[0][-1]))
    ran = run_step("evaluate", models.save_model(model, tmp_path / "model"), tmp_path, data=data)
    assert "1 of its 16 rows end in the padding token" in ran.notes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pooling_mode_cls_token": True}, [1, 4]),
        ({"pooling_mode": "lasttoken"}, [3, 2]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [3, 4, 2, 3]),
        ({"pooling_mode_weightedmean_tokens": True}, [7 / 3, 8 / 3]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [4 / 2**0.5, 6 / 2**0.5]),
    ],
)
def test_pooling_modes(base, settings, expected):
    pooling.add_modules(base, normalize=False)
    (base / "1_Pooling/config.json").write_text(json.dumps(settings))
    embed = embedder(read_pooling(Checkpoint(base).info))
    assert embed(torch.tensor([[1.0, 4.0], [3.0, 2.0]])).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("modules.json", "{", "not a list of modules"),
        ("modules.json", "[]", "lists no Pooling"),
        ("modules.json", '[{"type": "a.Router", "path": ""}]', "with a `Router` module"),
        ("modules.json", '[{"type": "a.Pooling", "path": "3_P"}]', "needs 3_P/config.json"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "pooling mode .'median'"),
    ],
)
def test_pooling_that_cannot_be_computed_is_refused_by_the_plan(base, data, file, text, cause):
    pooling.add_modules(base)
    (base / file).write_text(text)
    with pytest.raises(RefusedError, match=cause):
        check_step("evaluate", base, data=data)
