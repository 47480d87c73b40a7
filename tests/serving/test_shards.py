import pytest
import torch

from quantship.errors import FailedError

from support import models
from support.steps import run_step


def quantized(tmp_path, group_size=32, **shape):
    base = models.save_model(models.make_model(**shape), tmp_path / "base")
    return run_step("quantize", base, tmp_path, method="rtn", group_size=group_size)


@pytest.mark.parametrize("group_size", [32, -1])
def test_a_sound_checkpoint_splits_even_where_ranks_share_a_head(tmp_path, group_size):
    target = {"tensor_parallel": [1, 2, 4]}
    metrics = run_step("check-shards", quantized(tmp_path, group_size), tmp_path, target).metrics
    assert list(metrics["tensor_parallel"]) == ["1", "2", "4"]
    assert metrics["layers_cut"] == 14


@pytest.mark.parametrize(
    ("shape", "ranks", "code", "words"),
    [
        ({}, 3, "heads", "4 attention heads do not divide by 3"),
        (
            {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 192},
            2,
            "kv-heads",
            "3 key",
        ),
        (
            {
                "num_attention_heads": 3,
                "num_key_value_heads": 3,
                "hidden_size": 96,
                "intermediate_size": 96,
                "vocab_size": 400,
            },
            3,
            "vocabulary",
            "padded to 448",
        ),
        ({"intermediate_size": 96}, 2, "group", "96 / 2 = 48 inputs"),
        ({"intermediate_size": 72, "group_size": -1}, 2, "packing", "72 / 2 = 36"),
    ],
)
def test_each_rule_gives_its_arithmetic(tmp_path, shape, ranks, code, words):
    with pytest.raises(FailedError, match=words) as raised:
        run_step(
            "check-shards", quantized(tmp_path, **shape), tmp_path, {"tensor_parallel": [1, ranks]}
        )
    assert {problem.code for problem in raised.value.problems} == {code}


def test_a_column_order_that_vllm_would_ignore_is_found_in_the_data(tmp_path):
    ran, name = quantized(tmp_path), "model.layers.1.mlp.down_proj"
    file = ran.path / "model.safetensors"
    models.edit_tensors(file, lambda t: t[f"{name}.g_idx"].copy_(torch.arange(256) % 8))
    with pytest.raises(FailedError, match=f"{name}: the ranks' results miss"):
        run_step("check-shards", ran, tmp_path, {"tensor_parallel": [2]})
