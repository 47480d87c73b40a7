"""Ask vLLM 0.35 itself, in its own environment: oracle.py CASES.json ANSWERS.json

Each case is a folder, the flags of `vllm serve`, and a compute capability. vLLM builds its real
model as the last rank of faked GPUs, on tensors without data, and its real loaders fill it from the
folder's header. Each answer has its refusal, if any, the parameters that its own tracking says were
never loaded, and what it took from a compressed-tensors config for each module.
"""

import ast
import contextlib
import importlib
import json
import logging
import os
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1")

import torch
from safetensors.torch import _TYPES
from transformers import AutoConfig, Qwen2Config, SiglipVisionConfig
from vllm import config as settings
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils.humming import priority
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string, set_default_torch_dtype

Platform = type(current_platform)
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
OPERATIONS = """
    silu_and_mul gelu_and_mul gelu_tanh_and_mul gelu_quick relu_squared rotary_embedding
""".split()
# What the compiled extension answers: the least capability that has each kernel.
KERNELS = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
WIDE = {torch.float16, torch.bfloat16, torch.float32}
TRIAL = ["--skip-tokenizer-init", "--enforce-eager", "--max-model-len", "64"]


class MiniCPMVConfig(Qwen2Config):
    """Stands for the remote code's, which vLLM needs only for the sizes."""

    model_type = "minicpmv"
    vision_config = SiglipVisionConfig(num_attention_heads=16, num_hidden_layers=1)


def group(size):
    rank = size - 1
    devices = SimpleNamespace(size=lambda: size, rank=lambda: rank)
    ends = {"is_first_rank": True, "is_last_rank": True, "device": torch.device("meta")}
    return SimpleNamespace(
        world_size=size, rank_in_group=rank, rank=rank, device_group=devices, **ends
    )


