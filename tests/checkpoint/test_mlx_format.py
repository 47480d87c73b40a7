"""A base that `mlx_lm.convert` quantized, with each linear in a width of its own."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError

from support.merging import assert_close, load_strictly
from support.saved_runs import BASE, FIXTURES
from support.steps import run_step

MLX = FIXTURES / "base-mlx"


def changed(tmp_path, **changes):
    folder = shutil.copytree(MLX, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    return folder


def test_every_width_comes_back_within_a_step_of_the_original():
    stored, original = Checkpoint(MLX), load_file(BASE / "model.safetensors")
    assert {packing.scheme.bits for packing in stored.info.packings} == {2, 3, 4, 5, 6, 8}
    assert stored.dense().info.tensors.keys() == original.keys()
    for module, packing in stored.info.packed.items():
        wanted = original[f"{module}.weight"].float()
        step = (wanted.max() - wanted.min()) / (2**packing.scheme.bits - 1)
        assert (stored.dense().load(f"{module}.weight") - wanted).abs().max() < 1.5 * step
    assert not stored.notes


def test_an_adapter_trained_on_it_merges_to_mlxs_own_model(tmp_path):
    live = load_file(FIXTURES / "mlx-qlora" / "live.safetensors")
    export = run_step("merge", MLX, tmp_path, adapter=FIXTURES / "mlx-qlora/run", dtype="float32")
    ours, base = (
        load_strictly(ran.path)(live["input_ids"]).logits[:, -8:]
        for ran in (export, run_step("dequantize", MLX, tmp_path))
    )
    assert_close(ours, live["logits"], base)


@pytest.mark.parametrize("changes", [{}, {"quantization_config": None}], ids=["new", "old"])
def test_once_dequantized_the_config_says_nothing_of_it(changes, tmp_path):
    dense = run_step("dequantize", changed(tmp_path, **changes), tmp_path).path
    config = json.loads((dense / "config.json").read_text())
    assert not {"quantization", "quantization_config"} & config.keys()


def test_a_family_whose_tensors_mlx_may_rewrite_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="rewrite the tensors of a qwen3_next model"):
        Checkpoint(changed(tmp_path, model_type="qwen3_next"))


def test_a_config_that_does_not_fit_the_tensors_is_refused(tmp_path):
    folder = changed(tmp_path, quantization={"bits": 4, "group_size": 64}, quantization_config=None)
    with pytest.raises(RefusedError, match="no storage format that quantship knows"):
        Checkpoint(folder)
