"""Saves that misstate their model, or are not yet one: each is read right, or refused by name."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as distributed
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

import quantship
from quantship.checkpoint import corrections
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme
from quantship.errors import RefusedError
from quantship.planner.inspection import inspect
from quantship.planner.plan import make_plan
from quantship.serving.versions import rules_for

from support import models
from support.hollow import write_hollow
from support.merging import load_strictly, merge_live
from support.project import PUBLISH, ROUND, Project
from support.random_models import declaring, described
from support.schemes import describe_quantized
from support.steps import run_step

TIED = "tie_word_embeddings"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def said(folder, vllm="0.35"):
    found = inspect(str(folder), [1], rules_for(vllm), None)
    return found.tensor_parallel[1], " ".join(found.warnings)


def refusal_of(folder):
    with pytest.raises(RefusedError) as raised:
        said(folder)
    (problem,) = raised.value.problems
    return f"{problem.message} {problem.remedy}"


def renamed(folder, rename):
    file = folder / "model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(file).items()}, file)
    return folder


def assert_same(loaded, live):
    torch.testing.assert_close(loaded.state_dict(), live.float().state_dict(), rtol=0, atol=0)


def assert_written_as(live, ran):
    assert_same(load_strictly(ran.path), live)
    assert said(ran.path)[0].status == "serves"
    assert not Checkpoint(ran.path).info.corrections


def test_gptq_that_splits_a_fused_layer_is_blamed_on_the_fusion(tmp_path):
    dense = described("llama", hidden_size=256, intermediate_size=256, head_dim=64)
    four, eight = (describe_quantized(dense, Scheme(b, 128, True), format="gptq") for b in (4, 8))
    values = {name: tensor for name, tensor in eight.tensors.items() if ".v_proj." in name}
    model = replace(four, tensors=four.tensors | values)
    model = declaring(model, dynamic={r"+:.*\.v_proj$": {"bits": 8}})
    (problem,) = said(write_hollow(model, tmp_path / "split"))[0].problems
    assert problem.message.startswith("vLLM fuses q_proj, k_proj, v_proj")
    assert (problem.place, problem.code) == ("model.layers.0.self_attn.v_proj", "mixed")

    sound = describe_quantized(
        dense, Scheme(4, 128, True), {"down_proj": Scheme(8, 128, True)}, format="gptq"
    )
    sound = declaring(sound, bits=4, dynamic={r"+:.*\.down_proj$": {"bits": 8}})
    assert said(write_hollow(sound, tmp_path / "sound"))[0].status == "serves"


@pytest.mark.parametrize("scheme", ["W4A16", "FP8", "NVFP4"])
def test_a_model_that_was_calibrated_and_never_compressed_is_named(tmp_path, scheme):
    model = models.make_model().half()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    declared = json.loads(config.model_dump_json()) | {"quantization_status": "frozen"}
    settings = model.config.to_dict() | {"quantization_config": declared}
    folder = models.save_module(model, tmp_path / "model", settings)
    assert "with `save_compressed=False`" in refusal_of(folder)


@pytest.fixture
def own_head(tmp_path):
    """A model whose head was trained apart, saved with a config that still ties it."""
    live = models.make_model()
    models.save_model(live, tmp_path / "base")
    models.edit_json(tmp_path / "base" / "config.json", **{TIED: True})
    return tmp_path / "base", live


def test_a_stored_head_that_differs_is_used_as_transformers_uses_it(tmp_path, own_head):
    base, live = own_head
    assert_same(models.load_model(base), live)
    ran = run_step("dequantize", base, tmp_path)
    assert_written_as(live, ran)
    assert json.loads((ran.path / "config.json").read_text())[TIED] is False
    assert "use the stored head" in ran.notes

    ids = models.token_rows()
    data = models.write_ids(tmp_path / "rows.jsonl", ids)
    rounded = run_step("quantize", base, tmp_path, method="rtn", bits=8)
    metrics = run_step("evaluate", rounded, tmp_path, data=data).metrics
    with torch.no_grad():
        perplexity = live(input_ids=ids, labels=ids).loss.exp().item()
    assert metrics["reference_perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert metrics["perplexity"] == pytest.approx(perplexity, rel=1e-2)


@pytest.mark.parametrize("modules", [["q_proj", "v_proj"], ["embed_tokens"], ["lm_head"]])
def test_an_adapter_is_merged_onto_the_stored_head(tmp_path, own_head, modules):
    base, _ = own_head
    live = models.random_adapter(models.load_model(base), size=0.05, target_modules=modules)
    ran = merge_live(tmp_path, base, live)
    assert json.loads((ran.path / "config.json").read_text())[TIED] is False


def test_the_conflict_is_named_and_fails_where_vllm_would_take_the_embedding(own_head):
    base, live = own_head
    verdict, warnings = said(base)
    assert verdict.status == "serves"
    assert "stored `lm_head` differs from the embedding" in warnings
    assert "may use the embedding" in said(base, "0.10")[0].problems[0].message
    (base / "model.safetensors").unlink()
    torch.save(live.state_dict(), base / "pytorch_model.bin")
    assert "Add an `align` step" in said(base)[0].problems[0].remedy


def test_a_config_that_leaves_the_tie_to_its_class_is_untied_too(tmp_path):
    live = models.make_model("gemma3_text")
    file = models.save_model(live, tmp_path / "base", torch.bfloat16) / "config.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != TIED})
    )
    assert_written_as(live, run_step("dequantize", tmp_path / "base", tmp_path))


def test_only_a_corrected_model_gets_new_keys(tmp_path, own_head):
    def planned():
        plan = make_plan(Project(tmp_path).write(ROUND, {"uses": "check-shards"}), tmp_path / "s")
        return [
            step.checked.facts.get("corrections") for step in plan.steps.values()
        ], plan.warnings

    facts, warnings = planned()
    assert facts == [["own head"], None]
    assert any("use the stored head" in warning for warning in warnings)
    file = own_head[0] / "model.safetensors"
    models.edit_tensors(file, lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]))
    assert planned() == ([None, None], [])
    ran = run_step("dequantize", own_head[0], tmp_path)
    assert json.loads((ran.path / "config.json").read_text())[TIED] is True


def test_a_row_that_the_sample_misses_is_found_when_the_head_is_read(own_head, monkeypatch):
    def all_but_a_row(tensors):
        tensors[HEAD].copy_(tensors[EMBEDDING])[100] += 1

    monkeypatch.setattr(corrections, "_SAMPLE_BYTES", 1024)
    models.edit_tensors(own_head[0] / "model.safetensors", all_but_a_row)
    with pytest.raises(RefusedError, match="some rows of its stored `lm_head` differ"):
        Checkpoint(own_head[0]).dense().load(EMBEDDING)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_bare_decoder_is_said_to_embed_and_generates_once_its_class_does(tmp_path, family):
    live = models.make_model(family, tie_word_embeddings=True)
    base = models.save_model(live.model, tmp_path / "base")
    spec = Project(tmp_path).write(ROUND, PUBLISH)
    warnings = " ".join(quantship.plan(spec, store=tmp_path / "store").warnings)
    for text in (said(base)[1], warnings):
        assert "vLLM takes it for an embedding model" in text
        assert f'["{type(live).__name__}"]' in text

    models.edit_json(base / "config.json", architectures=[type(live).__name__])
    assert said(base)[0].status == {"qwen2": "serves", "qwen3": "fails"}[family]
    ran = run_step("dequantize", base, tmp_path)
    assert_written_as(live, ran)
    assert EMBEDDING in load_file(ran.path / "model.safetensors")


@pytest.mark.parametrize(
    ("wrapper", "rename"),
    [
        ("_orig_mod.", "_orig_mod.{}".format),
        ("module.", "module._orig_mod.{}".format),
        ("_orig_mod.", lambda name: name.replace(".self_attn", "._orig_mod.self_attn")),
        ("_wrapped_module.", lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
    ],
)
def test_wrappers_are_taken_out_of_the_names(tmp_path, wrapper, rename):
    base = renamed(models.save_model(live := models.make_model(), tmp_path / "base"), rename)
    (problem,) = said(base)[0].problems
    assert wrapper in problem.message
    assert "Add an `align` step" in problem.remedy
    assert_written_as(live, run_step("align", base, tmp_path))
    assert said(run_step("quantize", base, tmp_path, method="rtn").path)[0].status == "serves"
    with pytest.raises(RefusedError, match="does not load that"):
        make_plan(Project(tmp_path).write(PUBLISH), tmp_path / "store")


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head_is_left_out_with_a_note(tmp_path, prefix):
    base = models.save_model(live := models.make_model(), tmp_path / "base")
    critic = {"v_head.summary.weight": torch.ones(1, 128), "v_head.summary.bias": torch.ones(1)}
    file = renamed(base, lambda name: prefix + name) / "model.safetensors"
    models.edit_tensors(file, lambda tensors: tensors.update(critic))
    assert_written_as(live, ran := run_step("dequantize", base, tmp_path))
    assert "leave the value head out" in ran.notes


def test_an_adapter_that_was_saved_inside_the_model_is_named(tmp_path):
    live = models.random_adapter(models.make_model())
    folder = models.save_module(live, tmp_path / "model", live.config.to_dict())
    assert "an adapter that was never merged" in refusal_of(folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_that_were_not_gathered_are_named(tmp_path):
    folder = models.save_model(live := models.make_model(), tmp_path / "model")
    file = folder / "model.safetensors"
    models.edit_tensors(file, lambda tensors: tensors.update({EMBEDDING: torch.ones(64)}))
    assert "when FSDP saves without gathering" in refusal_of(folder)
    models.edit_tensors(file, lambda tensors: tensors.update({EMBEDDING: torch.ones(0)}))
    assert "ZeRO-3" in refusal_of(folder)

    file.unlink()
    distributed.save(live.state_dict(), checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    assert "accelerate merge-weights" in refusal_of(folder)
    shutil.rmtree(folder / "pytorch_model_fsdp_0")
    (folder / "global_step5").mkdir()
    torch.save({}, folder / "global_step5" / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "zero_to_fp32.py" in refusal_of(folder)
    (folder / "config.json").unlink()
    assert "DeepSpeed's shards" in refusal_of(folder)
