"""Ask vLLM 0.35 itself, in its own environment: oracle.py CASES.json ANSWERS.json

Each case is a folder and a tensor-parallel size. vLLM builds its real model as the last rank of
faked A100s, on tensors without data, and its real loaders fill it from the folder's header.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1")

import torch
from safetensors.torch import _TYPES
from vllm import config as settings
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

Platform = type(current_platform)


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


def load(folder, ranks):
    config = settings.VllmConfig(
        model_config=settings.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64
        ),
        parallel_config=settings.ParallelConfig(tensor_parallel_size=ranks),
        compilation_config=settings.CompilationConfig(custom_ops=["none"]),
    )
    config.device_config.device = torch.device("meta")
    groups = dict.fromkeys(("_PP", "_DP", "_DCP", "_PCP"), group(1))
    with (
        patch.multiple(parallel_state, **groups, _TP=group(ranks), _EP=group(ranks)),
        patch.object(Platform, "_enum", PlatformEnum.CUDA),
        settings.set_current_vllm_config(config),
        set_default_torch_dtype(torch.half),
        torch.device("meta"),
    ):
        model = initialize_model(config)
        model.load_weights(stored_tensors(folder))
    for name, layer in model.named_modules():
        size = getattr(getattr(layer, "quant_config", None), "group_size", -1)
        if isinstance(layer, LinearBase) and hasattr(layer, "scales") and size > 0:
            # It loads this, and its kernel then fails or reads the wrong scales.
            inputs = layer.input_size_per_partition
            assert len(layer.scales) * size == inputs, f"{name}: scales do not cover its inputs"


def answer(folder, ranks):
    try:
        load(Path(folder), ranks)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


if __name__ == "__main__":
    for method in ("gptq", "awq", "compressed-tensors"):
        get_quantization_config(method)  # their imports must not see the faked GPU
    for operation in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, operation, None)  # looked up, and never called
    with contextlib.ExitStack() as fakes:
        fakes.enter_context(patch.object(Platform, "check_and_update_config"))
        ampere = classmethod(lambda cls, device_id=0: DeviceCapability(8, 0))
        fakes.enter_context(patch.object(Platform, "get_device_capability", ampere))
        answers = [answer(*case) for case in json.loads(Path(sys.argv[1]).read_text())]
    Path(sys.argv[2]).write_text(json.dumps(answers))
