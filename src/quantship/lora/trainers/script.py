"""A training script of the user's own, which saved its arguments under whatever name it chose."""

from collections.abc import Iterator
from pathlib import Path

from quantship.errors import Problem
from quantship.lora.trainers.entry import (
    QLoraConfig,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    strings,
    table,
    training_dtype,
)
from quantship.lora.trainers.peft import bitsandbytes


def _read(run: Run) -> TrainerRecord | None:
    found = [(file, each) for file, whole in run.arguments() for each in _sections(whole)]
    if not found:
        return None

    def gathered(*keys: str) -> tuple[str, ...]:
        return tuple(name for _, each in found for name in strings(each, *keys))

    rounded = {file: how for file, each in found if (how := _qlora(file, each))}
    scaled = {file: rope for file, each in found if (rope := table(each, "rope_scaling"))}
    first = {"qlora": next(iter(rounded), None), "config": next(iter(scaled), None)}
    return TrainerRecord(
        sources={name: file for name, file in first.items() if file},
        bases=gathered("model_name_or_path"),
        qlora=next(iter(rounded.values()), None),
        config=(lambda base: {"rope_scaling": next(iter(scaled.values()))}) if scaled else None,
        training_data=gathered("train_file"),
        held_out_data=gathered("validation_file"),
    )


def _sections(arguments: Settings) -> Iterator[Settings]:
    """Yield the arguments, and each group of them, such as `model_args` or `bnb_config`."""
    yield arguments
    yield from (value for value in arguments.values() if isinstance(value, dict))


def _qlora(file: Path, arguments: Settings) -> QLoraConfig | Problem | None:
    double = arguments.get("use_bnb_nested_quant")  # TRL's name for it
    nested = table(arguments, "quantization_config")
    settings = {"bnb_4bit_use_double_quant": double, **arguments, **nested}
    return bitsandbytes(file, settings, training_dtype(arguments))


TRAINER = Trainer("a script", _read)
