"""Updates to a mixture's experts, which training and the files may each hold stacked or apart."""

from collections.abc import Iterator
from dataclasses import replace

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.headers import StoredTensor
from quantship.lora.adapter import LoraSettings
from quantship.lora.edits import Experts, InStack, LowRank
from quantship.lora.names import BaseTensors

# PEFT wraps a module's targeted parameters in the order that the module declares them.
_DECLARED_ORDER = ("weight", "gate_up_proj", "gate_proj", "up_proj", "down_proj")
_MARKED_TRANSPOSED = ("gpt_oss", "aria", "aria_text", "ergo")  # `is_transposed` in transformers
_TRANSPOSED_ON_LOAD = ("qwen3_vl_moe", "qwen3_vl_moe_text")  # by some releases, and not by others


def wrapped_parameter(
    names: BaseTensors, settings: LoraSettings, module: str, depth: int
) -> str | None:
    """Name the targeted parameter whose factors lie under `depth` levels of `base_layer`."""
    found = [
        name
        for name in settings.parameters_of(module)
        if names.find(f"{module}.{name}") or names.stack(f"{module}.{name}")
    ]
    if len(found) > 1:
        found = (
            sorted(found, key=_DECLARED_ORDER.index) if set(found) <= set(_DECLARED_ORDER) else []
        )
    return found[-1 - depth] if depth < len(found) else None


def expert_edits(
    names: BaseTensors,
    settings: LoraSettings,
    parameter: str,
    down: StoredTensor,
    up: StoredTensor,
) -> Iterator[tuple[str, LowRank]]:
    """Yield the edits for LoRA on stacked MoE experts, made with PEFT's `target_parameters`.

    The parameter is experts x a x b in memory, and which of a and b the factor `down` reads has
    changed twice. Square experts fit either way, so the PEFT version decides. Sizes do only where
    the files may hold a stack either way round.
    """
    model_type = text_config(names.model.config).get("model_type")
    version, marked = settings.peft_version, model_type in _MARKED_TRANSPOSED
    reads_last_axis = version >= (0, 19) and marked == (version == (0, 19, 0))
    rank, scale = settings.rank_of(parameter), settings.scale_of(parameter)
    pieces = names.stack(parameter)
    for at in pieces:
        shape, transposed = names.model.tensors[at.tensor].shape, not reads_last_axis
        if model_type in _TRANSPOSED_ON_LOAD and at.expert is None:
            if shape[1] == shape[2]:
                return  # nothing shows which way round training held it
            transposed = down.info.shape[-1:] != shape[2:]
        count = shape[0] if at.expert is None else 1 + (pieces[-1].expert or 0)
        experts = Experts(count, rank, at.expert)
        yield (
            at.tensor,
            LowRank(down, up, scale, None, transposed, at.source_rows, at.target_rows, experts),
        )


def edits_in_stack(names: BaseTensors, module: str, edit: LowRank) -> Iterator[tuple[str, LowRank]]:
    """Yield the edit for one expert's own linear, where the files hold all experts in a stack."""
    path, _, linear = module.rpartition(".")
    mixture, _, number = path.rpartition(".")
    if leaf(mixture) != "experts" or not number.isdecimal():
        return
    for stack in names.stacks_of(mixture):
        shape = names.model.tensors[stack.tensor].shape
        if linear not in (*stack.linears, leaf(stack.tensor)) or int(number) >= shape[0]:
            continue
        rows, parts, outputs = None, len(stack.linears), shape[2 if stack.transposed else 1]
        if linear in stack.linears and parts > 1:
            at, size = stack.linears.index(linear), outputs // parts
            rows = (
                range(at, outputs, parts)
                if stack.interleaved
                else range(at * size, (at + 1) * size)
            )
        one = InStack(int(number), stack.transposed)
        yield stack.tensor, replace(edit, target_rows=rows, in_stack=one)
