"""Our rules against vLLM 0.35's own GPU-path models and loaders, on seeded combinations."""

import json
import random
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import Scheme
from quantship.model.families import all_linears, family_of
from quantship.model.from_config import describe_from_config
from quantship.model.layout import packed_layout
from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.repairs import aligned_layout, repairs
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT

from support.hollow import write_hollow

pytestmark = pytest.mark.slow

CASES = 1000
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Where we refuse what vLLM loads. docs/sharding.md gives the reasons.
STRICTER = ("do not fill words", "takes groups of", "one group a row", "neither divide")


def random_model(rng):
    model_type = rng.choice(["llama", "llama", "llama", *ARCHITECTURES])
    heads, kv_heads = rng.choice(
        [(8, 8), (8, 2), (16, 4), (32, 8), (32, 8), (12, 3), (9, 3), (24, 8)]
    )
    width = rng.choice([768, 1536, 3424, 4096, 8960, 11008, 13696, 14336, 29568, 29696])
    config = {
        "model_type": model_type,
        "architectures": [ARCHITECTURES[model_type]],
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": (head_size := rng.choice([64, 128, 128])),
        "hidden_size": heads * head_size,
        "intermediate_size": width,
        "vocab_size": rng.choice([32000, 49152, 49152, 151666]),
        "torch_dtype": "float16",
        **dict.fromkeys(("pad_token_id", "eos_token_id"), 0),
    }
    if model_type in ("mixtral", "qwen3_moe"):
        count = "num_local_experts" if model_type == "mixtral" else "num_experts"
        config |= {count: 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    dense = describe_from_config(ModelInfo("", config, {}, {}))
    family = family_of(dense)
    if "moe_intermediate_size" in config:
        router = f"model.layers.0.{family.sublayers[1].module}.gate.weight"
        gate = TensorInfo("float16", (4, config["hidden_size"]))
        dense = replace(dense, tensors={**dense.tensors, router: gate})
    if model_type == "qwen2":
        biases = {
            name.replace("weight", "bias"): replace(tensor, shape=tensor.shape[:1])
            for name, tensor in dense.tensors.items()
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        }
        dense = replace(dense, tensors={**dense.tensors, **biases})
    format = WRITABLE[rng.choice(list(WRITABLE))]
    group = rng.choice([128, 128, 128, 64, 64, 32, 32, -1, 256])
    symmetric = rng.random() < (0.9 if format.name == "gptq" else 0.5)
    skipped = rng.choice([*["none"] * 12, "o_proj", "self_attn", "k_proj"])
    modules = [name for name in all_linears(dense, family) if skipped not in name]
    model = packed_layout(dense, format, Scheme(rng.choice(format.bits), group, symmetric), modules)
    mistakes = {
        "gptq": [{"desc_act": True}, {"dynamic": {"-:.*down_proj": {}}}],
        "awq": [{"modules_to_not_convert": ["mlp.gate"]}, {"modules_to_not_convert": []}],
        "compressed-tensors": [{"ignore": ["lm_head"]}, {"ignore": ["lm_head", "re:.*o_proj"]}],
    }
    if rng.random() < 0.1:
        model.config["quantization_config"] |= rng.choice(mistakes[format.name])
    return model


def judged(model, folder):
    return ShardChecker(describe(local_folder(write_hollow(model, folder))), CURRENT)


def test_we_never_accept_what_vllm_refuses_nor_repair_into_it(tmp_path):
    rng, cases = random.Random(0), []
    for number in range(CASES):
        folder, ranks = tmp_path / str(number), rng.choice([1, 2, 2, 3, 4, 4, 8])
        checker = judged(random_model(rng), folder)
        cases.append((str(folder), ranks, problems := checker.problems(ranks)))
        if problems and (ways := repairs(checker, [ranks])):
            folder = tmp_path / f"{number}-repaired"
            assert not judged(aligned_layout(checker, rng.choice(ways)), folder).problems(ranks)
            cases.append((str(folder), ranks, []))

    files = [tmp_path / "cases.json", tmp_path / "answers.json"]
    files[0].write_text(json.dumps([case[:2] for case in cases]))
    oracle = Path(__file__).parents[1] / "support" / "oracle.py"
    subprocess.run([VLLM.program("python", silent), "-P", oracle, *files], check=True)

    tally, wrong = Counter(), []
    for (*case, problems), refusal in zip(cases, json.loads(files[1].read_text()), strict=True):
        if bool(problems) == bool(refusal):
            tally["both refuse" if problems else "both accept"] += 1
            continue
        reasons = [next((s for s in STRICTER if s in p.message), None) for p in problems]
        if "neither divide" in reasons and "phi3" not in Path(case[0], "config.json").read_text():
            reasons = []
        if reasons and all(reasons):
            tally[reasons[0]] += 1
        else:
            wrong.append((case, refusal or [problem.message for problem in problems]))
    print(len(cases) - CASES, "repaired;", tally, *wrong, sep="\n")
    assert not wrong
    assert min(tally["both refuse"], tally["both accept"]) > CASES / 5
