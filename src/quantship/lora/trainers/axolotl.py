"""Axolotl, which leaves its arguments in the model card, and until then only in its log.

Before it trains, it writes the adapter's config, the model's config and the tokenizer at the top of
its output. Most of what it changes is read from those, as for any trainer.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from quantship.errors import Problem
from quantship.lora.trainers.entry import (
    QLoraConfig,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    first_set,
    first_string,
    project_name,
    strings,
    table,
    training_dtype,
)
from quantship.lora.trainers.peft import bitsandbytes
from quantship.system.files import read_bytes, read_json

_IN_CARD = re.compile(
    r"See axolotl config</summary>.*?^```yaml\s(.*?)^```", re.DOTALL | re.MULTILINE
)
_IN_LOG = re.compile(r"\[axolotl\.cli\.config\b.*\] config:\s+(?=\{)")
_LOG_HEAD = 1 << 20  # bytes; the arguments come first

_NOT_SAVED = "changed weights of the base, which the adapter does not hold"
_OWN_CODE = "changes the model's code, which no checkpoint can hold"
_UNREPEATABLE = {
    "qat": "trained against rounded weights, which quantship does not repeat",
    "unfrozen_parameters": _NOT_SAVED,
    "lisa_n_layers": _NOT_SAVED,
    "scaling_softmax": _OWN_CODE,
    "use_onebitllms": _OWN_CODE,
    "diffusion": _OWN_CODE,
}
_TABLES = re.compile(r"(embed_tokens|lm_head)(\.base_layer|\.modules_to_save)?\.weight$")
_COLUMNS = {  # in a data set's entry, in its `type`, or in its `message_property_mappings`
    "field_messages": "messages",
    "field_tools": "tools",
    "field": "text",
    "field_system": "system",
    "field_output": "completion",
    "message_field_role": "role",
    "message_field_content": "content",
    "role": "role",
    "content": "content",
}


def _read(run: Run) -> TrainerRecord | None:
    file, arguments = next(_recorded(run), (None, {}))
    unrepeatable = dict(_unrepeatable(run, file, arguments))
    if not file:
        return TrainerRecord(unrepeatable=unrepeatable) if unrepeatable else None
    if not arguments:
        note = f"Axolotl's arguments in {file} cannot be read, so none of them was applied"
        return TrainerRecord(file, unrepeatable=unrepeatable, notes=(note,))
    overrides = table(arguments, "overrides_of_model_config") or table(arguments, "model_config")
    training = _entries(arguments, "datasets")
    return TrainerRecord(
        file,
        bases=strings(arguments, "base_model"),
        revision=first_string(arguments, "revision_of_model", "model_revision"),
        qlora=_qlora(run, file, arguments),
        config=(lambda base: overrides) if overrides and not run.find("config.json") else None,
        unrepeatable=unrepeatable,
        training_data=_files(training),
        held_out_data=_files(_entries(arguments, "test_datasets")),
        columns=_columns(training[0]) if training else {},
        system=first_string(table(training[0], "type"), "system_prompt") if training else None,
        project=project_name(arguments),
    )


def _recorded(run: Run) -> Iterator[tuple[Path, Settings]]:
    """Yield each file that has the arguments, with none if they cannot be parsed.

    The card comes first, since later commands, such as `merge-lora`, write the log anew. A card
    has the arguments of every run in its process, and its own last.
    """
    for file in (f / "README.md" for f in run.folders if (f / "README.md").is_file()):
        if blocks := _IN_CARD.findall(read_bytes(file).decode(errors="replace")):
            arguments = None
            with suppress(yaml.YAMLError, RecursionError, ValueError):
                arguments = _as_json(yaml.safe_load(blocks[-1]))
            yield file, arguments if isinstance(arguments, dict) else {}
    if log := run.find("debug.log"):
        with log.open("rb") as stream:
            text = stream.read(_LOG_HEAD).decode(errors="replace")
        if found := _IN_LOG.search(text):
            arguments = {}
            with suppress(ValueError, RecursionError):
                arguments = json.JSONDecoder().raw_decode(text, found.end())[0]
            yield log, arguments
    for file, copied in run.arguments():
        if "base_model" in copied and ("datasets" in copied or "adapter" in copied):
            yield file, _as_json(copied)


def _as_json(arguments: object) -> Any:
    """The same values, with none that is a date or the like."""
    with suppress(RecursionError, ValueError):
        return json.loads(json.dumps(arguments, default=str, skipkeys=True))
    return {}


def _unrepeatable(
    run: Run, file: Path | None, arguments: Settings
) -> Iterator[tuple[str, Problem]]:
    if not run.tensors:  # a whole model holds all that training changed
        return
    restarted = run.folders[0] / "relora"
    if restarted.is_dir() or arguments.get("relora") or arguments.get("relora_steps"):
        cause = "ReLoRA folded earlier adapters into the base, and this one is only the last"
        remedy = "Set `model` to the whole model that the run saved, and leave out `merge`."
        yield "relora", Problem(cause, str(file or restarted), remedy)
    effects = dict(_UNREPEATABLE)
    if not any(_TABLES.search(key) for key in run.tensors):
        effects["fix_untrained_tokens"] = _NOT_SAVED
    for key, effect in effects.items():
        if arguments.get(key):
            yield key, Problem(f"Axolotl's `{key}` {effect}", str(file), "Train without it.")


def _qlora(run: Run, file: Path, arguments: Settings) -> QLoraConfig | Problem | None:
    is_dequantized = table(arguments, "model_quantization_config_kwargs").get("dequantize")
    for key in ("quantize_moe_experts", *(() if is_dequantized else ["model_quantization_config"])):
        if arguments.get(key):
            return Problem(
                f"training rounded the base by Axolotl's `{key}`, which we cannot repeat",
                str(file),
                "Set `base_quantization: none` to merge onto the base as it is stored.",
            )
    if (saved := run.find("config.json")) and "quantization_config" in read_json(saved):
        return None  # PEFT's entry reads that, which is what transformers was given
    settings = {**arguments, **table(arguments, "bnb_config_kwargs")}
    return bitsandbytes(file, settings, training_dtype(arguments))


def _entries(arguments: Settings, key: str) -> list[Settings]:
    entries = arguments.get(key)
    return [e for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []


def _files(entries: list[Settings]) -> tuple[str, ...]:
    return tuple(name for entry in entries for name in strings(entry, "data_files", "path"))


def _columns(entry: Settings) -> dict[str, str]:
    """The columns that a data set's entry names, where they are not the usual ones."""
    given = {**entry, **table(entry, "type"), **table(entry, "message_property_mappings")}
    named = {ours: name for key, ours in _COLUMNS.items() if (name := first_string(given, key))}
    if not first_set(given, "field_input") and (name := first_string(given, "field_instruction")):
        named["prompt"] = name
    return {ours: name for ours, name in named.items() if name != ours}


TRAINER = Trainer("Axolotl", _read)
