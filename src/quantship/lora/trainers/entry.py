"""What there is to know of a trainer, and what its files say of one run."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from quantship.checkpoint.headers import StoredTensor
from quantship.errors import Problem, RefusedError, refusal
from quantship.system.files import read_bytes, read_json

Settings = Mapping[str, Any]
Tensors = Mapping[str, StoredTensor]

_ARGUMENTS = re.compile(r"[^.].*\.ya?ml|.*(arg|config|cfg|param|recipe|setting).*\.json", re.I)
_MODELS_OWN = re.compile(r"((adapter|tokenizer|generation|\w*processor)_)?config\.json")
_MOST_BYTES = 2**18


@dataclass(frozen=True)
class Run:
    """One saved adapter, within the output of the run that trained it."""

    folders: tuple[Path, ...]  # the adapter's own, then those above it
    config: Settings  # its adapter_config.json, as saved
    tensors: Tensors  # in its weights file, as saved
    base: Settings = field(default_factory=dict)  # the base's config, once tensors are matched

    def find(self, *names: str) -> Path | None:
        """Return the nearest file that has one of these names."""
        return next(
            (f / name for f in self.folders for name in names if (f / name).is_file()), None
        )

    def arguments(self) -> Iterator[tuple[Path, Settings]]:
        """Yield each small file that may hold the run's arguments, the nearest first."""
        for file in (file for folder in self.folders for file in sorted(folder.iterdir())):
            if _ARGUMENTS.fullmatch(file.name) and not _MODELS_OWN.fullmatch(file.name):
                with suppress(RefusedError, OSError):  # then it is something else
                    if file.stat().st_size <= _MOST_BYTES:
                        yield file, (read_json if file.suffix == ".json" else read_yaml)(file)


@dataclass(frozen=True)
class QLoraConfig:
    """How bitsandbytes rounded a 16-bit base while loading it for QLoRA."""

    kind: str  # nf4, fp4 or int8
    double: bool = True  # whether the blocks' scales were quantized too
    text_only: bool = False  # ms-swift 3 leaves towers and MoE routers alone
    dtype: str | None = None  # what the weights were cast to first
    skipped: tuple[str, ...] | None = None  # `llm_int8_skip_modules`, which replaces "the head"

    def __str__(self) -> str:
        is_double = self.double and self.kind != "int8"
        return f"{self.kind} with double quantization" if is_double else self.kind


@dataclass(frozen=True)
class AddedToken:
    content: str
    special: bool = True


@dataclass(frozen=True)
class TrainerRecord:
    """What training recorded, in quantship's terms. A field that is empty was not recorded."""

    file: Path | None = None  # where most of this was read
    trainer: str = ""  # `read_record` fills this in
    sources: Mapping[str, Path] = field(default_factory=dict)  # and this: each field's file

    # What the model computes.
    bases: tuple[str, ...] = ()  # folders or hub names, besides the one in adapter_config.json
    revision: str | None = None
    qlora: QLoraConfig | Problem | None = None  # a problem, if we cannot repeat the rounding
    earlier_adapters: tuple[str, ...] = ()  # merged into the base before training, in order
    added_tokens: tuple[AddedToken, ...] = ()  # in the order that they were given ids
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # such as `eos_token`
    end_tokens: tuple[str, ...] = ()  # that closed replies, so generation must stop at them too
    chat_template: str | None = None
    # Changes to the text model's config, given the base's: `rope_scaling` and the like.
    config: Callable[[Settings], Settings] | None = None
    processor: Settings = field(default_factory=dict)  # such as `max_pixels`
    problem_type: str | None = None  # of a classifier
    # Settings that change the model and that we cannot repeat, by the trainer's name for each.
    unrepeatable: Mapping[str, Problem] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    # What `init` writes into a spec.
    training_data: tuple[str, ...] = ()  # paths as recorded, or resolved
    held_out_data: tuple[str, ...] = ()
    columns: Settings = field(default_factory=dict)  # as the option of that name
    system: str | None = None
    project: str | None = None


