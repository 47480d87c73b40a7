"""A vLLM plugin that lets the CUDA wheel of vLLM serve on a CPU.

That wheel has no CPU extension, so we supply its few compiled operations in plain PyTorch. Config
checks, model code, weight loaders, sharding, scheduler and API all stay vLLM's own.

This package is copied beside vLLM and runs there. It cannot import the rest of quantship.
"""

import os
from pathlib import Path
from typing import Any

VLLM_VERSION = "0.35.0"  # the operations are private to vLLM, and so tied to one release
MARKER_VARIABLE = "QUANTSHIP_CPU_KERNELS"  # names a file that we create if we are used


def register() -> None:
    import vllm

    marker = os.environ.get(MARKER_VARIABLE)
    # vLLM's own CPU build is versioned 0.35.0+cpu, and keeps its own kernels.
    if not marker or vllm.__version__ != VLLM_VERSION:
        return

    _choose_portable_code()
    _supply_operations()
    _supply_quantized_kernels()
    _fork_workers()
    Path(marker).touch()


def _choose_portable_code() -> None:
    """Keep vLLM from the code that it has for particular CPUs, all of which is compiled."""
    import torch
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM expects triton-cpu. Any other architecture gets the runner that needs no Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    for question in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        setattr(torch.cpu, question, lambda: False)


def _supply_operations() -> None:
    """This comes before the imports of vLLM's layers, some of which take operations by name."""
    import torch
    from vllm import _cpu_ops

    from . import attention, recurrent, scheduling

    compiled: Any = torch.ops._C
    compiled.init_cpu_memory_env = lambda _: None
    compiled.compute_slot_mapping_kernel_impl = scheduling.map_encoder_slots
    for name in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(compiled, name, None)  # layers look these up, and then run their own native code
    for operation in (*scheduling.OPERATIONS, *attention.OPERATIONS, *recurrent.OPERATIONS):
        setattr(_cpu_ops, operation.__name__, operation)
    attention.install()
    recurrent.install()


def _supply_quantized_kernels() -> None:
    from . import experts, linear, scaled_experts

    linear.install()
    experts.install()
    scaled_experts.install()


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
