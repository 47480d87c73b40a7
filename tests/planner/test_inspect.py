"""Verdicts from configs and headers. serving/test_oracle.py holds the rules to vLLM's own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from quantship.errors import RefusedError
from quantship.planner.inspection import WhatIf, inspect
from quantship.serving.versions import rules_for

from support import models, old_models
from support.project import QUANTSHIP
from support.steps import run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
ALL = [1, 2, 4, 8]
AWQ = WhatIf("awq", 4, 128)
QWEN_VL = {"vision_config": {"embed_dim": 1280, "num_heads": 16, "hidden_size": 3584}}
MOE = {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768}
# Type, hidden size, MLP, heads, key and value heads, vocabulary; the sizes that serve at group 128.
PUBLISHED = {
    "Qwen-7B": ("qwen", 4096, 2 * 11008, 32, 32, 151936, [1, 2]),
    "Qwen1.5-7B": ("qwen2", 4096, 11008, 32, 32, 151936, [1, 2]),
    "Baichuan2-7B": ("baichuan", 4096, 11008, 32, 32, 125696, [1, 2]),
    "Qwen-14B": ("qwen", 5120, 2 * 13696, 40, 40, 152064, [1]),
    "Qwen1.5-14B": ("qwen2", 5120, 13696, 40, 40, 152064, [1]),
    "Qwen2-7B": ("qwen2", 3584, 18944, 28, 4, 152064, [1, 2, 4]),
    "Qwen2-VL-7B": ("qwen2_vl", 3584, 18944, 28, 4, 152064, [1, 2, 4]),
    "MiniCPM-V 2.6": ("minicpmv", 3584, 18944, 28, 4, 151666, [1, 2, 4]),
    "Qwen2-VL-2B": ("qwen2_vl", 1536, 8960, 12, 2, 151936, [1, 2]),
    "Qwen2.5-72B": ("qwen2", 8192, 29568, 64, 8, 152064, [1]),
    "Llama-3-8B": ("llama", 4096, 14336, 32, 8, 128256, ALL),
    "Mixtral-8x7B": ("mixtral", 4096, 14336, 32, 8, 32000, ALL),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 32, 4, 151936, ALL),
    "SmolLM2-135M": ("llama", 576, 1536, 9, 3, 49152, []),
}
KEYS = "model_type hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"


def config_of(name, folder, **changes):
    config = dict(zip(KEYS.split(), PUBLISHED[name], strict=False))
    config |= {"num_hidden_layers": 2, "max_position_embeddings": 4096}
    extra = {"qwen2_vl": QWEN_VL, "qwen3_moe": MOE, "mixtral": {"num_local_experts": 8}}
    (folder / "config.json").write_text(
        json.dumps(config | extra.get(config["model_type"], {}) | changes)
    )
    return folder


def judged(folder, sizes=ALL, what_if=None, vllm="0.35"):
    return inspect(str(folder), sizes, rules_for(vllm), what_if)


def serving(found):
    return [size for size, verdict in found.tensor_parallel.items() if not verdict.problems]


def faults(folder, size=1, **options):
    return "\n".join(map(str, judged(folder, [size], **options).tensor_parallel[size].problems))


@pytest.fixture
def packed(inputs, tmp_path):
    return lambda **options: (
        run_step("quantize", inputs / "base", tmp_path, method="rtn", group_size=32, **options).path
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name, tmp_path):
    what_if = WhatIf("compressed-tensors", 4, 128)  # which has no fallback for experts
    assert serving(judged(config_of(name, tmp_path), what_if=what_if)) == PUBLISHED[name][-1]


@pytest.mark.parametrize(
    ("name", "size", "arithmetic", "repair"),
    [
        ("Qwen1.5-7B", 4, "11008 / 4 = 2752", "pad the MLP from 11008 to 11264"),
        ("Qwen1.5-14B", 2, "13696 / 2 = 6848", "pad the MLP from 13696 to 13824"),
        ("Qwen2.5-72B", 8, "29568 / 8 = 3696", "pad the MLP from 29568 to 29696"),
    ],
)
def test_a_fault_has_its_tensor_its_arithmetic_and_priced_repairs(
    tmp_path, name, size, arithmetic, repair
):
    verdict = judged(config_of(name, tmp_path), what_if=AWQ).tensor_parallel[size]
    (problem,) = verdict.problems
    assert (problem.code, problem.place) == ("group", "model.layers.0.mlp.down_proj")
    assert arithmetic in problem.message
    costs = {str(way): way.added_bytes for way in verdict.repairs}
    assert list(costs.values()) == sorted(costs.values())
    _, hidden, width, *_ = PUBLISHED[name]
    values = 2 * 3 * hidden * (int(repair.split()[-1]) - width)
    assert costs[repair] == values / 2 + values / 128 * 2.5


def test_smaller_groups_and_slow_kernels(tmp_path):
    small = judged(config_of("SmolLM2-135M", tmp_path), [1, 2, 3], WhatIf("gptq", 4, 64))
    assert serving(small) == [1, 3]
    assert "Marlin" in small.tensor_parallel[3].warnings[0]
    experts = judged(config_of("Qwen3-30B-A3B", tmp_path), what_if=AWQ)
    assert serving(experts) == ALL
    assert [size for size, v in experts.tensor_parallel.items() if not v.warnings] == [1, 2]


def test_experts_that_split_only_by_count_need_expert_parallelism(tmp_path):
    what_if = WhatIf("compressed-tensors", 4, 128)
    verdicts = judged(config_of("Qwen3-30B-A3B", tmp_path), what_if=what_if).tensor_parallel
    assert [v.flags for v in verdicts.values()] == [[], [], *[["--enable-expert-parallel"]] * 2]
    config_of("Qwen3-30B-A3B", tmp_path, num_experts=10)
    assert "768 / 4 = 192 inputs" in faults(tmp_path, 4, what_if=what_if)


def test_where_there_is_no_repair_it_names_what_works(tmp_path):
    said = faults(config_of("Qwen2-7B", tmp_path), 8)
    assert "28 attention heads do not divide by 8" in said
    assert "tensor parallel 4 with `--pipeline-parallel-size 2`" in said
    said = faults(config_of("Baichuan2-7B", tmp_path, hidden_size=5120, num_attention_heads=40))
    assert "ALiBi" in said
    assert "vLLM 0.23 was the last" in said
    assert "`dequantize`, then `quantize`" in faults(FIXTURES / "auto-gptq-4bit-desc-act")
    declared = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    said = faults(config_of("MiniCPM-V 2.6", tmp_path, quantization_config=declared))
    assert "bitsandbytes" in said
    assert "`dequantize`, then `quantize`" in said


def test_each_release_has_its_own_rules(tmp_path):
    for name in ("auto-gptq-4bit-desc-act", "auto-gptq-3bit", "gptqmodel-4bit-asymmetric"):
        assert faults(FIXTURES / name)
        assert not faults(FIXTURES / name, vllm="0.6.6")
    old = judged(FIXTURES / "auto-gptq-3bit", vllm="0.6").tensor_parallel[1]
    assert old.flags == ["--dtype", "float16", "--quantization", "gptq"]
    assert "no longer serves" in faults(config_of("Baichuan2-7B", tmp_path))
    between = judged(tmp_path, vllm="0.20")
    assert serving(between) == ALL
    assert "vLLM 0.20 is judged by the rules of vLLM 0.35" in between.warnings
    assert "predates" in faults(config_of("Qwen3-30B-A3B", tmp_path), vllm="0.6")


def test_a_vision_tower_that_does_not_divide(tmp_path):
    verdict = judged(config_of("Qwen2-VL-2B", tmp_path, vocab_size=384), [3]).tensor_parallel[3]
    assert {problem.code for problem in verdict.problems} == {"kv-heads"}
    config_of(
        "Qwen2-VL-7B",
        tmp_path,
        num_attention_heads=28,
        num_key_value_heads=7,
        vocab_size=448,
        intermediate_size=896,
    )
    assert judged(tmp_path, [7]).tensor_parallel[7].flags == ["--mm-encoder-tp-mode", "data"]
    tower = {"model_type": "idefics3", "vision_config": {"num_attention_heads": 16}}
    assert "vision tower's 16 heads" in faults(config_of("SmolLM2-135M", tmp_path, **tower), 3)


def test_weight_memory_counts_heads_that_ranks_share(inputs):
    found = judged(inputs / "base", [1, 2, 4])
    tensors = load_file(inputs / "base" / "model.safetensors")
    share = lambda name: 1 if "norm" in name else 2 if name[-13] in "kv" and "proj" in name else 4  # noqa: E731
    assert found.tensor_parallel[1].weight_bytes == sum(t.nbytes for t in tensors.values())
    assert found.tensor_parallel[4].weight_bytes == sum(
        t.nbytes / share(n) for n, t in tensors.items()
    )


def test_config_and_tensors_are_compared_both_ways(packed, inputs, tmp_path):
    folder, dense = packed(), shutil.copytree(inputs / "base", tmp_path / "dense")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    models.edit_json(dense / "config.json", quantization_config=declared)
    assert "config.json" in faults(dense)
    models.edit_json(folder / "config.json", quantization_config=None)
    assert "declares no quantization" in faults(folder)


def test_one_expert_left_unpacked(tmp_path):
    base = models.save_model(models.make_model("qwen3_moe"), tmp_path / "base")
    folder = run_step("quantize", base, tmp_path, method="rtn", group_size=32).path
    name = "model.layers.1.mlp.experts.2.up_proj"

    def unpack(tensors):
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{name}.{part}"]
        tensors[f"{name}.weight"] = load_file(base / "model.safetensors")[f"{name}.weight"]

    assert not faults(folder)
    models.edit_tensors(folder / "model.safetensors", unpack)
    assert f"{name}: vLLM fuses this" in faults(folder)


def test_a_skip_list_that_matches_by_substring(packed):
    folder = packed(format="awq")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    declared["modules_to_not_convert"] = ["mlp.gate"]
    models.edit_json(folder / "config.json", quantization_config=declared)
    assert "mlp.gate_proj: by the config's skip list" in faults(folder)


def test_files_that_load_and_then_misbehave_are_flagged(packed):
    folder = packed()
    assert not judged(folder).warnings
    models.edit_json(folder / "tokenizer_config.json", extra_special_tokens=["<|start|>"])
    said = " ".join(judged(folder, vllm="0.6").warnings)
    assert "rope_parameters" in said
    assert "extra_special_tokens" in said
    models.edit_json(folder / "tokenizer_config.json", eos_token="<|pad|>")
    for name in ("config.json", "generation_config.json"):
        models.edit_json(folder / name, eos_token_id=0, dtype="float32")
    said = " ".join(judged(folder).warnings)
    assert "ends a turn with <|end|>, which is no stop token" in said
    assert "float32" in said


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_side_files_are_carried_byte_for_byte_wherever_the_template_is(project, tmp_path, name):
    base = project.folder / "base"
    if name != "chat_template.jinja":
        (base / "chat_template.jinja").rename(tmp_path / "moved")
        (base / name).exists() or (base / name).write_text("{}")
        models.edit_json(base / name, chat_template=models.TEMPLATE)
    (base / "modeling.py").write_text("raise SystemExit")
    (base / "preprocessor_config.json").write_text('{"size":   1}')
    calibration = str(project.folder / "calibration.jsonl")
    ran = run_step("align", run_step("quantize", base, tmp_path, calibration=calibration), tmp_path)
    for file in set(base.iterdir()) - {base / "config.json", base / "model.safetensors"}:
        assert (ran.path / file.name).read_bytes() == file.read_bytes()


def test_the_command(tmp_path):
    old_models.save("baichuan", tmp_path / "old")
    command = [sys.executable, "-X", "importtime", *QUANTSHIP[1:], "inspect", tmp_path / "old"]
    done = subprocess.run([*command, "--tp", "1,3", "--json"], capture_output=True, text=True)
    verdicts = json.loads(done.stdout)["tensor_parallel"]
    assert [p["code"] for p in verdicts["3"]["problems"]][:2] == ["architecture", "heads"]
    assert not verdicts["1"]["ok"]
    assert "rewrite baichuan as llama" in verdicts["1"]["problems"][0]["remedy"]
    assert not {"torch", "prefect"} & {x.split()[-1] for x in done.stderr.splitlines()}
    with pytest.raises(RefusedError, match="no model folder"):
        judged(tmp_path / "absent")


@pytest.mark.slow
def test_a_hub_model_is_judged_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    command = [*QUANTSHIP, "inspect", "HuggingFaceTB/SmolLM2-135M-Instruct", "--group-size", "64"]
    found = json.loads(subprocess.check_output([*command, "--tp", "1,2,3", "--json"]))
    assert [verdict["ok"] for verdict in found["tensor_parallel"].values()] == [True, False, True]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 100_000
