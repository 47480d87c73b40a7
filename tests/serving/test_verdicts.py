"""What the rules say of each architecture, and where they must say that they do not know."""

import json
from dataclasses import replace

import pytest
import transformers

import quantship
from quantship.checkpoint.schemes import Scheme
from quantship.cli import terminal
from quantship.errors import RefusedError
from quantship.model.catalog import structure_of
from quantship.planner.inspection import WhatIf, inspect
from quantship.quantization.layout import quantized_layout
from quantship.serving import server
from quantship.serving.advice import verdict
from quantship.serving.rules import ShardChecker, is_covered
from quantship.serving.versions import CURRENT
from quantship.steps import STEPS
from quantship.steps.common.options import Target
from quantship.steps.smoke import Smoke

from support import models
from support.architectures import LISTED, SHARED, tiny_model
from support.hollow import write_hollow
from support.project import PUBLISH, ROUND
from support.random_models import declaring, described
from support.steps import run_step

AWQ = WhatIf("awq", 4, 128)


def packed(dense, format="gptq", skip=(), symmetric=True):
    return quantized_layout(dense, format, Scheme(4, 32, symmetric), skip)


def codes(model, ranks=1):
    return {problem.code for problem in verdict(ShardChecker(model, CURRENT), ranks).problems}


def quantize_check(model, ranks=1, **options):
    step = STEPS["quantize"]
    return step.check(step.options(method="rtn", **options), model, Target(tensor_parallel=ranks))


def default_verdicts(model_type, folder):
    """Yield what `inspect` says of a type's default config, dense and quantized."""
    config = transformers.AutoConfig.for_model(model_type)
    (folder / "config.json").write_text(config.to_json_string(use_diff=False))
    for what_if in (None, AWQ):
        found = inspect(str(folder), [1, 2], CURRENT, what_if)
        yield found.weight_bytes, {size.status for size in found.tensor_parallel.values()}


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("model_type", [name for name in SHARED if is_covered(name)])
def test_a_covered_default_config_gets_a_verdict(tmp_path, model_type):
    (dense, said), (quantized, said_quantized) = default_verdicts(model_type, tmp_path)
    assert "unknown" not in said | said_quantized
    assert dense / 4 < quantized < dense
    if model_type == "qwen3_next":  # 80 billion weights
        assert 40e9 < quantized < 50e9


@pytest.mark.slow
def test_no_other_default_config_crashes_or_gets_a_guess(tmp_path):
    assert all(map(is_covered, LISTED))
    for model_type in (name for name in SHARED if not is_covered(name)):
        assert list(default_verdicts(model_type, tmp_path)) == [(0, {"unknown"})] * 2, model_type


@pytest.mark.parametrize("what_if", [None, AWQ])
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "falcon_h1"}, "`falcon_h1` models"),
        ({"architectures": ["KiteForCausalLM"]}, "the class `KiteForCausalLM`"),
        ({"model_type": "qwen3", "hidden_act": "gelu"}, "`hidden_act: gelu`"),
    ],
)
def test_what_the_rules_do_not_cover_is_unknown(tmp_path, capsys, config, reason, what_if):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama"} | models.SHAPE | config)
    )
    found = inspect(str(tmp_path), [2], CURRENT, what_if)
    said = found.to_json()["tensor_parallel"]["2"]
    assert (said["ok"], said["verdict"], said["weight_bytes_per_gpu"]) == (False, "unknown", 0)
    assert reason in said["problems"][0]["message"]
    terminal.show_inspection(found)
    shown = "".join(capsys.readouterr())
    assert "tensor parallel 2: unknown" in shown
    assert "iB" not in shown


def test_an_uncovered_type_goes_through_with_its_verdict_unknown(project):
    models.save_model(tiny_model("starcoder2"), project.folder / "other")
    project.write(ROUND, {"uses": "check-shards"}, PUBLISH, model="other")
    assert "unknown" in " ".join(quantship.plan(project.spec, store=project.store).warnings)
    steps = project.run_here()
    said = steps["check-shards"]["metrics"]["tensor_parallel"]["1"]
    assert (said["ok"], said["verdict"]) == (False, "unknown")
    assert steps["publish"]["metrics"]["serve_proved"] is False
    with pytest.raises(RefusedError, match="`align` cannot tell what to repair"):
        run_step("align", project.folder / "other", project.folder)


def test_thin_linears_and_routers_stay_dense_and_are_declared():
    dense = described("qwen3_next")
    model = packed(dense, "awq")
    left = {name.rpartition(".")[2] for name in set(structure_of(dense).linears) - {*model.packed}}
    assert left == {"in_proj_ba", "shared_expert_gate"}
    assert {"layers.0.mlp.gate", "layers.0.linear_attn.in_proj_ba"} < {
        *model.declared["modules_to_not_convert"]
    }


def test_the_default_format_gives_way_only_where_it_does_not_serve():
    llama_4 = described("llama4_text")
    assert codes(packed(llama_4)) == codes(packed(llama_4, "compressed-tensors", (), False))
    assert codes(packed(llama_4)) == {"format"}
    checked = quantize_check(llama_4)
    assert (checked.options.format, codes(checked.model)) == ("compressed-tensors", set())
    assert quantize_check(llama_4, format="awq").options.format == "awq"
    assert quantize_check(described("qwen3_moe"), 2).options.format == "gptq"


