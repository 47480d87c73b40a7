"""Where a computation runs, and where it keeps activations between blocks."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from quantship.errors import refusal
from quantship.system.machine import available_memory


@dataclass(frozen=True)
class OnHost:
    tensor: torch.Tensor
    arrived: torch.cuda.Event | None = None

    def read(self) -> torch.Tensor:
        if self.arrived:
            self.arrived.synchronize()
        return self.tensor


class Transfers:
    """The host queues work ahead of the GPU, so one batch is copied while the last is computed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def staged(self, tensor: torch.Tensor) -> OnHost:
        """Only pinned memory can be copied in the background."""
        return OnHost(tensor.pin_memory() if self._device.type == "cuda" else tensor)

    def upload(self, source: OnHost) -> torch.Tensor:
        if self._device.type != "cuda":
            return source.tensor
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._up):
            if source.arrived:
                self._up.wait_event(source.arrived)
            tensor = source.tensor.to(self._device, non_blocking=True)
        computing.wait_stream(self._up)
        tensor.record_stream(computing)
        return tensor

    def download(self, tensor: torch.Tensor) -> OnHost:
        if not tensor.is_cuda:
            return OnHost(tensor)
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pinned.copy_(tensor, non_blocking=True)
        tensor.record_stream(self._down)
        return OnHost(pinned, self._down.record_event())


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
class Activation:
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

    def keep(self, tensor: torch.Tensor) -> Activation:
        """The space is given back when the result is dropped."""
        size, held = tensor.nbytes, self.transfers.download(tensor.contiguous())
        if size > self._room:
            return self._on_disk(held.read())
        kept = Activation(lambda: held, self.transfers)
        self._room -= size
        weakref.finalize(kept, self._release, size)
        return kept

    def _release(self, size: int) -> None:
        self._room += size

    def _on_disk(self, tensor: torch.Tensor) -> Activation:
        path = self._scratch / f"activations-{next(self._numbers)}"
        shape, dtype = tensor.shape, tensor.dtype

        def fetch() -> OnHost:
            values = torch.empty(shape, dtype=dtype)
            with path.open("rb") as stream:
                stream.readinto(values.view(torch.uint8).numpy().data)
            return OnHost(values)

        self.spilled = True
        path.write_bytes(tensor.view(torch.uint8).numpy().data)
        kept = Activation(fetch, self.transfers)
        weakref.finalize(kept, path.unlink, missing_ok=True)
        return kept
