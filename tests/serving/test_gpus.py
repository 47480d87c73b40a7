"""GPUs' names, how each runs a scheme, and what fits on it."""

import pytest
import torch

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import RefusedError
from quantship.serving.cache import Attention, Cache, cache_of
from quantship.serving.fit import gpu_verdict
from quantship.serving.gpus import GPUS, find_gpu, served_inputs, support
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import rules_for

from support import architectures, models
from support.hollow import LLAMA_8B, described
from support.schemes import describe_quantized

GIB = 2**30
SMALL = LLAMA_8B | {"num_hidden_layers": 2}


def judged(model, gpu, sizes=(1,), vllm="0.35", **serve):
    return gpu_verdict(ShardChecker(model, rules_for(vllm)), find_gpu(gpu), sizes, serve)


def levels(model, gpu, **options):
    return {name: found.level for name, found in judged(model, gpu, **options).schemes.items()}


def test_a_gpu_is_found_by_the_names_that_people_and_nvidia_smi_give_it():
    names = {
        "h100": "H100",
        "NVIDIA H100 80GB HBM3": "H100",
        "H100-PCIe": "H100",
        "NVIDIA A100-SXM4-80GB": "A100-80GB",
        "NVIDIA A100 80GB PCIe": "A100-80GB",
        "a100_80": "A100-80GB",
        "A100 40G": "A100-40GB",
        "a100": "A100-40GB",
        "Tesla T4": "T4",
        "a10g": "A10G",
        "rtx 4090": "RTX 4090",
        "rtx4090": "RTX 4090",
        "NVIDIA GeForce RTX 5090": "RTX 5090",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX PRO 6000",
        "NVIDIA B300 SXM6 AC": "B300",
        "sm_86 48gb": "sm86 48GB",
    } | {name: name for name in (*GPUS, "sm120 16GB")}
    assert {written: find_gpu(written).name for written in names} == names
    assert find_gpu("sm120 16GB").capability == (12, 0)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("H1000", "H100"),
        ("L40", "L40S"),
        ("H100 40GB", "H100"),
        ("RTX 4090 Laptop GPU", ""),
        ("A100 MIG 1g.10gb", ""),
        ("MI300X", ""),
        ("sm86", ""),
        ("", ""),
    ],
)
def test_another_card_is_never_taken_for_one_with_a_like_name(name, meant):
    with pytest.raises(RefusedError, match="does not know the GPU") as raised:
        find_gpu(name)
    assert f"Did you mean `{meant}`?" in str(raised.value) or not meant
    assert "sm86 48GB" in str(raised.value)


def test_each_scheme_runs_as_vllms_kernels_allow():
    cards = [GPUS[name] for name in ("T4", "A100-80GB", "L4", "H100", "B200", "RTX 5090")]
    marks = {"native": "N", "fallback": "f", "none": "-"}
    assert {
        name: "".join(marks[support(scheme, gpu).level] for gpu in cards)
        for name, scheme in PRESETS.items()
    } == {
        "W4A16": "NNNNNN",
        "W8A16": "NNNNNN",
        "NVFP4A16": "NNNNNN",
        "MXFP4A16": "-NNNNN",
        "W8A8": "NNNN--",
        "FP8": "ffNNNN",
        "FP8_DYNAMIC": "ffNNNN",
        "FP8_BLOCK": "fffNNN",
        "NVFP4": "ffffNN",
        "MXFP4": "-fffNN",
        "W4AFP8": "---N--",
    }


def test_activations_are_rounded_only_where_the_gpu_rounds_them():
    a100, l4, b200 = GPUS["A100-40GB"], GPUS["L4"], GPUS["B200"]
    fp8, block = PRESETS["FP8"], PRESETS["FP8_BLOCK"]
    assert served_inputs(fp8, None) == served_inputs(fp8, l4) == fp8.inputs
    assert served_inputs(fp8, a100) is served_inputs(block, l4) is None
    assert served_inputs(block, l4, experts=True) == block.inputs
    assert served_inputs(PRESETS["MXFP4A16"], b200) == PRESETS["MXFP4"].inputs
    assert served_inputs(PRESETS["MXFP4"], l4) is served_inputs(PRESETS["NVFP4A16"], b200) is None


