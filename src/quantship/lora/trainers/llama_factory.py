"""LLaMA-Factory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quantship.errors import RefusedError, refusal
from quantship.lora.trainers.entry import (
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    read_yaml,
    rounding,
    strings,
    training_dtype,
)
from quantship.system.files import read_json


def _read(run: Run) -> TrainerRecord | None:
    if not (file := run.find("training_args.yaml")):
        return None
    arguments = read_yaml(file)
    return TrainerRecord(
        file,
        bases=strings(arguments, "model_name_or_path"),
        qlora=rounding(
            file,
            arguments.get("quantization_method"),
            arguments.get("quantization_bit"),
            arguments.get("quantization_type"),
            double=arguments.get("double_quantization") is not False,
            dtype=training_dtype(arguments),
        ),
        training_data=tuple(_data_files(run, arguments, "dataset")),
        held_out_data=tuple(_data_files(run, arguments, "eval_dataset")),
        system=next(iter(strings(arguments, "default_system")), None),
    )


def _data_files(run: Run, arguments: Settings, key: str) -> Iterator[str]:
    """Yield the files that its data sets' names stand for."""
    for name in (n.strip() for names in strings(arguments, key) for n in names.split(",")):
        yield name
        for folder in (*run.folders, *run.folders[-1].parents[:2], Path.cwd()):
            index = folder / str(arguments.get("dataset_dir", "data")) / "dataset_info.json"
            with suppress(RefusedError, KeyError, TypeError):
                yield str(index.with_name(read_json(index)[name]["file_name"]))


def _check_output(folder: Path) -> None:
    if (folder / "pissa_init").is_dir() and not (folder / "pissa_converted").is_dir():
        cause = "this PiSSA run has no pissa_converted, so its adapter does not fit the plain base"
        raise refusal(cause, folder, "Train with `pissa_convert: true`, and let the run finish.")


TRAINER = Trainer(
    "LLaMA-Factory",
    _read,
    inner=("pissa_converted",),
    check_output=_check_output,
    not_the_model=("value_head.*",),
)
