"""Our own run of a checkpoint, rounded as its server rounds, for `smoke` to compare with."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from quantship.checkpoint.packed import Packing
from quantship.checkpoint.reader import Checkpoint, DenseModel
from quantship.checkpoint.schemes import Scheme
from quantship.errors import is_out_of_memory
from quantship.model.device import choose_device
from quantship.model.rounding import with_rounding
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.serving.gpus import HOPPER, Gpu, served_inputs
from quantship.serving.placement import CPU_STANDS_FOR, local_gpu
from quantship.serving.server import Server

T = TypeVar("T")
JITTER = 2.0**-8  # about the relative error that bfloat16 arithmetic leaves in an activation


def served_on(checkpoint: Checkpoint, gpu: Gpu | None) -> DenseModel:
    """The weights, with what vLLM rounds on a GPU. With none, that is what the files declare."""

    def inputs_of(module: str, packing: Packing) -> Scheme | None:
        if packing.format == "mxfp4":  # gpt-oss's own kernels keep their inputs in 16 bits
            return None
        return served_inputs(packing.scheme, gpu, experts=".experts." in module)

    return with_rounding(checkpoint, inputs_of, queries=bool(gpu and gpu.capability >= HOPPER))


def own_readings(
    read: Callable[[StreamedModel], T],
    checkpoint: Checkpoint,
    server: Server,
    needed: int,
    scratch: Path,
) -> tuple[T, T]:
    """Run the checkpoint as the server did, and again with a trace of noise in its weights.

    The least difference between two runs rounds some activations the other way, and those change
    more. So no sound server comes closer to the first reading than the second does. If only the
    weights are rounded, the second reading is the first.
    """
    weights = served_on(checkpoint, CPU_STANDS_FOR if server.reference_kernels else local_gpu())
    first = own_reading(read, weights, server, needed, scratch)
    if not weights.rounding:
        return first, first
    return first, own_reading(read, _jittered(weights), server, needed, scratch)


def _jittered(weights: DenseModel) -> DenseModel:
    def load(name: str) -> torch.Tensor:
        tensor = weights.load(name)
        if tensor.ndim < 2 or not tensor.is_floating_point():
            return tensor
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return tensor.float().mul_(1 + JITTER * torch.randn(tensor.shape[-1], generator=generator))

    return replace(weights, load=load)


def own_reading(
    read: Callable[[StreamedModel], T],
    weights: DenseModel,
    server: Server,
    needed: int,
    scratch: Path,
) -> T:
    """Run a model ourselves, once vLLM has been asked.

    A server that stays for the next check holds most of its GPU. The CPU then reads, unless the
    rest has room.
    """

    def read_on(device: torch.device, reserved: int = 0) -> T:
        return read(StreamedModel(weights, Workspace(device, scratch, reserved)))

    if not server.stays:
        return read_on(choose_device("auto"))
    if _free_on_gpu() > needed:
        try:
            return read_on(choose_device("auto"), needed)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return read_on(torch.device("cpu"))


def _free_on_gpu() -> int:
    try:
        return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0
    except RuntimeError:  # there is no room even to start CUDA, or the server has it exclusively
        return 0
