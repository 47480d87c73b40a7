"""What LLaMA-Factory's files mean, beyond the runs in test_real_trainers.py."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import save_file

from quantship.errors import RefusedError
from quantship.lora.adapter import read_record
from quantship.lora.trainers.entry import AddedToken

from support.saved_runs import BASE, FIXTURES, ODD_VALUES, saved_adapter
from support.steps import check_step

LENGTH, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
COMMAND_LINE = FIXTURES / "llama-factory-command-line" / "run"
SOUND = {"rope_scaling": "yarn", "create_new_adapter": True, "dataset": "kites"}
KEYS = """rope_scaling cutoff_len adapter_name_or_path adapter_folder model_name_or_path deepspeed
dataset dataset_dir add_tokens quantization_bit quantization_method image_max_pixels
stage""".split()


@pytest.fixture
def trained(tmp_path):
    run = tmp_path / "saves" / "model" / "lora" / "run"  # where the web UI puts it
    return lambda **arguments: saved_adapter(run, {"training_args.yaml": yaml.dump(arguments)})


@pytest.mark.parametrize(
    ("arguments", "merged"),
    [
        ({}, ("a", "b")),
        ({"create_new_adapter": False}, ("a",)),
        ({"adapter_folder": "last"}, ("a/last", "b/last")),
        ({"deepspeed": "ds_z2_config.json"}, ("a", "b")),
        ({"adapter_name_or_path": "a", "deepspeed": "ds_z3_config.json"}, ()),
        ({"adapter_name_or_path": "a", "deepspeed": "sharded.json"}, ()),
        ({"adapter_name_or_path": "a", "quantization_bit": 4}, ()),
        ({"adapter_name_or_path": "a", "use_unsloth": True}, ()),
        ({"adapter_name_or_path": "a", "model_name_or_path": "owner/model-AWQ"}, ()),
    ],
)
def test_which_adapters_were_merged_and_which_was_trained_on(trained, tmp_path, arguments, merged):
    (tmp_path / "sharded.json").write_text('{"zero_optimization": {"stage": 3}}')
    stack = {"adapter_name_or_path": "a, b", "create_new_adapter": True}
    assert read_record(trained(**stack | arguments)).earlier_adapters == merged


def test_rope_is_stretched_only_as_far_as_the_cutoff_needs(trained):
    assert read_record(trained(rope_scaling="yarn", cutoff_len=512)).config({LENGTH: 512}) == {}
    base = {LENGTH: 8192, "rope_scaling": {ORIGINAL: 512}}
    assert read_record(trained(rope_scaling="linear")).config(base) == {
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        LENGTH: 2048,
    }


def test_plain_tokens_are_added_before_special_ones(trained):
    record = read_record(trained(add_special_tokens="<a>, <b>", add_tokens="c"))
    assert record.added_tokens == (AddedToken("c", False), AddedToken("<a>"), AddedToken("<b>"))


def test_how_images_were_prepared(trained):
    record = read_record(trained(image_max_pixels=1000, image_do_pan_and_scan=True))
    assert record.processor == {"max_pixels": 1000, "do_pan_and_scan": True}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stage", "rm"),
        ("train_from_scratch", True),
        ("mixture_of_depths", "convert"),
        ("kt_use_lora_experts", True),
        ("new_special_tokens_config", "tokens.yaml"),
        ("rope_scaling", "cubic"),
    ],
)
def test_what_cannot_be_repeated_is_refused_by_name(trained, key, value):
    with pytest.raises(RefusedError, match=key):
        check_step("merge", BASE, adapter=trained(**{key: value}))


@pytest.mark.parametrize("key", ["shift_attn", "split_special_tokens", "kt_weight_path"])
def test_what_the_export_goes_without_is_a_warning(trained, key):
    (warning,) = check_step("merge", BASE, adapter=trained(**{key: True})).warnings
    assert key in warning


def test_a_value_head_is_ppos_to_drop_and_a_reward_models_to_keep(tmp_path):
    run = shutil.copytree(COMMAND_LINE, tmp_path / "run")
    save_file({"v_head.summary.weight": torch.ones(1, 64)}, run / "value_head.safetensors")
    with pytest.raises(RefusedError, match="reward model"):
        check_step("merge", BASE, adapter=run)
    (run / "train_results.json").unlink()
    assert "value_head.safetensors" in " ".join(check_step("merge", BASE, adapter=run).details)


def test_the_command_lines_silence_is_a_warning_until_its_yaml_is_there(tmp_path):
    run = shutil.copytree(COMMAND_LINE, tmp_path / "run")
    (warning,) = check_step("merge", BASE, adapter=run).warnings
    assert "copy its YAML into the output folder" in warning
    (run / "training_args.yaml").write_text("stage: sft")
    assert not check_step("merge", BASE, adapter=run).warnings


@pytest.mark.parametrize("name", ["pissa_init", "pissa_backup"])
def test_pissas_working_copies_are_refused(name):
    with pytest.raises(RefusedError, match="does not fit the plain base"):
        check_step("merge", BASE, adapter=FIXTURES / "llama-factory-pissa" / "run" / name)


@pytest.mark.parametrize(
    ("entry", "columns"),
    [
        ({}, {}),
        ({"columns": {"prompt": "instruction", "query": "input", "response": "output"}}, {}),
        (
            {"columns": {"prompt": "ask", "query": "article", "response": "say"}},
            {"prompt": ["ask", "article"], "completion": "say"},
        ),
        (
            {"columns": {"messages": "turns"}, "tags": {"role_tag": "who", "user_tag": "human"}},
            {"messages": "turns", "role": "who"},
        ),
    ],
)
def test_a_data_sets_name_stands_for_a_file_and_its_columns(trained, tmp_path, entry, columns):
    (data := tmp_path / "data").mkdir()
    index = {"kites": {"file_name": "new/kites.json", **entry}, "far": {"hf_hub_url": "a/b"}}
    (data / "dataset_info.json").write_text(json.dumps(index))
    from_web_ui = trained(dataset="kites,far", swanlab_project="llamafactory")
    record = read_record(from_web_ui)
    assert record.training_data == (str(data / "new/kites.json"), "far")
    assert (record.columns, record.project) == (columns, None)

    record = read_record(shutil.copytree(COMMAND_LINE, tmp_path / "run"))  # by its model card
    assert (record.training_data, record.columns) == ((str(data / "new/kites.json"),), columns)


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: repr(value)[:12])
def test_an_odd_value_is_read_or_refused(trained, value):
    for key in KEYS:
        try:
            record = read_record(trained(**SOUND | {key: value}))
            changes = record.config({LENGTH: 512}) if record.config else {}
        except RefusedError as error:
            assert key in str(error)
        else:
            assert changes.keys() <= {"rope_scaling", LENGTH}
