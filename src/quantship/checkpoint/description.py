"""Everything about a checkpoint that can be known without reading its weights."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import CACHE_PARTS, is_conv1d, is_unbiased, method_of
from quantship.checkpoint.corrections import Corrected, Correction, corrected
from quantship.checkpoint.declaration import (
    MLX_KEY,
    QUANTIZATION_KEYS,
    declares_kv_cache,
    is_from_mlx,
    read_declaration,
)
from quantship.checkpoint.folder import (
    CONFIG,
    MANIFEST,
    MODELOPT_CONFIG,
    Folder,
    locate_tensors,
    side_files,
)
from quantship.checkpoint.formats import recognize
from quantship.checkpoint.formats.stacked import dense_stacks
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.unfinished import refuse_shards, refuse_unfinished
from quantship.errors import refusal
from quantship.system.files import read_json

_CACHE_ENDINGS = tuple(f".{part}" for part in CACHE_PARTS)
# Our two additions to a config. They stand at the top level, where loaders ignore what they do not
# know, and not in `quantization_config`, which they parse.
QUANTIZED_WITH = "quantized_with"  # the method that made the packed weights
DEQUANTIZED_FROM = "dequantized_from"  # see ModelInfo.rescaled_by
RESCALING = {"awq": "AWQ", "smoothquant": "SmoothQuant"}  # methods, and their names in prose
UNKNOWN = "unknown"
AWQ_FORMAT = "awq-format"  # AWQ's format, holding a method that does not rescale
RECIPE = "recipe.yaml"  # llm-compressor's list of what it applied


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
    is_quantized_here: bool = False  # likewise
    merged_adapters: tuple[Path, ...] = ()  # the folders of the adapters that those steps merged
    declared: Mapping[str, Any] = field(default_factory=dict)  # its own account of its quantization
    logged_method: str | None = None  # as the recipe or the manifest beside the weights has it
    corrections: tuple[Correction, ...] = ()  # in which this differs from what its files say

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields, without what was worked out from them."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _dense(self) -> dict[str, "ModelInfo | None"]:
        """The results of `as_dense` by type, with None for the model itself."""
        return {}

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def packings(self) -> tuple[Packing, ...]:
        """Each different way in which a module is packed. Equal ones are mostly one object."""
        objects = {id(packing): packing for packing in self.packed.values()}
        return tuple(dict.fromkeys(objects.values()))

    @property
    def method(self) -> str | None:
        """How the packed weights were made, by the best evidence. The format alone does not say."""
        if not self.packed:
            return None
        if self.logged_method in RESCALING:  # first, since other tools carry our record along
            return self.logged_method
        recorded = self.config.get(QUANTIZED_WITH) or self.logged_method
        return str(recorded or _declared_method(self.declared, self.packings))

    @property
    def rescaled_by(self) -> str | None:
        """The method that rescaled its channels, now or in an ancestor; UNKNOWN if one may have.

        Even dequantized, such weights are not the original's, and its adapters do not fit them.
        """
        evidence = (self.method, self.logged_method, self.config.get(DEQUANTIZED_FROM))
        return next((method for method in (*RESCALING, UNKNOWN) if method in evidence), None)

    @property
    def kv_cache(self) -> bool:
        """Whether its config makes vLLM keep keys and values in FP8."""
        return declares_kv_cache(self.declared)

    @cached_property
    def cache_scales(self) -> frozenset[str]:
        """The names of the tensors that are there for an FP8 cache, and are no weights."""
        names = self.tensors if self.packed or self.declared else ()
        return frozenset(name for name in names if name.endswith(_CACHE_ENDINGS))

    @property
    def has_awq_format(self) -> bool:
        """Whether it is stored in AWQ's format or was, which is enough for a name to say AWQ."""
        formats = {packing.format for packing in self.packings}
        return "awq" in formats or self.config.get(DEQUANTIZED_FROM) == AWQ_FORMAT

    @cached_property
    def dtype(self) -> str:
        """The type of the largest unquantized weight, which unlike the config cannot be stale."""
        dtype, most = "float16", -1
        for name, tensor in self.tensors.items():
            if tensor.count > most and tensor.dtype in FLOATS and not self.is_packed_part(name):
                dtype, most = tensor.dtype, tensor.count
        return dtype

    def is_packed_part(self, name: str) -> bool:
        """Whether the tensor is one of a packed module's. bitsandbytes' lie below its weight."""
        module, is_below, part = name.partition(".weight.")
        module, _, part = (module, "", f"weight.{part}") if is_below else name.rpartition(".")
        return module in self.packed and part in self.packed[module].parts


def read_folder(folder: Folder) -> Corrected:
    """A model's config, and where its tensors are."""
    refuse_shards(folder)
    if CONFIG not in folder.names:
        is_adapter = "adapter_config.json" in folder.names
        raise refusal(
            "this is an adapter, not a model" if is_adapter else f"there is no {CONFIG} here",
            folder.label,
            "Point `model` at the base model's folder. Adapters go in a `merge` step.",
        )
    config, stored = read_json(folder.path / CONFIG), locate_tensors(folder)
    refuse_unfinished(folder, config, stored)
    return corrected(folder, config, stored)


