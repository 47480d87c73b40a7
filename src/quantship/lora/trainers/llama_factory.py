"""LLaMA-Factory.

Its web UI saves the arguments in training_args.yaml. Its command line saves none that bear on the
model, since training_args.bin has only those of transformers' Trainer.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from quantship.errors import Problem, RefusedError, refusal
from quantship.lora.trainers.entry import (
    AddedToken,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    first_string,
    positive,
    project_name,
    read_yaml,
    rounding,
    strings,
    table,
    training_dtype,
)
from quantship.system.files import read_bytes, read_json

_ARGUMENTS = "training_args.yaml"
_UNRECORDED = (
    "LLaMA-Factory's command line does not record `quantization_bit`, `rope_scaling` or "
    "`create_new_adapter`. If training used any, copy its YAML into the output folder"
)
_CARD_DATA = re.compile(r"^This model is a fine-tuned version of .* on the (.+) datasets?\.$", re.M)
_ZERO_3 = re.compile(r"z(ero)?[-_]?3", re.IGNORECASE)
_QUANTIZED = re.compile(r"gptq|awq|aqlm|bnb", re.IGNORECASE)
_ORIGINAL = "original_max_position_embeddings"
_VALUE_HEADS = ("value_head.safetensors", "value_head.bin")
_CUTOFF = 2048  # the default `cutoff_len`
_PROCESSOR_FLAGS = {
    "image_do_pan_and_scan": "do_pan_and_scan",
    "crop_to_patches": "crop_to_patches",
}
_BEYOND_US = {
    "train_from_scratch": "drew the base's weights at random, and did not save them",
    "mixture_of_depths": "adds routers that vLLM does not run",
    "kt_use_lora_experts": "adds experts that the base does not have",
}
# In dataset_info.json: its names for a row's columns and a turn's tags, and then ours.
_COLUMNS = {name: name for name in ("messages", "system", "history", "tools", "images")}
_COLUMNS |= {"response": "completion", "kto_tag": "label"}
_TAGS = {f"{name}_tag": name for name in ("role", "content", "user", "assistant")}
_TAGS |= {"observation_tag": "tool", "function_tag": "tool_call"}
_UNDERSTOOD = "conversations output from value human gpt observation function_call".split()


def _read(run: Run) -> TrainerRecord | None:
    copied = (file for file, arguments in run.arguments() if "finetuning_type" in arguments)
    if not (file := run.find(_ARGUMENTS) or next(copied, None)):
        return _read_card(run)
    arguments = read_yaml(file)
    training = list(_data_sets(run, arguments, "dataset"))
    revision = first_string(arguments, "model_revision")
    return TrainerRecord(
        file,
        bases=strings(arguments, "model_name_or_path"),
        revision=None if revision in ("main", "master") else revision,
        qlora=rounding(
            file,
            arguments.get("quantization_method"),
            arguments.get("quantization_bit"),
            arguments.get("quantization_type"),
            double=arguments.get("double_quantization") is not False,
            dtype="bfloat16" if arguments.get("pure_bf16") else training_dtype(arguments),
        ),
        earlier_adapters=_earlier_adapters(run, arguments),
        added_tokens=tuple(_added_tokens(arguments)),
        config=partial(_rope, file, arguments) if _scales_rope(arguments) else None,
        processor=_processor(arguments),
        unrepeatable=dict(_unrepeatable(run, file, arguments)),
        notes=tuple(_notes(arguments)),
        training_data=tuple(name for name, _ in training),
        held_out_data=tuple(name for name, _ in _data_sets(run, arguments, "eval_dataset")),
        columns=_columns(training[0][1]) if training else {},
        system=first_string(arguments, "default_system"),
        project=project_name(arguments, "llamafactory"),
    )


def _read_card(run: Run) -> TrainerRecord | None:
    """Read what a run from the command line leaves: a log, and once it ends a model card."""
    files = (folder / "README.md" for folder in run.folders)
    texts = {f: read_bytes(f).decode(errors="replace") for f in files if f.is_file()}
    cards = (f for f, text in texts.items() if "- llama-factory" in text.splitlines())
    if not (file := next(cards, None) or run.find("trainer_log.jsonl")):
        return None
    found = _CARD_DATA.search("\n".join(texts.values()))
    names = re.split(", the | and the ", found[1]) if found else []
    training = list(_data_sets(run, {"dataset": names}, "dataset"))
    # PPO saves a value head too, but no results of training.
    is_reward = run.find(*_VALUE_HEADS) and run.find("train_results.json")
    return TrainerRecord(
        file,
        unrepeatable={"stage": _reward_model(file)} if is_reward else {},
        notes=(_UNRECORDED,),
        training_data=tuple(name for name, _ in training),
        columns=_columns(training[0][1]) if training else {},
    )


def _listed(arguments: Settings, *keys: str) -> list[str]:
    """Read arguments that list names with commas between them."""
    names = (name.strip() for text in strings(arguments, *keys) for name in text.split(","))
    return [name for name in names if name]


def _nearby(run: Run, name: str) -> Iterator[Path]:
    """Yield the places that a path may mean. The web UI saves four folders below where it runs."""
    for folder in (*run.folders, *run.folders[-1].parents[:4], Path.cwd()):
        yield folder / name


def _earlier_adapters(run: Run, arguments: Settings) -> tuple[str, ...]:
    """Those that it merged before training. It trains the last further, unless told otherwise."""
    names = _listed(arguments, "adapter_name_or_path")
    if not (arguments.get("create_new_adapter") and _can_merge(run, arguments)):
        names = names[:-1]
    inner = first_string(arguments, "adapter_folder")
    return tuple(f"{name}/{inner}" if inner else name for name in names)


def _can_merge(run: Run, arguments: Settings) -> bool:
    """Whether it could merge into the base. Where not, it ignores `create_new_adapter`."""
    if positive(arguments, "quantization_bit") or arguments.get("use_unsloth"):
        return False
    base = first_string(arguments, "model_name_or_path") or ""
    config = _json_nearby(run, f"{base}/config.json")
    is_quantized = config.get("quantization_config") if config else _QUANTIZED.search(base)
    name = first_string(arguments, "deepspeed") or ""
    zero = table(_json_nearby(run, name), "zero_optimization")
    is_sharded = zero.get("stage") == 3 if zero else _ZERO_3.search(name)
    return not (is_quantized or is_sharded or arguments.get("use_kt"))


def _json_nearby(run: Run, name: str) -> Settings:
    for file in _nearby(run, name):
        with suppress(RefusedError, ValueError):
            return read_json(file)
    return {}


def _added_tokens(arguments: Settings) -> Iterator[AddedToken]:
    yield from (AddedToken(text, special=False) for text in _listed(arguments, "add_tokens"))
    if not arguments.get("new_special_tokens_config"):  # whose tokens take the place of these
        yield from map(AddedToken, _listed(arguments, "add_special_tokens", "new_special_tokens"))


def _scales_rope(arguments: Settings) -> bool:
    return arguments.get("rope_scaling") not in (None, "none")


def _rope(file: Path, arguments: Settings, base: Settings) -> Settings:
    """Stretch the base's context by the whole factor that makes room for `cutoff_len`."""
    if (kind := arguments["rope_scaling"]) not in ("linear", "dynamic", "yarn", "llama3"):
        remedy = "Use the arguments that training had: linear, dynamic, yarn or llama3."
        raise refusal(f"`rope_scaling` cannot be {kind!r}", file, remedy)
    own = table(base, "rope_parameters") or table(base, "rope_scaling")
    original = positive(own, _ORIGINAL) or positive(base, "max_position_embeddings")
    cutoff = positive(arguments, "cutoff_len") or _CUTOFF
    if not original or cutoff <= original:
        return {}
    factor = math.ceil(cutoff / original)
    scaling = {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        scaling[_ORIGINAL] = original
    if kind == "llama3":
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_scaling": scaling, "max_position_embeddings": original * factor}


def _processor(arguments: Settings) -> Settings:
    settings = {ours: True for its, ours in _PROCESSOR_FLAGS.items() if arguments.get(its)}
    most = positive(arguments, "image_max_pixels")
    return settings | ({"max_pixels": most} if most else {})


def _unrepeatable(run: Run, file: Path, arguments: Settings) -> Iterator[tuple[str, Problem]]:
    for key, effect in _BEYOND_US.items():
        if arguments.get(key):
            yield key, Problem(f"`{key}` {effect}", str(file), "Train without it.")
    if arguments.get("stage") == "rm":
        yield "stage", _reward_model(file)
    if arguments.get(key := "new_special_tokens_config") and not run.find("tokenizer_config.json"):
        cause = f"`{key}` added tokens, and the tokenizer that has them is not here"
        yield key, Problem(cause, str(file), "Copy the whole folder.")


def _reward_model(file: Path) -> Problem:
    return Problem(
        "`stage: rm` trained a reward model, whose value head only LLaMA-Factory can run",
        str(file),
        "To serve a reward model, train it as a classifier with one label.",
    )


def _notes(arguments: Settings) -> Iterator[str]:
    if arguments.get("shift_attn"):
        yield "`shift_attn` is only for training, so the export has full attention"
    if arguments.get("split_special_tokens"):
        yield "training had `split_special_tokens`, which a server does not apply"
    if arguments.get("kt_weight_path"):
        yield "training ran the rounded experts in `kt_weight_path`, and the export has the base's"


def _data_sets(run: Run, arguments: Settings, key: str) -> Iterator[tuple[str, Settings]]:
    """Yield each data set's file, or else its name, and its entry in dataset_info.json."""
    folder = first_string(arguments, "dataset_dir") or "data"
    for name in _listed(arguments, key):
        for index in _nearby(run, f"{folder}/dataset_info.json"):
            with suppress(RefusedError, KeyError, TypeError, ValueError):
                entry = read_json(index)[name]
                yield str(index.parent / entry["file_name"]), entry
                break
        else:
            yield name, {}


def _columns(entry: Settings) -> Settings:
    """Give a data set's layout as our `columns`, but for names that need no telling."""
    columns, tags = table(entry, "columns"), table(entry, "tags")
    named = {ours: first_string(columns, its) for its, ours in _COLUMNS.items()}
    named |= {ours: first_string(tags, its) for its, ours in _TAGS.items()}
    found: dict[str, object] = {
        ours: name for ours, name in named.items() if name not in (None, ours, *_UNDERSTOOD)
    }
    prompt = list(strings(columns, "prompt", "query"))
    if prompt and prompt != ["instruction", "input"]:
        found["prompt"] = prompt if prompt[1:] else prompt[0]
    return found


def _check_output(folder: Path) -> None:
    if folder.name in ("pissa_init", "pissa_backup"):  # whose configs claim a plain start
        cause = "this copy of a PiSSA adapter does not fit the plain base"
        raise refusal(cause, folder, "Point `adapter` at the folder above it.")
    if (folder / "pissa_init").is_dir() and not (folder / "pissa_converted").is_dir():
        cause = "this PiSSA run has no pissa_converted, so its adapter does not fit the plain base"
        raise refusal(cause, folder, "Train with `pissa_convert: true`, and let the run finish.")


TRAINER = Trainer(
    "LLaMA-Factory",
    _read,
    inner=("pissa_converted",),
    check_output=_check_output,
    not_the_model=_VALUE_HEADS,
)
