"""How vLLM divides each linear layer among its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import Family, block_count, linear_shape

OUTPUTS, INPUTS = 0, 1


@dataclass(frozen=True)
class Split:
    module: str
    axis: int
    size: int  # along that axis
    pieces: int  # fewer than the ranks where they share a key and value head


def head_counts(model: ModelInfo) -> tuple[int, int]:
    """Query heads, and key and value heads."""
    heads = model.config["num_attention_heads"]
    return heads, model.config.get("num_key_value_heads") or heads


def splits(model: ModelInfo, family: Family, ranks: int) -> Iterator[Split]:
    _, kv_heads = head_counts(model)
    for block in range(block_count(model)):
        for sublayer in family.sublayers:
            for position, path in enumerate((*sublayer.input_paths, sublayer.output_path)):
                module = f"{family.blocks}.{block}.{path}"
                axis = INPUTS if path == sublayer.output_path else OUTPUTS
                key_or_value = sublayer.kind == "attention" and axis == OUTPUTS and position > 0
                pieces = min(ranks, kv_heads) if key_or_value else ranks
                yield Split(module, axis, linear_shape(model, module)[axis], pieces)
