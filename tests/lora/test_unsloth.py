"""Unsloth's folders. `test_real_trainers.py` compares those that it wrote with its live model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantship.errors import RefusedError
from quantship.lora.bases import find_base

from support.real_runs import assert_merges_like, copy_run, edit_config, merged_weights
from support.saved_runs import FIXTURES
from support.steps import check_step

EXPERTS = 3
GROUPED = {"lora_B_layout": "grouped_by_expert"}
SIGNED = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}}


def layouts(**each):
    parameters = {name: {"lora_B_layout": layout} for name, layout in each.items()}
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


@pytest.mark.parametrize(
    ("keys", "rounding"),
    [
        ({"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}, "nf4"),
        ({"unsloth_training_method": "qlora"}, "nf4"),
        ({"unsloth_training_method": "CPT", "unsloth_load_in_4bit": True}, "nf4"),
        ({"unsloth_training_method": "qlora", "unsloth_load_in_4bit": False}, "none"),
        ({"unsloth_training_method": "lora"}, "none"),
    ],
)
def test_studios_keys_say_whether_the_base_was_rounded(keys, rounding, tmp_path):
    edit_config(run := copy_run("unsloth-qlora", tmp_path / "run"), **keys)
    assert_merges_like("unsloth-qlora", "base", run, tmp_path, base_quantization=rounding)
    assert not check_step("merge", FIXTURES / "base", adapter=run).warnings


def test_its_signature_is_no_revision_of_the_base(tmp_path):
    name = "unsloth/llama-3-8b-bnb-4bit"
    run = copy_run("unsloth-plain", tmp_path / "run")
    edit_config(run, base_model_name_or_path=name, revision="unsloth")
    assert find_base(run, tmp_path) == name


def test_a_recipe_in_place_of_new_tokens_rows_is_refused(tmp_path):
    run = copy_run("unsloth-plain", tmp_path / "run")
    recipe = '{"unsloth_added_rows": [[304, 296, 298, null, null, 0.5]]}'
    (run / "tokenizer_config.json").write_text(recipe)
    with pytest.raises(RefusedError, match="`unsloth_added_rows` gave the new tokens rows"):
        check_step("merge", FIXTURES / "base", adapter=run)


@pytest.fixture
def experts(tmp_path):
    return copy_run("unsloth-experts", tmp_path / "run")


def group_by_expert(folder, as_matrix=True):
    tensors = load_file(file := folder / "adapter_model.safetensors")
    for key, up in tensors.items():
        if ".experts." in key and ".lora_B." in key:
            grouped = up.unflatten(1, (-1, EXPERTS)).mT.contiguous()
            tensors[key] = grouped.flatten(1) if as_matrix else grouped
    save_file(tensors, file)


@pytest.mark.parametrize("keys", [{}, SIGNED])
def test_rank_major_is_pefts_own_layout(experts, keys, tmp_path):
    edit_config(experts, lora_B_layout="rank_major", **keys)
    assert_merges_like("unsloth-experts", "base-experts", experts, tmp_path)


@pytest.mark.parametrize(
    ("keys", "as_matrix"),
    [
        (GROUPED, True),
        (GROUPED, False),
        ({"auto_mapping": GROUPED}, True),
        (layouts(gate_up_proj="grouped_by_expert", down_proj="grouped_by_expert"), True),
        (SIGNED, True),
    ],
)
def test_factors_grouped_by_expert_are_converted(experts, keys, as_matrix, tmp_path):
    group_by_expert(experts, as_matrix)
    edit_config(experts, **keys)
    assert_merges_like("unsloth-experts", "base-experts", experts, tmp_path)


def test_a_layout_that_is_not_recorded_is_a_warning_and_a_new_key(experts):
    plain = check_step("merge", FIXTURES / "base-experts", adapter=experts)
    edit_config(experts, **SIGNED)
    checked = check_step("merge", FIXTURES / "base-experts", adapter=experts)
    assert "before it recorded `lora_B_layout`" in " ".join(checked.warnings)
    assert checked.facts != plain.facts


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_B_layout": "interleaved"},
        layouts(gate_up_proj="grouped_by_expert", down_proj="rank_major"),
        layouts(gate_up_proj="mixed"),
    ],
)
def test_any_other_layout_is_refused_by_name(experts, keys):
    edit_config(experts, **keys)
    with pytest.raises(RefusedError, match="lora_B_layout"):
        check_step("merge", FIXTURES / "base-experts", adapter=experts)


def test_gpt_oss_experts_held_as_linears_land_in_their_stacks(tmp_path):
    run, block = copy_run("unsloth-plain", tmp_path / "run"), "model.layers.0.mlp"
    sizes = {"experts.gate_up_projs.1": (48, 32), "experts.down_projs.2": (32, 24)}
    sizes["router.linear"] = (EXPERTS, 32)
    pairs = {name: (torch.randn(2, n), torch.randn(m, 2)) for name, (m, n) in sizes.items()}
    factors = {
        f"base_model.model.{block}.{name}.lora_{role}.weight": factor
        for name, pair in pairs.items()
        for role, factor in zip("AB", pair, strict=True)
    }
    save_file(factors, run / "adapter_model.safetensors")

    stored = load_file(FIXTURES / "base-gpt-oss" / "model.safetensors")
    wanted = {name: tensor.float() for name, tensor in stored.items()}
    gate_up, down, router = (2 * b @ a for a, b in pairs.values())
    wanted[f"{block}.experts.gate_up_proj"][1] += gate_up.T
    wanted[f"{block}.experts.down_proj"][2] += down.T
    wanted[f"{block}.router.weight"] += router
    torch.testing.assert_close(merged_weights("base-gpt-oss", run, tmp_path), wanted)