def test_the_traps_of_each_gpu_are_refused_or_named():
    dense = described(SMALL)

    def quantized(scheme, **options):
        return describe_quantized(dense, scheme, **options)

    assert "rounds its activations" in judged(quantized("MXFP4A16"), "B200").warnings[0]
    assert "linear_backend: triton" in judged(quantized("W8A8"), "B200").problems[0].remedy
    assert levels(quantized("W8A8"), "B200", linear_backend="triton") == {"W8A8": "fallback"}
    assert "float16" in judged(quantized("W4AFP8"), "H100", dtype="half").problems[0].message
    assert levels(quantized("W4A16"), "B200", vllm="0.6") == {"vLLM 0.6": "none"}

    assert "DeepGEMM" in judged(quantized("FP8_BLOCK"), "H100").warnings[0]
    assert "DeepGEMM" not in str(judged(quantized("FP8_BLOCK"), "L4").warnings)

    cached = quantized("W4A16", kv_cache=True)
    by_gpu = [levels(cached, gpu)["FP8 KV cache"] for gpu in ("T4", "A100", "L4")]
    assert by_gpu == ["none", "fallback", "native"]
    assert "FP8 KV cache" not in levels(cached, "T4", kv_cache_dtype="float16")
    assert levels(dense, "T4", kv_cache_dtype="fp8")["FP8 KV cache"] == "none"

    assert levels(dense, "T4") == {"bfloat16": "fallback"}
    assert levels(dense, "T4", dtype="bfloat16") == {"bfloat16": "none"}
    gemma = described(SMALL | {"model_type": "gemma2", "head_dim": 128, "architectures": []})
    assert levels(describe_quantized(gemma, "W4A16"), "T4")["bfloat16"] == "none"
    on_t4, on_l4 = (judged(gemma, gpu).fits[1].weight_bytes for gpu in ("T4", "L4"))
    assert on_t4 == 2 * on_l4  # in float32


def test_a_context_takes_each_ranks_heads_and_the_longest_that_fits_does():
    dense = described(LLAMA_8B)
    fits = judged(dense, "L4", [1, 2, 3, 8, 16]).fits
    # 128 KiB a token. Beyond its 8 heads of keys, ranks hold copies; at 3 it does not load.
    assert {n: fit.cache_bytes / GIB for n, fit in fits.items()} == {1: 16, 2: 8, 8: 2, 16: 2}
    assert [fit.fits for fit in fits.values()] == [False, True, True, True]
    longest = fits[1].longest_context
    assert judged(dense, "L4", max_model_len=longest).fits[1].fits
    assert not judged(dense, "L4", max_model_len=longest + 1).fits[1].fits
    assert judged(dense, "L4", max_model_len="auto").fits[1].context == longest
    assert not judged(dense, "L4", gpu_memory_utilization=0.5).fits[1].holds_weights
    halved = describe_quantized(dense, "FP8_DYNAMIC", kv_cache=True)
    assert judged(halved, "L4").fits[1].cache_bytes == 8 * GIB


def test_a_window_keeps_its_tokens_and_those_in_flight_and_a_latent_is_on_every_rank():
    windowed = Cache((Attention(256, 2, window=1024), Attention(256, 2)), state_bytes=0)
    assert windowed.size(512, 1, 2, in_flight=4096) == 2 * 512 * 512
    assert windowed.size(65536, 1, 2, in_flight=4096) == (1024 + 4096 + 65536) * 512
    assert Cache((Attention(576, 1),) * 61, 0).size(16, 8, 2, 0) == 16 * 70_272  # DeepSeek-V3
    gemma = SMALL | {"model_type": "gemma2", "head_dim": 128, "sliding_window": 4096}
    assert [layer.window for layer in cache_of(described(gemma)).attention] == [4096, 0]
    qwen = SMALL | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}
    assert [layer.window for layer in cache_of(described(qwen)).attention] == [0, 0]


@pytest.mark.slow
@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "model_type",
    """phi3 mistral gemma2 gemma3_text gemma4_text llama4_text gpt_oss olmo3 deepseek_v3 qwen3_next
    qwen3_5_text nemotron_h granitemoehybrid lfm2""".split(),
)
def test_the_cache_holds_what_transformers_own_does(model_type, tmp_path):
    model = architectures.tiny_model(model_type)
    cache = cache_of(describe(local_folder(models.save_model(model, tmp_path / "model"))))
    with torch.no_grad():
        layers = model.float()(torch.tensor([[5]]), use_cache=True).past_key_values.layers
    attending = [x for x in layers if getattr(x, "keys", None) is not None and x.keys.numel()]
    assert cache.attention == tuple(
        Attention(
            x.keys.numel() + x.values.numel(), x.keys.shape[1], getattr(x, "sliding_window", 0)
        )
        for x in attending
    )
    states = (
        itemsize * state.numel()
        for layer in layers
        for name, itemsize in (("conv_states", 2), ("recurrent_states", 4))
        for state in getattr(layer, name, {}).values()
        if state is not None
    )
    assert cache.state_bytes == sum(states)
