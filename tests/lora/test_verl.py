"""verl's folders. `test_real_trainers.py` compares its merger's output with its live model."""

import json
import shutil

import pytest

from quantship.errors import RefusedError
from quantship.lora.adapter import find_adapter, read_record
from quantship.lora.bases import find_base

from support.real_runs import assert_merges_like, copy_run, edit_config
from support.saved_runs import FIXTURES
from support.steps import check_step

BASE, MERGED = FIXTURES / "base-tied", FIXTURES / "verl-plain" / "run"
SHARDS = [f"{kind}_world_size_2_rank_1.pt" for kind in ("model", "optim", "extra_state")]


def save_step(run, step, inner="actor/lora_adapter"):
    actor = run / f"global_step_{step}" / "actor"
    shutil.copytree(
        MERGED, actor / "huggingface", ignore=lambda *_: ["model.safetensors", "lora_adapter"]
    )
    for file in (*(actor / name for name in SHARDS), actor.parent / "data.pt"):
        file.write_bytes(b"not to be read")
    (actor / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 4}')
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))
    if inner is not None:
        shutil.copytree(MERGED / "lora_adapter", actor.parent / inner, dirs_exist_ok=True)
    return actor.parent / (inner or "")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "checkpoints" / "kites" / "grpo"


@pytest.mark.parametrize("inner", ["actor/lora_adapter", "actor/model/huggingface/adapter", ""])
def test_the_newest_step_is_taken_and_its_shards_are_left(run, inner, tmp_path):
    save_step(run, 9, inner)
    newest = save_step(run, 10, inner)
    assert find_adapter(run).folder == newest
    assert read_record(newest).project == "kites"
    assert_merges_like("verl-plain", "base-tied", run, tmp_path)


@pytest.mark.parametrize("given", ["", "actor", "actor/lora_adapter"])
def test_any_folder_of_a_step_leads_to_its_adapter(run, given):
    adapter = save_step(run, 10)
    assert find_adapter(run / "global_step_10" / given).folder == adapter


def test_a_step_that_verl_has_not_marked_as_whole_is_passed_over(run):
    newer, whole = save_step(run, 20), save_step(run, 10)
    found = find_adapter(run)
    assert found.folder == whole
    assert "global_step_20" in found.passed_over[0]
    assert find_adapter(run / "global_step_20").folder == newer


@pytest.mark.parametrize("layout", ["checkpoint", "merger"])
def test_the_config_and_template_that_training_used_are_taken(run, layout):
    if layout == "merger":
        saved = copy_run("verl-plain", run)
    else:
        saved = save_step(run, 10).with_name("huggingface")
    config = json.loads((saved / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    (saved / "config.json").write_text(json.dumps(config))
    (saved / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = check_step("merge", BASE, adapter=run).model
    assert model.config["rope_parameters"]["factor"] == 2
    assert model.side_files["chat_template.jinja"].read_text() == "{{ messages[0].content }}"


def test_the_mergers_copy_of_the_base_serves_as_the_model(tmp_path):
    assert find_base(find_adapter(MERGED).folder, tmp_path) == str(MERGED)
    assert check_step("merge", MERGED, adapter=MERGED).model.is_merged


def test_a_folder_that_is_only_named_like_the_mergers_stands_alone(tmp_path):
    adapter = shutil.copytree(MERGED / "lora_adapter", tmp_path / "project" / "lora_adapter")
    adapter.with_name("classifier.pt").write_bytes(b"another model")
    assert_merges_like("verl-plain", "base-tied", adapter, tmp_path)


def test_the_alpha_of_zero_that_the_merger_falls_back_on_is_refused(run):
    edit_config(copy_run("verl-plain", run) / "lora_adapter", lora_alpha=0)
    with pytest.raises(RefusedError, match="`lora_alpha` is 0"):
        check_step("merge", BASE, adapter=run)


def test_shards_alone_are_refused_with_the_command_that_joins_them(run):
    for step in (9, 10):
        save_step(run, step, inner=None)
    with pytest.raises(RefusedError, match=r"verl\.model_merger .*global_step_10/actor "):
        find_adapter(run)
