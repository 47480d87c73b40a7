"""Tensor names, shapes and positions in a PyTorch .bin file.

This is a weights-only load: the pickle may name tensors and dictionaries, and nothing else. It is
our own because torch's cannot run in `plan`, and either reads a whole shard or maps it.
"""

import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any

from quantship.checkpoint.headers import DTYPES, StoredTensor, TensorInfo, damaged
from quantship.errors import refusal
from quantship.system.files import refuse_lfs_pointer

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


@dataclass(frozen=True)
class _View:
    storage: str
    info: TensorInfo
    start: int  # in elements
    strides: tuple[int, ...]


def _view(storage: tuple[str, str], start: int, shape: Any, strides: Any, *rest: Any) -> _View:
    key, dtype = storage
    # Newer types, such as FP8, have untyped storage and name their type afterwards.
    dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], str) else dtype
    return _View(key, TensorInfo(dtype, tuple(shape)), start, tuple(strides))


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], place: object) -> None:
        super().__init__(stream)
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
        cause = f"it holds more than weights ({module}.{name}), so loading it would run code"
        raise refusal(cause, self._place, "Save the model again, as safetensors.")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, *_ = reference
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
            begin, length = spans[view.storage]
            offset = begin + view.start * DTYPES[view.info.dtype][1]
            tensors[name] = StoredTensor(view.info, file, offset, view.strides)
            if view.start < 0 or offset + tensors[name].span > min(size, begin + length):
                raise EOFError
    except (zipfile.BadZipFile, EOFError, struct.error):
        raise damaged(place, "the file is truncated") from None
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, ValueError):
        raise damaged(place, "this is not a PyTorch file of named tensors") from None
    return tensors


def _read_archive(stream: IO[bytes], place: object) -> tuple[Any, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        with archive.open(entries["data.pkl"]) as pickled:
            unpickler = _Unpickler(pickled, place)
            views = unpickler.load()
    spans = {}
    for key in unpickler.storages:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("torch never compresses")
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
        (count,) = struct.unpack("<q", stream.read(8))
        spans[key] = (position + 8, count * unpicklers[3].storages[key])
        position = sum(spans[key])
    return views, spans
