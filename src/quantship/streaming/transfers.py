"""Copies between main memory and the device. On a GPU they run beside the computation."""

from dataclasses import dataclass

import torch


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
