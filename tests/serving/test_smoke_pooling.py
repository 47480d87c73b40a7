"""`smoke` on classifiers and embedding models, served by real vLLM."""

import json
from pathlib import Path

import pytest
import torch

from quantship.errors import FailedError, RefusedError
from quantship.planner.init import init_spec

from support import models, pooling
from support.project import Project, assert_whole
from support.steps import check_step, run_step

LABELS = ["bad", "fair", "good"]
ASK = "Is the kite red?"


@pytest.fixture
def base(tmp_path):
    return models.save_model(models.make_model("qwen3"), tmp_path / "base")


def export(base, quantize=None, **options):
    merged = run_step("merge", base, base.parent, adapter=base.parent / "adapter", **options)
    return run_step("quantize", merged, base.parent, method="rtn", bits=8, **quantize or {})


@pytest.mark.slow
def test_a_classifier_gives_its_label_and_is_published_with_the_line_that_served(base, tmp_path):
    live = pooling.save_adapter(pooling.classifier(base), tmp_path / "adapter", "SEQ_CLS")
    label = LABELS[
        pooling.scores(live, torch.tensor([models.make_tokenizer().encode(ASK)])).argmax()
    ]
    prompts, args = [{"ask": ASK, "expect": label}], ["--seed", "3"]
    ran = run_step("smoke", export(base, labels=LABELS), tmp_path, prompts=prompts, args=args)
    assert ran.metrics["output_gap"] < 0.02
    replies = {reply["probe"]: reply["reply"] for reply in ran.metrics["replies"]}
    assert (replies["prompt 1"], replies["chat"] in LABELS) == (label, True)

    flags = "--tensor-parallel-size 1 --runner pooling --convert classify --seed 3"
    assert " ".join(ran.metrics["serve_flags"]) == flags
    published = run_step("publish", ran, tmp_path, to=str(tmp_path / "out")).metrics
    assert published["serve"].endswith(flags)
    card = (tmp_path / "out" / published["version"] / "README.md").read_text()
    assert "pipeline_tag: text-classification" in card
    assert "output_gap" in card


def reward(base):
    pooling.save_adapter(pooling.classifier(base, 1), base.parent / "adapter", "SEQ_CLS")
    return export(base, {"format": "compressed-tensors"})


def on_a_bare_base(base):
    bare = models.save_model(pooling.bare(base), base.parent / "bare")
    pooling.save_adapter(pooling.classifier(bare, 2), base.parent / "adapter", "SEQ_CLS")
    return export(bare, {"format": "compressed-tensors"})


def last_token(base):
    pooling.save_adapter(pooling.bare(base), base.parent / "adapter", "FEATURE_EXTRACTION")
    return export(base)


def sentence_transformer(base, mode="mean_tokens", **quantize):
    bare = models.save_model(pooling.bare(base), base.parent / "bare")
    pooling.save_adapter(pooling.bare(bare), adapter := base.parent / "adapter")
    pooling.add_modules(adapter, mode, dense=16)
    (adapter / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 128}))
    return export(bare, quantize)


def compressed_sentence_transformer(base):
    return sentence_transformer(base, "lasttoken", format="compressed-tensors")


@pytest.mark.slow
@pytest.mark.sweep(0)
@pytest.mark.parametrize(
    "make",
    [reward, on_a_bare_base, last_token, sentence_transformer, compressed_sentence_transformer],
)
def test_vllm_gives_our_scores_and_embeddings(make, base, tmp_path):
    ran = run_step("smoke", make(base), tmp_path, prompts=[ASK])
    assert ran.metrics["output_gap"] < 0.02


def wrong_pooling(base):
    return sentence_transformer(base, "max_tokens"), [], "vLLM's result differs from ours"


def wrong_label(base):
    pooling.save_adapter(pooling.classifier(base), base.parent / "adapter", "SEQ_CLS")
    prompts = [{"ask": ASK, "expect": label} for label in LABELS[:2]]
    return export(base, labels=LABELS), prompts, "is labelled"


@pytest.mark.slow
@pytest.mark.sweep(0)
@pytest.mark.parametrize("make", [wrong_pooling, wrong_label])
def test_a_wrong_result_fails(make, base, tmp_path):
    model, prompts, cause = make(base)
    with pytest.raises(FailedError, match=cause):
        run_step("smoke", model, tmp_path, prompts=prompts)


def test_options_that_cannot_apply_are_refused(base, tmp_path):
    classifier = models.save_model(pooling.classifier(base), tmp_path / "classifier")
    bare = models.save_model(pooling.bare(base), tmp_path / "bare")
    expecting = {"prompts": [{"ask": ASK, "expect": "good"}]}
    for model, options, cause in [
        (classifier, expecting, "(?s)is no label of this classifier.*LABEL_0"),
        (bare, expecting, "`expect` does not apply to an embedding model"),
        (classifier, {"prompts": ASK, "tools": [{"name": "f"}]}, "`tools` do not apply"),
        (bare, {"max_tokens": 8}, "`max_tokens` does not apply"),
        (classifier, {"require": {"max_logprob_gap": 0.1}}, "`max_logprob_gap` does not apply"),
        (base, {"require": {"max_output_gap": 0.1}}, "`max_output_gap` does not apply"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            check_step("smoke", model, **options)
    assert "vLLM on" in check_step("smoke", bare, require={"stop": False}).summary


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("task_type", ["SEQ_CLS", "FEATURE_EXTRACTION"])
def test_the_spec_that_init_writes_runs_to_the_end(base, tmp_path, task_type):
    model = pooling.classifier(base, 1) if task_type == "SEQ_CLS" else pooling.bare(base)
    pooling.save_adapter(model, adapter := tmp_path / "adapter", task_type)
    if task_type != "SEQ_CLS":
        pooling.add_modules(adapter, dense=16)
    rows = [{"messages": chat} for chat in models.chats()]
    models.write_rows(tmp_path / "train.jsonl", rows[::2])
    models.write_rows(tmp_path / "heldout.jsonl", rows[1::2])
    project = Project(tmp_path)
    assert not init_spec(adapter, [1], project.spec, None, None, project.store).problems
    steps = project.run_here()
    assert steps["evaluate"]["metrics"]["rank_correlation"] > 0.8
    assert "--runner pooling" in steps["publish"]["metrics"]["serve"]
    published = Path(steps["publish"]["metrics"]["location"])
    assert ("2_Dense/model.safetensors" in assert_whole(published)["files"]) != (
        task_type == "SEQ_CLS"
    )
    assert "rank_correlation" in (published / "README.md").read_text()
    (report,) = project.store.rglob("*.html")
    assert "<td>min_rank_correlation" in report.read_text()
    assert "<td>max_kl" not in report.read_text()
