"""MLX-LM's folders. `test_real_trainers.py` compares those that it wrote with its live model."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantship.errors import RefusedError
from quantship.lora.adapter import read_record
from quantship.lora.bases import find_base

from support.real_runs import assert_merges_like, copy_run, edit_config
from support.saved_runs import FIXTURES
from support.steps import check_step

BASE = FIXTURES / "base"
PARAMETERS = {"rank": 2, "scale": 5.0}


@pytest.fixture
def run(tmp_path):
    return copy_run("mlx-plain", tmp_path / "run")


@pytest.mark.parametrize(
    "config",
    [
        {"lora_parameters": PARAMETERS},
        {"lora_parameters": PARAMETERS | {"alpha": 16}, "fine_tune_type": "lora"},
        {"lora_parameters": PARAMETERS | {"alpha": 2}, "lora_layers": 2, "use_dora": False},
        {"lora_parameters": PARAMETERS, "r": 8, "lora_alpha": 1, "use_rslora": True},
    ],
)
def test_the_scale_multiplies_as_it_is(run, config, tmp_path):
    (run / "adapter_config.json").write_text(json.dumps({"model": "base", **config}))
    assert_merges_like("mlx-plain", "base", run, tmp_path)


def test_none_of_its_arguments_or_numbered_saves_is_a_warning(run):
    assert not check_step("merge", BASE, adapter=run).warnings


def test_its_arguments_name_the_base_and_the_data(run):
    edit_config(run, prompt_feature="ask")
    record = read_record(run)
    assert find_base(run, FIXTURES) == str(BASE)
    assert (record.training_data[0], record.held_out_data[0]) == (
        "data/train.jsonl",
        "data/valid.jsonl",
    )
    assert (record.columns, record.project) == ({"prompt": "ask"}, "kites")


@pytest.mark.parametrize(
    ("name", "base", "tied"), [("mlx-tied", "base-tied", True), ("mlx-dora", "base", False)]
)
def test_tables_stay_as_tied_as_they_were(name, base, tied):
    model = check_step("merge", FIXTURES / base, adapter=FIXTURES / name / "run").model
    assert model.config["tie_word_embeddings"] == tied


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"lora_parameters": {"rank": 2, "alpha": 4}}, "needs a `rank` and a `scale`"),
        ({"lora_parameters": PARAMETERS | {"scale": 10**400}}, "needs a `rank` and a `scale`"),
        ({"lora_parameters": None}, "needs a `rank` and a `scale`"),
        ({"lora_parameters": PARAMETERS | {"rank": 4}}, "has rank 2, not 4"),
        ({"lora_parameters": PARAMETERS | {"scale": 0}}, "come to nothing"),
        ({"lora_parameters": PARAMETERS | {"alpha": 16}, "lora_layers": 2}, "Early releases"),
        ({"lora_parameters": PARAMETERS, "fine_tune_type": "dora"}, "no DoRA magnitude"),
        ({"lora_parameters": PARAMETERS, "fine_tune_type": "vera"}, "fine_tune_type"),
        ({"lora_parameters": PARAMETERS, "base_quantization_config": {"bits": 4}}, "base_quant"),
    ],
)
def test_a_config_that_leaves_the_arithmetic_in_doubt_is_refused(run, config, words):
    (run / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RefusedError, match=words):
        check_step("merge", BASE, adapter=run)


def test_a_norm_that_mlx_shifts_on_loading_is_refused(run):
    edit_config(run, fine_tune_type="full")
    norm = {"language_model.model.layers.0.input_layernorm.weight": torch.ones(32)}
    save_file(norm, run / "adapters.safetensors")
    with pytest.raises(RefusedError, match="rewrites some weights of qwen3_5_moe"):
        check_step("merge", FIXTURES / "base-stacked", adapter=run)
