"""What steps need of the machine. Memory figures are rough upper estimates, for `plan`."""

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.families import Family
from quantship.errors import refusal
from quantship.machine import gpu_count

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


def check_device(device: str) -> None:
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= (count := gpu_count()):
        cause = f"`device: {device}` is not available: this machine shows {count} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, which takes a GPU when there is one.")