def stored_tensors(folder):
    with (folder / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    del header["__metadata__"]
    return [(n, torch.empty(t["shape"], dtype=_TYPES[t["dtype"]])) for n, t in header.items()]


def copy_codes(target, source, *rest, copy=torch.Tensor.copy_, **settings):
    """A cast from one kind of code to another would load, and then compute garbage."""
    types = {target.dtype, getattr(source, "dtype", target.dtype)}
    assert len(types) == 1 or types <= WIDE or target.numel() <= 2, f"it casts between {types}"
    return copy(target, source, *rest, **settings)


@classmethod
def attention_backend(
    cls, backend, attn_selector_config, choose=Platform.get_attn_backend_cls, **rest
):
    """The CPU's, which is never run, and so can stand in for one that has an FP8 cache."""
    return choose(backend, attn_selector_config._replace(kv_cache_dtype="auto"), **rest)


@classmethod
def supports_fp8(cls):
    return cls.has_device_capability(89)


def is_true(tensor, convert=torch.Tensor.__bool__):
    """Checks of values, which these tensors do not have, find no fault."""
    return not tensor.is_meta and convert(tensor)


def load(folder, flags):
    chosen = EngineArgs.from_cli_args(PARSER.parse_args(["--model", str(folder), *TRIAL, *flags]))
    ranks = chosen.tensor_parallel_size
    config = settings.VllmConfig(
        model_config=(model_config := chosen.create_model_config()),
        cache_config=settings.CacheConfig(
            cache_dtype=resolve_kv_cache_dtype_string(chosen.kv_cache_dtype, model_config)
        ),
        parallel_config=settings.ParallelConfig(
            tensor_parallel_size=ranks, enable_expert_parallel=chosen.enable_expert_parallel
        ),
        compilation_config=settings.CompilationConfig(custom_ops=["none"]),
    )
    config.device_config.device = torch.device("meta")
    groups = dict.fromkeys(("_PP", "_DP", "_DCP", "_PCP"), group(1))
    fusions = getattr(get_model_cls(config.model_config), "packed_modules_mapping", {})
    with (
        patch.dict(fusions),  # vLLM adds to it, which would change later cases
        patch.multiple(parallel_state, **groups, _TP=group(ranks), _EP=group(ranks)),
        patch.object(Platform, "_enum", PlatformEnum.CUDA),
        settings.set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        model = initialize_model(config)
        with patch.multiple(torch.Tensor, copy_=copy_codes, __bool__=is_true):
            loaded = model.load_weights(stored_tensors(folder))
    for name, layer in model.named_modules():
        own = getattr(getattr(layer, "quant_method", None), "quant_config", None)
        size = getattr(own, "group_size", -1)
        if isinstance(layer, LinearBase) and hasattr(layer, "scales") and size > 0:
            # It loads this, and its kernel then fails or reads the wrong scales.
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            assert len(layer.scales) * size == inputs, f"{name}: scales do not cover its inputs"
        if (size := getattr(getattr(layer, "scheme", None), "group_size", None) or -1) > 0:
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            assert inputs % size == 0, f"{name}: scales do not cover its inputs"
    caches = {n: layer for n, layer in model.named_modules() if hasattr(layer, "_k_scale")}
    in_fp8 = [name for name, layer in caches.items() if layer.kv_cache_dtype.startswith("fp8")]
    scales = {f"{name}.{kind}_scale" for name in in_fp8 for kind in "kv"}
    return {
        "fp8_cache": bool(in_fp8),
        "unloaded_cache_scales": sorted(scales - loaded),  # which its own tracking passes over
        "unloaded": unloaded(model, loaded, bool(config.quant_config)),
        "schemes": list(resolved(model, config.quant_config)),
    }


def resolved(model, config):
    """Yield the block of each module that compressed-tensors quantizes, and its config group."""
    for name, layer in model.named_modules() if hasattr(config, "target_scheme_map") else ():
        if isinstance(layer, RoutedExperts):
            prefix = f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}"
        elif isinstance(layer, LinearBase) and hasattr(layer, "scheme"):
            prefix = layer.prefix
        else:
            continue
        if (group := config.get_scheme_dict(layer, prefix)) and (n := re.search(r"\d+", name)):
            kinds = (kind for kind in ("weights", "input_activations") if group[kind])
            yield int(n[0]), {kind: group[kind].model_dump(mode="json") for kind in kinds}


def unloaded(model, loaded, is_quantized):
    try:
        DefaultModelLoader.track_weights_loading(None, model, loaded, is_quantized)
    except ValueError as error:
        return sorted(ast.literal_eval(str(error).partition("checkpoint: ")[2]))
    return []


def answer(folder, flags, capability):
    gpu = classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(capability, 10)))
    try:
        with patch.object(Platform, "get_device_capability", gpu):
            return {"refusal": None, **load(Path(folder), flags)}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return {"refusal": f"{said} ({Path(place.filename).name}:{place.lineno})"}


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    AutoConfig.register("minicpmv", MiniCPMVConfig)
    for method in ("gptq", "awq", "compressed-tensors", "fp8", "modelopt", "mxfp4"):
        get_quantization_config(method)  # their imports must not see the faked GPU
    importlib.import_module("vllm.compilation.backends")  # nor must this one, which Gemma 4 makes
    for operation in OPERATIONS:
        setattr(torch.ops._C, operation, MagicMock())  # looked up, and never called
    for kernel, least in KERNELS.items():
        setattr(torch.ops._C, kernel, least.__le__)
    with contextlib.ExitStack() as fakes:
        fakes.enter_context(patch.object(Platform, "check_and_update_config"))
        # It would start an interpreter to look at each model class.
        fakes.enter_context(patch.object(registry, "_run_in_subprocess", lambda look: look()))
        fakes.enter_context(patch.object(torch.cuda, "Stream"))
        fakes.enter_context(patch.object(torch.cuda, "Event"))
        fakes.enter_context(patch.object(Platform, "current_device", lambda _: "meta", create=True))
        fakes.enter_context(patch.object(Platform, "get_attn_backend_cls", attention_backend))
        cuda = {"get_cuda_runtime_major": lambda _: 12, "supports_fp8": supports_fp8}
        fakes.enter_context(patch.multiple(Platform, create=True, **cuda))
        # Choosing Humming needs a CUDA driver. Hopper then takes Marlin, as the others do.
        fakes.enter_context(patch.object(priority, "_HUMMING_PREFERRED_CAPABILITIES", ()))
        answers = [answer(*case) for case in json.loads(Path(sys.argv[1]).read_text())]
    Path(sys.argv[2]).write_text(json.dumps(answers))
