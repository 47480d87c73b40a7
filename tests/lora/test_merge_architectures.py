"""Adapters on every architecture, merged by us and compared with PEFT's live model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from quantship.errors import RefusedError

from support import architectures, models
from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step

# PEFT refuses these, or its live model cannot run them or does not use their update.
NOT_FOR_PEFT = {
    "deepseek_v4": ["o_a_proj"],
    "llama4": ["router"],
    "llama4_text": ["router"],
    "longcat_flash": ["classifier"],
    "qwen3_omni_moe_thinker": r".*audio_tower.*",
} | {name: ["out_proj"] for name in ("falcon_h1", "mamba2", "nemotron_h", "granitemoehybrid")}
OTHERS = sorted(
    set(architectures.SHARED) - {*architectures.LISTED, *architectures.UNUSABLE, "diffusion_gemma"}
)
TEXT = models.token_rows(vocabulary=architectures.FIRST_SPECIAL_ID)


def stacks_of(model):
    stacks = [n for n, p in model.named_parameters() if p.ndim == 3 and "experts" in n]
    return sorted({".".join(name.split(".")[-2:]) for name in stacks})


def save(model_type, folder, **settings):
    model = architectures.tiny_model(model_type, **settings)
    models.save_model(model, folder, torch.float32)
    return model


def merge(base, model, tmp_path, **options):
    """Merge a random adapter on `model` onto `base`, and compare the logits."""
    kind = getattr(transformers, json.loads((base / "config.json").read_text())["architectures"][0])
    before = models.logits(model, TEXT)
    live = models.random_adapter(model, **options)
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter", dtype="float32")
    ours = load_strictly(ran.path, kind)
    assert_close(models.logits(ours, TEXT), models.logits(live, TEXT), before)
    return ran, ours, live


def assert_merges(model_type, tmp_path):
    """Every linear and every stack, in the towers too."""
    model = save(model_type, tmp_path / "base")
    linears = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    head = [n for n in linears if model.get_submodule(n) is model.get_output_embeddings()]
    excluded = NOT_FOR_PEFT.get(model_type)
    targets = sorted(set(linears) - set(head)) if isinstance(excluded, str) else "all-linear"
    options = {"target_modules": targets, "target_parameters": stacks_of(model) or None}
    options["size"] = 0.1 if model_type in ("granite_docling", "hrm_text") else 0.02
    _, ours, live = merge(tmp_path / "base", model, tmp_path, exclude_modules=excluded, **options)
    torch.testing.assert_close(ours.state_dict(), live.merge_and_unload().state_dict())


def test_rows_that_move_while_transformers_loads_them(tmp_path):
    assert_merges("inkling_mm_model", tmp_path)


@pytest.mark.slow
@pytest.mark.sweep(3)
@pytest.mark.parametrize("model_type", architectures.LISTED)
def test_every_listed_type(model_type, tmp_path):
    assert_merges(model_type, tmp_path)


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("model_type", OTHERS)
def test_every_other_shared_type(model_type, tmp_path):
    assert_merges(model_type, tmp_path)


def turn_stacks(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        tensors[name] = tensors[name].mT.contiguous()


def test_stacks_that_are_stored_the_other_way_round(tmp_path):
    model = save("qwen3_vl_moe", base := tmp_path / "base")
    models.edit_tensors(base / "model.safetensors", turn_stacks)
    merge(base, model, tmp_path, target_modules=[], target_parameters=stacks_of(model), size=0.05)


def test_a_square_stack_that_may_be_either_way_round_is_not_guessed(tmp_path):
    model = save("qwen3_vl_moe", tmp_path / "base", moe_intermediate_size=64)
    live = models.random_adapter(model, target_modules=[], target_parameters=stacks_of(model))
    live.save_pretrained(tmp_path / "adapter")
    with pytest.raises(RefusedError, match="4 of its 8 tensors have no place"):
        check_step("merge", tmp_path / "base", adapter=tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"])
def test_an_adapter_from_the_text_only_class_fits_the_whole_base(model_type, tmp_path):
    whole = save(model_type, base := tmp_path / "base")
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config).eval()
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    options = {"target_parameters": stacks_of(text) or None, "modules_to_save": ["lm_head"]}
    ran, ours, _ = merge(base, text, tmp_path, **options)
    assert ours.config.architectures == [type(whole).__name__]
    assert ran.metrics["tensors_changed"].keys() == {"language"}


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoehybrid", "llama4_text"])
def test_onto_an_export_whose_experts_were_packed_one_by_one(model_type, tmp_path):
    kind = type(save(model_type, tmp_path / "dense"))
    packed = run_step("quantize", tmp_path / "dense", tmp_path, method="rtn", group_size=32)
    model = load_strictly(run_step("dequantize", packed, tmp_path, dtype="float32").path, kind)
    options = {"target_modules": [], "target_parameters": stacks_of(model), "size": 0.05}
    merge(packed.path, model, tmp_path, **options)


def test_qlora_leaves_experts_alone_if_training_held_them_in_stacks(tmp_path):
    save("qwen3_moe", base := tmp_path / "base")
    model = models.load_4_bit(base, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    before, live = models.logits(model), models.random_adapter(model, target_modules=["v_proj"])
    live.save_pretrained(adapter := tmp_path / "adapter")

    def merged():
        return run_step("merge", base, tmp_path, adapter=adapter, base_quantization="nf4")

    assert_close(
        models.logits(load_strictly((stacked := merged()).path)), models.logits(live), before
    )
    (adapter / "README.md").write_text("### Framework versions\n\n- Transformers 4.57.1\n")
    expert = "model.layers.0.mlp.experts.0.up_proj.weight"
    stored, kept, rounded = (
        load_file(folder / "model.safetensors")[expert]
        for folder in (base, stacked.path, merged().path)
    )
    assert (torch.equal(kept, stored), torch.equal(rounded, stored)) == (True, False)


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("model_type", "block", "copy"),
    [
        ("qwen3_next", "model.layers.1.", "mtp.layers.0."),
        ("deepseek_v3", "model.layers.1.", "model.layers.2."),
    ],
)
def test_mtp_tensors_are_carried(model_type, block, copy, tmp_path):
    model, file = save(model_type, tmp_path / "base"), tmp_path / "base" / "model.safetensors"
    mtp = {n.replace(block, copy): t + 1 for n, t in load_file(file).items() if block in n}
    models.edit_tensors(file, lambda tensors: tensors.update(mtp))
    live = models.random_adapter(model, target_parameters=stacks_of(model))
    live.save_pretrained(tmp_path / "adapter")
    ran = run_step("merge", tmp_path / "base", tmp_path, adapter=tmp_path / "adapter")
    written = load_file(ran.path / "model.safetensors")
    assert mtp
    torch.testing.assert_close({name: written[name] for name in mtp}, mtp, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h"])
def test_an_embedding_and_a_head_under_other_names(model_type, tmp_path):
    model = save(model_type, tmp_path / "base")
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    targets = [name for name, module in model.named_modules() if module in tables]
    merge(tmp_path / "base", model, tmp_path, target_modules=targets)


@pytest.mark.parametrize(
    ("model_type", "table"), [("inkling_text", "embed_tokens"), ("dory", "lm_head")]
)
def test_an_update_that_peft_adds_after_a_norm_or_scale_is_refused(model_type, table, tmp_path):
    live = models.random_adapter(save(model_type, tmp_path / "base"), target_modules=[table])
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(RefusedError, match=f"no weight can hold it: .*{table}"):
        check_step("merge", tmp_path / "base", adapter=tmp_path / "adapter")
