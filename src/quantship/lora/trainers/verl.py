"""verl, whose adapters lie deep in `global_step_N`, or in what its model merger writes."""

from pathlib import Path

from quantship.errors import refusal
from quantship.lora.trainers.entry import Run, Trainer, TrainerRecord
from quantship.system.files import read_bytes
from quantship.system.text import natural_order

_STEP = "global_step_"
_LATEST = "latest_checkpointed_iteration.txt"  # written once the whole checkpoint is
_LORA_META = "lora_train_meta.json"
_MERGERS = "lora_adapter"
_INNER = (
    "actor/lora_adapter",
    # With Megatron.
    *("actor/model/huggingface/adapter", "actor/huggingface/adapter", "model/huggingface/adapter"),
)
_DEFAULT_PROJECTS = ("verl_examples", "gsm8k-sft")


def _read(run: Run) -> TrainerRecord | None:
    adapter = run.folders[0]
    if step := next((f for f in run.folders if f.name.startswith(_STEP)), None):
        # Unless told otherwise, it saves in checkpoints/<project>/<experiment>.
        project = step.parent.parent
        is_named = project.parent.name == "checkpoints" and project.name not in _DEFAULT_PROJECTS
        return TrainerRecord(project=project.name if is_named else None)
    # The merger names no base. It writes the adapter inside an unmerged copy of it.
    if adapter.name == _MERGERS and adapter.parent in run.folders:
        is_nameless = not run.config.get("base_model_name_or_path")
        return TrainerRecord(bases=(str(adapter.parent.absolute()),) if is_nameless else ())
    return None


def _check_output(folder: Path) -> None:
    """Refuse a LoRA run that saved only shards of the whole model."""
    saves = [folder, *folder.glob(f"{_STEP}*")]
    places = ("adapter_config.json", *_INNER, _MERGERS)
    if any((save / place).exists() for save in saves for place in places):
        return
    sharded = [
        str(each)
        for save in saves
        for each in (save, save / "actor")
        if (each / _LORA_META).is_file()
    ]
    if sharded:
        raise refusal(
            "verl saved this adapter only within its shards of the whole model",
            newest := max(sharded, key=natural_order),
            f"Run `python -m verl.model_merger merge --backend fsdp --local_dir {newest} "
            "--target_dir DIR`, and point `adapter` at DIR.",
        )


def _check_checkpoint(folder: Path) -> None:
    file = folder.with_name(_LATEST)
    if folder.name.startswith(_STEP) and file.is_file():
        latest = read_bytes(file).strip()[:20]
        if latest.isdigit() and int(folder.name.removeprefix(_STEP)) > int(latest):
            cause = f"{_LATEST} says that the last whole checkpoint is step {int(latest)}"
            raise refusal(cause, folder, "Let training finish saving it.")


TRAINER = Trainer(
    "verl",
    _read,
    checkpoints=rf"{_STEP}(\d+)",
    inner=_INNER,
    inside_base=_MERGERS,
    tokenizer_folder="huggingface",
    check_output=_check_output,
    check_checkpoint=_check_checkpoint,
    not_the_model=("*_world_size_*_rank_*.pt", "data.pt", "data_[0-9]*.pt"),
)
