"""LoRA on stacked MoE experts, through PEFT's `target_parameters`.

The parameter is experts x a x b in memory, and which of a and b the factor `down` reads has changed
twice. Square experts fit either way, so the PEFT version decides, never the sizes.
"""

import itertools
from collections.abc import Iterator

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.headers import StoredTensor
from quantship.lora.edits import Experts, LowRank
from quantship.lora.names import Names
from quantship.lora.settings import LoraSettings

# PEFT wraps a module's targeted parameters in the order that the module declares them.
_DECLARED_ORDER = ("weight", "gate_up_proj", "gate_proj", "up_proj", "down_proj")
_MARKED_TRANSPOSED = ("gpt_oss", "aria", "aria_text", "ergo")  # `is_transposed` in transformers
_TRANSPOSED_ON_LOAD = ("qwen3_vl_moe", "qwen3_vl_moe_text")  # by some releases, and not by others


def wrapped_parameter(names: Names, settings: LoraSettings, module: str, depth: int) -> str | None:
    """The parameter whose factors lie under `depth` levels of `base_layer`."""
    found = [
        name
        for name in settings.parameters_of(module)
        if names.find(f"{module}.{name}") or names.land(f"{module}.0.{name}")
    ]
    if len(found) > 1:
        found = (
            sorted(found, key=_DECLARED_ORDER.index) if set(found) <= set(_DECLARED_ORDER) else []
        )
    return found[-1 - depth] if depth < len(found) else None


def expert_updates(
    names: Names, settings: LoraSettings, parameter: str, down: StoredTensor, up: StoredTensor
) -> Iterator[tuple[str, LowRank]]:
    model_type = text_config(names.model.config).get("model_type")
    if model_type in _TRANSPOSED_ON_LOAD:
        return
    version, marked = settings.peft_version, model_type in _MARKED_TRANSPOSED
    reads_last_axis = version >= (0, 19) and marked == (version == (0, 19, 0))
    rank, scale = settings.rank_of(parameter), settings.scale_of(parameter)
    transposed = not reads_last_axis

    if stacked := names.find(parameter):
        experts = Experts(names.model.tensors[stacked].shape[0], rank, None)
        yield stacked, LowRank(down, up, scale, transposed=transposed, experts=experts)
        return
    # Files keep one linear for each expert, and transformers stacks them as it loads.
    module, _, name = parameter.rpartition(".")
    each = (names.land(f"{module}.{index}.{name}") for index in itertools.count())
    landings = list(itertools.takewhile(bool, each))
    for index, of_expert in enumerate(landings):
        experts = Experts(len(landings), rank, index)
        for at in of_expert:
            yield (
                at.tensor,
                LowRank(down, up, scale, None, transposed, at.source_rows, at.target_rows, experts),
            )
