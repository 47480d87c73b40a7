"""What this machine can serve: the tensor-parallel size, and the limits of the CPU plugin."""

from collections.abc import Sequence

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.model.families import block_count, expert_count, family_of, linear_shape
from quantship.serving.rules import ShardChecker
from quantship.system.machine import total_memory

CPU_BYTES_PER_RANK = 2 * 2**30  # an interpreter with vLLM loaded


def unsupported_on_cpu(model: ModelInfo) -> str | None:
    """Name a feature of the model that the CPU kernels lack, if there is one."""
    if expert_count(model):
        return "mixture of experts"
    return "M-RoPE" if "mrope_section" in str(model.config) else None


def cpu_memory(model: ModelInfo, ranks: int) -> int:
    """Estimate a CPU server's memory. Its kernels hold float32 weights beside the packed ones."""
    return as_dense(model, "float32").size + model.size + (ranks + 1) * CPU_BYTES_PER_RANK


def cpu_cache_bytes(model: ModelInfo, length: int) -> int:
    """Size a float32 KV cache for one sequence, doubled to cover vLLM's rounding to blocks."""
    family = family_of(model)
    width = linear_shape(model, f"{family.blocks}.0.{family.sublayers[0].output_path}")[1]
    return 2 * 2 * 4 * block_count(model) * width * (length + 256)


def size_to_serve(checker: ShardChecker, targets: Sequence[int], gpus: int) -> int:
    """Choose the largest target size that fits here, or else the largest smaller one that works."""

    def allowed(ranks: int) -> bool:
        if gpus:
            return ranks <= gpus
        return cpu_memory(checker.model, ranks) <= 0.75 * total_memory()

    smaller = [n for n in range(2, min(targets)) if allowed(n) and not checker.problems(n)]
    return max([*filter(allowed, targets), *smaller], default=1)
