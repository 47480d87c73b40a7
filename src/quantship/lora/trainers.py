"""What a trainer recorded beside an adapter: its base model, QLoRA settings and data files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from quantship.checkpoint.description import RESCALING, UNKNOWN, ModelInfo, describe
from quantship.checkpoint.folder import CONFIG, local_folder
from quantship.errors import RefusedError, refusal
from quantship.lora.adapter import adapter_tensors, read_settings, run_folders
from quantship.system.files import read_bytes, read_json

# Those of ms-swift 3, ms-swift 2 and LLaMA-Factory.
_ARGUMENT_FILES = ("args.json", "sft_args.json", "training_args.yaml")
_BASE_KEYS = ("model", "model_id_or_path", "model_name_or_path", "model_dir", "model_cache_dir")
# What old PEFT releases listed in the adapter's README.
_README_SETTING = re.compile(r"^- (load_in_[48]bit|bnb_4bit_\w+): (\w+)$", re.MULTILINE)
_TRANSFORMERS = re.compile(rb"^- Transformers:? (\d+)\.", re.MULTILINE)  # in a trainer's README
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")
_MODELSCOPE_CACHE = re.compile(r"modelscope/(?:hub/)?(?:models/)?([\w.-]+)/([\w.-]+)$")
_QUANTIZED_NAME = re.compile(r"gptq|bnb|int[48]|[48]-?bit|fp[48]|w[48]a(4|8|16)", re.IGNORECASE)

_SUFFIXES = ("jsonl", "json", "csv", "parquet", "txt")
_TRAINING_KEYS = ("dataset", "custom_train_dataset_path", "train_file")
_HELD_OUT_KEYS = ("val_dataset", "eval_dataset", "custom_val_dataset_path", "validation_file")
_TRAINING_NAMES = ("calibration", "train", "chats", "data")
_HELD_OUT_NAMES = ("heldout", "val_dataset", "validation", "valid", "val", "eval", "dev", "test")


@dataclass(frozen=True)
class QLoraConfig:
    """How bitsandbytes rounded a 16-bit base while loading it for QLoRA."""

    kind: str  # nf4, fp4 or int8
    double: bool = True  # whether the blocks' scales were quantized too
    text_only: bool = False  # ms-swift 3 leaves towers and MoE routers alone
    dtype: str | None = None  # what the weights were cast to first

    def __str__(self) -> str:
        return (
            f"{self.kind} with double quantization"
            if self.double and self.kind != "int8"
            else self.kind
        )


@dataclass(frozen=True)
class TrainerRecord:
    """The training arguments, as ms-swift, LLaMA-Factory or an old PEFT README saved them."""

    file: Path | None
    arguments: Mapping[str, Any]

    @property
    def base_names(self) -> Iterator[str]:
        return (
            name for key in _BASE_KEYS if isinstance(name := self.arguments.get(key), str) and name
        )

    def qlora(self) -> QLoraConfig | None:
        """Return how training rounded the base, or None if it used the base as stored."""
        method = str(self._first("quant_method", "quantization_method") or "bnb").lower()
        bits = str(self._first("quant_bits", "quantization_bit") or "0")
        if self.arguments.get("load_in_4bit") or self.arguments.get("load_in_8bit"):
            bits = "4" if self.arguments.get("load_in_4bit") else "8"
        is_swift_3 = self.file is not None and self.file.name == "args.json"
        if method in ("gptq", "gptq_v2", "awq", "aqlm") or (
            bits.lower() in ("0", "none") and method != "fp8"
        ):
            return None  # trained on the base as it is stored
        if is_swift_3 and not self.arguments.get("quant_method"):
            return None  # it ignores `quant_bits` on its own
        kind = (
            "int8"
            if bits == "8"
            else self._first("bnb_4bit_quant_type", "quantization_type") or "nf4"
        )
        if (
            method not in ("bnb", "bitsandbytes")
            or bits not in ("4", "8")
            or kind not in ("nf4", "fp4", "int8")
        ):
            raise refusal(
                f"training rounded the base with {method} to {bits} bits, which we cannot repeat",
                self.file,
                "Set `base_quantization: none` to merge onto the base as it is stored.",
            )
        double = self._first("bnb_4bit_use_double_quant", "double_quantization")
        return QLoraConfig(kind, double is not False, is_swift_3, self._dtype())

    def _dtype(self) -> str | None:
        name = str(self._first("torch_dtype", "dtype")).removeprefix("torch.")
        if name in ("bfloat16", "bf16") or (name == "None" and self.arguments.get("bf16")):
            return "bfloat16"
        if name in ("float16", "fp16") or (name == "None" and self.arguments.get("fp16")):
            return "float16"
        return None

    def _first(self, *keys: str) -> Any:
        return next((v for key in keys if (v := self.arguments.get(key)) is not None), None)


def read_record(adapter: Path) -> TrainerRecord:
    for folder in run_folders(adapter):
        for file in (folder / name for name in _ARGUMENT_FILES):
            if file.is_file():
                return TrainerRecord(
                    file, read_json(file) if file.suffix == ".json" else _read_yaml(file)
                )
    if (readme := adapter / "README.md").is_file():
        text = read_bytes(readme).decode(errors="replace").replace("\r", "")
        if settings := _README_SETTING.findall(text):
            return TrainerRecord(
                readme, {k: {"True": True, "False": False}.get(v, v) for k, v in settings}
            )
    return TrainerRecord(None, {})


def stacked_its_experts(adapter: Path) -> bool:
    """Whether training held experts in stacks, as transformers 5 does, and not as linears."""
    settings = read_settings(adapter)
    if settings.target_parameters:
        return True
    if any(_ONE_EXPERT.search(key) for key in adapter_tensors(adapter)):
        return False
    for card in (folder / "README.md" for folder in run_folders(adapter)):
        if card.is_file() and (found := _TRANSFORMERS.search(read_bytes(card))):
            return int(found[1]) >= 5
    return bool(settings.peft_version)  # PEFT records it since the first release for transformers 5


def _read_yaml(file: Path) -> Mapping[str, Any]:
    try:
        arguments = yaml.safe_load(read_bytes(file))
    except yaml.YAMLError:
        arguments = None
    if not isinstance(arguments, dict):
        raise refusal("not a YAML mapping", file, "Repair the file, or move it away.")
    return arguments


def find_base(adapter: Path, spec_folder: Path) -> str:
    """Find the adapter's base, as an absolute folder or a hub name.

    The recorded path is often one on another machine, so nearby folders are tried too.
    """
    names, nearby = _recorded_names(adapter), list(_nearby(adapter, spec_folder))
    as_written = [folder / name for name in names for folder in nearby]
    if found := next(filter(_is_model, as_written), None):
        return os.path.normpath(found)
    if name := next(filter(None, map(_on_hub, names)), None):
        revision = read_settings(adapter).revision
        return f"{name}@{revision}" if revision and "@" not in name else name
    same_name = [folder / name.rpartition("/")[2] for name in names for folder in nearby]
    if found := next(filter(_is_model, same_name), None):
        return str(found)
    cause = f"its base, {names[0]}, is not on this machine" if names else "it names no base"
    raise refusal(
        f"`model` is missing, and {cause}", adapter, "Add `model:` with a folder or a hub name."
    )


def base_warnings(adapter: Path, model: ModelInfo) -> Sequence[str]:
    """Warn if the adapter may have been trained on another base than `model`.

    A mix of a rescaled model, such as AWQ's, and its original is refused, since the shapes match
    and the result is wrong.
    """
    names = _recorded_names(adapter)
    if not names:
        return []
    name, given = names[0], _short_name(model.label)
    was = next((method for method in RESCALING if method in _short_name(name)), None)
    was_quantized = bool(_QUANTIZED_NAME.search(_short_name(name)))
    now = was if was and was in given and not model.packed else model.rescaled_by
    certain = bool(was or _HUB_NAME.fullmatch(name)) or given.startswith(_short_name(name))
    seen = None
    if Path(name).is_absolute() and _is_model(Path(name)):
        with suppress(RefusedError):
            seen = describe(local_folder(Path(name)))
    if seen:
        was, was_quantized, certain = seen.rescaled_by, bool(seen.packed), True
    elif _short_name(name) == given:
        return []
    elif was == "awq" != now and model.has_awq_format:  # the name may mean only the format
        return [
            f"the adapter was trained on {name}. {model.label} has AWQ's format without its "
            "method: if that base had the method too, the result will be wrong"
        ]

    if was != now and certain and (method := RESCALING.get(was or "") or RESCALING.get(now or "")):
        made, other = (name, model.label) if was in RESCALING else (model.label, name)
        raise refusal(
            f"it was trained on {name}. {made} was made with {method}, and nothing shows that "
            f"{other} was. {method} rescales channels, so the shapes would match and the result "
            "would be wrong",
            adapter,
            "Set `model` to the base it was trained on. If this is it, set `check_base: false`.",
        )
    if was != now and UNKNOWN in (was, now):
        silent = name if was == UNKNOWN else model.label
        return [
            f"the adapter was trained on {name}, whose weights may differ from {model.label}'s. "
            f"{silent} does not record its method: if that was AWQ, the result will be wrong"
        ]
    if was != now or (not now and was_quantized != bool(model.packed)):
        return [f"the adapter was trained on {name}, whose weights may differ from {model.label}'s"]
    return []


def _recorded_names(adapter: Path) -> list[str]:
    names = [read_settings(adapter).base, *read_record(adapter).base_names]
    return [name.replace("\\", "/").rstrip("/") for name in names if name]


def _is_model(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG)  # noqa: PTH113 - never raises


def _on_hub(name: str) -> str | None:
    if found := _HUB_CACHE.search(name):
        return f"{found[1]}/{found[2]}@{found[3]}"
    if found := _MODELSCOPE_CACHE.search(name):
        return f"{found[1]}/{found[2].replace('___', '.')}"
    return name if _HUB_NAME.fullmatch(name) or re.fullmatch(r"\w[\w.-]*", name) else None


def _nearby(adapter: Path, spec_folder: Path) -> Iterator[Path]:
    yield spec_folder
    yield from list(list(run_folders(adapter))[-1].parents)[:2]


def _short_name(name: str) -> str:
    return (_on_hub(name) or name).partition("@")[0].rpartition("/")[2].lower()


@dataclass(frozen=True)
class TrainingData:
    training: Path | None
    held_out: Path | None
    system: str | None


def find_data(adapter: Path, start: Path) -> TrainingData:
    """Find the training rows, the held-out rows and the system prompt that the trainer used.

    Recorded paths are tried from the run's folder, those above it, and `start`.
    """
    record, run = read_record(adapter), list(run_folders(adapter))
    folders = [*run, *run[-1].parents[:2], start]

    def first(keys: tuple[str, ...], usual_names: tuple[str, ...]) -> Path | None:
        names = [name for key in keys for name in _recorded_files(record, key, folders)]
        names += [re.split(r"[\\/]", name)[-1] for name in names]  # it trained on another machine
        names += [f"{name}.{suffix}" for name in usual_names for suffix in _SUFFIXES]
        paths = (f / inner / name for name in names for f in folders for inner in ("", "data"))
        return next(filter(os.path.isfile, paths), None)

    system = record.arguments.get("system") or record.arguments.get("default_system")
    if isinstance(system, str) and system.endswith(".txt"):  # ms-swift takes a file too
        file = next(filter(os.path.isfile, (folder / system for folder in folders)), None)
        system = file.read_text(encoding="utf-8") if file else None
    return TrainingData(
        first(_TRAINING_KEYS, _TRAINING_NAMES),
        first(_HELD_OUT_KEYS, _HELD_OUT_NAMES),
        system if isinstance(system, str) else None,
    )


def _recorded_files(record: TrainerRecord, key: str, folders: list[Path]) -> Iterator[str]:
    value = record.arguments.get(key) or []
    for entry in value.split(",") if isinstance(value, str) else value:
        yield (name := re.sub(r"#\d+$", "", str(entry).strip()))  # ms-swift's count of rows
        for folder in folders:  # LLaMA-Factory's names stand for files
            index = folder / str(record.arguments.get("dataset_dir", "data")) / "dataset_info.json"
            with suppress(RefusedError, KeyError, TypeError):
                yield str(index.with_name(read_json(index)[name]["file_name"]))
