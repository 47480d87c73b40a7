"""What a trainer recorded about the base that it trained on."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from quantship.errors import refusal
from quantship.files import read_bytes, read_json
from quantship.lora.discovery import run_folders

_ARGUMENT_FILES = (
    "args.json",
    "sft_args.json",
    "training_args.yaml",
)  # ms-swift 3, 2, LLaMA-Factory
_BASE_KEYS = ("model", "model_id_or_path", "model_name_or_path", "model_dir", "model_cache_dir")
# What old PEFT releases listed in the adapter's README.
_README_SETTING = re.compile(r"^- (load_in_[48]bit|bnb_4bit_\w+): (\w+)$", re.MULTILINE)


@dataclass(frozen=True)
class OnTheFly:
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
class Record:
    file: Path | None
    arguments: Mapping[str, Any]

    @property
    def base_names(self) -> Iterator[str]:
        return (
            name for key in _BASE_KEYS if isinstance(name := self.arguments.get(key), str) and name
        )

    def on_the_fly(self) -> OnTheFly | None:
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
        return OnTheFly(kind, double is not False, is_swift_3, self._dtype())

    def _dtype(self) -> str | None:
        name = str(self._first("torch_dtype", "dtype")).removeprefix("torch.")
        if name in ("bfloat16", "bf16") or (name == "None" and self.arguments.get("bf16")):
            return "bfloat16"
        if name in ("float16", "fp16") or (name == "None" and self.arguments.get("fp16")):
            return "float16"
        return None

    def _first(self, *keys: str) -> Any:
        return next((v for key in keys if (v := self.arguments.get(key)) is not None), None)


def read_record(adapter: Path) -> Record:
    for folder in run_folders(adapter):
        for file in (folder / name for name in _ARGUMENT_FILES):
            if file.is_file():
                return Record(file, read_json(file) if file.suffix == ".json" else _read_yaml(file))
    if (readme := adapter / "README.md").is_file():
        text = read_bytes(readme).decode(errors="replace").replace("\r", "")
        if settings := _README_SETTING.findall(text):
            return Record(
                readme, {k: {"True": True, "False": False}.get(v, v) for k, v in settings}
            )
    return Record(None, {})


def _read_yaml(file: Path) -> Mapping[str, Any]:
    try:
        arguments = yaml.safe_load(read_bytes(file))
    except yaml.YAMLError:
        arguments = None
    if not isinstance(arguments, dict):
        raise refusal("not a YAML mapping", file, "Repair the file, or move it away.")
    return arguments
