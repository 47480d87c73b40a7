"""Merging by tensor name, for models whose names drift or whose code we never run."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Qwen2VLConfig

from quantship.errors import RefusedError

from support import models
from support.merging import assert_close, load_strictly, merge_live
from support.steps import check_step, run_step


def rename_keys(folder, change):
    def rename(tensors):
        renamed = {change(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    models.edit_tensors(folder / "adapter_model.safetensors", rename)


@pytest.mark.parametrize(
    "change",
    [
        lambda name: name.replace("base_model.model.", "base_model.model.model."),
        lambda name: name.replace("base_model.model.", "base_model."),
        lambda name: name.replace("base_model.model.", ""),
        lambda name: name.replace(".model.layers", ".model.language_model.layers"),
        lambda name: name.replace(".weight", ".default.weight"),
        lambda name: name.replace("base_model.model.", "base_model.model._orig_mod."),
    ],
)
def test_wrappers_in_the_adapters_names_do_not_matter(tmp_path, change):
    base = models.save_model(models.make_model(), tmp_path / "base")
    live = models.random_adapter(models.load_model(base))
    live.save_pretrained(tmp_path / "adapter")
    rename_keys(tmp_path / "adapter", change)
    assert merge_live(tmp_path, base, live).metrics["tensors_changed"] == {"language": 14}


def test_qwen2_vl_with_an_image(tmp_path):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = Qwen2VLConfig(
        text_config=models.SHAPE | {"rope_parameters": rope, "tie_word_embeddings": True},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 128,
            "num_heads": 2,
            "patch_size": 4,
        },
        image_token_id=380,
        vision_start_token_id=381,
        tie_word_embeddings=True,
    )
    base = models.save_model(AutoModelForImageTextToText.from_config(config), tmp_path / "base")
    assert "visual.blocks.0.attn.qkv.weight" in load_file(base / "model.safetensors")
    ids = torch.tensor([[5, 381, 380, 380, 380, 380, 7, 8, 9]])
    image = {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}

    def logits(model):
        return model(input_ids=ids, mm_token_type_ids=(ids == 380).int(), **image).logits.detach()

    model = load_strictly(base, AutoModelForImageTextToText)
    before = logits(model)
    targets = ["q_proj", "down_proj", "qkv", "patch_embed.proj", "merger.mlp.0", "lm_head"]
    live = models.random_adapter(model, target_modules=targets)
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter")
    assert_close(logits(load_strictly(ran.path, AutoModelForImageTextToText)), logits(live), before)
    assert ran.metrics["adapter_tensors"] == {"language": 10, "vision": 4, "projector": 2}
    written = json.loads((ran.path / "config.json").read_text())
    assert written["tie_word_embeddings"] is written["text_config"]["tie_word_embeddings"] is False


def module_with(shapes):
    """Plain linears under the given names."""
    root = torch.nn.Module()
    for path, (outputs, inputs) in shapes.items():
        parent = root
        for name in path.split(".")[:-1]:
            if not hasattr(parent, name):
                parent.add_module(name, torch.nn.Module())
            parent = getattr(parent, name)
        parent.add_module(path.rpartition(".")[2], torch.nn.Linear(inputs, outputs))
    return root.half().float()


REMOTE = {
    "minicpmv": (models.minicpm_v, r"llm.*(q|down)_proj|vpm.*(q_proj|fc1)|resampler.kv_proj"),
    "baichuan": (
        lambda: module_with({"model.layers.0.self_attn.W_pack": (48, 16), "lm_head": (40, 16)}),
        ["W_pack"],
    ),
    # GPT-2's names on ordinary linears, one of them square.
    "qwen": (
        lambda: module_with(
            {"transformer.h.0.attn.c_attn": (48, 16), "transformer.h.0.attn.c_proj": (16, 16)}
        ),
        ["c_attn", "c_proj"],
    ),
}


@pytest.mark.parametrize("model_type", REMOTE)
def test_remote_code_models_merge_as_peft_merges_them(tmp_path, model_type):
    make, targets = REMOTE[model_type]
    model = make()
    config = {"model_type": model_type, "auto_map": {"AutoConfig": "remote.Config"}}
    base = models.save_module(model, tmp_path / "base", config)
    (base / "remote.py").write_text("raise SystemExit('remote code ran')")
    live = models.random_adapter(model, target_modules=targets)
    live.save_pretrained(tmp_path / "adapter")
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(
        load_file(ran.path / "model.safetensors"), dict(live.merge_and_unload().state_dict())
    )
    assert (ran.path / "remote.py").exists()
    if model_type == "minicpmv":
        assert ran.metrics["adapter_tensors"] == {"language": 8, "vision": 4, "projector": 2}


ATTENTION = "model.layers.0.self_attn"
SPLIT = {f"{ATTENTION}.{name}_proj": (rows, 16) for name, rows in (("q", 16), ("k", 4), ("v", 4))}
FUSED = {f"{ATTENTION}.qkv_proj": (24, 16)}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1}


def update_after_merging(tmp_path, trained_on, targets, merged_onto):
    """PEFT's update of each target, and how we changed each of the base's weights."""
    live = models.random_adapter(module_with(trained_on), target_modules=targets)
    live.save_pretrained(tmp_path / "adapter")
    base = models.save_module(module_with(merged_onto), tmp_path / "base", HEADS)
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, ran.path))
    layers = [live.base_model.model.get_submodule(f"{ATTENTION}.{name}") for name in targets]
    changes = [after[f"{name}.weight"] - before[f"{name}.weight"] for name in merged_onto]
    return [layer.get_delta_weight("default").detach() for layer in layers], torch.cat(changes)


def test_split_adapters_land_on_their_own_rows_of_a_fused_weight(tmp_path):
    (q, v), change = update_after_merging(tmp_path, SPLIT, ["q_proj", "v_proj"], FUSED)
    assert not change[16:20].any()
    torch.testing.assert_close(change, torch.cat([q, torch.zeros(4, 16), v]))


def test_a_fused_adapter_lands_on_split_weights(tmp_path):
    (qkv,), change = update_after_merging(tmp_path, FUSED, ["qkv_proj"], SPLIT)
    torch.testing.assert_close(change, qkv)


def test_a_name_that_fits_two_towers_is_not_guessed(tmp_path):
    live = models.random_adapter(module_with({"layers.0.fc": (8, 8)}), target_modules=["fc"])
    live.save_pretrained(tmp_path / "adapter")
    twice = module_with({f"{tower}.layers.0.fc": (8, 8) for tower in ("llm", "vision_model")})
    base = models.save_module(twice, tmp_path / "base", {})
    with pytest.raises(RefusedError, match="2 of its 2 tensors have no place"):
        check_step("merge", base, adapter=tmp_path / "adapter")
