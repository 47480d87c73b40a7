"""The memory that quantizing needs, from shapes alone: for `plan`, and for sizing the work.

Figures are in bytes, and err high.
"""

import math
from dataclasses import dataclass

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import DTYPES
from quantship.model.catalog import structure_of
from quantship.model.sizes import (
    block_sizes,
    head_counts,
    linear_shape,
    stage_shapes,
    table_shape,
    widest_activation,
)
from quantship.model.stacks import expert_shape
from quantship.model.structure import Mixture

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


def footprint(model: ModelInfo, streams: int, itemsize: int, solves: bool = True) -> Footprint:
    """For a dense description, whose blocks run in numbers of `itemsize` bytes.

    Unless it `solves`, weights are rounded to nearest, which needs no Hessian.
    """
    structure = structure_of(model)
    shapes = [shape for block in structure.blocks for shape in stage_shapes(model, block)]
    solving = [
        (4 * inputs * (5 * inputs * solves + 7 * outputs), m) for outputs, inputs, m in shapes
    ]
    per_expert = max((size for size, mixture in solving if mixture), default=0)
    hidden, widest = table_shape(model, structure)[1], widest_activation(model, structure)
    # A stateful model's decoder runs again for each block, so its embeddings stay.
    outside = sum(t.count for t in model.tensors.values()) - sum(
        sizes := block_sizes(model, structure)
    )
    return Footprint(
        # As read, as run, as quantized, as codes, and the next block as read.
        weights=max(sizes) * (5 + 2 * itemsize) + structure.stateful * outside * itemsize,
        solving=max(size for size, _ in solving),
        per_expert=per_expert,
        experts=max((mixture.count for mixture in structure.mixtures), default=0),
        features_per_token=3 * streams * hidden + widest * (streams if per_expert else 1),
    )


def embedding_memory(model: ModelInfo, itemsize: int) -> int:
    """The embedding or the head, as read and as run."""
    return math.prod(table_shape(model, structure_of(model))) * (DTYPES[model.dtype][1] + itemsize)


def written_tokens(tokens: int) -> int:
    """How many tokens `effort: max` has the model write, for so many of the user's."""
    return min(2**17, 4 * tokens)


@dataclass(frozen=True)
class FisherSite:
    """Modules whose outputs share a Fisher matrix."""

    paths: tuple[str, ...]  # from the whole model
    size: int


def fisher_sites(model: ModelInfo) -> dict[str, FisherSite]:
    """The sites, by a stage's first linear or a mixture's name.

    They are attention's inputs, whatever ends a sublayer, and all of a mixture's down projections.
    """
    sites = {}
    for block in structure_of(model).blocks:
        for stage in block.stages:
            if isinstance(stage, Mixture):
                size = expert_shape(model, stage)[0]
                sites[stage.name] = FisherSite((f"{block.path}.{stage.path}",), size)
            elif not stage.converted and (stage.ends or "att" in stage.paths[0]):
                size = sum(linear_shape(model, name)[0] for name in stage.linears)
                paths = tuple(f"{block.path}.{path}" for path in stage.paths)
                sites[stage.linears[0]] = FisherSite(paths, size)
    return {name: site for name, site in sites.items() if site.size <= WIDEST_FISHER}


def guidance_memory(model: ModelInfo, itemsize: int, weights: bool = True) -> int:
    """What `effort: max` adds on each device or, without `weights`, on a GPU's host."""
    structure, (heads, shared) = structure_of(model), head_counts(model)
    (vocabulary, hidden), depth = table_shape(model, structure), len(structure.blocks)
    fishers = sum(4 * site.size**2 for site in fisher_sites(model).values())
    fishers += embedding_memory(model, itemsize)
    if not weights:
        return fishers
    whole = sum(t.count * itemsize for t in model.tensors.values())
    saved = depth * (16 * hidden + 4 * widest_activation(model, structure)) * itemsize
    gradients = GRADIENT_TOKENS * (saved + 20 * vocabulary)
    head_size = text_config(model.config).get("head_dim") or hidden // heads
    cached = 2 * depth * shared * head_size * itemsize
    return int(whole + fishers + max(gradients, ROWS_PER_DRAW * WRITTEN_LENGTH * cached))
