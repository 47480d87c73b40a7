"""The modules that vLLM makes of a checkpoint's linears, by joining and renaming them."""

from collections import defaultdict
from collections.abc import Iterable

from quantship.model.structure import Block, Stage

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
RENAMED = {
    "gpt_oss": (".self_attn.", ".attn."),
    "granitemoehybrid": (".mamba.", ".mixer."),
    "lfm2": (".conv.", ".short_conv."),
    "minimax_m2": (".block_sparse_moe.", ".mlp."),
}


def fused(linears: Iterable[str]) -> dict[str, list[str]]:
    """Group linears under the name of the module that holds them. Most are their own."""
    groups = defaultdict(list)
    for name in linears:
        parent, dot, leaf = name.rpartition(".")
        groups[parent + dot + _FUSED_INTO.get(leaf, leaf)].append(name)
    return {whole if parts[1:] else parts[0]: parts for whole, parts in groups.items()}


def plain_linears(block: Block) -> list[str]:
    """The block's linears, without those of its routed experts."""
    return [name for stage in block.stages if isinstance(stage, Stage) for name in stage.linears]


def parts_of(module: str) -> list[str]:
    """The linears that vLLM looks up for a module. Gemma 4 does not store all of them."""
    parent, dot, leaf = module.rpartition(".")
    return [parent + dot + part for part in FUSED.get(leaf, (leaf,))]


def renamed(name: str, model_type: str) -> str:
    return name.replace(*RENAMED[model_type]) if model_type in RENAMED else name
