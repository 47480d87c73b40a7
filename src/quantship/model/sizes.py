"""A model's sizes, from its tensors' shapes and its config."""

from quantship.checkpoint.conventions import is_conv1d, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.model.stacks import expert_shape
from quantship.model.structure import Block, Mixture, Structure


def linear_shape(model: ModelInfo, name: str) -> tuple[int, ...]:
    """A linear's outputs and inputs, however it is stored."""
    if packing := model.packed.get(name):
        return packing.shape
    shape = model.tensors[f"{name}.weight"].shape
    return shape[::-1] if is_conv1d(model.config, name) else shape


def stage_shapes(model: ModelInfo, block: Block) -> list[tuple[int, int, Mixture | None]]:
    """The outputs and inputs of each matrix that is solved as one, and its mixture if any."""
    shapes: list[tuple[int, int, Mixture | None]] = []
    for stage in block.stages:
        if isinstance(stage, Mixture):
            outputs, width = expert_shape(model, stage)
            shapes += [(len(stage.inputs) * width, outputs, stage), (outputs, width, stage)]
        else:
            each = [linear_shape(model, name) for name in stage.linears]
            shapes.append((sum(shape[0] for shape in each), each[0][1], None))
    return shapes


def head_counts(model: ModelInfo) -> tuple[int, int]:
    """Query heads, and key and value heads. A model without attention has one of each."""
    config = text_config(model.config)
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    return heads, config.get("num_key_value_heads") or heads


def table_shape(model: ModelInfo, structure: Structure) -> tuple[int, ...]:
    """The vocabulary's size, and the width of a token's embedding."""
    table = model.tensors.get(f"{structure.embedding}.weight") or model.tensors[structure.embedding]
    return table.shape


def widest_activation(model: ModelInfo, structure: Structure) -> int:
    """The most features that one token has at any linear's input, over all of its experts."""
    return max(
        inputs * (1 if not mixture else mixture.count if mixture.broadcast else mixture.picks)
        for block in structure.blocks
        for _, inputs, mixture in stage_shapes(model, block)
    )


def block_sizes(model: ModelInfo, structure: Structure) -> list[int]:
    """How many values each block of a dense model has."""
    sizes = [0] * len(structure.blocks)
    for name, tensor in model.tensors.items():
        if (index := structure.block_of(name)) is not None:
            sizes[index] += tensor.count
    return sizes