@dataclass(frozen=True)
class Trainer:
    """One trainer's habits. Every entry is tried on every folder, so each minds only its own."""

    name: str
    # Its record of a run, or None if the run shows no sign of this trainer.
    read: Callable[[Run], TrainerRecord | None] = lambda run: None

    # Where it saves.
    runs: str | None = None  # a pattern for a folder of checkpoints, among others like it
    checkpoints: str | None = None  # a pattern for a checkpoint's folder; its group is the step
    inner: tuple[str, ...] = ()  # folders within a save that hold the adapter
    inside_base: str | None = None  # the adapter's folder, where a save is a copy of the base
    tokenizer_folder: str | None = None  # one beside that, with the tokenizer and the config
    weights: tuple[str, ...] = ()  # the adapter's file
    check_output: Callable[[Path], None] = lambda folder: None  # may refuse the folder as given
    check_checkpoint: Callable[[Path], None] = lambda folder: None  # refuses an unfinished one

    # Other weights files of a save, as globs.
    trained: tuple[str, ...] = ()  # whole tensors that training changed
    not_the_model: tuple[str, ...] = ()  # optimizer states, value heads and the like

    # How its adapters differ from PEFT's.
    harmless_keys: tuple[str, ...] = ()  # globs for keys that it adds to adapter_config.json
    peft_config: Callable[[Settings, Run], Settings] = lambda config, run: config
    peft_tensors: Callable[[Tensors, Run], Tensors] = lambda tensors, run: tensors


def read_yaml(file: Path) -> Settings:
    try:
        arguments = yaml.safe_load(read_bytes(file))
    except (yaml.YAMLError, RecursionError, ValueError):
        arguments = None
    if not isinstance(arguments, dict):
        raise refusal("not a YAML mapping", file, "Repair the file, or move it away.")
    return arguments


def first_set(arguments: Settings, *keys: str) -> Any:
    return next((value for key in keys if (value := arguments.get(key)) is not None), None)


def strings(arguments: Settings, *keys: str) -> tuple[str, ...]:
    """Gather the text under these keys, each of which may hold one string or a list."""
    values = (arguments.get(key) for key in keys)
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return tuple(item for item in items if isinstance(item, str) and item)


def table(arguments: Settings, key: str) -> Settings:
    """Return the mapping under a key, or an empty one if anything else is there."""
    return value if isinstance(value := arguments.get(key), dict) else {}


def first_string(arguments: Settings, *keys: str) -> str | None:
    return next(iter(strings(arguments, *keys)), None)


def positive(arguments: Settings, *keys: str) -> int | None:
    """Return the first of these that holds a positive number, rounded up. Text may spell one."""
    for key in keys:
        with suppress(TypeError, ValueError, OverflowError):
            if (number := math.ceil(float(arguments.get(key, 0)))) > 0:
                return number
    return None


def project_name(arguments: Settings, *defaults: str) -> str | None:
    """The project that the user named for a tracker or the hub, in the Trainer's arguments."""
    names = strings(arguments, "swanlab_project", "wandb_project", "project", "hub_model_id")
    chosen = (name for name in names if name not in ("huggingface", *defaults))
    return next((name.rpartition("/")[2] for name in chosen), None)


def training_dtype(arguments: Settings) -> str | None:
    """The 16-bit type that the base was loaded in, if it was one."""
    name = str(first_set(arguments, "torch_dtype", "dtype")).removeprefix("torch.")
    for dtype, short in (("bfloat16", "bf16"), ("float16", "fp16")):
        if name in (dtype, short) or (name == "None" and arguments.get(short)):
            return dtype
    return None


def rounding(
    file: Path | None, method: object, bits: object, kind: object, **how: Any
) -> QLoraConfig | Problem | None:
    """Say how a base was rounded on loading. None means that it was used as it is stored."""
    method, bits = str(method or "bnb").lower(), str(bits or "0").lower()
    if method in ("gptq", "gptq_v2", "awq", "aqlm") or (bits in ("0", "none") and method != "fp8"):
        return None
    kind = "int8" if bits == "8" else kind or "nf4"
    if method in ("bnb", "bitsandbytes") and bits in ("4", "8") and kind in ("nf4", "fp4", "int8"):
        return QLoraConfig(str(kind), **how)
    return Problem(
        f"training rounded the base with {method} to {bits} bits, which we cannot repeat",
        str(file),
        "Set `base_quantization: none` to merge onto the base as it is stored.",
    )
