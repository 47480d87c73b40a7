"""A GPU with no memory behind it: the meta device, and a meter on everything that is asked of it.

quantship's own GPU code runs unchanged. The doubles stand for what lies below it: CUDA's streams
and pinned memory, fused attention, and the launch of a Triton kernel. Whatever depends on values
gets the answer that a sound model gives.
"""

import gc
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantship.model.hardware import Cuda
from quantship.quantization import calibration, kernels, ops

DEVICE = torch.device("meta")
aten = torch.ops.aten
PRODUCTS = {
    aten.mm: 0,
    aten.bmm: 0,
    aten.addmm: 1,
    aten.addmm_: 1,
    aten.baddbmm: 1,
    aten.baddbmm_: 1,
}
WAITING = (aten.nonzero, aten.masked_select, aten.bincount, aten.equal, aten._unique2)
FREE = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view)


@dataclass
class Readings:
    flops: Counter = field(default_factory=Counter)  # by the type of the operands
    uploaded: int = 0
    downloaded: int = 0
    synchronizations: int = 0
    launches: int = 0
    peak: int = 0


class Meter(TorchDispatchMode):
    def __init__(self, monkeypatch, memory):
        super().__init__()
        self.readings, self._live, self._last = Readings(), {}, None
        self._queued = False  # whether a download is under way that nobody has waited for
        self._held = 0
        event = SimpleNamespace(synchronize=self._wait_for_downloads)
        nothing = lambda *_: None  # noqa: E731
        stream = SimpleNamespace(
            wait_stream=nothing, wait_event=nothing, record_event=lambda: event
        )
        doubles = {
            "Stream": lambda _: stream,
            "current_stream": lambda _: stream,
            "stream": lambda _: nullcontext(),
            "mem_get_info": lambda _: (memory - self._held, memory),
            "get_device_capability": lambda _: (9, 0),
        }
        for name, double in doubles.items():
            monkeypatch.setattr(torch.cuda, name, double)
        monkeypatch.setattr(torch.Tensor, "record_stream", nothing)
        # One element stands for them all, so that the host needs no memory either.
        hollow = lambda _, shape, dtype: torch.zeros((), dtype=dtype).expand(shape)  # noqa: E731
        monkeypatch.setattr(Cuda, "host_buffer", hollow)
        stage = lambda _, p: torch.empty(sum(map(len, p)), *p[0].shape[1:], dtype=p[0].dtype)  # noqa: E731
        monkeypatch.setattr(Cuda, "stage", stage)
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", self._attention)
        monkeypatch.setattr(calibration, "ops_for", lambda *_: ops.triton_ops())
        for name in ("clipping", "sweep", "linear", "product"):
            monkeypatch.setattr(kernels, f"{name}_kernel", Launcher(self, name))

    def __enter__(self):
        gc.disable()  # a tensor that only the collector would free counts as held
        return super().__enter__()

    def __exit__(self, *error):
        gc.enable()
        return super().__exit__(*error)

    def take(self):
        """The readings since the last time."""
        readings, self.readings = self.readings, Readings()
        return readings

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op, now = kwargs or {}, func.overloadpacket, self.readings
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if op is aten._local_scalar_dense and args[0].is_meta:
            now.synchronizations += 1
            return {aten.all: True, aten.any: False}[self._last]  # all is finite, nothing failed
        if op is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            self._copied(args[0], kwargs.get("non_blocking"))
            if args[0].is_meta:
                return torch.ones_like(args[0], device="cpu", dtype=kwargs.get("dtype"))
        elif op is aten.copy_ and args[0].device != args[1].device:
            self._copied(args[1], args[2:] == (True,))
            return args[0]
        elif any(t.is_meta for t in given):
            assert all(t.is_meta or not t.ndim for t in given), f"{func} mixes devices"
            assert op not in WAITING, f"{func} waits for the device"
        result = func(*args, **kwargs)
        made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.is_meta]
        if made and not func.is_view:
            self._last = op
            now.launches += op not in FREE
            self._count_flops(op, args, made[0])
            for tensor in made:
                self._allocate(tensor.untyped_storage())
        return result

    def _copied(self, source, in_background):
        self.readings.synchronizations += not in_background
        if source.is_meta:
            self.readings.downloaded += source.nbytes
            self._queued = bool(in_background)
        else:
            self.readings.uploaded += source.nbytes

    def _wait_for_downloads(self):
        self.readings.synchronizations += self._queued
        self._queued = False

    def _count_flops(self, op, args, result):
        if op in PRODUCTS:
            left, right = args[PRODUCTS[op] :][:2]
            assert left.dtype == right.dtype
            self.readings.flops[left.dtype] += 2 * result.numel() * left.shape[-1]
        elif op is aten.linalg_cholesky_ex:
            self.readings.flops[result.dtype] += result.numel() * result.shape[-1] // 3
        elif op is aten.linalg_solve_triangular:
            self.readings.flops[result.dtype] += result.numel() * args[0].shape[-1]

    def _allocate(self, storage):
        if (key := id(storage)) not in self._live:
            self._live[key] = storage.nbytes()
            self._held += storage.nbytes()
            weakref.finalize(storage, self._free, key)
        self.readings.peak = max(self.readings.peak, self._held)

    def _free(self, key):
        self._held -= self._live.pop(key)

    def _attention(self, query, key, value, attn_mask=None, is_causal=False, **_):
        assert attn_mask is None, "a mask would rule out flash attention"
        self.readings.flops[query.dtype] += 4 * query.numel() * key.shape[2] // (1 + is_causal)
        self.readings.launches += 1
        return torch.empty_like(query)


@dataclass
class Launcher:
    """Counts a Triton launch. The router is taken to spread its tokens evenly."""

    meter: Meter
    name: str

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *args, **constants):
        assert all(t.is_meta and t.is_contiguous() for t in args if isinstance(t, torch.Tensor))
        readings = self.meter.readings
        readings.launches += 1
        if self.name == "linear":
            inputs, weights, tokens = args[:3]
            readings.flops[inputs.dtype] += 2 * len(tokens) * weights[0].numel()
        elif self.name == "product":
            totals, left, _, tokens, _, offsets = args[:6]
            experts = offsets.untyped_storage().nbytes() // offsets.itemsize - 1
            tiles = -(-totals.shape[1] // constants["side"])
            squares = tiles * (tiles + 1) // 2 if constants["upper"] else tiles**2
            routes = len(tokens) * len(totals) // experts
            readings.flops[left.dtype] += 2 * routes * squares * constants["side"] ** 2
        elif self.name == "sweep":
            readings.flops[torch.float32] += 2 * args[1].numel() * constants["panel"]
