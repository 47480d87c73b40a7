"""Unrounded weights, in the form in which a later `merge` found the rounded ones.

The steps between two merges rename, pad, stack and rescale tensors, and the later adapter fits
only the result.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.model.catalog import structure_of
from quantship.model.rewrites import rewrite, rewritten_weights
from quantship.model.stacks import restacked_weights, unstacked_weights
from quantship.serving.align import grown
from quantship.serving.repaired import paddable

ROUNDS_OF_FITTING = 8

Scales = Callable[[str], torch.Tensor]


def laid_out(weights: DenseModel, layout: ModelInfo) -> DenseModel:
    """The same weights with the names and shapes that `align` and the quantizers gave them."""
    if _shapes(weights.info) == _shapes(layout):
        return DenseModel(layout, weights.load)
    if not rewrite(layout).sources:
        weights = rewritten_weights(weights)
    stacked = [mixture for mixture in structure_of(weights.info).mixtures if mixture.stacks]
    stays = [mixture for mixture in stacked if mixture.stacks[0].tensor in layout.tensors]
    returns = [mixture for mixture in stays if mixture.stacks[0].tensor not in weights.info.tensors]
    weights = unstacked_weights(weights, [mixture for mixture in stacked if mixture not in stays])
    read = restacked_weights(weights, returns).load
    growths = paddable(layout, structure_of(layout))

    def load(name: str) -> torch.Tensor:
        shape = layout.tensors[name].shape
        return grown(read(name), growths[name], shape) if name in growths else read(name)

    return DenseModel(layout, load)


def channel_scales(plain: DenseModel, rescaled: DenseModel) -> Scales:
    """What AWQ multiplied each weight by. It is recorded nowhere, so it is fitted."""

    def scales(name: str) -> torch.Tensor:
        before, after = plain.load(name).float(), rescaled.load(name).float()
        if before.ndim < 2:
            return _or_one(after / before)
        products, squares = before * after, before.square()
        rows = before.new_ones((*before.shape[:-1], 1))
        for _ in range(ROUNDS_OF_FITTING):  # alternating least squares
            columns = _or_one(rows.mT @ products / (rows.square().mT @ squares))
            rows = _or_one(products @ columns.mT / (squares @ columns.square().mT))
        return rows * columns

    return scales


def edited_at_scale(
    weights: DenseModel,
    edit: Callable[[DenseModel], DenseModel],
    changed: Collection[str],
    scales: Scales,
) -> DenseModel:
    """Apply an edit that was made for rescaled weights.

    The scales are undone again, so an error in fitting them touches only the edit itself.
    """
    edited = edit(weights)
    shapes = _shapes(weights.info)
    names = {name for name in changed if shapes.get(name) == edited.info.tensors[name].shape}

    def load(name: str) -> torch.Tensor:
        if name not in names:
            return edited.load(name)
        factors = scales(name)
        scaled = replace(weights, load=lambda n: weights.load(n) * (factors if n == name else 1))
        return edit(scaled).load(name) / factors

    return DenseModel(edited.info, load)


def _shapes(model: ModelInfo) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in model.tensors.items()}


def _or_one(factors: torch.Tensor) -> torch.Tensor:
    """A channel of zeros, such as padding, shows no scale."""
    return factors.where(factors.isfinite() & (factors > 0), 1)
