"""The reference is the whole chain unrounded, and the base is the one before any adapter."""

import pytest
import torch
from peft import PeftModel

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import FailedError

from support import architectures, models, old_models, pooling
from support.steps import run_step

ROWS = models.token_rows(4, 24, vocabulary=256)
NO_LIMITS = dict.fromkeys(["max_kl", "min_top1", "max_perplexity_ratio", "min_retention"])


@pytest.fixture
def step(tmp_path):
    def run(uses, model, **options):
        if uses == "evaluate":
            options["data"] = models.write_ids(tmp_path / "rows.jsonl", ROWS)
        return run_step(uses, model, tmp_path, **options)

    return run


def small(**settings):
    return models.make_model(num_hidden_layers=1, **settings)


def adapter(model, folder, **options):
    models.random_adapter(model, **options).save_pretrained(folder)
    return folder


def live(base, *adapters):
    model = models.load_model(base)
    for folder in adapters:
        model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    return model


def perplexity(model, known=models.VOCABULARY):
    logits = models.logits(model, ROWS)[:, :-1, :known].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, ROWS[:, 1:].flatten()).exp().item()


@pytest.mark.parametrize("between", [[], pytest.param(["dequantize"], marks=pytest.mark.slow)])
def test_a_second_merge_does_not_hide_what_quantize_lost(step, tmp_path, between):
    base = models.save_model(small(), tmp_path / "base")
    one, two = (adapter(live(base), tmp_path / str(seed), seed=seed) for seed in (1, 2))
    model = step("quantize", step("merge", base, adapter=one), method="rtn")
    for uses in between:
        model = step(uses, model, dtype="float32")
    model = step("merge", model, adapter=two)
    with pytest.raises(FailedError, match="max_kl") as raised:
        step("evaluate", model, require={"max_kl": 1e-3})
    metrics = raised.value.metrics
    expected = [perplexity(live(base, one, two)), perplexity(live(base))]
    found = [metrics["reference_perplexity"], metrics["base_perplexity"]]
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_later_adapter_hides_neither_a_ruined_one_nor_an_erased_one(step, tmp_path):
    base = models.save_model(small(), tmp_path / "base")
    last = adapter(live(base), tmp_path / "last")
    ruined = adapter(live(base), tmp_path / "ruined", size=0.5, target_modules=["lm_head"])
    with pytest.raises(FailedError, match="max_base_ratio"):
        step("evaluate", step("merge", step("merge", base, adapter=ruined), adapter=last))

    first = step("merge", base, adapter=adapter(live(base), tmp_path / "first", size=0.01, seed=2))
    both = step("merge", first, adapter=last)
    assert step("evaluate", both).metrics["retention"] == pytest.approx(1, abs=0.01)
    (both.path / "model.safetensors").write_bytes(step("merge", base, adapter=last).weights)
    with pytest.raises(FailedError, match="min_retention"):
        step("evaluate", both)


def test_an_adapter_that_was_trained_on_a_padded_model(step, tmp_path):
    base = models.save_model(small(intermediate_size=160), tmp_path / "base")
    one = adapter(live(base), tmp_path / "one")
    padded = step("align", step("merge", base, adapter=one, dtype="float32"), group_size=128)
    two = adapter(live(padded.path), tmp_path / "two", seed=2)
    model = step("merge", step("quantize", padded, method="rtn"), adapter=two)
    metrics = step("evaluate", model).metrics
    assert Checkpoint(model.path).info.config["intermediate_size"] == 256
    expected = perplexity(live(padded.path, two))
    assert metrics["reference_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_that_was_trained_on_awqs_rescaled_channels(step, tmp_path):
    """At 8 bits little is lost, so the unrounded chain must be very near the checkpoint."""
    model = small()
    model.model.embed_tokens.weight.data[:, ::4] *= 8
    base = models.save_model(model, tmp_path / "base")
    rows = str(models.write_ids(tmp_path / "calibration.jsonl", models.token_rows(8, 32)))
    rescaled = step("quantize", base, method="awq", effort="fast", bits=8, calibration=rows)
    norm = "model.layers.0.input_layernorm.weight"
    assert (Checkpoint(rescaled.path).read(norm) / Checkpoint(base).read(norm)).std() > 0.1
    folder = adapter(live(step("dequantize", rescaled).path), tmp_path / "adapter", size=0.05)
    metrics = step("evaluate", step("merge", rescaled, adapter=folder)).metrics
    assert metrics["kl"] < metrics["base_kl"] / 1000


def test_the_base_is_not_asked_about_added_tokens(step, tmp_path):
    """Their rows in the head are the adapter's, so a ruined one would ruin the base as well."""
    base = models.save_model(small(), tmp_path / "base")
    (grown := live(base)).resize_token_embeddings(models.VOCABULARY + 8, mean_resizing=False)
    grown.lm_head.weight.data[-8:] *= 100
    models.random_adapter(grown).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with pytest.raises(FailedError, match="max_base_ratio") as raised:
        step("evaluate", step("merge", base, adapter=tmp_path / "adapter"))
    assert raised.value.metrics["base_perplexity"] == pytest.approx(perplexity(live(base)), 1e-4)


def test_with_no_merge_the_base_ratio_is_a_gate_only_if_it_is_written_out(step, tmp_path):
    rounded = step("quantize", models.save_model(small(), tmp_path / "base"), method="rtn")
    models.edit_tensors(rounded.path / "model.safetensors", lambda t: t["lm_head.weight"].mul_(9))
    metrics = step("evaluate", rounded, require=NO_LIMITS).metrics
    assert metrics["base_ratio"] == metrics["perplexity_ratio"] > 3
    with pytest.raises(FailedError, match="max_base_ratio"):
        step("evaluate", rounded, require=NO_LIMITS | {"max_base_ratio": 3})


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("between", [[], ["dequantize"]])
@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "qwen3_moe"])
def test_experts_that_leave_their_stacks(step, tmp_path, model_type, between):
    base = models.save_model(architectures.tiny_model(model_type), tmp_path / "base")
    folder = adapter(live(base), tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    model = step("quantize", base, method="rtn", bits=8)
    for uses in between:
        model = step(uses, model)
    metrics = step("evaluate", step("merge", model, adapter=folder), require=NO_LIMITS).metrics
    assert metrics["reference_perplexity"] == pytest.approx(perplexity(live(base, folder)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["baichuan", "qwen"])
def test_an_old_model_that_align_rewrote(step, tmp_path, kind):
    old_models.save(kind, tmp_path / "base")
    aligned = step("align", tmp_path / "base")
    folder = adapter(live(aligned.path), tmp_path / "adapter")
    model = step("merge", step("quantize", aligned, method="rtn"), adapter=folder)
    metrics = step("evaluate", model, require=NO_LIMITS).metrics
    expected = perplexity(live(aligned.path, folder), known=None)
    assert metrics["reference_perplexity"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_reward_model_from_two_merges(step, tmp_path):
    base = models.save_model(small(), tmp_path / "base")
    first = step("merge", base, adapter=adapter(live(base), tmp_path / "one"))
    pooling.save_adapter(pooling.classifier(first.path, 1), tmp_path / "two", "SEQ_CLS")
    rounded = step("quantize", first, method="rtn")
    exact, lossy = (
        step("evaluate", step("merge", model, adapter=tmp_path / "two"), require=NO_LIMITS).metrics
        for model in (first, rounded)
    )
    assert exact["retention"] == pytest.approx(1, abs=0.02)
    assert lossy["score_error"] > 20 * exact["score_error"]
