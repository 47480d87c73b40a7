"""Reward, classifier and embedding adapters, which change what the base is."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification

from quantship.errors import RefusedError

from support import architectures, models, pooling
from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step

ROWS = models.token_rows()


@pytest.fixture
def base(tmp_path):
    return models.save_model(models.make_model("qwen3"), tmp_path / "base", torch.float32)


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def config_of(ran):
    return json.loads((ran.path / "config.json").read_text())


def merge_classifier(base, adapter, model, task_type="SEQ_CLS", lora=None, **options):
    before = pooling.scores(model, ROWS)
    live = pooling.save_adapter(model, adapter, task_type, **lora or {})
    ran = run_step("merge", base, base.parent, adapter=adapter, **options)
    ours = load_strictly(ran.path, AutoModelForSequenceClassification)
    assert config_of(ran)["architectures"] == [type(model).__name__]
    assert_close(pooling.scores(ours, ROWS), pooling.scores(live, ROWS), before)
    return ran


@pytest.mark.parametrize("labels", [1, 3])
def test_a_classifier_on_a_causal_base(base, adapter, labels):
    ran = merge_classifier(base, adapter, pooling.classifier(base, labels))
    assert ran.metrics["labels"] == [f"LABEL_{n}" for n in range(labels)]
    assert "lm_head.weight" not in load_file(ran.path / "model.safetensors")


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "model_type", "gemma3_text gemma3 gpt2 qwen3_5 qwen3_moe gpt_oss deepseek_v3 llama".split()
)
def test_classifiers_of_other_types(tmp_path, adapter, model_type):
    base = models.save_model(architectures.tiny_model(model_type), tmp_path / "base", torch.float32)
    merge_classifier(base, adapter, pooling.classifier(base))


def test_a_saved_head_is_enough_to_show_a_classifier(base, adapter):
    lora = {"modules_to_save": ["score"], "target_modules": ["q_proj"]}
    merge_classifier(base, adapter, pooling.classifier(base), None, lora)


def test_a_classifier_on_a_bare_base(tmp_path, base, adapter):
    bare = models.save_model(pooling.bare(base), tmp_path / "bare", torch.float32)
    pooling.add_modules(bare)
    ran = merge_classifier(bare, adapter, pooling.classifier(bare))
    assert "model.norm.weight" in load_file(ran.path / "model.safetensors")
    assert not (ran.path / "modules.json").exists()


@pytest.mark.parametrize(("labels", "names"), [(2, ["bad", "good"]), (1, ["LABEL_0"])])
def test_a_classifier_base_keeps_its_labels_if_they_fit(tmp_path, base, adapter, labels, names):
    trained = pooling.classifier(base, 2, id2label={0: "bad", 1: "good"})
    base = models.save_model(trained, tmp_path / "classifier", torch.float32)
    model = pooling.classifier(base, labels, ignore_mismatched_sizes=True)
    assert merge_classifier(base, adapter, model).metrics["labels"] == names


def test_labels_come_from_the_spec_or_from_the_config_beside_the_adapter(base, adapter):
    known = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    model = pooling.classifier(base, pad_token_id=5, **known)
    model.config.save_pretrained(adapter)
    written = config_of(merge_classifier(base, adapter, model))
    assert (written["label2id"], written["pad_token_id"]) == ({"a": 0, "b": 1, "c": 2}, 5)
    assert written["problem_type"] == "multi_label_classification"
    named = check_step("merge", base, adapter=adapter, labels=["x", "y", "z"])
    assert named.model.config["id2label"] == {"0": "x", "1": "y", "2": "z"}
    assert named.facts != check_step("merge", base, adapter=adapter).facts
    with pytest.raises(RefusedError, match="`labels` names 2, and the head gives 3"):
        check_step("merge", base, adapter=adapter, labels=["x", "y"])


def test_a_padding_token_that_training_added(tmp_path, adapter):
    model = models.make_model(tie_word_embeddings=True, pad_token_id=None, vocab_size=360)
    base = models.save_model(model, tmp_path / "base", torch.float32)
    tokenizer, model = models.make_tokenizer(), pooling.classifier(base, 1)
    tokenizer.add_tokens([f"<new{n}>" for n in range(383 - len(tokenizer))])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    model.resize_token_embeddings(384, mean_resizing=False)
    written = config_of(merge_classifier(base, adapter, model))
    assert (written["pad_token_id"], written["vocab_size"]) == (383, 384)


def merge_embedder(base, adapter, task_type):
    before = torch.stack(pooling.states(model := pooling.bare(base), ROWS))
    live = pooling.save_adapter(model, adapter, task_type)
    ran = run_step("merge", base, base.parent, adapter=adapter)
    ours = load_strictly(ran.path, AutoModel)
    assert_close(*(torch.stack(pooling.states(m, ROWS)) for m in (ours, live)), before)
    assert (config_of(ran)["architectures"], ran.metrics["task"]) == (["Qwen3Model"], "embed")
    return ran


@pytest.mark.parametrize("task_type", ["FEATURE_EXTRACTION", None])
def test_a_bare_models_adapter_makes_an_embedding_model(base, adapter, task_type):
    merge_embedder(base, adapter, task_type)
    assert "set `task: generate`" in check_step("merge", base, adapter=adapter).warnings[0]
    kept = check_step("merge", base, adapter=adapter, task="generate").model
    assert kept.config["architectures"] == ["Qwen3ForCausalLM"]
    assert "lm_head.weight" in kept.tensors


def test_the_adapters_pooling_replaces_the_bases(tmp_path, base, adapter):
    bare = models.save_model(pooling.bare(base), tmp_path / "bare", torch.float32)
    pooling.add_modules(bare, "lasttoken", dense=16)
    assert (merge_embedder(bare, adapter, None).path / "2_Dense/model.safetensors").exists()
    pooling.add_modules(adapter, "mean_tokens")
    merged = merge_embedder(bare, adapter, None).path
    assert json.loads((merged / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert not (merged / "2_Dense").exists()
    assert "adapter/1_Pooling/config.json" in check_step("merge", bare, adapter=adapter).inputs


def test_what_cannot_be_one_model_is_refused(tmp_path, base, adapter):
    pooling.save_adapter(pooling.classifier(base), adapter, "SEQ_CLS")
    pooling.save_adapter(pooling.bare(base), other := tmp_path / "other", "FEATURE_EXTRACTION")
    narrow = models.save_model(models.make_model("qwen3", hidden_size=64), tmp_path / "narrow")
    bare = models.save_model(pooling.bare(base), tmp_path / "bare")
    for model, options, cause in [
        (base, {"adapter": [adapter, other]}, "is a classifier, and .* an embedding model"),
        (base, {"adapter": other, "labels": ["a"]}, "this is not a classifier"),
        (base, {"adapter": other, "task": "classify"}, "needs a `score` head"),
        (base, {"adapter": adapter, "task": "embed"}, "have no place .*score.weight"),
        (bare, {"adapter": other, "task": "generate"}, "needs a base with a language model's head"),
        (narrow, {"adapter": adapter}, "does not fit the base"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            check_step("merge", model, **options)
