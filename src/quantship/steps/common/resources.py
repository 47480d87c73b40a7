"""What steps need of the machine. Memory figures are rough upper estimates, for `plan`."""

import math

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.errors import refusal
from quantship.model.catalog import structure_of
from quantship.model.sizes import block_sizes, table_shape
from quantship.steps.common.contract import Gpus
from quantship.system.machine import VISIBLE, gpus_to_plan_with, most_for_one_step

INTERPRETER_BYTES = 600 * 2**20  # Python with torch loaded


def tensor_memory(model: ModelInfo) -> int:
    """The memory of a step that holds a few float32 copies of one tensor."""
    # Not by way of `as_dense`, which takes a second for a large mixture.
    is_stacked = any(packing.is_stacked for packing in model.packings)
    tensors = (as_dense(model, model.dtype) if is_stacked else model).tensors
    unpacked = (math.prod(packing.shape) for packing in model.packings)
    largest = max([max(tensor.count for tensor in tensors.values()), *unpacked])
    return INTERPRETER_BYTES + 10 * largest


def block_memory(model: ModelInfo, copies: int) -> int:
    """For a step that holds float32 copies of one block, or of the embedding."""
    dense, structure = as_dense(model, model.dtype), structure_of(model)
    table = math.prod(table_shape(model, structure))
    sizes = block_sizes(dense, structure)
    held = max(*sizes, table // 2)
    if structure.stateful:  # its embeddings stay, since its decoder runs again for each block
        held += (sum(tensor.count for tensor in dense.tensors.values()) - sum(sizes)) // 2
    return INTERPRETER_BYTES + 4 * copies * held


def gpus_for(device: str, workers: int | None = 1) -> Gpus:
    """What a step with these options has to itself: a GPU for each worker, if there are GPUs.

    With `workers` of None, that is one GPU and all the spare ones.
    """
    if device == "cpu":  # asks nothing of the driver, so it works where that is broken
        return Gpus()
    gpus, number = gpus_to_plan_with(), device.partition(":")[2]
    if device != "auto" and int(number or 0) >= len(gpus):
        cause = f"`device: {device}` is not available: this machine shows {len(gpus)} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, which takes a GPU when there is one.")
    if not gpus:
        return Gpus()
    count, has_mig = workers or 1, any(gpu.is_mig for gpu in gpus)
    if number and count > 1:
        cause = f"`workers: {count}` needs {count} GPUs, and `device: {device}` names one"
        raise refusal(cause, remedy=f"Write `device: cuda`, and choose the GPUs with {VISIBLE}.")
    if number and int(number) and has_mig:
        cause = f"`device: {device}` is not available: CUDA does not number MIG instances"
        raise refusal(cause, remedy=f"Write `device: cuda`, and put its UUID in {VISIBLE}.")
    if count > (most := most_for_one_step(gpus)):
        limit = f"this machine shows {most}"
        if has_mig:
            limit = f"one step can have {most} here, since MIG instances cannot work together"
        cause = f"`workers: {count}` needs {count} GPUs, and {limit}"
        raise refusal(cause, remedy="Leave `workers` out, to use every GPU that is free.")
    return Gpus(1, int(number)) if number else Gpus(count, spare=workers is None)
