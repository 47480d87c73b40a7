"""What only a merge's values can show: that training changed something, and lost nothing."""

from collections.abc import Iterator
from pathlib import Path

import torch

from quantship.checkpoint.headers import FLOATS
from quantship.checkpoint.reader import DenseModel
from quantship.errors import refusal
from quantship.lora.edits import Edit, LowRank, NewRows
from quantship.lora.matching import MatchedAdapter
from quantship.lora.merging import edited, merged, read_float, starting_value, with_new_length
from quantship.lora.recipe import Recipe
from quantship.system.text import listed

NOISE = 1e-6  # of float32 arithmetic, as a share of a tensor


def verify(base: DenseModel, recipe: Recipe) -> Iterator[str]:
    """Refuse what only the values can show. Yields notes."""
    for adapter, _ in recipe.adapters:
        yield from _check_trained(base, recipe, adapter)
        _check_copies(base, recipe, adapter)
    _check_effect(base, recipe)
    if recipe.twins:
        embedding, head = map(merged(base, recipe).load, recipe.twins)
        if not torch.allclose(embedding.float(), head.float(), rtol=1e-3, atol=1e-5):
            remedy = "If they were trained apart, list both in `modules_to_save`, and untie them."
            raise refusal(
                "the adapter's config keeps these tied, but they differ",
                " and ".join(recipe.twins),
                remedy,
            )


def _check_trained(base: DenseModel, recipe: Recipe, adapter: MatchedAdapter) -> Iterator[str]:
    edits = [(name, edit) for name, found in adapter.edits.items() for edit in found]
    factors = [edit for _, edit in edits if isinstance(edit, LowRank)]
    if any(_is_an_update(adapter.folder, edit) for edit in factors):
        return
    others = ((name, edit) for name, edit in edits if not isinstance(edit, LowRank))
    if not any(
        name in recipe.added or _changes(starting_value(base, recipe, name), adapter.folder, edit)
        for name, edit in others
    ):
        remedy = "It was saved before training, or its gradients were cut. Use a trained one."
        raise refusal("the adapter's update is all zeros", adapter.folder, remedy)
    if factors:
        yield f"Every LoRA update in {adapter.folder} is zero. Only its other tensors changed."


def _is_an_update(folder: Path, edit: LowRank) -> bool:
    """Whether the factors' product is not zero. An untrained PiSSA, converted, cancels itself."""
    down, up = (read_float(folder, factor).flatten(1).double() for factor in (edit.down, edit.up))
    if edit.experts:
        return bool(edit.scale and down.any() and up.any())
    square = ((up.T @ up) * (down @ down.T)).sum()
    return bool(edit.scale) and not square <= (NOISE * up.norm() * down.norm()) ** 2


def _check_effect(base: DenseModel, recipe: Recipe) -> None:
    """Refuse a merge that would write the base again, since its updates cancel or round away."""
    tensors, result = recipe.model.tensors, merged(base, recipe)
    for name in sorted(recipe.changed, key=lambda name: (tensors[name].count, name)):
        before, after = starting_value(base, recipe, name).float(), result.load(name).float()
        if name in recipe.added or before.shape != after.shape:
            return
        dtype = getattr(torch, tensors[name].dtype)
        changes = (after - before, after.to(dtype).float() - before.to(dtype).float())
        if not any(change.norm() <= NOISE * before.norm() for change in changes):
            return
    raise refusal(
        f"the update comes to nothing in {recipe.model.dtype}, so the result would be the base",
        listed(adapter.folder for adapter, _ in recipe.adapters),
        "Check `lora_alpha` and each adapter's `weight`. A wider `dtype` keeps a smaller update.",
    )


def _check_copies(base: DenseModel, recipe: Recipe, adapter: MatchedAdapter) -> None:
    """Refuse a whole model beside the adapter, if it holds training that the adapter lacks."""
    for name, stored in adapter.beside.copies.items():
        if name in recipe.changed or stored.info.dtype not in FLOATS:
            continue
        theirs, ours = (
            read_float(adapter.folder, stored),
            starting_value(base, recipe, name).float(),
        )
        # The copy may have been rounded to bfloat16.
        if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=2**-8, atol=1e-7):
            raise refusal(
                f"its {name} is not the base's, and the adapter does not hold it",
                adapter.folder / stored.file,
                "If this is the trained model, name it as `model`, with no `merge`. Otherwise "
                f"check `model`, or add `ignore: [{Path(stored.file).name}]`.",
            )


def _changes(start: torch.Tensor, folder: Path, edit: Edit) -> bool:
    start = with_new_length(start, folder, [edit]).float()
    if isinstance(edit, NewRows) and max(edit.rows) >= len(start):
        return True
    return not torch.equal(start, edited(start.clone(), folder, [edit]))
