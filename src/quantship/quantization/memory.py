"""The memory that quantizing needs, from shapes alone: for `plan`, and for sizing the work.

Figures are in bytes, and err high.
"""

from collections import Counter
from dataclasses import dataclass

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.model.families import (
    Sublayer,
    block_count,
    expert_count,
    family_of,
    head_counts,
    linear_shape,
    units,
    widest_activation,
)

CPU_STACK_BYTES = 2**29  # a CPU gains little from solving more experts at once
# For `effort: max`.
WIDEST_FISHER = 8192  # outputs; a wider stage is solved unguided
GRADIENT_TOKENS = 512  # in each backward pass
ROWS_PER_DRAW, WRITTEN_LENGTH = 128, 256  # of the rows that the model writes


@dataclass(frozen=True)
class Footprint:
    """What one worker holds while it solves the largest block."""

    weights: int
    solving: int  # the largest dense layer's or single expert's Hessian, factor and columns
    per_expert: int  # the same, for each expert in a stack; 0 for a dense model
    experts: int
    features_per_token: int  # that wait between stages, over all streams

    def stack_size(self, room: int) -> int:
        """How many experts to solve at once in so much room: all, or else a power of two."""
        fitting = max(1, room // (self.per_expert or 1))
        return self.experts if 0 < self.experts <= fitting else 1 << fitting.bit_length() - 1

    def working(self, stack_size: int) -> int:
        """All but the activations."""
        return self.weights + max(self.solving, stack_size * self.per_expert)


def footprint(model: ModelInfo, streams: int, itemsize: int) -> Footprint:
    """For a dense description, whose blocks run in numbers of `itemsize` bytes."""
    family, blocks = family_of(model), Counter[str]()
    for name, tensor in model.tensors.items():
        if name.startswith(f"{family.blocks}."):
            blocks[name.removeprefix(f"{family.blocks}.").partition(".")[0]] += tensor.count
    solving = {unit.module: _solving(model, unit) for unit in units(model, family)}
    per_expert = max((size for name, size in solving.items() if ".experts." in name), default=0)
    hidden, widest = text_config(model.config)["hidden_size"], widest_activation(model, family)
    return Footprint(
        # As read, as run, as quantized, as codes, and the next block as read.
        weights=max(blocks.values()) * (5 + 2 * itemsize),
        solving=max(solving.values()),
        per_expert=per_expert,
        experts=expert_count(model) if per_expert else 0,
        features_per_token=3 * streams * hidden + widest * (streams if per_expert else 1),
    )


def embedding_memory(model: ModelInfo, itemsize: int) -> int:
    """The embedding or the head, as read and as run."""
    table = model.tensors[f"{family_of(model).embedding}.weight"]
    return table.size + table.count * itemsize


def written_tokens(tokens: int) -> int:
    """How many tokens `effort: max` has the model write, for so many of the user's."""
    return min(2**17, 4 * tokens)


def fisher_sites(model: ModelInfo) -> dict[tuple[str, ...], int]:
    """The modules whose outputs share a Fisher matrix, and its size.

    They are the linears of one stage or, for all of a mixture's down projections, the mixture.
    """
    sites: dict[tuple[str, ...], int] = {}
    for unit in units(model, family_of(model)):
        mixture, is_expert, _ = unit.module.partition(".experts.")
        sites[(mixture if is_expert else unit.output_path,)] = linear_shape(
            model, unit.output_path
        )[0]
        if unit.kind == "attention":
            sites[unit.input_paths] = sum(linear_shape(model, p)[0] for p in unit.input_paths)
    return {site: size for site, size in sites.items() if size <= WIDEST_FISHER}


def guidance_memory(model: ModelInfo, itemsize: int, weights: bool = True) -> int:
    """What `effort: max` adds on each device or, without `weights`, on a GPU's host."""
    config, (heads, shared) = text_config(model.config), head_counts(model)
    hidden, depth = config["hidden_size"], block_count(model)
    fishers = sum(4 * size**2 for size in fisher_sites(model).values())
    if not weights:
        return fishers + embedding_memory(model, itemsize)
    whole = sum(t.count * itemsize for t in model.tensors.values()) + embedding_memory(
        model, itemsize
    )
    saved = depth * (16 * hidden + 4 * widest_activation(model, family_of(model))) * itemsize
    gradients = GRADIENT_TOKENS * (saved + 20 * config["vocab_size"])
    cached = 2 * depth * shared * (config.get("head_dim") or hidden // heads) * itemsize
    return int(whole + fishers + max(gradients, ROWS_PER_DRAW * WRITTEN_LENGTH * cached))


def _solving(model: ModelInfo, unit: Sublayer) -> int:
    def size(paths: tuple[str, ...]) -> int:
        shapes = [linear_shape(model, path) for path in paths]
        outputs, inputs = sum(shape[0] for shape in shapes), shapes[0][1]
        return 4 * inputs * (5 * inputs + 7 * outputs)

    return max(size(unit.input_paths), size((unit.output_path,)))
