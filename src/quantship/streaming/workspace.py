"""Where a computation runs, and where it keeps activations between blocks."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from quantship.errors import refusal
from quantship.machine import available_memory
from quantship.streaming.transfers import OnHost, Transfers


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        cause = f"`device: {name}` is not available: torch sees {torch.cuda.device_count()} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, or install a CUDA build of torch.")
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@dataclass(frozen=True, eq=False)
class Kept:
    """A tensor in main memory or on disk. Calling it brings the tensor to the device."""

    fetch: Callable[[], OnHost]
    transfers: Transfers

    def __call__(self) -> torch.Tensor:
        return self.transfers.upload(self.fetch())


class Workspace:
    """Keeps tensors in main memory up to a budget, and in `scratch` beyond it."""

    def __init__(self, device: torch.device, scratch: Path, budget: int | None = None) -> None:
        self.device = device
        self.transfers = Transfers(device)
        self.spilled = False
        self._scratch = scratch
        self._room = available_memory() // 3 if budget is None else budget
        self._numbers = itertools.count()

    def keep(self, tensor: torch.Tensor) -> Kept:
        """The space is given back when the result is dropped."""
        size, held = tensor.nbytes, self.transfers.download(tensor.contiguous())
        if size > self._room:
            return self._on_disk(held.read())
        kept = Kept(lambda: held, self.transfers)
        self._room -= size
        weakref.finalize(kept, self._release, size)
        return kept

    def _release(self, size: int) -> None:
        self._room += size

    def _on_disk(self, tensor: torch.Tensor) -> Kept:
        path = self._scratch / f"activations-{next(self._numbers)}"
        shape, dtype = tensor.shape, tensor.dtype

        def fetch() -> OnHost:
            values = torch.empty(shape, dtype=dtype)
            with path.open("rb") as stream:
                stream.readinto(values.view(torch.uint8).numpy().data)
            return OnHost(values)

        self.spilled = True
        path.write_bytes(tensor.view(torch.uint8).numpy().data)
        kept = Kept(fetch, self.transfers)
        weakref.finalize(kept, path.unlink, missing_ok=True)
        return kept