def describe(folder: Folder, found: Corrected | None = None) -> ModelInfo:
    found = found or read_folder(folder)
    config, stored = found.config, found.tensors

    def peek(name: str) -> bytes:
        with folder.open(stored[name].file) as stream:
            stream.seek(stored[name].offset)
            return stream.read(stored[name].info.size)

    tensors = {name: tensor.info for name, tensor in stored.items()}
    declared = read_declaration(folder, config)
    packed, warnings = recognize(tensors, declared, peek, folder.label)
    carried = {name: folder.path / name for name in side_files(folder)}
    if method_of(declared) == "modelopt" and MODELOPT_CONFIG in folder.names:
        carried[MODELOPT_CONFIG] = folder.path / MODELOPT_CONFIG  # until it is dequantized
    logged = (_published_method(folder) if packed else None) or _recipe_method(folder, declared)
    model = ModelInfo(folder.label, config, tensors, carried, packed, warnings)
    return replace(model, declared=declared, logged_method=logged, corrections=found.corrections)


def _published_method(folder: Folder) -> str | None:
    """The method in a published version's manifest, which older exports record nowhere else."""
    if MANIFEST not in folder.names:
        return None
    with folder.open(MANIFEST) as stream:
        text = stream.read()
    # It may be damaged, or another tool's.
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        steps = json.loads(text)["steps"].values()
        methods = {step["options"]["method"] for step in steps if step["uses"] == "quantize"}
        if len(methods) == 1:  # it also lists branches that only had to pass first
            return str(methods.pop())
    return None


def _recipe_method(folder: Folder, declared: Mapping[str, Any]) -> str | None:
    """The method in llm-compressor's recipe."""
    if RECIPE not in folder.names:
        return None
    with folder.open(RECIPE) as stream:
        text = stream.read().decode(errors="replace")
    modifiers = {name.lower() for name in re.findall(r"^[ -]*(\w+)Modifier:", text, re.MULTILINE)}
    if rescaling := next((method for method in RESCALING if method in modifiers), None):
        return rescaling
    # The file is carried along to later checkpoints. Only llm-compressor's own have this key.
    if not modifiers or "kv_cache_scheme" not in declared:
        return None
    return next((method for method in ("gptq", "autoround") if method in modifiers), "rtn")


def _declared_method(declared: Mapping[str, Any], packings: Iterable[Packing]) -> str:
    """The method that a quantization config shows, or else that its format suggests."""
    formats = {packing.format for packing in packings}
    if "autoround_version" in declared:
        return "autoround"
    if isinstance(method := declared.get("method"), str):  # GPTQModel's, beside its `format`
        return method.lower()
    if "awq" in formats:  # nearly always AutoAWQ's, and the safe guess for an older export of ours
        return "awq"
    if "gptq" in formats:
        # Tools that only do GPTQ list its settings. Our older exports name just the format.
        is_bare = "checkpoint_format" in declared and not {"damp_percent", "meta"} & declared.keys()
        return UNKNOWN if is_bare else "gptq"
    # Few bits are seldom just rounded, and ModelOpt would have named any other method.
    is_narrow = not formats.isdisjoint(("compressed-tensors", "fp4", "mlx"))
    return UNKNOWN if is_narrow and method_of(declared) != "modelopt" else "rtn"


def with_method(model: ModelInfo, method: str) -> ModelInfo:
    """The same model, with a config that records the method that made its packed weights."""
    return replace(model, config={**model.config, QUANTIZED_WITH: method})


def as_dense(model: ModelInfo, dtype: str) -> ModelInfo:
    """The same model with nothing packed, and its weights in `dtype`.

    Asking again gives the same object, so that what is known of it is not worked out twice.
    """
    if dtype not in model._dense:
        dense = _unpacked(model, dtype)
        model._dense[dtype] = None if dense == model else dense
    return model._dense[dtype] or model


def _unpacked(model: ModelInfo, dtype: str) -> ModelInfo:
    tensors, shared = dict(model.tensors), cache(TensorInfo)
    for module, packing in model.packed.items():
        for part in packing.parts:
            del tensors[f"{module}.{part}"]
        if packing.is_stacked:
            tensors |= dense_stacks(module, model.tensors, dtype)
            continue
        shape = packing.shape[::-1] if is_conv1d(model.config, module) else packing.shape
        tensors[f"{module}.weight"] = shared(dtype, shape)
        if is_unbiased(model.config, module):  # AutoGPTQ stored zeros, which the reader verifies
            tensors.pop(f"{module}.bias", None)
    for name in model.cache_scales:
        del tensors[name]
    # A float32 tensor in a 16-bit model, such as a router's bias, was left wide on purpose.
    kept = "float32" if model.dtype != "float32" else None
    for name, tensor in tensors.items():
        if tensor.dtype in FLOATS and tensor.dtype not in (kept, dtype):
            tensors[name] = shared(dtype, tensor.shape)
    config = with_dtype(without_quantization(model.config), dtype)
    if model.rescaled_by or model.has_awq_format:
        config[DEQUANTIZED_FROM] = model.rescaled_by or AWQ_FORMAT
    dense = replace(model, config=config, tensors=tensors, packed={}, warnings=())
    carried = {name: path for name, path in model.side_files.items() if name != MODELOPT_CONFIG}
    return replace(dense, side_files=carried, declared={}, logged_method=None, corrections=())


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    dropped = (*QUANTIZATION_KEYS, QUANTIZED_WITH, *([MLX_KEY] if is_from_mlx(config) else []))
    return {key: value for key, value in config.items() if key not in dropped}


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
