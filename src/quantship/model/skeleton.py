"""transformers' model without weights, and which stored tensors fill each of its parameters."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from quantship.checkpoint.conventions import canonical_name
from quantship.checkpoint.description import ModelInfo
from quantship.errors import refusal
from quantship.model.families import Family, expert_count, is_tied
from quantship.system.text import listed


@contextmanager
def weightless() -> Iterator[None]:
    """Parameters go to the meta device. Buffers, such as rotary frequencies, stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


Skeleton = Any  # transformers' model classes share no useful type
Sources = Mapping[str, tuple[str, ...]]  # several where experts are stacked

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_MEMBERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def build_skeleton(
    model: ModelInfo, family: Family, device: torch.device, dtype: torch.dtype
) -> Skeleton:
    settings = copy.deepcopy(dict(model.config))
    settings.pop("auto_map", None)
    config = AutoConfig.for_model(
        **settings | {"model_type": family.text_type or settings["model_type"]}
    )
    # Fused attention leaves Gemma 2's soft cap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"
    sees = family.towers and not family.text_type
    kind: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with weightless():
        skeleton = kind.from_config(config, dtype=dtype, attn_implementation=attention)
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return skeleton.eval()


def find_sources(skeleton: Skeleton, model: ModelInfo, family: Family) -> Sources:
    """Names and shapes must agree both ways, or part of the model would go unused or unset."""
    unused = {
        canonical_name(name): name
        for name in model.tensors
        if "rotary_emb" not in name and not (family.text_type and family.in_a_tower(name))
    }
    head, embedding = (
        canonical_name(f"{module}.weight") for module in (family.head, family.embedding)
    )
    stored = dict(unused)
    if is_tied(model, family):  # as vLLM reads it, even if a head is stored
        stored[head] = stored[embedding]
    sources, wrong = {}, []
    for name, parameter in skeleton.state_dict().items():
        wanted, shape = [canonical_name(name)], tuple(parameter.shape)
        if stacked := _STACKED.fullmatch(wanted[0]):
            members, numbers = _MEMBERS[stacked[2]], range(expert_count(model))
            wanted = [f"{stacked[1]}.{n}.{member}.weight" for n in numbers for member in members]
            shape = (shape[1] // len(members), shape[2])
        for part in wanted:
            unused.pop(part, None)
            found = model.tensors[stored[part]].shape if part in stored else "missing"
            if found != shape:
                wrong.append(f"{stored.get(part, name)} is {found}, not {shape}")
        sources[name] = tuple(stored.get(part, "") for part in wanted)
    if wrong := wrong + [f"{name} is present, not absent" for name in unused.values()]:
        cause = f"the tensors do not fit the config: {listed(wrong, most=3)}"
        raise refusal(cause, model.label, "Use the config.json that was saved with the weights.")
    return sources
