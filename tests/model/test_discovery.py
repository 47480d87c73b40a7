import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.model import catalog
from quantship.model.discovery import discover
from quantship.model.from_config import describe_from_config
from quantship.model.sources import saved_shapes

from support import architectures, known, models
from support.steps import check_step, run_step


def save(model_type, folder, **settings):
    return models.save_model(architectures.tiny_model(model_type, **settings), folder)


@pytest.mark.parametrize("model_type", known.TYPES)
def test_shipped_structures_are_what_discovery_finds(model_type):
    shipped = json.loads(catalog.KNOWN.read_text())[model_type]
    assert shipped == known.entry(model_type), "run `python -m support.known` in tests/"


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {}),
        ("qwen2", {}),
    ],
)
def test_the_shortcuts_for_common_models_agree_with_transformers(model_type, settings):
    config = models.SHAPE | {"model_type": model_type, "num_hidden_layers": 11} | settings
    model = describe_from_config(ModelInfo("", config, {}, {}))
    assert {name: tensor.shape for name, tensor in model.tensors.items()} == saved_shapes(model)
    assert catalog._shipped(model) == discover(model)


def test_stages_routers_and_towers_are_told_apart(tmp_path):
    structure = catalog.structure_of(Checkpoint(save("qwen3_5_moe", tmp_path)).info)
    block, start = structure.blocks[0], "model.language_model.layers.0."
    stages = [{name.removeprefix(start) for name in stage.linears[:4]} for stage in block.stages]
    assert stages[0] == {f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")}
    assert stages[1] == {"linear_attn.out_proj"}
    assert block.routers == (f"{start}mlp.gate",)
    assert [(m.name, m.count) for m in block.mixtures] == [(f"{start}mlp.experts", 4)]
    assert structure.towers == ("model.visual",)


def test_a_structure_is_discovered_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = catalog.structure_of(Checkpoint(base := save("lfm2", tmp_path / "base")).info)
    script = f"""
import sys, pathlib
from quantship.checkpoint import description, folder
from quantship.model.catalog import structure_of
print(structure_of(description.describe(folder.local_folder(pathlib.Path({str(base)!r})))))
assert "torch" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(found)
    (kept,) = (tmp_path / "quantship" / "structures").iterdir()
    kept.write_text(kept.read_text()[:100])
    assert catalog.structure_of(Checkpoint(base).info) == found


@pytest.mark.parametrize("file", ["model/stacks.py", "lora/conversions.py"])
def test_what_other_code_found_is_not_remembered(tmp_path, monkeypatch, file):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(catalog, "_PACKAGE", shutil.copytree(catalog._PACKAGE, tmp_path / "code"))
    monkeypatch.setattr(catalog, "_release", catalog._release.__wrapped__)
    model = ModelInfo("", {}, {}, {})
    assert [catalog.remembered(model, "it", find) for find in (lambda: 1, lambda: 2)] == ["1", "1"]
    with (tmp_path / "code" / file).open("a") as code:
        code.write("# a later release\n")
    assert catalog.remembered(model, "it", lambda: 3) == "3"


def test_a_model_that_runs_a_block_twice_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"`dory` models: text passes 2 times through the block"):
        check_step("quantize", save("dory", tmp_path), method="rtn")


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    models.edit_tensors(save("qwen3_moe", tmp_path) / "model.safetensors", lambda t: t.pop(name))
    with pytest.raises(RefusedError, match=f"tensors are missing: {name}"):
        check_step("quantize", tmp_path, method="rtn")


@pytest.mark.parametrize(
    ("model_type", "prefix"), [("qwen3_next", "mtp.layers.0"), ("deepseek_v3", "model.layers.2")]
)
def test_mtp_tensors_are_carried_and_listed_as_not_quantized(tmp_path, model_type, prefix):
    base, name = save(model_type, tmp_path / "base"), f"{prefix}.self_attn.o_proj.weight"
    weight = torch.randn(128, 128).half()
    models.edit_tensors(base / "model.safetensors", lambda tensors: tensors.update({name: weight}))
    models.edit_json(base / "config.json", num_nextn_predict_layers=1)
    ran = run_step("quantize", base, tmp_path, method="rtn", format="awq")
    assert torch.equal(load_file(ran.path / "model.safetensors")[name], weight)
    listed = Checkpoint(ran.path).info.declared["modules_to_not_convert"]
    assert any(word in name for word in listed)


def test_stacks_give_the_same_export_either_way_round(tmp_path):
    def turn(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mT.contiguous()

    base = save("qwen3_vl_moe", tmp_path / "base")
    one = run_step("quantize", base, tmp_path, method="rtn")
    models.edit_tensors(base / "model.safetensors", turn)
    assert run_step("quantize", base, tmp_path, method="rtn").weights == one.weights
