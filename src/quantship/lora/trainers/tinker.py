"""Tinker, whose adapters have PEFT's files and its own names for modules.

Each projection of a mixture has one pair of factors, as experts x rank x inputs and experts x
outputs x rank. The factor on the side of the hidden states is shared, and has one slice.
"""

import re
from collections.abc import Iterator

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.headers import StoredTensor
from quantship.lora.trainers.entry import Run, Settings, Tensors, Trainer, TrainerRecord
from quantship.lora.trainers.views import unbound

_HEAD = "model.unembed_tokens."
_EXPERTS = re.compile(r"(?P<mixture>.+\.experts)\.(?P<linear>w[123])\.lora_(?P<role>[AB])\.weight")
_GATED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_UNGATED = {"w1": "up_proj", "w2": "down_proj"}
_RENAMED = {  # by the base's type
    "gpt_oss": (".attn.", ".self_attn."),
    "nemotron_h": ("base_model.model.model.layers.", "base_model.model.backbone.layers."),
}


def _is_tinkers(run: Run) -> bool:
    return any(_HEAD in key or _EXPERTS.fullmatch(key) for key in run.tensors)


def _read(run: Run) -> TrainerRecord | None:
    return TrainerRecord() if _is_tinkers(run) else None


def _peft_config(config: Settings, run: Run) -> Settings:
    if not _is_tinkers(run):
        return config
    return {"peft_type": "LORA", **config, "task_type": config.get("task_type") or "CAUSAL_LM"}


def _peft_tensors(tensors: Tensors, run: Run) -> Tensors:
    kind = str(text_config(run.base).get("model_type"))
    # No other trainer's gpt-oss has an `attn`, so that needs no further sign.
    if kind != "gpt_oss" and not _is_tinkers(run):
        return tensors
    renamed = _RENAMED.get(kind, ("", ""))
    linears = _UNGATED if kind == "nemotron_h" else _GATED
    return {
        name.replace(_HEAD, "lm_head.").replace(*renamed): tensor
        for key in tensors
        for name, tensor in _by_expert(key, tensors, linears)
    }


def _by_expert(key: str, tensors: Tensors, linears: Settings) -> Iterator[tuple[str, StoredTensor]]:
    """Yield a factor for each expert, if this is a stack of them, and else the tensor itself."""
    if not (found := _EXPERTS.fullmatch(key)):
        yield key, tensors[key]
        return
    mixture, linear, role = found.groups()
    pair = [t.info for r in "AB" if (t := tensors.get(f"{mixture}.{linear}.lora_{r}.weight"))]
    if not any(info.count for info in pair):
        return  # it stands in for a projection that the model lacks
    counts = {info.shape[0] if len(info.shape) == 3 and info.count else 0 for info in pair}
    if linear not in linears or 0 in counts or len(counts - {1}) > 1:
        yield key, tensors[key]  # which has no place, and so is refused
        return
    slices = unbound(tensors[key])
    for expert in range(max(counts)):
        name = f"{mixture}.{expert}.{linears[linear]}.lora_{role}.weight"
        yield name, slices[expert % len(slices)]


TRAINER = Trainer("Tinker", _read, peft_config=_peft_config, peft_tensors=_peft_tensors)
