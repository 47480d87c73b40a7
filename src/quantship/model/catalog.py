"""Structures that have been discovered, kept so that planning need not import torch again.

Those of the commonest dense models are shipped, in known.json. Others go to the user's cache.
"""

import hashlib
import json
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantship.checkpoint.description import (
    DEQUANTIZED_FROM,
    ModelInfo,
    as_dense,
    without_quantization,
)
from quantship.errors import Problem, RefusedError
from quantship.model.kinds import REWRITABLE, task_of
from quantship.model.sizes import linear_shape
from quantship.model.structure import Block, Mixture, Stack, Stage, Structure, Sublayer
from quantship.system.files import read_json, write_json
from quantship.system.machine import cache_folder

KNOWN = Path(__file__).with_name("known.json")
_PACKAGE = Path(__file__).parents[1]
_IRRELEVANT = ("dtype", "torch_dtype", "_name_or_path", "transformers_version", DEQUANTIZED_FROM)
_TYPES = {kind.__name__: kind for kind in (Structure, Block, Stage, Sublayer, Mixture, Stack)}
_LAYER = re.compile(r"(?<=layers\.)\d+")

_by_description: dict[int, Structure] = {}


def structure_of(model: ModelInfo) -> Structure:
    """A dense or packed model's structure, once its tensors are seen to be all there."""
    if id(model) not in _by_description:
        _by_description[id(model)] = _find(model)
        weakref.finalize(model, _by_description.pop, id(model))
    return _by_description[id(model)]


def mixtures_to_restack(model: ModelInfo) -> list[Mixture]:
    """Packed experts that transformers will read only as stacks, once they are dequantized."""
    if not any(".experts." in name for name in model.packed):
        return []
    try:
        return [mixture for mixture in structure_of(model).mixtures if mixture.restacked]
    except RefusedError:  # then transformers reads it in neither form
        return []


def remembered(model: ModelInfo, what: str, find: Callable[[], object]) -> str:
    """As JSON, something that follows from a model's config and its tensors' names and shapes."""
    config = _relevant(without_quantization(model.config))
    described = json.dumps([what, _release(), config, task_of(model)], sort_keys=True, default=str)
    text = cache(str)  # thousands of experts have one shape
    shapes = "\n".join(sorted(name + text(shape) for name, shape in _dense_shapes(model).items()))
    digest = hashlib.sha256(f"{described}{shapes}".encode()).hexdigest()
    path = cache_folder() / "structures" / f"{digest[:32]}.json"
    with suppress(RefusedError, KeyError):  # absent or damaged, and so found again
        return json.dumps(read_json(path)[what])
    found = find()
    with suppress(OSError):  # a read-only home only costs time
        write_json(path, {what: found})
    return json.dumps(found)


def to_json(value: Any) -> Any:
    if type(value).__name__ in _TYPES:
        fields = {name: to_json(getattr(value, name)) for name in value.__dataclass_fields__}
        return {"is": type(value).__name__, **fields}
    return [to_json(each) for each in value] if isinstance(value, tuple) else value


@lru_cache(maxsize=16)
def _parse(text: str) -> Any:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    def build(fields: dict[str, Any]) -> Any:
        return _TYPES[fields.pop("is")](**{name: frozen(each) for name, each in fields.items()})

    return json.loads(text, object_hook=build)


def _find(model: ModelInfo) -> Structure:
    if (model_type := str(model.config.get("model_type"))) in REWRITABLE:
        cause = f"this step cannot run `{model_type}` models"
        remedy = f"Put `- uses: align` above it, which rewrites it as {REWRITABLE[model_type]}."
        raise RefusedError(Problem(cause, model.label, remedy, "structure"))

    def find() -> object:
        from quantship.model.discovery import discover

        return to_json(discover(as_dense(model, model.dtype)))

    found: Structure = _shipped(model) or _parse(remembered(model, "structure", find))
    return found


def _shipped(model: ModelInfo) -> Structure | None:
    """A shipped structure, if every block has just its tensors, with or without biases."""
    entry = _known().get(str(model.config.get("model_type")))
    depth = model.config.get("num_hidden_layers")
    if not entry or type(depth) is not int or depth < 1 or task_of(model) != "generate":
        return None
    one: Structure = _parse(json.dumps(entry["structure"]))
    tied, head = bool(model.config.get("tie_word_embeddings", one.tied)), f"{one.head}.weight"
    names = {name for name in _dense_shapes(model) if "rotary_emb" not in name}
    biases = Counter(_LAYER.sub("0", name) for name in names if name.endswith("_proj.bias"))
    expected = {
        _LAYER.sub(str(index), name)
        for name in (*entry["tensors"], *biases)
        for index in range(min(depth, len(names)))
    }
    if names | ({head} if tied else set()) != expected | {head}:
        return None
    if not _has_the_stated_widths(model, one, depth):
        return None
    block = json.dumps(to_json(one.blocks[0]))
    blocks = _parse(f"[{','.join(_LAYER.sub(str(index), block) for index in range(depth))}]")
    return replace(one, blocks=tuple(blocks), tied=tied)


def _has_the_stated_widths(model: ModelInfo, one: Structure, depth: int) -> bool:
    """Whether the embedding and each MLP fit the config. Discovery says where they do not."""
    table, down = model.tensors[f"{one.embedding}.weight"].shape, one.blocks[0].linears[-1]
    mlps = {linear_shape(model, _LAYER.sub(str(index), down)) for index in range(depth)}
    vocabulary, hidden, width = map(
        model.config.get, ("vocab_size", "hidden_size", "intermediate_size")
    )
    return table == (vocabulary, hidden) and mlps == {(hidden, width)}


@cache
def _known() -> dict[str, Any]:
    return read_json(KNOWN)


@cache
def _release() -> str:
    """What a discovery depends on besides the model: transformers, and our own code."""
    code = b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    return f"{version('transformers')} {hashlib.sha256(code).hexdigest()}"


def _relevant(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _relevant(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _IRRELEVANT
    }


def _dense_shapes(model: ModelInfo) -> dict[str, tuple[int, ...]]:
    """Quicker than `as_dense`, and enough to tell two models apart."""
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    for name in model.cache_scales:
        del shapes[name]
    for module, packing in model.packed.items():
        for part in packing.parts:
            del shapes[f"{module}.{part}"]
        shapes[f"{module}.weight"] = packing.shape
    return shapes
