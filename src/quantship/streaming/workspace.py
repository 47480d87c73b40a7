"""Where a computation runs, and where it keeps activations between blocks."""

import itertools
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from quantship.errors import refusal
from quantship.machine import available_memory
from quantship.streaming.batches import TOKENS_PER_BATCH

Kept = Callable[[], torch.Tensor]  # brings a kept tensor back to the device


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = f"`device: {name}` is not available: torch sees {torch.cuda.device_count()} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, or install a CUDA build of torch.")
    return device


class Workspace:
    """Keeps tensors in main memory up to a budget, and in `scratch` beyond it."""

    def __init__(self, device: torch.device, scratch: Path, budget: int | None = None) -> None:
        self.device = device
        self.tokens_per_batch = TOKENS_PER_BATCH[device.type]
        self.spilled = False
        self._scratch = scratch
        self._room = available_memory() // 3 if budget is None else budget
        self._numbers = itertools.count()

    def keep(self, tensor: torch.Tensor) -> Kept:
        """The space is given back when the result is dropped."""
        tensor = tensor.cpu()
        return self._in_memory(tensor) if tensor.nbytes <= self._room else self._on_disk(tensor)

    def _in_memory(self, tensor: torch.Tensor) -> Kept:
        def fetch() -> torch.Tensor:
            return tensor.to(self.device)

        self._room -= tensor.nbytes
        weakref.finalize(fetch, self._release, tensor.nbytes)
        return fetch

    def _release(self, size: int) -> None:
        self._room += size

    def _on_disk(self, tensor: torch.Tensor) -> Kept:
        path = self._scratch / f"activations-{next(self._numbers)}"
        shape, dtype = tensor.shape, tensor.dtype

        def fetch() -> torch.Tensor:
            values = torch.empty(shape, dtype=dtype)
            with path.open("rb") as stream:
                stream.readinto(values.view(torch.uint8).numpy().data)
            return values.to(self.device)

        self.spilled = True
        path.write_bytes(tensor.contiguous().view(torch.uint8).numpy().data)
        weakref.finalize(fetch, path.unlink, missing_ok=True)
        return fetch
