"""What differs between a CPU and a GPU: the fast number type, memory, and copies to and fro."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class OnHost:
    """A tensor in main memory, which may still be on its way there."""

    tensor: torch.Tensor
    arrived: torch.cuda.Event | None = None

    def read(self) -> torch.Tensor:
        if self.arrived:
            self.arrived.synchronize()
        return self.tensor


@cache
def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 products have instructions here. Emulated, they are 6 to 50 times slower."""
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"
    native = allowed and torch.cpu._is_avx512_bf16_supported()
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@contextmanager
def float32_products_in(backend: Any, precision: str) -> Iterator[None]:
    """Let one of `torch.backends` round the inputs of float32 products. Sums stay float32."""
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, precision
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before


@contextmanager
def fast_float32_products() -> Iterator[None]:
    """Run float32 products the quickest way that keeps at least float16's precision."""
    # PyTorch gives them to oneDNN only if it may round to bfloat16, which it does only with AMX.
    # Elsewhere it stays exact, and on AMD it takes up to half of MKL's time.
    exact = cpu_has_bfloat16() and not torch.cpu._is_amx_tile_supported()
    with (
        float32_products_in(torch.backends.cuda, "tf32"),
        float32_products_in(torch.backends.mkldnn, "bf16" if exact else "ieee"),
    ):
        yield


class Cpu:
    """The device is the host, so nothing is ever copied."""

    is_gpu = False

    def compute_dtype(self, served: torch.dtype) -> torch.dtype:
        """The type in which to run a model that will be served in `served`."""
        return served if served == torch.bfloat16 and cpu_has_bfloat16() else torch.float32

    def free_memory(self) -> int:
        """The device's own free memory, apart from the host's."""
        return 0

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    def stage(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Join tensors along their first axis, in memory from which `upload` need not wait."""
        return torch.cat(list(parts)) if parts[1:] else parts[0]

    def upload(self, source: OnHost) -> torch.Tensor:
        return source.tensor

    def download(self, tensor: torch.Tensor) -> OnHost:
        return OnHost(tensor)


class Cuda(Cpu):
    """Copies go through pinned memory on streams of their own, beside the arithmetic."""

    is_gpu = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def compute_dtype(self, served: torch.dtype) -> torch.dtype:
        if served == torch.float16:
            return served
        has_bfloat16 = torch.cuda.get_device_capability(self._device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float32

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self._device):  # a reading thread would otherwise wake GPU 0
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def stage(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return torch.cat(list(parts), out=self.host_buffer(shape, parts[0].dtype))

    def upload(self, source: OnHost) -> torch.Tensor:
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._up):
            if source.arrived:
                self._up.wait_event(source.arrived)
            tensor = source.tensor.to(self._device, non_blocking=True)
        computing.wait_stream(self._up)
        tensor.record_stream(computing)
        return tensor

    def download(self, tensor: torch.Tensor) -> OnHost:
        if tensor.is_cpu:
            return OnHost(tensor)
        tensor = tensor.contiguous()
        pinned = self.host_buffer(tensor.shape, tensor.dtype)
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pinned.copy_(tensor, non_blocking=True)
        tensor.record_stream(self._down)
        return OnHost(pinned, self._down.record_event())


def hardware_for(device: torch.device) -> Cpu:
    return Cpu() if device.type == "cpu" else Cuda(device)
