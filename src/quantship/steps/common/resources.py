"""What steps need of the machine. Memory figures are rough upper estimates, for `plan`."""

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.errors import refusal
from quantship.model.families import Family
from quantship.steps.common.contract import Gpus
from quantship.system.machine import gpu_count

INTERPRETER_BYTES = 600 * 2**20  # Python with torch loaded


def tensor_memory(model: ModelInfo) -> int:
    """For a step that holds a few float32 copies of one tensor."""
    largest = max(tensor.count for tensor in as_dense(model, model.dtype).tensors.values())
    return INTERPRETER_BYTES + 10 * largest


def block_memory(model: ModelInfo, family: Family, copies: int) -> int:
    """For a step that holds float32 copies of one block, or of the embedding."""
    tensors = as_dense(model, model.dtype).tensors
    block = sum(t.count for name, t in tensors.items() if name.startswith(f"{family.blocks}.0."))
    return INTERPRETER_BYTES + 4 * copies * max(
        block, tensors[f"{family.embedding}.weight"].count // 2
    )


def gpus_for(device: str) -> Gpus:
    """What a step with this `device` option has to itself."""
    count, (kind, _, number) = gpu_count(), device.partition(":")
    if kind == "cuda" and int(number or 0) >= count:
        cause = f"`device: {device}` is not available: this machine shows {count} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, which takes a GPU when there is one.")
    return Gpus(int(kind != "cpu" and count > 0), int(number) if number else None)
