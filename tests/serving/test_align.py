"""Repairs must change nothing that the model computes."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, BitsAndBytesConfig

import quantship
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError, RefusedError
from quantship.serving import align as aligning
from quantship.serving.advice import verdict
from quantship.serving.architectures import ARCHITECTURES
from quantship.serving.rules import ShardChecker
from quantship.steps.common.options import Target

from support import architectures, models, old_models
from support.merging import load_strictly
from support.project import PUBLISH, ROUND
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = ["Is the boat blue?", "  two spaces\n\n1234 it's", "你好, cafe\u0301 🙂"]
PADDED_TYPES = (
    *("gemma4_text", "glm4_moe", "granitemoehybrid", "lfm2", "llama4_text", "minimax_m2"),
    *("nemotron_h", "qwen3_5_moe_text", "qwen3_next"),
)
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def logits(folder, work, ids=None):
    if "quantization_config" in (folder / "config.json").read_text():
        folder = run_step("dequantize", folder, work, dtype="float32").path
    return models.logits(load_strictly(folder), ids)


def aligned(folder, work, ranks, **options):
    target = {"tensor_parallel": ranks}
    ran = run_step("align", folder, work, target, **options)
    run_step("check-shards", ran, work, target)
    return ran


def rounded(work, model_type="llama", quantize=(), **shape):
    base = models.save_model(models.make_model(model_type, **shape), work / "base")
    return run_step("quantize", base, work, method="rtn", **dict(quantize)).path


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("width", "ranks", "padded"), [(11008, 4, 11264), (13696, 2, 13824), (29568, 8, 29696)]
)
def test_the_widths_of_published_models_are_padded(tmp_path, format, width, ranks, padded):
    shape = {
        "intermediate_size": width,
        "num_attention_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": 1,
    }
    before = rounded(tmp_path, quantize={"format": format, "group_size": 128}, **shape)
    ran = aligned(before, tmp_path, [1, ranks], strategy="pad")
    assert ran.metrics["changes"] == [f"pad the MLP from {width} to {padded}"]
    torch.testing.assert_close(
        logits(ran.path, tmp_path), logits(before, tmp_path), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_fused_layers_biases_and_experts_are_padded(tmp_path, model_type, is_packed):
    shape = {
        "intermediate_size": 96,
        "moe_intermediate_size": 96,
        "mlp_bias": model_type == "llama",
    }
    packed = rounded(tmp_path, model_type, {"format": "awq", "group_size": 32}, **shape)
    before = packed if is_packed else tmp_path / "base"
    ran = aligned(before, tmp_path, [2, 4])
    assert "from 96 to 128" in ran.outcome.summary
    torch.testing.assert_close(
        logits(ran.path, tmp_path), logits(before, tmp_path), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("model_type", "is_packed"),
    [
        ("gpt_oss", False),
        *(
            pytest.param(model_type, is_packed, marks=[pytest.mark.slow, pytest.mark.sweep(3)])
            for model_type in PADDED_TYPES
            for is_packed in (False, True)
        ),
    ],
)
def test_stacks_shared_experts_and_double_mlps_are_padded(tmp_path, model_type, is_packed):
    known = architectures.tiny_config(model_type).get_text_config().to_dict()
    # gpt-oss's experts are never packed, so they only have to divide.
    old, new, ranks = (100, 104, 8) if model_type == "gpt_oss" else (96, 128, 2)
    widths = dict.fromkeys(ARCHITECTURES[model_type].widths.values(), old)
    odd = {"n_shared_experts": 2} if model_type == "glm4_moe" else {"use_double_wide_mlp": True}
    odd |= {"mamba_n_groups": 2, "block_auto_adjust_ff_dim": True, "block_multiple_of": 96}
    odd |= {"num_attention_heads": 8, "num_key_value_heads": 8} if model_type == "gpt_oss" else {}
    settings = {key: value for key, value in (widths | odd).items() if key in known}
    before = models.save_model(architectures.tiny_model(model_type, **settings), tmp_path / "base")
    if is_packed:
        options = {"method": "rtn", "format": "compressed-tensors", "symmetric": True}
        before = run_step("quantize", before, tmp_path, group_size=32, **options).path
    ran = aligned(before, tmp_path, [1, ranks])
    assert f"from {old} to {new}" in ran.outcome.summary
    torch.testing.assert_close(
        logits(ran.path, tmp_path), logits(before, tmp_path), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("group", "ranks", "smaller"), [(128, 2, 64), (128, 4, 32), (-1, 2, 64)])
def test_groups_are_split(tmp_path, group, ranks, smaller):
    before = rounded(tmp_path, quantize={"format": "awq", "group_size": group})
    cost = check_step("align", before, {"tensor_parallel": ranks}).summary
    ran = aligned(before, tmp_path, ranks)
    assert (ran.metrics["group_size"], len(ran.metrics["changes"])) == (smaller, 1)
    assert f"+{round(ran.metrics['added_bytes'] / 1024)} KiB" in cost
    assert torch.equal(logits(ran.path, tmp_path), logits(before, tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        *("auto-gptq-2bit", "auto-gptq-3bit", "auto-gptq-4bit-asymmetric", "autoawq-gemv"),
        *("gptqmodel-3bit-asymmetric", "gptqmodel-4bit-asymmetric", "gptqmodel-8bit-v2"),
    ],
)
def test_what_the_real_libraries_wrote_is_repacked(tmp_path, name):
    ran, expected = (
        aligned(FIXTURES / name, tmp_path, [1, 2]),
        load_file(FIXTURES / name / "expected.safetensors"),
    )
    assert "repack as" in ran.outcome.summary
    ours = logits(ran.path, tmp_path, expected["ids"])
    assert (ours - expected["base"]).norm() < 0.003 * expected["base"].norm()


def test_an_incomplete_quantization_config_is_corrected(tmp_path):
    before = rounded(tmp_path, quantize={"format": "gptq", "group_size": 32})
    config = json.loads((before / "config.json").read_text())
    del config["quantization_config"]["sym"]
    (before / "config.json").write_text(json.dumps(config))
    assert aligned(before, tmp_path, [1]).metrics["changes"] == ["correct the quantization config"]


def test_a_sound_checkpoint_is_left_as_it_is(tmp_path):
    before = rounded(tmp_path, quantize={"group_size": 32})
    ran = aligned(before, tmp_path, [1, 2])
    assert (ran.metrics["changes"], ran.metrics["added_bytes"]) == ([], 0)
    assert (ran.path / "model.safetensors").read_bytes() == (
        before / "model.safetensors"
    ).read_bytes()


def test_a_wrong_repair_is_caught(tmp_path, monkeypatch):
    grown = aligning.grown
    monkeypatch.setattr(
        aligning, "grown", lambda tensor, layer, shape: grown(tensor, layer, shape, 1)
    )
    base = models.save_model(models.make_model(intermediate_size=96), tmp_path / "base")
    with pytest.raises(FailedError, match="differs from the original"):
        aligned(base, tmp_path, 4)


@pytest.mark.parametrize("scheme", [None, Scheme(4, 128, True)])
@pytest.mark.parametrize("kind", ["baichuan", "qwen"])
def test_dropped_architectures_compute_the_same_when_rewritten(tmp_path, kind, scheme):
    weights = old_models.save(kind, tmp_path / "old", scheme)
    ran = aligned(tmp_path / "old", tmp_path, 4)
    expected = old_models.forward(kind, weights, models.token_rows())
    assert (logits(ran.path, tmp_path) - expected).norm() < 1e-3 * expected.norm()
    assert not list(ran.path.glob("*.py"))
    assert ("limited to 768 tokens" in ran.notes) == (kind == "qwen")


@pytest.mark.parametrize("format", [None, "gptq", "compressed-tensors"])
def test_gemma_3s_tower_is_moved_to_where_vllm_looks(tmp_path, format):
    before = models.save_model(architectures.tiny_model("gemma3"), tmp_path / "base")
    if format:
        before = run_step("quantize", before, tmp_path, method="rtn", format=format).path
    ran = aligned(before, tmp_path, [1])
    assert ran.metrics["changes"] == ["move the tower below vision_tower.vision_model"]
    statuses = [
        verdict(ShardChecker(Checkpoint(folder).info, Target().rules), 1).status
        for folder in (before, ran.path)
    ]
    assert statuses == ["unknown", "serves"]
    assert torch.equal(logits(ran.path, tmp_path), logits(before, tmp_path))


def test_gemma_3_with_a_bitsandbytes_tower_is_refused_with_a_remedy(tmp_path):
    model = architectures.tiny_model("gemma3")
    base = models.save_model(model, tmp_path / "base")
    settings = BitsAndBytesConfig(load_in_4bit=True)
    loaded = type(model).from_pretrained(base, quantization_config=settings, device_map="cpu")
    loaded.save_pretrained(tmp_path / "packed")
    with pytest.raises(RefusedError, match="run `dequantize`"):
        check_step("align", tmp_path / "packed")


def test_gemma_3s_tower_is_moved_in_fp8_only_after_dequantize(tmp_path):
    base = models.save_model(architectures.tiny_model("gemma3"), tmp_path / "base")

    def to_fp8(tensors):
        for name in [n for n in tensors if "language_model" in n and n.endswith("_proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.ones(1)

    models.edit_tensors(base / "model.safetensors", to_fp8)
    towers = [
        n.removesuffix(".weight") for n in load_file(base / "model.safetensors") if "vision" in n
    ]
    skipped = [name.replace("vision_tower", "vision_tower.vision_model") for name in towers]
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": skipped}
    models.edit_json(base / "config.json", quantization_config=declared)
    with pytest.raises(RefusedError, match=r"(?s)must move the tower.*`- uses: dequantize`"):
        check_step("align", base)
    assert "move the tower" in check_step("align", run_step("dequantize", base, tmp_path)).summary


def test_baichuans_tokenizer(tmp_path):
    old_models.save("baichuan", tmp_path / "old")
    ours = AutoTokenizer.from_pretrained(run_step("align", tmp_path / "old", tmp_path).path)
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "old" / "tokenizer.model"))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
    prompt = ours.apply_chat_template(models.chat("Hi", "")[:1], add_generation_prompt=True)
    assert prompt["input_ids"] == [3, *theirs.encode("Hi"), 4]


def test_qwens_tokenizer(tmp_path):
    old_models.save("qwen", tmp_path / "old")
    folder, ranks = run_step("align", tmp_path / "old", tmp_path).path, old_models.tiktoken_ranks()
    special = {
        "<|endoftext|>": len(ranks),
        "<|im_start|>": len(ranks) + 1,
        "<|im_end|>": len(ranks) + 2,
    }
    theirs = tiktoken.Encoding(
        "qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    ours = AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, ours.apply_chat_template(models.chats()[0], tokenize=False)]:
        assert ours.encode(text) == theirs.encode(
            unicodedata.normalize("NFC", text), allowed_special="all"
        )
    assert (
        special["<|im_end|>"]
        in json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    )


@pytest.mark.parametrize("kind", ["baichuan", "qwen"])
def test_a_rewritten_model_quantizes_and_is_compared_with_its_original(project, kind):
    old_models.save(kind, project.folder / "old")
    quantize = {"uses": "quantize", "calibration": "calibration.jsonl", "bits": 8}
    rest = (quantize, {"uses": "evaluate", "data": "heldout.jsonl"})
    with pytest.raises(RefusedError, match="Put `- uses: align` above it"):
        quantship.plan(project.write(*rest, model="old"), store=project.store)
    project.write({"uses": "align"}, *rest, model="old", target={"tensor_parallel": 4})
    assert 0 < project.run_here()["evaluate"]["metrics"]["kl"] < 0.01


def test_what_has_no_exact_repair_is_refused(inputs, tmp_path):
    with pytest.raises(RefusedError, match="choose tensor parallel 1, 2, 4"):
        check_step("align", inputs / "base", {"tensor_parallel": 3})
    with pytest.raises(RefusedError, match="`dequantize`, then `quantize`"):
        check_step("align", FIXTURES / "auto-gptq-4bit-desc-act")
    hidden = shutil.copytree(
        FIXTURES / "gptqmodel-4bit-v2-asymmetric-desc-act", tmp_path / "hidden"
    )
    for file in hidden.glob("*config.json"):
        file.write_text(file.read_text().replace('"desc_act": true', '"desc_act": false'))
    with pytest.raises(RefusedError, match="g_idx reorders"):
        run_step("align", hidden, tmp_path)
    with pytest.raises(RefusedError, match="`align` will then split groups"):
        check_step("align", rounded(tmp_path), {"tensor_parallel": 2}, strategy="pad")


@pytest.mark.parametrize(("width", "group", "where"), [(96, 32, "above"), (256, 128, "below")])
def test_plan_shows_the_line_to_add_and_where(project, width, group, where):
    models.save_model(models.make_model(intermediate_size=width), project.folder / "other")
    steps, top = (
        [ROUND | {"group_size": group}, PUBLISH],
        {"model": "other", "target": {"tensor_parallel": 2}},
    )
    with pytest.raises(RefusedError, match=f"Add this line {where} `quantize`.*\n +- uses: align"):
        quantship.plan(project.write(*steps, **top), store=project.store)
    steps.insert(where == "below", {"uses": "align"})
    assert (
        list(quantship.plan(project.write(*steps, **top), store=project.store).steps)[-1]
        == "publish"
    )
