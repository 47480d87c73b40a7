"""What training changed in the config reaches the export, or is refused by name."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

import quantship
from quantship.errors import Problem, RefusedError
from quantship.steps.common.privacy import public_metrics

from support import models
from support.settings import (
    LINEAR,
    SPARE,
    YARN,
    as_transformers_4,
    assert_is_live,
    key_of,
    live_with,
    read,
    recording,
    save_config,
    write,
)
from support.steps import check_step, run_step


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("is_old", [False, True], ids=["transformers 5", "transformers 4"])
@pytest.mark.parametrize("where", ["args.json", "config.json"])
def test_rope_scaling_reaches_the_export(tmp_path, family, is_old, where):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if family != "llama" else {}
    model, adapter = models.make_model(family, **layers), tmp_path / "adapter"
    model.config.rope_parameters.get("full_attention", model.config.rope_parameters).update(
        rope_theta=5000.0
    )
    base = models.save_model(model, tmp_path / "base")
    if is_old:
        as_transformers_4(base)
    live = live_with(base, adapter, rope_scaling=LINEAR, max_position_embeddings=2048)
    if where == "args.json":
        recorded = {"rope_scaling": {"type": "linear", "factor": 4}, "max_model_len": 2048}
        write(adapter / where, recorded)
    else:
        live.config.save_pretrained(adapter)

    ran = run_step("merge", base, tmp_path, adapter=adapter)
    assert_is_live(ran, live, base)
    loaded = AutoConfig.from_pretrained(ran.path)
    full = loaded.rope_parameters.get("full_attention", loaded.rope_parameters)
    assert full.items() >= (LINEAR | {"rope_theta": 5000.0}).items()
    assert loaded.max_position_embeddings == 2048
    written = read(ran.path / "config.json")
    assert ("rope_parameters" in written, "rope_scaling" in written) == (not is_old, is_old)
    assert check_step("merge", base, adapter=adapter).model.config == written


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, "max_position_embeddings": 2048},
        {"rope_scaling": {"rope_theta": 50.0}},
        {"sliding_window": 4},
        {"rms_norm_eps": 0.01, "hidden_act": "gelu"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_saved_config_is_applied(tmp_path, changes):
    base = models.save_model(models.make_model("mistral"), tmp_path / "base")
    live = live_with(base, adapter := tmp_path / "adapter", **changes)
    live.config.save_pretrained(adapter)
    assert_is_live(run_step("merge", base, tmp_path, adapter=adapter), live, base)
    with pytest.raises(AssertionError):
        plain = run_step("merge", base, tmp_path, adapter=adapter, ignore="config.json")
        assert_is_live(plain, live, base)


def test_saving_a_config_again_changes_nothing(tmp_path):
    base = models.save_model(models.make_model("qwen2"), tmp_path / "base")
    as_transformers_4(base)
    published = read(base / "config.json") | {"sliding_window": 32768}
    write(base / "config.json", {k: v for k, v in published.items() if k not in ("layer_types",)})
    live = live_with(base, adapter := tmp_path / "adapter")
    plain = check_step("merge", base, adapter=adapter)
    live.config.update({"use_cache": False, "attention_dropout": 0.1, "unsloth_version": "2026.1"})
    live.config.save_pretrained(adapter)
    assert read(adapter / "config.json")["sliding_window"] is None

    checked = check_step("merge", base, adapter=adapter)
    assert (checked.model, checked.details) == (plain.model, plain.details)
    assert key_of(checked) == key_of(plain)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_hidden_layers", 1),
        ("attention_bias", True),
        ("num_attention_heads", 8),
        ("model_type", "gemma"),
        ("vocab_size", 512),
        ("rope_scaling", {"type": "cubic", "factor": 2}),
        ("rope_scaling", {"type": "linear"}),
        ("rope_scaling", {"type": "llama3", "factor": 2}),
        ("rope_scaling", "linear"),
        ("max_position_embeddings", "long"),
        ("rope_theta", 0),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_until_it_is_ignored(base, adapter, name, value):
    as_transformers_4(base)
    save_config(base, adapter, **{name: value})
    with pytest.raises(RefusedError, match=rf"(?s)`{name}.*`ignore: \[{name}\]`"):
        check_step("merge", base, adapter=adapter)
    checked = check_step("merge", base, adapter=adapter, ignore=name)
    assert checked.model.config == read(base / "config.json")
    assert (checked.details[-1], checked.warnings) == (f"  ignored: {name}", [])


def test_a_head_that_training_untied_and_did_not_save_is_refused(tmp_path):
    base = models.save_model(models.make_model(tie_word_embeddings=True), tmp_path / "base")
    live_with(base, adapter := tmp_path / "adapter")
    save_config(base, adapter, tie_word_embeddings=False)
    with pytest.raises(RefusedError, match="tie_word_embeddings: false"):
        check_step("merge", base, adapter=adapter)


def test_what_changes_no_arithmetic_is_passed_over_aloud(base, adapter):
    save_config(base, adapter, max_position_embeddings=128, team="kites")
    checked = check_step("merge", base, adapter=adapter)
    assert (checked.model.config, checked.facts) == (read(base / "config.json"), {})
    passed = [line.split()[2] for line in checked.details if line.startswith("  passed over:")]
    assert sorted(passed) == ["max_position_embeddings", "team"]


def test_a_name_in_ignore_that_leaves_nothing_out_is_a_warning(base, adapter):
    (warning,) = check_step("merge", base, adapter=adapter, ignore="rope").warnings
    assert "`ignore` names rope" in warning


def test_a_setting_that_cannot_be_repeated_is_refused_by_name(base, adapter, monkeypatch):
    recording(monkeypatch, unrepeatable={"relora": Problem("`relora` changed the base")})
    with pytest.raises(RefusedError, match=r"changed the base\n.*`ignore: \[relora\]`"):
        check_step("merge", base, adapter=adapter)
    assert (
        "  ignored: relora" in check_step("merge", base, adapter=adapter, ignore="relora").details
    )


def test_adapters_must_agree(base, adapter, tmp_path):
    other = shutil.copytree(adapter, tmp_path / "other")
    save_config(base, adapter, rope_scaling=LINEAR, max_position_embeddings=1024)
    (warning,) = check_step("merge", base, adapter=[adapter, other]).warnings
    assert "`rope_scaling` applies to other too" in warning
    for theirs in ({}, {"rope_scaling": YARN}):
        save_config(base, other, **theirs)
        with pytest.raises(RefusedError, match="trained with another `rope_scaling`"):
            check_step("merge", base, adapter=[adapter, other])
    save_config(base, other, rope_scaling=LINEAR, max_position_embeddings=2048)
    config = check_step("merge", base, adapter=[adapter, other]).model.config
    assert (config["rope_parameters"]["factor"], config["max_position_embeddings"]) == (4, 2048)


def test_the_qlora_record_is_listed_with_its_file(base, adapter):
    save_config(base, adapter, quantization_config={"load_in_8bit": True})
    checked = check_step("merge", base, adapter=adapter)
    assert "  QLoRA: int8 in config.json" in checked.details
    assert "quantization_config" not in checked.model.config
    details = check_step("merge", base, adapter=adapter, base_quantization="none").details
    assert "  QLoRA: in config.json, and not used" in details


def test_later_steps_and_the_plan_see_it_all(project):
    base, run = project.folder / "base", project.folder / "run"
    checkpoint = shutil.copytree(project.folder / "adapter", run / "checkpoint-3")
    recorded = {"rope_scaling": LINEAR | {"factor": 16}, "new_special_tokens": ["<kite>"]}
    write(checkpoint / "args.json", recorded)
    models.edit_json(checkpoint / "adapter_config.json", experiment_name="kites")
    for name in ("optimizer.pt", "rng_state.pth"):
        torch.save({}, checkpoint / name)
    project.write(
        {"uses": "merge", "adapter": "run"},
        {"uses": "quantize", "method": "rtn", "bits": 8},
        {"uses": "evaluate", "data": "heldout.jsonl", "require": {"max_kl": 0.002}},
    )
    plan = quantship.plan(project.spec, store=project.store)
    assert plan.steps["merge"].details == (
        "adapter: run/checkpoint-3",
        "  trainer: ms-swift, by args.json",
        "  weights: adapter_model.safetensors",
        "  applied: rope_scaling (rope_type: linear, factor: 16) in args.json",
        "  applied: added_tokens (<kite>) in args.json",
        "  not the model: optimizer.pt, rng_state.pth",
    )
    assert any("`experiment_name`" in warning for warning in plan.warnings)

    steps = project.run_here()
    (taken,) = public_metrics("merge", steps["merge"]["metrics"])["taken"]
    assert taken["applied"] == [line[11:] for line in plan.steps["merge"].details[3:5]]
    export = steps["quantize"]["checkpoint"]
    assert AutoConfig.from_pretrained(export).rope_parameters["factor"] == 16
    assert AutoTokenizer.from_pretrained(export).encode("<kite>") == [SPARE]
    rows = models.token_rows()
    scaled, plain = (
        models.logits(models.load_model(folder), rows).log_softmax(-1)
        for folder in (
            steps["merge"]["checkpoint"],
            run_step("merge", base, project.folder, adapter=run, ignore="rope_scaling").path,
        )
    )
    assert (scaled.exp() * (scaled - plain)).sum(-1).mean() > 0.01, "the gate could tell them apart"
