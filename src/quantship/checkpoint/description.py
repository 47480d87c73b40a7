"""Everything about a checkpoint that can be known without reading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import is_conv1d, is_unbiased
from quantship.checkpoint.folder import CONFIG, Folder, locate_tensors, side_files
from quantship.checkpoint.formats import recognize
from quantship.checkpoint.headers import FLOATS, StoredTensor, TensorInfo
from quantship.checkpoint.packed import Packing
from quantship.errors import refusal
from quantship.system.files import read_json

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale")  # for an FP8 attention cache
DEQUANTIZED_FROM = "dequantized_from"  # our one addition to a config: see ModelInfo.is_awq


@dataclass(frozen=True)
class ModelInfo:
    """A checkpoint that exists, or one that a step is going to write."""

    label: str
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    side_files: Mapping[str, Path]
    packed: Mapping[str, Packing] = field(default_factory=dict)  # by module name
    warnings: tuple[str, ...] = ()
    is_merged: bool = False  # by an earlier step of the same plan
    declared: Mapping[str, Any] = field(default_factory=dict)  # its own account of its quantization

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def is_awq(self) -> bool:
        """AWQ rescales channels, so even dequantized these are not the original's weights."""
        packed = any(packing.format == "awq" for packing in self.packed.values())
        return packed or self.config.get(DEQUANTIZED_FROM) == "awq"

    @property
    def dtype(self) -> str:
        """The type of the largest unquantized weight, which unlike the config cannot be stale."""
        parts = {f"{m}.{part}" for m, packing in self.packed.items() for part in packing.parts}
        dense = [t for name, t in self.tensors.items() if t.dtype in FLOATS and name not in parts]
        return max(dense, key=lambda tensor: tensor.count).dtype if dense else "float16"


def describe(folder: Folder, stored: Mapping[str, StoredTensor] | None = None) -> ModelInfo:
    if CONFIG not in folder.names:
        is_adapter = "adapter_config.json" in folder.names
        raise refusal(
            "this is an adapter, not a model" if is_adapter else f"there is no {CONFIG} here",
            folder.label,
            "Point `model` at the base model's folder. Adapters go in a `merge` step.",
        )
    config = read_json(folder.path / CONFIG)
    stored = stored or locate_tensors(folder)

    def peek(name: str) -> bytes:
        with folder.open(stored[name].file) as stream:
            stream.seek(stored[name].offset)
            return stream.read(stored[name].info.size)

    tensors = {name: tensor.info for name, tensor in stored.items()}
    declared = read_declaration(folder, config)
    packed, warnings = recognize(tensors, declared, peek, folder.label)
    carried = {name: folder.path / name for name in side_files(folder)}
    return ModelInfo(folder.label, config, tensors, carried, packed, warnings, declared=declared)


def read_declaration(folder: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint says of its own quantization. Older tools used a file of its own."""
    declared: dict[str, Any] = {}
    for name in ("quant_config.json", "quantize_config.json"):
        if name in folder.names:
            declared |= read_json(folder.path / name)
    for key in _QUANTIZATION_KEYS:
        declared |= config.get(key) or {}
    return declared


def as_dense(model: ModelInfo, dtype: str) -> ModelInfo:
    """The same model with nothing packed, and its weights in `dtype`."""
    tensors = dict(model.tensors)
    for module, packing in model.packed.items():
        for part in packing.parts:
            del tensors[f"{module}.{part}"]
        shape = packing.shape[::-1] if is_conv1d(model.config, module) else packing.shape
        tensors[f"{module}.weight"] = TensorInfo(dtype, shape)
        if is_unbiased(model.config, module):  # AutoGPTQ stored zeros, which the reader verifies
            tensors.pop(f"{module}.bias", None)
    if model.packed:
        tensors = {name: t for name, t in tensors.items() if not name.endswith(_CACHE_SCALES)}
    # A float32 tensor in a 16-bit model, such as a router's bias, was left wide on purpose.
    kept = "float32" if model.dtype != "float32" else None
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and tensor.dtype != kept:
            tensors[name] = replace(tensor, dtype=dtype)
    config = with_dtype(without_quantization(model.config), dtype)
    if model.is_awq:
        config[DEQUANTIZED_FROM] = "awq"
    return replace(model, config=config, tensors=tensors, packed={}, warnings=(), declared={})


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    changed = with_setting(with_setting(config, "torch_dtype", dtype), "dtype", dtype)
    if "torch_dtype" not in config and "dtype" not in config:
        changed["torch_dtype"] = dtype  # the spelling that transformers 4 and 5 both read
    return changed


def with_setting(
    config: Mapping[str, Any], key: str, value: object, only: object = None
) -> dict[str, Any]:
    """Change a setting wherever it stands, nested configs included, or where it is `only`."""
    changed = {
        name: with_setting(entry, key, value, only)
        if isinstance(entry, dict) and name.endswith("_config")
        else entry
        for name, entry in config.items()
    }
    return changed | {key: value} if key in config and only in (None, config[key]) else changed
