"""How an embedding model makes one vector of a row's hidden states.

sentence-transformers' files say how. Without them it is the last token's, normalized, as in vLLM.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.checkpoint.description import ModelInfo
from quantship.errors import RefusedError, refusal
from quantship.system.files import read_bytes, read_json
from quantship.system.lazy import torch

MODULES = "modules.json"
_REMEDY = "Copy the whole folder that sentence-transformers saved."
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")

Layer = Callable[["torch.Tensor"], "torch.Tensor"]


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(states) + 1).to(states)
    return weights @ states / weights.sum()


# In the order in which sentence-transformers joins them, if several are on.
_MODES: Mapping[str, Layer] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling, with the name of its activation in torch.nn."""

    weights: Path
    activation: str


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("lasttoken",)
    layers: tuple[Dense | None, ...] = (None,)  # None normalizes


def read_pooling(model: ModelInfo) -> Pooling:
    """The model's pooling. One that we cannot compute is refused."""
    if not (file := model.side_files.get(MODULES)):
        return Pooling()
    modes: tuple[str, ...] = ()
    layers: list[Dense | None] = []
    for kind, folder in _modules(file):
        if kind == "Pooling":
            modes = _modes(_file(model, folder, "config.json"))
        elif kind == "Dense":
            layers.append(_dense(model, folder))
        elif kind == "Normalize":
            layers.append(None)
        elif kind != "Transformer":
            raise _unknown(f"a `{kind}` module", file)
    if not modes:
        raise refusal("it lists no Pooling module", file, _REMEDY)
    return Pooling(modes, tuple(layers))


def embedder(pooling: Pooling) -> Layer:
    """A function from one row's last hidden states to its embedding, on the CPU."""
    layers = [_linear(layer) if layer else _normalized for layer in pooling.layers]

    def embed(states: torch.Tensor) -> torch.Tensor:
        vector = torch.cat([_MODES[mode](states.float()) for mode in pooling.modes]).cpu()
        for layer in layers:
            vector = layer(vector)
        return vector

    return embed


def _modules(file: Path) -> list[tuple[str, str]]:
    try:
        return [(m["type"].rpartition(".")[2], m["path"]) for m in json.loads(read_bytes(file))]
    except (ValueError, KeyError, TypeError, AttributeError):
        cause = "it is not a list of modules, each with a `type` and a `path`"
        raise refusal(cause, file, _REMEDY) from None


def _file(model: ModelInfo, folder: str, *names: str) -> Path:
    for name in names:
        if file := model.side_files.get(f"{folder}/{name}"):
            return file
    raise refusal(f"{MODULES} needs {folder}/{names[0]}, which is missing", model.label, _REMEDY)


def _modes(file: Path) -> tuple[str, ...]:
    settings = read_json(file)
    named: Any = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key in settings
        if key.startswith("pooling_mode_") and settings[key]
    ]
    chosen = [named] if isinstance(named, str) else named
    modes = [str(mode).removesuffix("_tokens").removesuffix("_token") for mode in chosen]
    if not modes or set(modes) - _MODES.keys():
        raise _unknown(f"the pooling mode {modes}", file)
    return tuple(modes if "pooling_mode" in settings else sorted(modes, key=list(_MODES).index))


def _dense(model: ModelInfo, folder: str) -> Dense:
    file = _file(model, folder, "config.json")
    activation = str(read_json(file).get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise _unknown(f"the activation {activation}", file)
    return Dense(_file(model, folder, "model.safetensors", "pytorch_model.bin"), activation)


def _unknown(what: str, file: Path) -> RefusedError:
    remedy = "Leave `evaluate` and `smoke` out, and test it with sentence-transformers."
    return refusal(f"quantship cannot compute embeddings with {what}", file, remedy)


def _normalized(vector: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(vector, dim=0)


def _linear(layer: Dense) -> Layer:
    from quantship.checkpoint.folder import local_folder, tensors_in
    from quantship.checkpoint.reader import read_tensor

    folder = layer.weights.parent
    stored = tensors_in(local_folder(folder), layer.weights.name)
    values = {name: read_tensor(folder, tensor).float() for name, tensor in stored.items()}
    if (weight := values.get("linear.weight")) is None:
        raise refusal("it holds no `linear.weight`", layer.weights, _REMEDY)
    activation: Layer = getattr(torch.nn, layer.activation)()

    def apply(vector: torch.Tensor) -> torch.Tensor:
        if weight.shape[1:] != vector.shape:
            cause = f"its weight {list(weight.shape)} cannot take {len(vector)} features"
            raise refusal(cause, layer.weights, _REMEDY)
        return activation(weight @ vector + values.get("linear.bias", 0))

    return apply
