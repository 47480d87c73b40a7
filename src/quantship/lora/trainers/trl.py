"""TRL.

It saves the tokenizer as training left it, and any frozen copy of the adapter in ref/. How the base
was loaded is recorded only if that went through `model_init_kwargs`, in training_args.bin.
"""

import io
import pickle
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantship.errors import Problem
from quantship.lora.trainers.entry import (
    QLoraConfig,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    first_string,
    project_name,
    training_dtype,
)
from quantship.lora.trainers.peft import bitsandbytes

_LOADING = "model_init_kwargs"
# Those that change the config, of all that `from_pretrained` takes.
_CONFIG_KEYS = """rope_scaling rope_parameters rope_theta max_position_embeddings sliding_window
use_sliding_window num_experts_per_tok""".split()
_OTHER_ROUNDINGS = ("HqqConfig", "EetqConfig", "QuantoConfig", "TorchAoConfig")
_DAMAGED = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class _Inert:
    """Stands in for every class and function that a pickle names, so that none is run."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})  # a new one, since a pickle can set a class's attributes


def _fields(value: object) -> Settings:
    """The attributes of a pickled object, or the items of a dictionary."""
    value = value.state if isinstance(value, _Inert) else value
    return value if isinstance(value, dict) else {}


def _pickled(file: Path) -> bytes:
    """The pickle in one of torch's archives. Any other file has none."""
    with suppress(*_DAMAGED), zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                return archive.read(name)
    return b""


def _read(run: Run) -> TrainerRecord | None:
    file = run.find("training_args.bin")
    if not file or _LOADING.encode() not in (pickled := _pickled(file)):
        return None
    try:
        arguments = _fields(_Unpickler(io.BytesIO(pickled)).load())
    except Exception:  # a damaged pickle can fail in any way
        note = f"{file.name} cannot be read. If training used QLoRA, set `base_quantization`"
        return TrainerRecord(file, notes=(note,))
    loading = dict(_fields(arguments.get(_LOADING)))
    for key in loading.keys() & {"dtype", "torch_dtype"}:
        if isinstance(loading[key], type):  # a torch.dtype is pickled as its name
            loading[key] = loading[key].__name__
    changes = {key: loading[key] for key in _CONFIG_KEYS if loading.get(key) is not None}
    revision = first_string(loading, "revision")
    return TrainerRecord(
        file,
        revision=None if revision == "main" else revision,
        qlora=_qlora(file, loading),
        config=(lambda base: changes) if changes else None,
        project=project_name(arguments),
    )


def _qlora(file: Path, loading: Settings) -> QLoraConfig | Problem | None:
    config = loading.get("quantization_config")
    if (kind := type(config).__name__) in _OTHER_ROUNDINGS:
        cause = f"training rounded the base by {kind}, which we cannot repeat"
        remedy = "Set `base_quantization: none` to merge onto the base as it is stored."
        return Problem(cause, str(file), remedy)
    defaults = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
    return bitsandbytes(file, {**defaults, **_fields(config)}, training_dtype(loading))


# The value head of its PPO before 1.0, and the classifier of BCO.
TRAINER = Trainer("TRL", _read, not_the_model=("v_head.*", "clf.pkl"))
