"""ms-swift."""

import re

from quantship.lora.trainers.entry import (
    Run,
    Trainer,
    TrainerRecord,
    first_set,
    rounding,
    strings,
    training_dtype,
)
from quantship.system.files import read_json


def _read(run: Run) -> TrainerRecord | None:
    if not (file := run.find("args.json", "sft_args.json")):
        return None
    arguments, is_old = read_json(file), file.name == "sft_args.json"
    method = arguments.get("quant_method")
    qlora = rounding(
        file,
        method,
        first_set(arguments, "quant_bits", "quantization_bit"),
        arguments.get("bnb_4bit_quant_type"),
        double=arguments.get("bnb_4bit_use_double_quant") is not False,
        text_only=not is_old,
        dtype=training_dtype(arguments),
    )

    def files(*keys: str) -> tuple[str, ...]:
        return tuple(re.sub(r"#\d+$", "", name) for name in strings(arguments, *keys))

    return TrainerRecord(
        file,
        bases=strings(arguments, "model", "model_id_or_path", "model_dir", "model_cache_dir"),
        qlora=qlora if method or is_old else None,  # it ignores `quant_bits` on its own
        problem_type=next(iter(strings(arguments, "problem_type")), None),
        training_data=files("dataset", "custom_train_dataset_path"),
        held_out_data=files("val_dataset", "custom_val_dataset_path"),
        system=next(iter(strings(arguments, "system")), None),
    )


TRAINER = Trainer(
    "ms-swift",
    _read,
    runs=r"v\d+-\d{8}-\d{6}",
    trained=("vit.safetensors",),
    harmless_keys=(
        "lora_dtype",
        "lorap_lr_ratio",
        "lorap_emb_lr",
        "swift_type",
        "model_key_mapping",
        "lr_ratio",
    ),
    peft_config=lambda config, run: (
        {"peft_type": config["swift_type"], **{k: v for k, v in config.items() if v is not None}}
        if "swift_type" in config
        else config
    ),
)
