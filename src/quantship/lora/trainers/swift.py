"""ms-swift 2, 3 and 4, and Megatron-SWIFT.

It records every argument, and saves neither a tokenizer nor a config beside an adapter. So all
that it changed in those on loading the base has to be done again.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from quantship.errors import Problem, refusal
from quantship.lora.trainers.entry import (
    AddedToken,
    QLoraConfig,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    first_set,
    first_string,
    positive,
    project_name,
    rounding,
    strings,
    training_dtype,
)
from quantship.system.files import read_json

_ARGUMENTS, _OLD_ARGUMENTS = "args.json", "sft_args.json"  # the second is version 2's
_SCALINGS = ("linear", "dynamic", "yarn", "llama3", "longrope")
_ORIGINAL = "original_max_position_embeddings"
# The token that closes a reply. Version 4 records the template's text, and 3 only its name.
_SUFFIX = re.compile(r"\bsuffix=\[['\"](<[^<>]+>)")
_END_TOKENS = {"chatml": "<|im_end|>", "qwen": "<|im_end|>", "llama3": "<|eot_id|>"}
_IMAGE_LIMITS = ("max_pixels", "min_pixels")
_HALVES = ("instruction", "input")  # of an Alpaca prompt
# Its names for columns, by ours.
_COLUMNS = {
    "messages": ("messages", "conversation", "conversations"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("query", "prompt", "question", "problem"),
    "completion": ("response", "answer", "output", "completion"),
    "tools": ("tools",),
    "images": ("images", "image"),
    "label": ("label",),
}


def _read(run: Run) -> TrainerRecord | None:
    if not (file := run.find(_ARGUMENTS, _OLD_ARGUMENTS)):
        return None
    arguments = read_json(file)
    # ModelScope's revisions are its own.
    revision = first_string(arguments, "model_revision") if arguments.get("use_hf") else None
    return TrainerRecord(
        file,
        bases=strings(arguments, "model", "model_id_or_path", "model_dir", "model_cache_dir"),
        revision=None if revision == "main" else revision,
        qlora=_qlora(file, arguments),
        added_tokens=tuple(map(AddedToken, strings(arguments, "new_special_tokens"))),
        end_tokens=tuple(_end_tokens(arguments)),
        config=partial(_config, file, arguments) if _changes_config(arguments) else None,
        processor=_image_limits(arguments),
        problem_type=first_string(arguments, "problem_type"),
        unrepeatable=dict(_unrepeatable(file, arguments)),
        notes=tuple(_notes(arguments)),
        training_data=_data_files(arguments, "dataset", "custom_train_dataset_path"),
        held_out_data=_data_files(arguments, "val_dataset", "custom_val_dataset_path"),
        columns=_columns(arguments),
        system=first_string(arguments, "system"),
        project=project_name(arguments, "ms-swift", "megatron-swift"),
    )


def _mapping(value: object) -> Settings:
    """Read an argument that is a mapping, or the JSON of one."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _qlora(file: Path, arguments: Settings) -> QLoraConfig | Problem | None:
    is_old, method = file.name == _OLD_ARGUMENTS, arguments.get("quant_method")
    if not (method or is_old or arguments.get("tuner_backend") == "unsloth"):
        return None  # it ignores `quant_bits` on its own
    return rounding(
        file,
        method,
        first_set(arguments, "quant_bits", "quantization_bit"),
        arguments.get("bnb_4bit_quant_type"),
        double=arguments.get("bnb_4bit_use_double_quant") is not False,
        text_only=not is_old,
        dtype=training_dtype(arguments),
    )


def _end_tokens(arguments: Settings) -> Iterator[str]:
    template = first_string(arguments, "template", "template_type") or ""
    if arguments.get("use_chat_template") is False or "generation" in template:
        return
    if described := first_string(arguments, "template_meta"):
        yield from _SUFFIX.findall(described)
    else:
        yield from (token for name, token in _END_TOKENS.items() if template.startswith(name))


def _changes_config(arguments: Settings) -> bool:
    return bool(arguments.get("rope_scaling") or arguments.get("max_model_len"))


def _config(file: Path, arguments: Settings, base: Settings) -> Settings:
    """RoPE scaling and the context length, as training set them on this base."""
    length, before = positive(arguments, "max_model_len"), positive(base, "max_position_embeddings")
    changes = dict(_rope(file, arguments, base))
    # Without scaling, a shorter context only cut the training rows.
    if length and before and (changes or length > before):
        changes["max_position_embeddings"] = length
    return changes


