"""Tensor names, shapes and positions in a PyTorch .bin file.

This is a weights-only load: the pickle may name tensors and dictionaries, and nothing else. It is
our own because torch's cannot run in `plan`, and either reads a whole shard or maps it.
"""

import errno
import io
import os
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from typing import IO, Any, NamedTuple, cast

from quantship.checkpoint.headers import (
    DTYPES,
    MAX_HEADER_BYTES,
    StoredTensor,
    TensorInfo,
    are_counts,
    damaged,
)
from quantship.errors import refusal
from quantship.system.files import refuse_lfs_pointer
from quantship.system.text import printable

MAX_EXPANDED_BYTES = 2**28  # of a view that repeats its elements, as `expand` makes
_RESAVE = "Save the model again, as safetensors."
# What `pickle` and `zipfile` raise of a file that makes no sense.
_MALFORMED = (
    pickle.UnpicklingError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    RuntimeError,
)
_STORAGES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "UntypedStorage": "uint8",
}


class _View(NamedTuple):  # a tuple, so that the pickle cannot set its fields afterwards
    storage: str
    info: TensorInfo
    start: int  # in elements
    strides: tuple[int, ...]


def _view(storage: tuple[str, str], start: int, shape: Any, strides: Any, *rest: Any) -> _View:
    key, dtype = storage
    _, _, *more = rest  # whether it needs a gradient, and its hooks
    if more and isinstance(more[0], str):  # newer types, such as FP8, have untyped storage
        dtype, *more = more
    if any(more) or not (are_counts(shape) and all(are_counts([n]) for n in (start, *strides))):
        raise ValueError("not a plain view")  # `more` would mark it as negated
    if len(shape) != len(strides):
        raise ValueError("a stride for each dimension")
    return _View(key, TensorInfo(dtype, tuple(shape)), start, tuple(strides))


class _Recorder(io.BytesIO):
    """Passes reads on to a stream and keeps what they gave, up to a header's size."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream = stream

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER_BYTES - self.tell():
            raise ValueError("an absurd length")
        if len(content := self._stream.read(size)) < size:
            raise EOFError
        self.write(content)
        return content

    def readline(self, size: int | None = -1) -> bytes:
        return io.IOBase.readline(self, io.DEFAULT_BUFFER_SIZE)  # which calls `read`


def _next_pickle(stream: IO[bytes]) -> IO[bytes]:
    """Read one pickle without running it. `pickle` would allocate whatever its numbers ask for."""
    recorder = _Recorder(stream)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(recorder)):
        if opcode.name.endswith("PUT") and cast(int, argument) > count:
            raise ValueError("an absurd place in the memo")
    return io.BytesIO(recorder.getvalue())


class _Unpickler(pickle.Unpickler):
    """Loads the next pickle of a stream."""

    def __init__(self, stream: IO[bytes], place: object) -> None:
        super().__init__(_next_pickle(stream))
        self.storages: dict[str, int] = {}  # key -> bytes an element
        self._place = place

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return lambda *arguments: _view(*arguments)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.storage", _ if name in _STORAGES or name in DTYPES:
                return _STORAGES.get(name, name)
        named = printable(f"{module}.{name}"[:200])
        cause = f"it holds more than weights ({named}), so loading it would run code"
        raise refusal(cause, self._place, _RESAVE)

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, _, _, *within = reference
        if any(within):
            raise ValueError("a part of another storage, as before torch 0.4")
        self.storages[key] = DTYPES[dtype][1]
        return key, dtype


def read_pickled(stream: IO[bytes], file: str, place: object) -> dict[str, StoredTensor]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    start = stream.read(32)
    refuse_lfs_pointer(start, place)
    try:
        read = _read_archive if start.startswith(b"PK") else _read_legacy
        views, spans = read(stream, place)
        tensors = {}
        for name, view in views.items():
            if not isinstance(name, str) or not isinstance(view, _View):
                raise TypeError
            begin, length = spans[view.storage]
            offset = begin + view.start * DTYPES[view.info.dtype][1]
            tensors[name] = stored = StoredTensor(view.info, file, offset, view.strides)
            if stored.span and offset + stored.span > min(size, begin + length):
                raise EOFError
            if view.info.size > max(stored.span, MAX_EXPANDED_BYTES):
                raise damaged(place, "a tensor is far larger than the bytes that are stored for it")
    except (zipfile.BadZipFile, EOFError, struct.error):
        raise damaged(place, "the file is truncated") from None
    except (*_MALFORMED, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # a seek outside the file
            raise
        raise damaged(place, "this is not a PyTorch file of named tensors") from None
    return tensors


def _read_archive(stream: IO[bytes], place: object) -> tuple[Any, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        read = (entry for name, entry in entries.items() if name.startswith(("data", "byteorder")))
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in read):
            raise ValueError("torch never compresses")
        if "byteorder" in entries:
            with archive.open(entries["byteorder"]) as order:
                if order.read(8) == b"big":
                    raise refusal("it was saved on a big-endian machine", place, _RESAVE)
        with archive.open(entries["data.pkl"]) as pickled:
            unpickler = _Unpickler(pickled, place)
            pickled.read(MAX_HEADER_BYTES)  # its checksum is compared at its end
    views, spans = unpickler.load(), {}
    for key in unpickler.storages:
        entry = entries[f"data/{key}"]
        stream.seek(entry.header_offset + 26)  # the lengths of the entry's name and padding
        lengths = struct.unpack("<2H", stream.read(4))
        spans[key] = (entry.header_offset + 30 + sum(lengths), entry.file_size)
    return views, spans


def _read_legacy(stream: IO[bytes], place: object) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Read the format before torch 1.6: five pickles, then each storage behind its length."""
    stream.seek(0)
    unpicklers = [_Unpickler(stream, place) for _ in range(5)]
    *_, views, keys = (unpickler.load() for unpickler in unpicklers)
    spans, position = {}, stream.tell()
    for key in keys:
        stream.seek(position)
        (count,) = struct.unpack("<Q", stream.read(8))
        spans[key] = (position + 8, count * unpicklers[3].storages[key])
        position = sum(spans[key])
    return views, spans