def test_gpt_oss_keeps_its_experts_dense_if_it_is_to_be_served(project):
    write_hollow(described("gpt_oss"), project.folder / "oss")

    def warnings(*steps, **top):
        spec = project.write(*steps, model="oss", **top)
        return " ".join(quantship.plan(spec, store=project.store).warnings)

    assert "it will not serve: vLLM 0.35 does not load the experts" in warnings(ROUND)
    assert "its experts stay in 16 bits" in warnings(ROUND, PUBLISH)
    with pytest.raises(RefusedError, match="`skip: experts`"):
        warnings(ROUND, target={"tensor_parallel": 2})


def test_a_mamba_layer_with_one_group_splits_only_unpacked():
    dense = described("granitemoehybrid")
    assert (codes(packed(dense)), codes(packed(dense), 2)) == (set(), {"mamba"})
    assert not codes(packed(dense, skip=["in_proj"]), 2)


def test_classifiers_and_embedders_get_their_flags():
    for name, task in (("Qwen3ForSequenceClassification", "classify"), ("Qwen3Model", "embed")):
        checker = ShardChecker(packed(described("qwen3", name)), CURRENT)
        assert checker.flags(1) == ["--runner", "pooling", "--convert", task]
        assert not checker.problems(1) + checker.streaming_problems()


def test_settings_that_only_vllm_reads_are_given_to_it():
    model = described("deepseek_v3", kv_lora_rank=64, qk_rope_head_dim=32)
    config = {key: value for key, value in model.config.items() if key != "scoring_func"}
    checker = ShardChecker(replace(model, config=config), CURRENT)
    flag, settings = checker.flags(1)
    assert (flag, json.loads(settings)["scoring_func"]) == ("--hf-overrides", "sigmoid")
    assert "latent heads of 320, 512, 576, not 96" in checker.unknown
    assert codes(checker.model, 3) == {"heads"}


def test_vllm_is_not_asked_to_track_the_biases_that_it_gives_gptq_experts():
    dense = described("qwen3_moe")
    exports = (packed(dense), packed(dense, "awq"), packed(dense, skip=["experts"]))
    assert [ShardChecker(m, CURRENT).tracks_weights() for m in exports] == [False, True, True]


def test_gptq_declares_skipped_experts():
    model = packed(described("qwen3_moe"), skip=["experts"])
    assert not codes(model)
    routers = {rule: {} for rule in model.declared["dynamic"] if "experts" not in rule}
    assert codes(declaring(model, dynamic=routers)) == {"skip-list"}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_vl"])
def test_gptq_needs_no_headers_to_tell_what_is_dense(model_type):
    model = packed(described(model_type))
    assert not ShardChecker(model, CURRENT).streaming_problems()
    bare = declaring(model, dynamic={}, modules_in_block_to_quantize=None)
    assert not codes(bare)
    assert ShardChecker(bare, CURRENT).streaming_problems()


def test_gemma_2_must_be_tied():
    assert not codes(described("gemma2"))
    assert codes(described("gemma2", tie_word_embeddings=False)) == {"head"}


def test_flashinfer_samples_only_where_it_can_be_compiled(tmp_path, monkeypatch):
    launch = server.Launch(["vllm", "serve"], tmp_path, 1, 64, None, track_weights=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv(name := "VLLM_USE_FLASHINFER_SAMPLER", raising=False)
    assert server._variables(launch, tmp_path, tmp_path)[name] == "0"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch()
    assert name not in server._variables(launch, tmp_path, tmp_path)


def test_the_serve_line_is_the_one_that_smoke_proved(inputs, tmp_path):
    target = {"tensor_parallel": [1, 2]}
    checked = run_step("check-shards", inputs / "base", tmp_path, target)
    launch = server.Launch([], checked.path, 2, 64, None, True, ["--tool-call-parser", "hermes"])
    metrics = {"tensor_parallel": 2, "serve_flags": launch.serve_flags}
    (gate,) = checked.ancestors
    smoke = replace(
        gate, options=Smoke(), record={**gate.record, "uses": "smoke", "metrics": metrics}
    )
    other_bytes = replace(smoke, given=replace(smoke.given, digest="0"))
    said = []
    for ancestor in (smoke, other_bytes):
        given = replace(checked, ancestors=(ancestor,))
        ran = run_step("publish", given, tmp_path, target, to=tmp_path / f"to-{len(said)}")
        said.append((ran.metrics["serve"].partition(" test ")[2], ran.metrics["serve_proved"]))
    assert said == [
        ("--tensor-parallel-size 2 --tool-call-parser hermes", True),
        ("--tensor-parallel-size 1", False),
    ]


def test_vllm_is_told_that_qwen3_vl_interleaves_its_positions():
    flag, settings = ShardChecker(described("qwen3_vl"), CURRENT).flags(1)
    assert flag == "--hf-overrides"
    assert json.loads(settings)["text_config"]["rope_parameters"]["mrope_interleaved"]