def _rope(file: Path, arguments: Settings, base: Settings) -> Settings:
    if not (given := arguments.get("rope_scaling")):
        return {}
    scaling = dict(_mapping(given) or {"type": given})
    own = _mapping(first_set(base, "rope_parameters", "rope_scaling"))
    changes = {
        key: value
        for key in ("rope_theta", "partial_rotary_factor")  # transformers 5 keeps these here
        if (value := scaling.pop(key, None)) and value != own.get(key, base.get(key))
    }
    kind = first_set(scaling, "rope_type", "type")
    if kind in (None, "default", "mrope"):  # it works out a factor for these too, to no effect
        return changes
    if "factor" not in scaling:  # version 2 records only the kind
        original = positive(scaling, _ORIGINAL) or positive(base, "max_position_embeddings")
        length = positive(arguments, "max_model_len", "max_length")
        scaling["factor"] = float(math.ceil(length / original)) if length and original else 1.0
    if kind not in _SCALINGS or not positive(scaling, "factor"):
        remedy = "Use the file as ms-swift saved it."
        raise refusal(f"`rope_scaling` cannot be {given!r}", file, remedy)
    if kind in ("linear", "dynamic"):
        scaling.pop(_ORIGINAL, None)  # which these do not take
    return {**changes, "rope_scaling": scaling}


def _model_kwargs(arguments: Settings) -> Settings:
    """Settings that it passes on to a model's own code, as environment variables."""
    return {key.lower(): value for key, value in _mapping(arguments.get("model_kwargs")).items()}


def _image_limits(arguments: Settings) -> Settings:
    passed = _model_kwargs(arguments)
    limits = {key: value for key in _IMAGE_LIMITS if (value := positive(passed, key))}
    if tokens := positive(passed, "image_max_token_num"):
        side = 28 if str(arguments.get("model_type")).startswith("qwen2") else 32
        limits["max_pixels"] = tokens * side**2
    if most := positive(arguments, "max_pixels", "rescale_image"):
        limits["max_pixels"] = min(most, limits.get("max_pixels", most))
    return limits


def _unrepeatable(file: Path, arguments: Settings) -> Iterator[tuple[str, Problem]]:
    if arguments.get("task_type") == "decision":
        cause = "`task_type: decision` trains a head that only ms-swift can run"
        yield "task_type", Problem(cause, str(file), "Serve this model with ms-swift.")
    if strategy := arguments.get("init_strategy"):
        cause = f"`init_strategy: {strategy}` gave random values to weights that the base lacks"
        yield "init_strategy", Problem(cause, str(file), "Save that base, and train on the copy.")


def _notes(arguments: Settings) -> Iterator[str]:
    if first_set(arguments, "tuner_type", "train_type", "sft_type") == "longlora":
        yield "LongLoRA's shifted attention is only for training, so the export has full attention"
    if left := _model_kwargs(arguments).keys() - {*_IMAGE_LIMITS, "image_max_token_num"}:
        yield f"training set {', '.join(sorted(left))} in `model_kwargs`, which the export lacks"
    if strings(arguments, "external_plugins", "custom_register_path"):
        yield "training imported plugins. Any model code or template in them is not in the export"


def _data_files(arguments: Settings, *keys: str) -> tuple[str, ...]:
    return tuple(re.sub(r"#\d+$", "", name) for name in strings(arguments, *keys))  # a row count


def _columns(arguments: Settings) -> Settings:
    """Turn its `{theirs: its own}` into our `{ours: theirs}`."""
    renamed = _mapping(arguments.get("columns"))
    found = {
        ours: [column for name in names for column, its in renamed.items() if its == name]
        for ours, names in _COLUMNS.items()
    }
    halves = {its: column for column, its in renamed.items() if its in _HALVES}
    if halves:  # the other half may have its usual name
        found["prompt"] = [halves.get(name, name) for name in _HALVES]
    return {ours: each if each[1:] else each[0] for ours, each in found.items() if each}


def _peft_config(config: Settings, run: Run) -> Settings:
    if run.folders[0].name == "initial_model":
        cause = "this is the adapter that PiSSA or the like began with, before any training"
        raise refusal(cause, run.folders[0], "Wait for a checkpoint, and merge that.")
    if "swift_type" in config:  # its own tuners, which `use_swift_lora` and version 2 use
        given = {key: value for key, value in config.items() if value is not None}
        config = {"peft_type": config["swift_type"], **given}
    # It trains an embedding model through the causal class, and tells PEFT of no task.
    if (file := run.find(_ARGUMENTS)) and read_json(file).get("task_type") == "embedding":
        return {**config, "task_type": "FEATURE_EXTRACTION"}
    return config


TRAINER = Trainer(
    "ms-swift",
    _read,
    runs=r"v\d+-\d{8}-\d{6}",
    inner=("converted/default",),  # PiSSA, OLoRA or LoRA-GA, as an adapter for the plain base
    trained=("vit.safetensors", "extra_states/*"),
    harmless_keys=(
        *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "lr_ratio"),
        *("swift_type", "model_key_mapping"),
    ),
    peft_config=_peft_config,
)
