"""Weights files beside an adapter: applied, passed over by name, or refused by name."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from quantship.errors import RefusedError

from support import models, vision
from support.merging import merge_live
from support.steps import check_step, run_step


def save(tensors, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    (save_file if file.suffix == ".safetensors" else torch.save)(tensors, file)


def train_whole(live, *words):
    """Change the parameters that have one of these words, and return them by name."""
    found = {n: p.data for n, p in live.named_parameters() if any(w in n for w in words)}
    for values in found.values():
        values += 0.3 * values.abs().mean() * torch.randn_like(values)
    return {name: values.clone() for name, values in found.items()}


@pytest.fixture
def live(inputs, tmp_path):
    live = models.random_adapter(models.load_model(inputs / "base"), 0.2, target_modules=["q_proj"])
    live.save_pretrained(tmp_path / "adapter")
    return live


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("non_lora_state_dict.bin", ["norm", "down_proj"]),
        ("non_lora_trainables.bin", ["embed_tokens", "lm_head"]),
        ("trainable_params.bin", ["q_proj.base_layer"]),
        ("my_extras.pt", ["norm", "down_proj"]),
    ],
)
def test_trained_tensors_are_applied(inputs, tmp_path, live, file, words):
    save(train_whole(live, *words), tmp_path / "adapter" / file)
    merge_live(tmp_path, inputs / "base", live)
    checked = check_step("merge", inputs / "base", adapter=tmp_path / "adapter")
    assert tmp_path / "adapter" / file in checked.inputs.values()
    assert file in " ".join(checked.details)
    with pytest.raises(AssertionError):
        merge_live(tmp_path, inputs / "base", live, ignore=file)


def test_a_tower_lands_under_its_name_in_the_files(tmp_path):
    base = vision.qwen_vl("qwen2_vl", tmp_path / "base")
    loader = transformers.AutoModelForImageTextToText
    live = models.random_adapter(loader.from_pretrained(base).float(), target_modules=["q_proj"])
    live.save_pretrained(tmp_path / "adapter")
    tower = train_whole(live, ".visual.")
    save(tower, tmp_path / "adapter" / "vit.safetensors")
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    loaded = loader.from_pretrained(ran.path, dtype=torch.float32).state_dict()
    assert ran.metrics["adapter_tensors"].keys() == {"language", "vision", "projector"}
    assert all(
        torch.equal(loaded[n.removeprefix("base_model.model.")], t) for n, t in tower.items()
    )


def test_a_tensor_in_two_files_must_be_the_same(inputs, tmp_path):
    model = models.load_model(inputs / "base")
    live = models.random_adapter(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    live.save_pretrained(tmp_path / "adapter")
    head, file = model.lm_head.weight.data, tmp_path / "adapter" / "non_lora_state_dict.bin"
    save({"base_model.model.lm_head.weight": head}, file)
    merge_live(tmp_path, inputs / "base", live)
    save({"base_model.model.lm_head.weight": head + 1}, file)
    with pytest.raises(RefusedError, match="with other values"):
        check_step("merge", inputs / "base", adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("head.safetensors", {"probe.weight": torch.ones(2, 128)}, "no place for probe.weight"),
        ("vit.safetensors", {"visual.weight": torch.ones(2)}, "visual.weight in vit.safetensors"),
        ("ema.pt", {"model.layers.0.self_attn.q_proj.weight": torch.ones(128, 128)}, "has it too"),
        ("extra/norm.pt", {"model.norm.weight": torch.ones(128)}, "a folder of their own"),
        ("extra.bin", {"model.norm.weight": torch.ones(3)}, "does not fit the base"),
        ("projector.pth", torch.nn.Linear(2, 2), "would run code"),
        ("weights.npz", ["no", "tensors"], "cannot be applied"),
    ],
)
def test_weights_in_doubt_are_refused_by_name(inputs, tmp_path, live, file, content, cause):
    save(content, tmp_path / "adapter" / file)
    with pytest.raises(RefusedError, match=cause):
        check_step("merge", inputs / "base", adapter=tmp_path / "adapter")
    assert check_step("merge", inputs / "base", adapter=tmp_path / "adapter", ignore=file)


def test_what_is_not_the_model_is_listed_and_stays_out_of_the_key(inputs, tmp_path, live):
    adapter = tmp_path / "adapter"
    before = check_step("merge", inputs / "base", adapter=adapter)
    shutil.copytree(inputs / "adapter", adapter / "ref")
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "value_head.safetensors"):
        save({"v_head.summary.weight": torch.ones(1, 128)}, adapter / name)
    after = check_step("merge", inputs / "base", adapter=adapter)
    assert (after.inputs, after.facts, after.warnings) == (before.inputs, before.facts, [])
    assert all(name in " ".join(after.details) for name in ("optimizer.pt", "ref/"))


def test_a_whole_model_beside_the_adapter_must_hold_no_other_training(inputs, tmp_path, live):
    file = tmp_path / "adapter" / "pytorch_model.bin"
    save({name: tensor.bfloat16() for name, tensor in live.state_dict().items()}, file)
    merge_live(tmp_path, inputs / "base", live)
    train_whole(live, "model.norm")
    save(live.state_dict(), file)
    with pytest.raises(RefusedError, match=r"model\.norm\.weight is not the base's"):
        run_step("merge", inputs / "base", tmp_path, adapter=tmp_path / "adapter")


def test_a_checkpoint_is_refused_if_only_the_final_save_has_such_weights(inputs, tmp_path, live):
    run = tmp_path / "adapter"
    live.save_pretrained(run / "checkpoint-5")
    save(train_whole(live, "norm"), run / "non_lora_trainables.bin")
    with pytest.raises(RefusedError, match="checkpoint-5 has no such file"):
        check_step("merge", inputs / "base", adapter=run / "checkpoint-5")
