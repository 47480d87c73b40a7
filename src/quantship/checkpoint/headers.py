"""Tensor names, shapes and positions, from the start of a safetensors file."""

import json
import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO

from quantship.errors import RefusedError, refusal
from quantship.system.files import refuse_lfs_pointer
from quantship.system.garbage import collection_paused

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# torch's name for each dtype -> the file's name for it, and its size in bytes.
DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int32": ("I32", 4),
    "uint32": ("U32", 4),
    "float32": ("F32", 4),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
FLOATS = ("float16", "bfloat16", "float32", "float64")
_TORCH_NAMES = {code: name for name, (code, _) in DTYPES.items()}


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def size(self) -> int:
        return self.count * DTYPES[self.dtype][1]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are."""

    info: TensorInfo
    file: str
    offset: int
    strides: tuple[int, ...] | None = None  # in elements; a .bin file may hold any view

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if self.strides is None or not self.info.count:
            return self.info.size
        last = sum(
            (n - 1) * stride for n, stride in zip(self.info.shape, self.strides, strict=True)
        )
        return (last + 1) * DTYPES[self.info.dtype][1]


def damaged(place: object, cause: str) -> RefusedError:
    return refusal(cause, place, "Copy or download the file again, or let its writer finish.")


def are_counts(shape: Collection[object]) -> bool:
    """Whether torch could take these as a shape, even that of a tensor with no elements."""
    counts = [n or 1 for n in shape if type(n) is int and n >= 0]
    return len(counts) == len(shape) <= 64 and math.prod(counts) < 2**60


def read_header(stream: IO[bytes], file: str, place: object) -> dict[str, StoredTensor]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    head = stream.read(32)
    refuse_lfs_pointer(head, place)
    length = int.from_bytes(head[:8], "little")
    if size > 8 and head[8:9] != b"{":
        raise damaged(place, "this is not a safetensors file")
    if size > 8 and length > MAX_HEADER_BYTES:
        raise damaged(place, f"its header is over {MAX_HEADER_BYTES:,} bytes, the format's limit")
    if size <= 8 or size < 8 + length:
        raise damaged(place, f"the file is truncated: it ends after {size} bytes, in its header")
    stream.seek(8)

    @lru_cache(maxsize=None, typed=True)
    def shared(dtype: str, *shape: int) -> TensorInfo | None:
        """One object for all tensors of a kind, of which a mixture of experts has thousands."""
        return TensorInfo(_TORCH_NAMES[dtype], shape) if are_counts(shape) else None

    tensors, start, last = {}, 8 + length, 0
    try:
        with collection_paused():
            entries = json.loads(stream.read(length))
            entries.pop("__metadata__", None)
            for name, entry in entries.items():
                if entry["dtype"] not in _TORCH_NAMES:
                    cause = f"{name} is stored as {entry['dtype']}, which quantship cannot read"
                    raise refusal(cause, place, "Start from the model's 16-bit release.")
                info, (begin, end) = shared(entry["dtype"], *entry["shape"]), entry["data_offsets"]
                is_sound = type(begin) is type(end) is int and begin >= 0
                if not info or not is_sound or end - begin != info.size:
                    cause = f"the header gives {name} a size that does not fit its shape"
                    raise damaged(place, cause)
                tensors[name], last = StoredTensor(info, file, start + begin), max(last, end)
            del entries
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(place, "the safetensors header is damaged") from None
    if size < (needed := start + last):
        raise damaged(place, f"the file is truncated: it has {size:,} of {needed:,} bytes")
    if not _fill(tensors.values(), start, size):  # as safetensors itself insists
        raise damaged(place, "its tensors overlap, or leave part of the file unaccounted for")
    return tensors


def _fill(tensors: Collection[StoredTensor], start: int, end: int) -> bool:
    """Whether each tensor starts where another ends, from `start` to `end`."""
    starts = [end, *(tensor.offset for tensor in tensors)]
    ends = [start, *(tensor.offset + tensor.info.size for tensor in tensors)]
    return sorted(starts) == sorted(ends)


def encode_header(tensors: dict[str, TensorInfo]) -> bytes:
    """The start of a file that holds these tensors, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, info in tensors.items():
        span = [offset, offset + info.size]
        entries[name] = {"dtype": DTYPES[info.dtype][0], "shape": info.shape, "data_offsets": span}
        offset += info.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
