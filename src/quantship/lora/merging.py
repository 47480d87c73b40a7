"""A base with adapters folded in, one tensor at a time and in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from quantship.checkpoint.headers import StoredTensor
from quantship.checkpoint.reader import DenseModel, read_tensor
from quantship.lora.edits import Edit, LowRank, NewRows, Offset, Replacement
from quantship.lora.recipe import Recipe

WEIGHTS_IN_CACHE = 1 << 19
ROWS_SAMPLED = 16  # of each tensor, to measure what rounding costs


@dataclass
class Rounding:
    """Sums of squares: of the update, and of the error from rounding the merged weights."""

    update: float = 0.0
    error: float = 0.0

    @property
    def share_lost(self) -> float:
        return float((self.error / self.update) ** 0.5) if self.update else 0.0

    def add(self, before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> None:
        changed = after != before
        self.update += (after - before).square().sum().item()
        self.error += (after - after.to(dtype))[changed].square().sum().item()


def merged(base: DenseModel, recipe: Recipe, rounding: Rounding | None = None) -> DenseModel:
    """The base with the recipe's adapters folded in.

    Several adapters give base + sum of weight * (the base with that adapter alone - base).
    With `rounding`, the weights are about to be written: they may come back in their final type.
    """

    def load(name: str) -> torch.Tensor:
        start = starting_value(base, recipe, name)
        plans = [(a.folder, a.edits[name], w) for a, w in recipe.adapters if name in a.edits]
        if not plans:
            return start
        folder, edits, weight = plans[0]
        if rounding and len(plans) == 1 and weight == 1 and _is_plain(edits, start, recipe, name):
            return _merged_in_place(start, folder, cast(LowRank, edits[0]), rounding)
        start = with_new_length(start, folder, edits).float()
        if not weight:  # the base alone, but in the merged model's shape
            return start
        every = max(1, len(start) // ROWS_SAMPLED)
        before = start[::every].clone()
        if len(plans) == 1 and weight == 1:
            result = edited(start, folder, edits)
        else:
            result = start.clone()
            for folder, edits, weight in plans:
                result.add_(edited(start.clone(), folder, edits).sub_(start), alpha=weight)
        if rounding and name in recipe.model.tensors:
            rounding.add(before, result[::every], getattr(torch, recipe.model.tensors[name].dtype))
        return result

    return DenseModel(recipe.model, load)


def starting_value(base: DenseModel, recipe: Recipe, name: str) -> torch.Tensor:
    if name in recipe.added:
        return read_tensor(*recipe.added[name])
    return base.load(recipe.sources.get(name, name))


def _is_plain(edits: Sequence[Edit], weight: torch.Tensor, recipe: Recipe, name: str) -> bool:
    """Whether this is one ordinary update, to a matrix already in the type to be written."""
    first, planned = edits[0], recipe.model.tensors[name]
    plain = isinstance(first, LowRank) and list(edits) == [
        LowRank(first.down, first.up, first.scale)
    ]
    return plain and weight.ndim == 2 and weight.dtype == getattr(torch, planned.dtype)


def _merged_in_place(
    weight: torch.Tensor, folder: Path, edit: LowRank, rounding: Rounding
) -> torch.Tensor:
    """Add one update a few rows at a time, so that their float32 copy never leaves the cache."""
    down, up = read_float(folder, edit.down), read_float(folder, edit.up)
    every = max(1, len(weight) // ROWS_SAMPLED)
    before = weight[::every].float()
    rounding.add(before, before.addmm(up[::every], down, alpha=edit.scale), weight.dtype)
    count = max(1, WEIGHTS_IN_CACHE // weight.shape[1])
    for rows, factor in zip(weight.split(count), up.split(count), strict=True):
        rows.copy_(rows.float().addmm_(factor, down, alpha=edit.scale))
    return weight


def read_float(folder: Path, tensor: StoredTensor) -> torch.Tensor:
    return read_tensor(folder, tensor).float()


def with_new_length(start: torch.Tensor, folder: Path, edits: Sequence[Edit]) -> torch.Tensor:
    """The table at the adapter's vocabulary size. New tokens start from the adapter's own rows."""
    first = edits[0]
    if not isinstance(first, Replacement) or first.value.info.shape == start.shape:
        return start
    table = read_float(folder, first.value)
    table[: len(start)] = start[: len(table)]
    return table


def edited(weight: torch.Tensor, folder: Path, edits: Sequence[Edit]) -> torch.Tensor:
    """Apply the edits to `weight`, in place."""
    for edit in edits:
        match edit:
            case Replacement(value):
                weight.copy_(read_tensor(folder, value))
            case NewRows(rows, values):
                weight[list(rows)] = read_float(folder, values)
            case Offset(value, scale):
                weight.add_(read_float(folder, value), alpha=scale)
            case LowRank():
                _add_low_rank(weight, folder, edit)
    return weight


def _add_low_rank(weight: torch.Tensor, folder: Path, edit: LowRank) -> None:
    # A convolution's kernel counts as more inputs.
    down, up = (read_float(folder, factor).flatten(1) for factor in (edit.down, edit.up))
    if one := edit.in_stack:
        weight = weight[one.expert].T if one.transposed else weight[one.expert]
    if experts := edit.experts:  # `down` lists each expert's ranks, and `up` each rank's experts
        down = down.view(experts.count, experts.rank, -1)
        up = up.view(-1, experts.rank, experts.count).permute(2, 0, 1)
        if experts.index is not None:
            down, up = down[experts.index], up[experts.index]
    left, right = (down.mT, up.mT) if edit.transposed else (up, down)
    source = slice(*edit.source_rows[:2]) if edit.source_rows else slice(None)
    target = slice(at.start, at.stop, at.step) if (at := edit.target_rows) else slice(None)
    if left.ndim == 3:
        weight[:, target].baddbmm_(left[:, source], right, alpha=edit.scale)
        return
    rows = weight.view(len(weight), -1)[target]
    rows.addmm_(left[source], right, alpha=edit.scale)
    if edit.magnitude:
        outputs = rows.T if edit.transposed else rows
        magnitude = read_float(folder, edit.magnitude).flatten()[source]
        outputs *= (magnitude / outputs.norm(dim=1).clamp(min=1e-30))[:, None]
