"""Saves that training left as it held them, and that are not yet a model."""

import re
from collections.abc import Mapping

from quantship.checkpoint.conventions import Config
from quantship.checkpoint.folder import PICKLED_WEIGHTS, WEIGHTS, Folder
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import refusal

_DEEPSPEED = (
    "Gather them with DeepSpeed's `python zero_to_fp32.py . FOLDER --safe_serialization`, or train "
    "with `stage3_gather_16bit_weights_on_model_save: true`."
)
_FSDP = (
    "Gather them with `accelerate merge-weights`, or train with "
    "`fsdp_state_dict_type: FULL_STATE_DICT`."
)
_VERL = "Gather them with `python -m verl.model_merger merge`."
# The files of each kind of sharded save, whose they are, and how to make a model of them.
_SHARDS = (
    ("global_step*/*_model_states.pt", "DeepSpeed", _DEEPSPEED),
    ("*_model_states.pt", "DeepSpeed", _DEEPSPEED),
    ("pytorch_model_fsdp*/*.distcp", "FSDP", _FSDP),
    ("pytorch_model_fsdp*.bin", "FSDP", _FSDP),
    ("*.distcp", "FSDP", _FSDP),
    ("model_world_size_*_rank_*.pt", "verl", _VERL),
    ("actor/model_world_size_*_rank_*.pt", "verl", _VERL),
)
_LORA = re.compile(r"\.lora_(embedding_)?[ABab]\b")


def is_sharded(folder: Folder) -> bool:
    """Whether the folder holds the weights as the ranks of a training run held them."""
    return any(any(folder.path.glob(pattern)) for pattern, _, _ in _SHARDS)


def refuse_shards(folder: Folder) -> None:
    """Refuse a folder whose only weights are those that each rank saved."""
    if any(name.startswith((WEIGHTS, PICKLED_WEIGHTS, "adapter_model")) for name in folder.names):
        return
    for pattern, owner, remedy in _SHARDS:
        if file := min(folder.path.glob(pattern), default=None):
            name = file.relative_to(folder.path)
            cause = f"its weights are still in {owner}'s shards, such as {name}"
            raise refusal(cause, folder.label, remedy)


def refuse_unfinished(folder: Folder, config: Config, stored: Mapping[str, StoredTensor]) -> None:
    """Refuse tensors that are one rank's share of a model, or an adapter's that was not merged."""
    has_own_code = bool(config.get("auto_map"))  # which may keep adapters apart on purpose
    for name, tensor in stored.items():
        shape = tensor.info.shape
        if shape == (0,) and name.endswith(".weight"):
            cause = f"{name} is empty, as when ZeRO-3 or FSDP saves without gathering the weights"
            raise refusal(cause, folder.label, f"{_DEEPSPEED} For FSDP: {_FSDP}")
        if len(shape) == 1 and name.endswith(("flat_param", "embed_tokens.weight")):
            cause = f"{name} is flattened, as when FSDP saves without gathering the weights"
            raise refusal(cause, folder.label, _FSDP)
        if ".lora_" in name and _LORA.search(name) and not has_own_code:
            cause = f"it holds an adapter that was never merged, as in {name}"
            remedy = (
                "Save the PEFT model with `save_pretrained`, and give that adapter to `merge`. Or "
                "call `merge_and_unload()` before saving."
            )
            raise refusal(cause, folder.label, remedy)
