"""What the rules say of each scheme, and of mixes, from headers alone."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.schemes import PRESETS, Scheme
from quantship.model.catalog import structure_of
from quantship.serving.advice import verdict
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import rules_for

from support.hollow import write_hollow
from support.random_models import as_published, declaring, described, in_mxfp4, with_one_apart
from support.schemes import describe_quantized

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
INT4, INT8 = Scheme(4, 128, True), Scheme(8, 64, True)
BLOCK_0 = "model.layers.0"


def llama(**sizes):
    return described("llama", **SIZES | {"intermediate_size": 2048} | sizes)


def mixture(width=1024, **sizes):
    return described("qwen3_moe", **SIZES | {"moe_intermediate_size": width} | sizes)


def checker_of(model, vllm="0.35"):
    """Judge it as `inspect` would, from its files."""
    with tempfile.TemporaryDirectory() as folder:
        read = describe(local_folder(write_hollow(model, Path(folder) / "model")))
    return ShardChecker(read, rules_for(vllm))


def said(model, ranks=1, vllm="0.35"):
    return verdict(checker_of(model, vllm), ranks)


def the_problem(model, ranks=1, vllm="0.35"):
    problem, *others = said(model, ranks, vllm).problems
    assert {other.code for other in others} <= {problem.code}
    return problem


def with_targets(model, **targets):
    groups = model.declared["config_groups"]
    return declaring(model, config_groups={k: groups[k] | {"targets": targets[k]} for k in targets})


@pytest.mark.parametrize("name", PRESETS)
def test_every_scheme_serves_with_and_without_experts(name):
    for dense in (llama(), mixture()):
        checker = checker_of(describe_quantized(dense, name, kv_cache=True))
        assert [verdict(checker, ranks).status for ranks in (1, 2, 4)] == ["serves"] * 3
        needs_bfloat16 = name in ("W4AFP8", "MXFP4", "MXFP4A16")
        assert checker.flags(4) == ["--dtype", "bfloat16"] * needs_bfloat16


@pytest.mark.parametrize(
    ("scheme", "overrides", "format"),
    [
        ("NVFP4", {"self_attn": "FP8_DYNAMIC", "layers.1.mlp": INT8}, "compressed-tensors"),
        (INT4, {"mlp.down_proj": Scheme(3, 32, False), "o_proj": None}, "compressed-tensors"),
        (INT4, {"o_proj": INT8}, "gptq"),
    ],
)
def test_a_sound_mix_serves(scheme, overrides, format):
    for dense in (llama(), mixture()):
        mixed = describe_quantized(dense, scheme, overrides, format=format)
        assert said(mixed, 2).status == "serves"


def test_each_module_is_held_to_its_own_scheme_only():
    dense = llama(intermediate_size=2112)  # which halves into groups of 16, and not of 64
    assert not said(describe_quantized(dense, INT8, {"down_proj": "NVFP4"}), 2).problems
    problem = the_problem(describe_quantized(dense, "NVFP4", {"down_proj": INT8}), 2)
    assert (problem.code, problem.place) == ("group", f"{BLOCK_0}.mlp.down_proj")


@pytest.mark.parametrize(
    "module", ["self_attn.v_proj", "mlp.experts.0.down_proj", "mlp.experts.3.up_proj"]
)
def test_fused_layers_and_a_blocks_experts_must_be_alike(module):
    dense, module = mixture(), f"{BLOCK_0}.{module}"
    model = with_one_apart(dense, describe_quantized(dense, "FP8_DYNAMIC"), module, PRESETS["W8A8"])
    problem = the_problem(model)
    assert (problem.code, problem.place) == ("mixed", module)
    assert problem.message.endswith("FP8_DYNAMIC, but it holds W8A8")
    assert problem.remedy.startswith("There is no exact repair")


def test_targets_are_resolved_as_vllm_resolves_them():
    model = describe_quantized(llama(), INT4, {"self_attn": INT8})
    groups = model.declared["config_groups"]
    rest, named = sorted(groups, key=lambda key: groups[key]["weights"]["num_bits"])
    assert not said(with_targets(model, **{named: ["re:.*self_attn"], rest: ["Linear"]})).problems
    # The fused module's own name comes before its parts'.
    targets = {named: [r"re:.*\.[qkvo]_proj$"], rest: ["re:.*qkv_proj", "Linear"]}
    problem = the_problem(with_targets(model, **targets))
    assert (problem.code, problem.place) == ("targets", f"{BLOCK_0}.self_attn.q_proj")
    assert "takes this for W4A16, but it holds int8 in groups of 64" in problem.message
    assert "correct the quantization config" in problem.remedy


def test_a_bare_models_exact_names_match_only_where_vllm_completes_them():
    for model_type, codes in (("llama", set()), ("qwen3", {"skip-list"})):
        model = describe_quantized(described(model_type, f"{model_type.title()}Model"), "W8A8")
        named = with_targets(model, group_0=list(model.packed))
        assert {problem.code for problem in said(named).problems} == codes


def test_gptq_patterns_must_match_the_fused_name():
    model = describe_quantized(llama(), INT4, {"self_attn": INT8}, format="gptq")
    parts = {r"+:.*\.[qkvo]_proj": {"bits": 8, "group_size": 64}}
    assert the_problem(declaring(model, bits=4, group_size=128, dynamic=parts)).code == "targets"
    reordered = {
        pattern: own | {"desc_act": True} for pattern, own in model.declared["dynamic"].items()
    }
    assert the_problem(declaring(model, dynamic=reordered)).code == "desc-act"
    experts = describe_quantized(mixture(), INT4, {"experts": INT8}, format="gptq")
    assert said(experts).status == "unknown"


def test_a_mix_needs_a_format_in_each_group():
    model = describe_quantized(llama(), INT4, {"self_attn": "FP8_DYNAMIC"})
    groups = {k: g | {"format": None} for k, g in model.declared["config_groups"].items()}
    problem = the_problem(declaring(model, config_groups=groups))
    assert "only as `format: pack-quantized`, not mixed-precision" in problem.message


def test_a_declared_cache_needs_every_scale():
    model = describe_quantized(llama(), "FP8_DYNAMIC", kv_cache=True)
    scale = "model.layers.1.self_attn.v_scale"
    problem = the_problem(
        replace(model, tensors={n: t for n, t in model.tensors.items() if n != scale})
    )
    assert (problem.code, problem.place) == ("kv-cache", scale)
    in_int8 = model.declared["kv_cache_scheme"] | {"type": "int"}
    assert the_problem(declaring(model, kv_cache_scheme=in_int8)).code == "kv-cache"
    unused = checker_of(declaring(model, kv_cache_scheme=None))
    assert not unused.problems(1)
    assert "only with `--kv-cache-dtype fp8`" in unused.warnings[0]


@pytest.mark.parametrize(
    ("name", "sizes", "serves", "fails", "words"),
    [
        ("FP8_BLOCK", {"intermediate_size": 2176}, 1, 2, "2176 / 2 = 1088 outputs do not fill"),
        ("FP8_BLOCK", {"head_dim": 64, "num_key_value_heads": 2}, 1, 2, "128 / 2 = 64 outputs"),
        ("NVFP4A16", {"intermediate_size": 2080}, 2, 4, "520 inputs are not a multiple"),
        ("MXFP4", {"intermediate_size": 2080}, 1, 2, "1040 inputs are not a multiple"),
        (
            "W4AFP8",
            {"head_dim": 32, "num_attention_heads": 32, "num_key_value_heads": 4},
            2,
            4,
            "256 + 32 + 32 = 320 outputs do not fill",
        ),
    ],
)
def test_a_rank_needs_whole_groups_blocks_and_tiles(name, sizes, serves, fails, words):
    model = describe_quantized(llama(**sizes), name)
    assert said(model, serves).status == "serves"
    assert words in the_problem(model, fails).message


@pytest.mark.parametrize(
    ("name", "parts_from"),
    [("W4AFP8", 2), ("MXFP4", 4), ("FP8_BLOCK", 4), ("NVFP4", 8), ("NVFP4A16", 16)],
)
def test_experts_that_a_kernel_cannot_split_are_kept_whole(name, parts_from):
    checker = checker_of(describe_quantized(mixture(768, num_local_experts=8), name))
    sizes = [n for n in (1, 2, 4, 8) if "--enable-expert-parallel" in checker.flags(n)]
    assert sizes == [n for n in (1, 2, 4, 8) if n >= parts_from]
    assert not checker.problems(8)


@pytest.mark.parametrize("kind", ["blocks", "dynamic", "static", "FP8", "NVFP4", "W4A16_NVFP4"])
def test_official_fp8_and_modelopt_get_a_verdict(kind):
    dense = mixture(768)
    model = as_published(dense, structure_of(dense).linears, kind, kv_cache=True)
    found = said(model, 4)
    assert (found.status, found.flags) == (
        "serves",
        ["--enable-expert-parallel"] * (kind == "blocks"),
    )
    unlisted = declaring(
        replace(model, declared=model.config["quantization_config"]),
        ignore=[],
        modules_to_not_convert=[],
    )
    assert f"{BLOCK_0}.mlp.gate" in {problem.place for problem in said(unlisted).problems}


def test_gpt_oss_serves_in_mxfp4():
    model = in_mxfp4(described("gpt_oss", num_attention_heads=8))
    checker = checker_of(model)
    assert [verdict(checker, ranks).status for ranks in (1, 2)] == ["serves"] * 2
    assert the_problem(model, 4).message == "2 key and value heads are fewer than 4 ranks"
    assert model.size / 2 < checker.weight_bytes(2) < 0.6 * model.size


@pytest.mark.parametrize(
    ("name", "on_0_6", "on_0_20"),
    [
        *((name, "serves", "serves") for name in ("W4A16", "W8A8", "FP8", "FP8_DYNAMIC")),
        *((name, "fails", "unknown") for name in ("FP8_BLOCK", "NVFP4A16", "MXFP4", "W4AFP8")),
    ],
)
def test_an_older_release_is_not_guessed_at(name, on_0_6, on_0_20):
    model = describe_quantized(llama(), name)
    old, between = said(model, 1, "0.6"), said(model, 1, "0.20")
    assert (old.status, between.status) == (on_0_6, on_0_20)
    assert [(p.message, p.code) for p in old.problems] in (
        [],
        [(f"vLLM 0.6 predates {name}", "too-new")],
    )


def test_older_releases_and_mixes_and_caches():
    mixed = describe_quantized(llama(), INT4, {"self_attn": "FP8_DYNAMIC"})
    assert the_problem(mixed, vllm="0.7").code == "too-new"
    assert said(mixed, vllm="0.20").status == "unknown"
    cached = describe_quantized(llama(), "FP8", kv_cache=True)
    assert said(cached, vllm="0.6").flags == ["--kv-cache-dtype", "fp8"]


def test_a_layer_that_shares_anothers_cache_needs_scales_too():
    model = describe_quantized(described("gemma4_text"), "FP8_DYNAMIC", kv_cache=True)
    sharing = [n.replace("q_proj", "k_") for n in model.packed if n.endswith("self_attn.q_proj")][
        -1
    ]
    assert f"{sharing}proj" not in model.packed
    others = {name: t for name, t in model.tensors.items() if name != f"{sharing}scale"}
    assert the_problem(replace(model, tensors=others)).code == "kv-cache"


@pytest.mark.parametrize("model_type", ["deepseek_v3", "lfm2"])
def test_a_cache_whose_scales_vllm_has_no_use_for_is_refused(model_type):
    problem = the_problem(describe_quantized(described(model_type), "W8A8", kv_cache=True))
    assert (problem.code, "leave `kv_cache` out" in problem.remedy) == ("kv-cache", True)


def test_fp8_blocks_need_rounded_inputs():
    weights_only = replace(PRESETS["FP8_BLOCK"], inputs=None)
    assert "`input_activations`" in the_problem(describe_quantized(llama(), weights_only)).message


def test_a_scheme_with_no_known_kernel_is_unknown():
    w4a8 = replace(INT4, inputs=PRESETS["W8A8"].inputs)
    assert (
        "do not cover int4 in groups of 128, with int8"
        in the_problem(describe_quantized(llama(), w4a8)).message
    )
    assert said(describe_quantized(llama(), w4a8)).status == "unknown"


def test_vllm_is_not_asked_to_track_input_scales_that_nvfp4a16_has_none_of():
    def tracks(dense, *schemes):
        return checker_of(describe_quantized(dense, *schemes)).tracks_weights()

    assert tracks(llama(), "NVFP4A16")
    assert tracks(mixture(), "NVFP4A16", {"experts": "NVFP4"})
    assert not tracks(mixture(), "FP8", {"layers.1.mlp": "NVFP4A16"})
