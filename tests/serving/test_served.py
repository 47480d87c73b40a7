"""Tiny quantized models of each kind, served by real vLLM, must give our log-probabilities."""

from dataclasses import dataclass, replace

import pytest
from PIL import Image

from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import RefusedError
from quantship.serving.placement import unsupported_on_cpu
from quantship.system.machine import gpu_count

from support import architectures, models, vision
from support.schemes import describe_quantized
from support.steps import check_step, run_step

# vLLM's latent attention takes only a few sizes of what it caches: here, 256 + 64.
SETTINGS = {
    "deepseek_v3": {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "head_dim": 64, "qk_head_dim": 96}
}
GPTQ, AWQ = {"method": "gptq", "effort": "fast"}, {"method": "awq", "effort": "fast"}
COMPRESSED = GPTQ | {"format": "compressed-tensors"}
EXPERT_PARALLEL = "--enable-expert-parallel"
IN_BFLOAT16 = 0.02  # vLLM will not run Gemma in float16


@dataclass(frozen=True)
class Case:
    model_type: str
    quantize: dict
    ranks: int = 1
    args: str = ""
    gap: float = 0.01  # rounding to float16 gives about 0.001


# Experts are 192 wide, so at two ranks a group of 64 straddles them, and vLLM halves the groups.
CASES = {
    "qwen3_moe-gptq": Case("qwen3_moe", GPTQ),
    "qwen3_moe-awq": Case("qwen3_moe", AWQ),
    "qwen3_moe-compressed": Case("qwen3_moe", COMPRESSED | {"symmetric": False}),
    "qwen3_moe-8-bits": Case("qwen3_moe", GPTQ | {"bits": 8}),
    "qwen3_moe-gptq-tp2": Case("qwen3_moe", GPTQ | {"group_size": 32}, 2),
    "qwen3_moe-awq-tp2": Case("qwen3_moe", AWQ | {"group_size": 32}, 2),
    "qwen3_moe-compressed-tp2": Case("qwen3_moe", COMPRESSED | {"group_size": 32}, 2),
    "qwen3_moe-gptq-halved-groups": Case("qwen3_moe", GPTQ | {"group_size": 64}, 2),
    "qwen3_moe-awq-halved-groups": Case("qwen3_moe", AWQ | {"group_size": 64}, 2),
    "qwen3_moe-expert-parallel": Case("qwen3_moe", GPTQ | {"group_size": 32}, 2, EXPERT_PARALLEL),
    "qwen3_moe-dense-experts": Case("qwen3_moe", COMPRESSED | {"skip": ["experts"]}),
    "qwen2_vl": Case("qwen2_vl", AWQ),
    "qwen3_vl": Case("qwen3_vl", GPTQ),
    "qwen3_vl_moe": Case("qwen3_vl_moe", COMPRESSED),
    "gemma3": Case("gemma3", GPTQ, gap=IN_BFLOAT16),
    "gemma4": Case("gemma4", COMPRESSED, gap=2 * IN_BFLOAT16),
    "mistral3": Case("mistral3", AWQ),
    "deepseek_v3": Case("deepseek_v3", GPTQ),
    "deepseek_v3-tp2": Case("deepseek_v3", COMPRESSED | {"group_size": 32}, 2),
    "glm4_moe": Case("glm4_moe", AWQ),
    "gpt_oss": Case("gpt_oss", COMPRESSED | {"skip": ["experts"]}),
    "qwen3_5": Case("qwen3_5", GPTQ),
    "qwen3_5_moe-tp2": Case("qwen3_5_moe", COMPRESSED | {"group_size": 32}, 2),
    "qwen3_next": Case("qwen3_next", AWQ),
    "nemotron_h": Case("nemotron_h", COMPRESSED),
    "granitemoehybrid": Case("granitemoehybrid", COMPRESSED),
    "lfm2": Case("lfm2", COMPRESSED),
}


def save(model_type, folder):
    settings = SETTINGS.get(model_type, {})
    if model_type in vision.PROCESSING:
        vision.seeing_model(model_type, folder, **settings)
    else:
        models.save_model(architectures.tiny_model(model_type, **settings), folder)
    models.edit_tensors(folder / "model.safetensors", lengthen_memory)
    return folder


def lengthen_memory(tensors):
    """A new recurrent layer forgets within a token or two, which would hide a lost state."""
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor -= 4
        elif name.endswith("dt_bias"):
            tensor /= 8


def picture(model_type, folder):
    """Gemma 4 gets the size that it scales to, since its random tower magnifies any rounding."""
    path = folder / "images" / "2.png"
    if model_type == "gemma4":
        Image.open(path).resize((480, 336)).save(path := folder / "large.png")
    return path


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_vllm_gives_our_log_probabilities(case, tmp_path):
    if 0 < gpu_count() < case.ranks:
        pytest.skip("there are too few GPUs")
    base, prompts = save(case.model_type, tmp_path / "base"), []
    if case.model_type in vision.PROCESSING:
        rows = vision.image_rows(tmp_path / "data")
        prompts = [{"ask": "Is the kite red?", "image": picture(case.model_type, rows.parent)}]
    else:
        rows = models.write_ids(tmp_path / "rows.jsonl", models.token_rows())
    quantized = run_step("quantize", base, tmp_path, calibration=str(rows), **case.quantize)
    ran = run_step(
        "smoke",
        quantized,
        tmp_path,
        target={"tensor_parallel": [case.ranks]},
        prompts=prompts,
        args=case.args,
        max_tokens=32,
        require={"stop": False, "no_loops": False},  # its weights are random
    )
    assert (ran.metrics["tensor_parallel"], len(ran.metrics["replies"])) == (
        case.ranks,
        2 + len(prompts),
    )
    assert ran.metrics["logprob_gap"] < case.gap


@pytest.mark.skipif(bool(gpu_count()), reason="there is a GPU")
def test_what_the_cpu_kernels_lack_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(RefusedError, match="CPU kernels have no sparse attention"):
        check_step("smoke", save("deepseek_v32", tmp_path / "sparse"))
    assert check_step("smoke", save("qwen3_moe", tmp_path / "experts")).options.tensor_parallel == 1


INT8_INPUTS = PRESETS["W8A8"].inputs


@pytest.mark.parametrize(
    ("scheme", "lacking"),
    [
        *((name, None) for name in PRESETS),
        (replace(PRESETS["W4A16"], inputs=INT8_INPUTS), "int4 weights with int8 activations"),
        (
            replace(PRESETS["W8A8"], inputs=replace(INT8_INPUTS, symmetric=False)),
            "activations with zero points",
        ),
    ],
)
def test_a_scheme_is_named_if_the_cpu_kernels_lack_it(inputs, scheme, lacking):
    model = describe_quantized(Checkpoint(inputs / "base").info, scheme, kv_cache=True)
    assert unsupported_on_cpu(model) == lacking


def test_the_cpu_kernels_have_no_fp8_cache_for_latent_attention(tmp_path):
    dense = Checkpoint(save("deepseek_v3", tmp_path)).info
    assert not unsupported_on_cpu(describe_quantized(dense, "FP8"))
    assert "latent" in unsupported_on_cpu(describe_quantized(dense, "FP8", kv_cache=True))
