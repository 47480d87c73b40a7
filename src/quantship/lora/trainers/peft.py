"""PEFT and transformers' Trainer, on which most trainers and home-made scripts are built."""

import re
from pathlib import Path

from quantship.errors import Problem
from quantship.lora.trainers.entry import (
    QLoraConfig,
    Run,
    Settings,
    Trainer,
    TrainerRecord,
    rounding,
    strings,
    training_dtype,
)
from quantship.system.files import read_bytes, read_json

# What old PEFT releases listed in the adapter's README.
_README_SETTING = re.compile(r"^- (load_in_[48]bit|bnb_4bit_\w+): (\w+)$", re.MULTILINE)
_ROUND_ON_LOADING = ("hqq", "torchao", "quanto", "eetq", "fbgemm_fp8", "higgs", "sinq", "fp8")


def bitsandbytes(
    file: Path, settings: Settings, dtype: str | None = None
) -> QLoraConfig | Problem | None:
    """Read a `BitsAndBytesConfig`, as transformers saves one."""
    bits = next(
        (n for n in "48" if settings.get(f"load_in_{n}bit") or settings.get(f"_load_in_{n}bit")),
        None,
    )
    skipped = settings.get("llm_int8_skip_modules")
    return rounding(
        file,
        "bnb",
        bits,
        settings.get("bnb_4bit_quant_type"),
        double=settings.get("bnb_4bit_use_double_quant") is not False,
        dtype=dtype,
        skipped=None if skipped is None else strings(settings, "llm_int8_skip_modules"),
    )


def _read(run: Run) -> TrainerRecord | None:
    """Find the QLoRA record: in the config of the model as it was loaded, or in the README."""
    own = run.folders[0] / "adapter_config.json"
    beside = [(file, read_json(file)) for f in run.folders if (file := f / "config.json").is_file()]
    for file, config in [*beside, (own, run.config)]:
        if isinstance(settings := config.get("quantization_config"), dict):
            if (method := settings.get("quant_method")) in _ROUND_ON_LOADING:
                return TrainerRecord(file, qlora=rounding(file, method, "fewer", None))
            return TrainerRecord(file, qlora=bitsandbytes(file, settings, training_dtype(config)))
    if (readme := run.folders[0] / "README.md").is_file():
        text = read_bytes(readme).decode(errors="replace").replace("\r", "")
        if found := _README_SETTING.findall(text):
            settings = {k: {"True": True, "False": False}.get(v, v) for k, v in found}
            return TrainerRecord(readme, qlora=bitsandbytes(readme, settings))
    return TrainerRecord()


TRAINER = Trainer(
    "PEFT",
    _read,
    checkpoints=r"checkpoint-(\d+)",
    inner=("default",),
    weights=("adapter_model.safetensors", "adapter_model.bin"),
    # The training scripts of Qwen-VL, LLaVA and LongLoRA.
    trained=(
        "non_lora_state_dict.bin",
        "non_lora_trainables.bin",
        "mm_projector.bin",
        "trainable_params.bin",
    ),
    not_the_model=(
        *("optimizer*", "*-optimizer.pt", "scheduler*", "scaler.pt", "training_args.bin"),
        *("rng_state*", "random_states*", "sampler*.bin", "dl_state_dict*", "custom_checkpoint_*"),
        *("*_optim_states.pt", "*.gguf", "*.onnx"),
    ),
    harmless_keys=("quantization_config", "model_type"),
)
