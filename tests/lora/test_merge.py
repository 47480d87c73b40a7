"""Adapters saved by PEFT, merged by us, loaded by plain transformers."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from quantship.errors import RefusedError

from support import models
from support.merging import assert_close, load_strictly, merge_live
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
Q = "model.layers.0.self_attn.q_proj"
BIASED = {"attention_bias": True, "mlp_bias": True}


def make_base(tmp_path, family="llama", dtype=torch.float16, **settings):
    return models.save_model(models.make_model(family, **settings), tmp_path / "base", dtype)


def adapt(base, **options):
    return models.random_adapter(models.load_model(base), **options)


def config_of(ran):
    return json.loads((ran.path / "config.json").read_text())


OPTIONS = {
    "plain": {},
    "rslora": {"r": 4, "lora_alpha": 4, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 6},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 40, "proj": 1000},
    },
    "dora": {"use_dora": True},
    "all biases": {"bias": "all", "target_modules": ["q_proj"]},
    "lora_only biases": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "embedding": {"target_modules": ["embed_tokens"], "size": 0.1},
    "embedding dora": {"target_modules": ["embed_tokens"], "use_dora": True, "size": 0.1},
    "modules_to_save": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["lm_head", "norm", "mlp"],
    },
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": list(range(3, 200))},
    "regex and layers": {"target_modules": r".*\.1\..*(v|down)_proj", "size": 0.05},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
    "a weight as a parameter": {"target_modules": [], "target_parameters": ["up_proj.weight"]},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_kind_of_lora(tmp_path, options):
    base = make_base(tmp_path, **BIASED)
    ran = merge_live(tmp_path, base, adapt(base, **options))
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert ran.metrics["adapter_tensors"] == {"language": len(saved)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bases_type_is_kept_unless_asked(tmp_path, dtype):
    base = make_base(tmp_path, dtype=dtype)
    live = adapt(base)
    assert config_of(merge_live(tmp_path, base, live))["dtype"] == "float16"
    kept = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter")
    assert {t.dtype for t in load_file(kept.path / "model.safetensors").values()} == {dtype}


TOKENS = list(range(3, 200))
TIED = {
    "no table": ({}, True),
    "lora on the head": ({"target_modules": ["lm_head"]}, False),
    "lora on the embedding": ({"target_modules": ["embed_tokens"]}, False),
    "lora on both": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "lora kept tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "the head saved": ({"modules_to_save": ["lm_head"]}, False),
    "the embedding saved": ({"modules_to_save": ["embed_tokens"]}, False),
    "both saved": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved and kept tied": (
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
    "tokens": ({"trainable_token_indices": TOKENS}, True),
    "tokens by name": ({"trainable_token_indices": {"embed_tokens": TOKENS}}, True),
    "tokens of the head": ({"trainable_token_indices": {"lm_head": TOKENS}}, False),
    "tokens apart": (
        {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:99]}},
        False,
    ),
}


@pytest.mark.parametrize(("options", "stays_tied"), TIED.values(), ids=TIED)
def test_a_tied_base_is_untied_only_when_training_parted_its_tables(tmp_path, options, stays_tied):
    base = make_base(tmp_path, tie_word_embeddings=True)
    live = adapt(base, **{"target_modules": ["q_proj"], "size": 0.05} | options)
    ran = merge_live(tmp_path, base, live)
    assert config_of(ran)["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in load_file(ran.path / "model.safetensors")) != stays_tied


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [392, 370])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [365, 366]},
    ],
    ids=["frozen", "saved", "head saved", "lora", "tokens"],
)
def test_a_resized_vocabulary_brings_its_tables_and_tokenizer(tmp_path, tied, rows, options):
    base = make_base(tmp_path, tie_word_embeddings=tied)
    model, tokenizer = models.load_model(base), models.make_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(rows - len(tokenizer))])
    model.resize_token_embeddings(rows, mean_resizing=False)
    live = models.random_adapter(model, size=0.04, **options)
    for saved in (live, tokenizer):
        saved.save_pretrained(tmp_path / "adapter")
    ran = merge_live(tmp_path, base, live, ids=models.token_rows(vocabulary=370))
    assert config_of(ran)["vocab_size"] == rows
    assert (ran.path / "tokenizer.json").read_text() == (
        tmp_path / "adapter" / "tokenizer.json"
    ).read_text()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["lm_head"]}])
def test_conv1d_is_oriented_by_its_kind_even_when_square(tmp_path, options):
    base = make_base(tmp_path, "gpt2", tie_word_embeddings=True)
    live = adapt(base, **{"target_modules": ["attn.c_proj"], "size": 0.05} | options)
    live.save_pretrained(tmp_path / "adapter")
    models.edit_json(tmp_path / "adapter" / "adapter_config.json", fan_in_fan_out=False)
    merge_live(tmp_path, base, live)


MOE = {
    "num_experts": 3,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "targets", [["experts.down_proj", "experts.gate_up_proj"], ["mlp.experts.gate_up_proj"]]
)
def test_moe_target_parameters(tmp_path, family, targets):
    # Every token goes to every expert, so that rounding cannot flip a choice.
    base = make_base(tmp_path, family, **MOE | {"intermediate_size": 64, "num_experts_per_tok": 3})
    options = {"target_modules": [], "rank_pattern": {"gate_up_proj": 2}, "size": 0.05}
    merge_live(tmp_path, base, adapt(base, target_parameters=targets, **options))


def test_all_linear_on_a_moe_takes_the_router_too(tmp_path):
    base = make_base(tmp_path, "mixtral", **MOE | {"num_experts_per_tok": 3})
    merge_live(tmp_path, base, adapt(base))


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("peft-*")), ids=lambda path: path.name)
def test_square_experts_from_older_peft_releases(tmp_path, folder):
    expected = load_file(folder / "expected.safetensors")
    ran = run_step("merge", folder, tmp_path, adapter=folder / "adapter")
    ours = models.logits(load_strictly(ran.path), expected["ids"])
    assert_close(ours, expected["live"], expected["base"])


def test_a_weighted_list_is_pefts_weighted_sum(tmp_path):
    base = make_base(tmp_path)
    for seed, options in enumerate([{"r": 2}, {"target_modules": ["q_proj"], "lora_alpha": 32}]):
        adapt(base, seed=seed, **options).save_pretrained(tmp_path / f"a{seed}")
    live = PeftModel.from_pretrained(models.load_model(base), tmp_path / "a0", "a0")
    live.load_adapter(tmp_path / "a1", "a1")
    live.add_weighted_adapter(["a0", "a1"], [0.7, -1.5], "sum", combination_type="cat")
    live.set_adapter("sum")
    listed = [{"path": tmp_path / "a0", "weight": 0.7}, {"path": tmp_path / "a1", "weight": -1.5}]
    merge_live(tmp_path, base, live, adapter=listed)


def test_two_halves_of_any_adapter_make_the_whole(tmp_path):
    base = make_base(tmp_path)
    live = adapt(base, use_dora=True, modules_to_save=["lm_head"])
    merge_live(tmp_path, base, live, adapter=[{"path": tmp_path / "adapter", "weight": 0.5}] * 2)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files(tmp_path, zipped):
    base = make_base(tmp_path, tie_word_embeddings=True)
    live = adapt(base)
    live.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    state = models.load_model(base).half().state_dict()
    state[f"{Q}.weight"] = state[f"{Q}.weight"].T.contiguous().T  # a view, as torch may save
    shards = {f"pytorch_model-0000{n + 1}-of-00002.bin": list(state)[n::2] for n in range(2)}
    for file, names in shards.items():
        torch.save({n: state[n] for n in names}, base / file, _use_new_zipfile_serialization=zipped)
    index = {
        "metadata": {},
        "weight_map": {n: file for file, names in shards.items() for n in names},
    }
    (base / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    safe = (base / "model.safetensors").rename(tmp_path / "aside")
    ran = run_step("merge", base, tmp_path, adapter=tmp_path / "adapter")
    assert not list(ran.path.glob("*.bin*"))

    shard = base / next(iter(shards))
    shard.write_bytes(shard.read_bytes()[:-4000])
    with pytest.raises(RefusedError, match=f"{shard.name}: the file is truncated"):
        check_step("dequantize", base)
    torch.save({"hook": print}, shard, _use_new_zipfile_serialization=zipped)
    with pytest.raises(RefusedError, match="would run code"):
        check_step("dequantize", base)

    safe.rename(base / "model.safetensors")
    assert_close(*map(models.logits, (load_strictly(ran.path), live, models.load_model(base))))


def test_an_update_is_added_in_float32_and_what_rounding_loses_is_reported(tmp_path):
    model = models.make_model()
    model.get_submodule(Q).weight.data.fill_(1.0)
    base = models.save_model(model, tmp_path / "base", torch.bfloat16)
    live = adapt(base, target_modules=[Q], r=1, lora_alpha=1)
    live.get_submodule(f"base_model.model.{Q}.lora_A.default").weight.data.fill_(0.001)
    live.get_submodule(f"base_model.model.{Q}.lora_B.default").weight.data.fill_(1.0)
    live.save_pretrained(tmp_path / "adapter")

    def merge(weights, dtype):
        listed = [{"path": tmp_path / "adapter", "weight": weight} for weight in weights]
        ran = run_step("merge", base, tmp_path, adapter=listed, dtype=dtype)
        return ran, load_file(ran.path / "model.safetensors")[f"{Q}.weight"].unique().item()

    with pytest.raises(RefusedError, match="comes to nothing in bfloat16"):
        merge([1], "auto")
    narrow, value = merge([5], "auto")
    assert (value, narrow.metrics["update_lost"]) == (1 + 2**-7, pytest.approx(0.5625, abs=1e-3))
    assert "lost 56% of the update. `dtype: float16` keeps more" in narrow.notes
    wide, value = merge([1], "float32")
    assert (value, wide.metrics["update_lost"], wide.notes) == (pytest.approx(1.001), 0, "")
    assert merge([3, 3], "auto")[1] == 1 + 2**-7  # each alone would round back to 1
