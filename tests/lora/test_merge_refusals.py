"""Adapters that cannot be merged rightly. All but one are refused from headers alone."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from quantship.errors import RefusedError
from quantship.lora.adapter import _TYPES, read_settings
from quantship.lora.unknown_keys import may_change_arithmetic

from support import models
from support.merging import merge_live
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(project):
    return project.folder / "adapter"


def refusal(base, adapter, **options):
    with pytest.raises(RefusedError) as raised:
        check_step("merge", base, adapter=adapter, **options)
    assert all(problem.remedy for problem in raised.value.problems)
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a_future_option": True}, "cannot honour `a_future_option: True`"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"lora_C_layout": "by_head"}, "lora_C_layout"),
        ({"outputScale": "2"}, "outputScale"),
        ({"temperature": 2.0}, "ignore: [temperature]"),
        ({"lora_alpha": 0}, "`lora_alpha` is 0"),
        ({"alpha_pattern": {".*_proj": 0}}, "would come to nothing"),
        ({"peft_type": "IA3"}, "is IA3, not LORA"),
        ({"task_type": "TOKEN_CLS"}, "changes the model's head"),
        ({"task_type": "SEQ_CLS"}, "neither the adapter nor the base holds one"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "changed the base's weights"),
        ({"init_lora_weights": "loftq"}, "changed the base's weights"),
        ({"r": 8}, "has rank 4, not 8"),
        ({"r": "4"}, "`r` cannot be '4'"),
        ({"rank_pattern": {"(": 4}}, "`rank_pattern` cannot be"),
        ({"use_dora": True}, "has no DoRA magnitude"),
    ],
)
def test_configs(inputs, adapter, changes, cause):
    models.edit_json(adapter / "adapter_config.json", **changes)
    assert cause in refusal(inputs / "base", adapter)


def test_a_future_option_that_is_turned_off_is_harmless(inputs, adapter):
    models.edit_json(adapter / "adapter_config.json", a_future_option=None, another=False)
    assert check_step("merge", inputs / "base", adapter=adapter).model.tensors


@pytest.mark.parametrize(
    "changes",
    [
        {"wandb_run_id": "x1"},
        {"trainedAtStep": 300},
        {"lora_lr": 0.001},
        {"customer": "acme"},
        {"max_seq_length": 2048},
        {"unsloth_packing": True},
        {"use_gradient_checkpointing": True},
        {"training_metadata": {"epochs": 3}},
    ],
)
def test_bookkeeping_in_the_config_is_a_note(inputs, adapter, changes):
    models.edit_json(adapter / "adapter_config.json", **changes)
    (note,) = check_step("merge", inputs / "base", adapter=adapter).warnings
    assert f"`{next(iter(changes))}`" in note


def test_a_key_in_doubt_can_be_left_aside(inputs, adapter):
    models.edit_json(adapter / "adapter_config.json", temperature=2.0)
    assert not check_step("merge", inputs / "base", adapter=adapter, ignore="temperature").warnings


def test_no_option_of_peft_passes_for_bookkeeping(adapter):
    options = {field.name: ["x"] for field in dataclasses.fields(LoraConfig)}
    saved = json.loads((adapter / "adapter_config.json").read_text())
    known = {"peft_type", "task_type", "init_lora_weights", *_TYPES}
    changes = {key: value for key, value in options.items() if key not in known}
    (adapter / "adapter_config.json").write_text(json.dumps(saved | changes))
    unknown = read_settings(adapter).unknown
    assert "use_qalora" in unknown
    assert [key for key in unknown if not may_change_arithmetic(key, ["x"])] == []


@pytest.mark.parametrize(
    ("added", "removed", "cause"),
    [
        ({}, f"{Q}.lora_B.weight", "1 of its 27 tensors have no place"),
        ({f"{Q}.lora_E": (4, 1)}, None, "q_proj.lora_E"),
        ({"base_model.model.v_head.weight": (2, 128)}, None, "v_head.weight"),
        ({f"{Q}.lora_A.weight": (4, 100)}, None, "needs [4, 128], not [4, 100]"),
        ({f"{Q}.lora_A.default.weight": (4, 128)}, None, "no place"),
        ({f"{Q}.lora_B.bias": (128,)}, None, "no bias to add to"),
        ({"base_model.model.model.norm.weight": (100,)}, None, "needs [128], not [100]"),
        ({"base_model.model.lm_head.weight": (400, 128)}, None, "two sizes"),
        (
            {f"model.{Q}.lora_A.weight": (4, 128), f"model.{Q}.lora_B.weight": (128, 4)},
            None,
            "two of",
        ),
    ],
)
def test_tensors(inputs, adapter, added, removed, cause):
    def change(tensors):
        tensors.pop(removed, None)
        tensors.update({name: torch.ones(shape) for name, shape in added.items()})

    models.edit_tensors(adapter / "adapter_model.safetensors", change)
    assert cause in refusal(inputs / "base", adapter)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(lambda data: data[:-9], "truncated"), (lambda _: b"version https://git-lfs...", "Git LFS")],
)
def test_a_damaged_file_is_named(inputs, adapter, content, cause):
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(content(file.read_bytes()))
    assert refusal(inputs / "base", adapter).startswith(str(file))
    assert cause in refusal(inputs / "base", adapter)


def test_new_tokens_without_their_rows(inputs, adapter):
    tokenizer = models.make_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(100)])
    tokenizer.save_pretrained(adapter)
    assert "only 384 rows" in refusal(inputs / "base", adapter)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_untrained_adapter(inputs, tmp_path, options):
    live = models.random_adapter(models.load_model(inputs / "base"), size=0, **options)
    live.save_pretrained(tmp_path / "adapter")
    with pytest.raises(RefusedError, match="update is all zeros"):
        run_step("merge", inputs / "base", tmp_path, adapter=tmp_path / "adapter")


def test_factors_that_cancel_are_an_untrained_adapter(inputs, adapter, tmp_path):
    def cancel(tensors):
        for name, factor in tensors.items():
            if "lora_A" in name:
                factor[2:] = factor[:2]
            else:
                factor[:, 2:] = -factor[:, :2]

    models.edit_tensors(adapter / "adapter_model.safetensors", cancel)
    with pytest.raises(RefusedError, match="update is all zeros"):
        run_step("merge", inputs / "base", tmp_path, adapter=adapter, dtype="float32")


@pytest.mark.parametrize(("weights", "dtype"), [([1, -1], "float32"), ([1e-9], "bfloat16")])
def test_a_merge_that_would_write_the_base_again(inputs, adapter, tmp_path, weights, dtype):
    listed = [{"path": adapter, "weight": weight} for weight in weights]
    with pytest.raises(RefusedError, match="the result would be the base"):
        run_step("merge", inputs / "base", tmp_path, adapter=listed, dtype=dtype)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_following_the_remedy_for_a_changed_base_gives_the_live_model(inputs, tmp_path, start):
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=start)
    live = get_peft_model(models.load_model(inputs / "base"), config)
    config.init_lora_weights = True
    live.save_pretrained(tmp_path / "initial")
    config.init_lora_weights = start
    for name, parameter in live.named_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * ("lora" in name)
    live.save_pretrained(tmp_path / "raw")
    assert "changed the base's weights" in refusal(inputs / "base", tmp_path / "raw")
    initial = str(tmp_path / "initial")
    live.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=initial)
    merge_live(tmp_path, inputs / "base", live)


@pytest.fixture
def bases(tmp_path):
    """An AWQ model, and one that stands for its 16-bit original."""
    original = run_step("dequantize", FIXTURES / "gptqmodel-8bit-v2", tmp_path).path
    awq = shutil.copytree(FIXTURES / "autoawq-gemm", tmp_path / "one")
    return {"awq": awq, "original": original.rename(tmp_path / "other")}


def trained_on(name, tmp_path):
    adapter = shutil.copytree(FIXTURES / "adapter", tmp_path / "adapter")
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(name))
    return adapter


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("Qwen/Qwen1.5-7B-Chat-AWQ", "original", "awq"),
        ("D:\\models\\Qwen1.5-7B-Chat-AWQ", "original", "awq"),
        ("Qwen/Qwen1.5-7B-Chat", "awq", "original"),
        ("awq", "original", "awq"),
        ("original", "awq", "original"),
    ],
)
def test_awq_and_its_original_are_not_mixed(tmp_path, bases, name, wrong, right):
    adapter = trained_on(bases.get(name, name), tmp_path)
    assert "AWQ rescales channels" in refusal(bases[wrong], adapter)
    assert not check_step("merge", bases[right], adapter=adapter).warnings
    assert check_step("merge", bases[wrong], adapter=adapter, check_base=False)


def test_a_dequantized_awq_model_is_still_known_as_one(tmp_path, bases):
    dense = run_step("dequantize", bases["awq"], tmp_path)
    assert not check_step("merge", dense, adapter=trained_on("owner/model-AWQ", tmp_path)).warnings


def test_a_doubtful_base_is_a_warning(tmp_path, bases):
    adapter = trained_on("/elsewhere/model-GPTQ-Int4", tmp_path)
    assert "may differ" in check_step("merge", bases["original"], adapter=adapter).warnings[0]
