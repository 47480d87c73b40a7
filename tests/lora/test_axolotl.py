"""Axolotl's folders. `test_real_trainers.py` compares finished runs with the live model."""

import json
import shutil

import pytest
import yaml

from quantship.errors import RefusedError
from quantship.lora.adapter import find_adapter, read_record

from support.real_runs import assert_merges_like, copy_run
from support.saved_runs import FIXTURES
from support.steps import check_step

BASE = FIXTURES / "base"


def with_card(folder, *runs):
    blocks = (
        f"<details><summary>See axolotl config</summary>\n\n```yaml\n{yaml.safe_dump(each)}\n```\n"
        for each in runs
    )
    (folder / "README.md").write_text("".join(blocks))
    return folder


@pytest.fixture
def run(tmp_path):
    return copy_run("axolotl-plain", tmp_path / "run")


@pytest.fixture
def training(run):
    for name in ("adapter_model.safetensors", "README.md"):
        (run / name).unlink()
    return run


def test_a_run_that_is_still_training_gives_its_checkpoint(training, tmp_path):
    assert find_adapter(training).folder == training / "checkpoint-2"
    assert_merges_like("axolotl-plain", "base", training, tmp_path)
    assert check_step("merge", BASE, adapter=training).model.config["rope_scaling"]["factor"] == 4


def test_until_it_ends_the_arguments_are_read_from_the_log(training):
    record = read_record(training / "checkpoint-2")
    assert (record.file.name, record.project) == ("debug.log", "kites")
    assert (record.training_data, record.columns) == (("chats.jsonl",), {})


@pytest.mark.parametrize("lacking", ["README.md", "config.json"])
def test_either_the_card_or_the_config_shows_qlora(lacking, tmp_path):
    run = copy_run("axolotl-qlora", tmp_path / "run")
    for name in (lacking, "debug.log"):
        (run / name).unlink()
    assert_merges_like("axolotl-qlora", "base", run, tmp_path)


def test_without_the_saved_config_the_overrides_come_from_the_card(run):
    (run / "config.json").unlink()
    assert check_step("merge", BASE, adapter=run).model.config["rope_scaling"]["factor"] == 4


def test_of_several_runs_in_one_process_the_last_is_its_own(run):
    assert read_record(with_card(run, {"base_model": "a"}, {"base_model": "b"})).bases == ("b",)


def test_the_whole_model_that_merge_lora_adds_is_no_part_of_the_adapter(run, tmp_path):
    shutil.copytree(FIXTURES / "base-tied", run / "merged")
    assert_merges_like("axolotl-plain", "base", run, tmp_path)


@pytest.mark.parametrize(
    "setting",
    [
        {"relora": True},
        {"qat": {"weight_dtype": "int4"}},
        {"unfrozen_parameters": ["^lm_head.weight$"]},
        {"fix_untrained_tokens": True},
        {"scaling_softmax": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_the_adapter_does_not_hold_is_refused_by_name(run, setting):
    (name,) = setting
    with pytest.raises(RefusedError, match=rf"ignore: \[{name}\]"):
        check_step("merge", BASE, adapter=with_card(run, setting))
    assert check_step("merge", BASE, adapter=run, ignore=[name]).model.is_merged


def test_relora_shows_in_a_checkpoint_with_no_arguments(training):
    (training / "debug.log").unlink()
    (training / "checkpoint-2" / "relora").mkdir()
    with pytest.raises(RefusedError, match="ReLoRA folded"):
        check_step("merge", BASE, adapter=training)


@pytest.mark.parametrize(
    "setting",
    [{"quantize_moe_experts": True}, {"model_quantization_config": "FineGrainedFP8Config"}],
)
def test_a_rounding_that_we_cannot_repeat_is_refused_by_name(run, setting):
    with pytest.raises(RefusedError, match=next(iter(setting))):
        check_step("merge", BASE, adapter=with_card(run, setting))


def test_a_card_that_cannot_be_parsed_is_a_warning(run):
    card = run / "README.md"
    card.write_text(card.read_text().replace("adapter: lora", "adapter: [lora"))
    assert "cannot be read" in json.dumps(list(check_step("merge", BASE, adapter=run).warnings))


def test_the_data_is_recorded_for_init(run):
    kind = {"field_instruction": "ask", "field_output": "reply", "system_prompt": "Be brief."}
    arguments = {
        "datasets": [{"path": "json", "data_files": ["a.jsonl"], "type": kind}],
        "test_datasets": [{"path": "b.jsonl"}],
        "hub_model_id": "acme/support-bot",
    }
    record = read_record(with_card(run, arguments))
    assert (record.training_data[0], record.held_out_data) == ("a.jsonl", ("b.jsonl",))
    assert record.columns == {"prompt": "ask", "completion": "reply"}
    assert (record.system, record.project) == ("Be brief.", "support-bot")
