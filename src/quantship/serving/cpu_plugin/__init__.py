"""A vLLM plugin that lets the CUDA wheel of vLLM serve on a CPU.

That wheel has no CPU extension, so we supply its few compiled operations in plain PyTorch. Config
checks, model code, weight loaders, sharding, scheduler and API all stay vLLM's own.

This package is copied beside vLLM and runs there. It cannot import the rest of quantship.
"""

import os
from pathlib import Path

VLLM_VERSION = "0.35.0"  # the operations are private to vLLM, and so tied to one release
MARKER_VARIABLE = "QUANTSHIP_CPU_KERNELS"  # names a file that we create if we are used


def register() -> None:
    import vllm

    marker = os.environ.get(MARKER_VARIABLE)
    # vLLM's own CPU build is versioned 0.35.0+cpu, and keeps its own kernels.
    if not marker or vllm.__version__ != VLLM_VERSION:
        return

    import torch
    from vllm import _cpu_ops
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.platforms import CpuArchEnum, PlatformEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.scalar_type import scalar_types as types

    from . import attention, linear, scheduling

    # On x86 vLLM expects triton-cpu. Any other architecture gets the runner that needs no Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _: None  # type: ignore[attr-defined]
    for operation in (*scheduling.OPERATIONS, *attention.OPERATIONS):
        setattr(_cpu_ops, operation.__name__, operation)
    kernels._POSSIBLE_KERNELS[PlatformEnum.CPU] = [linear.ReferenceKernel]
    # What a GPU takes, by whether there are zero points. vLLM's own CPU kernels lack 8 bits.
    on_a_gpu = {True: [types.uint4], False: [types.uint4b8, types.uint8b128]}
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda zero_points, _: on_a_gpu.get(
        zero_points, on_a_gpu[True] + on_a_gpu[False]
    )
    _fork_workers()
    Path(marker).touch()


def _fork_workers() -> None:
    """Have the engine and each rank forked, which spares them importing vLLM again.

    vLLM spawns them to preload libraries, bind threads and keep CUDA usable. We need none of that.
    """
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import system_utils

    configure = CpuPlatform.check_and_update_config

    def configure_and_fork(_: type, config: object) -> None:
        configure(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = classmethod(configure_and_fork)
    system_utils.cuda_is_in_bad_fork = lambda: False
