"""A base with adapters folded in, one tensor at a time and in float32."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from quantship.checkpoint.conventions import (
    canonical_name,
    find_embedding_and_head,
    is_conv1d,
    leaf,
    tower,
)
from quantship.checkpoint.formats.bitsandbytes import in_blocks, scale_blocks
from quantship.checkpoint.headers import FLOATS, StoredTensor
from quantship.checkpoint.reader import DenseModel, read_tensor
from quantship.errors import refusal
from quantship.lora.edits import Edit, LowRank, NewRows, Offset, Replacement
from quantship.lora.matching import MatchedAdapter
from quantship.lora.recipe import Recipe
from quantship.lora.trainers.entry import QLoraConfig
from quantship.system.text import listed

WEIGHTS_IN_CACHE = 1 << 19
NOISE = 1e-6  # of float32 arithmetic, as a share of a tensor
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
        start = _starting_value(base, recipe, name)
        plans = [(a.folder, a.edits[name], w) for a, w in recipe.adapters if name in a.edits]
        if not plans:
            return start
        folder, edits, weight = plans[0]
        if rounding and len(plans) == 1 and weight == 1 and _is_plain(edits, start, recipe, name):
            return _merged_in_place(start, folder, cast(LowRank, edits[0]), rounding)
        start = _with_new_length(start, folder, edits).float()
        if not weight:  # the base alone, but in the merged model's shape
            return start
        every = max(1, len(start) // ROWS_SAMPLED)
        before = start[::every].clone()
        if len(plans) == 1 and weight == 1:
            result = _edited(start, folder, edits)
        else:
            result = start.clone()
            for folder, edits, weight in plans:
                result.add_(_edited(start.clone(), folder, edits).sub_(start), alpha=weight)
        if rounding and name in recipe.model.tensors:
            rounding.add(before, result[::every], getattr(torch, recipe.model.tensors[name].dtype))
        return result

    return DenseModel(recipe.model, load)


def _starting_value(base: DenseModel, recipe: Recipe, name: str) -> torch.Tensor:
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
    down, up = _read(folder, edit.down), _read(folder, edit.up)
    every = max(1, len(weight) // ROWS_SAMPLED)
    before = weight[::every].float()
    rounding.add(before, before.addmm(up[::every], down, alpha=edit.scale), weight.dtype)
    count = max(1, WEIGHTS_IN_CACHE // weight.shape[1])
    for rows, factor in zip(weight.split(count), up.split(count), strict=True):
        rows.copy_(rows.float().addmm_(factor, down, alpha=edit.scale))
    return weight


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
        name in recipe.added or _changes(_starting_value(base, recipe, name), adapter.folder, edit)
        for name, edit in others
    ):
        remedy = "It was saved before training, or its gradients were cut. Use a trained one."
        raise refusal("the adapter's update is all zeros", adapter.folder, remedy)
    if factors:
        yield f"Every LoRA update in {adapter.folder} is zero. Only its other tensors changed."


def _is_an_update(folder: Path, edit: LowRank) -> bool:
    """Whether the factors' product is not zero. An untrained PiSSA, converted, cancels itself."""
    down, up = (_read(folder, factor).flatten(1).double() for factor in (edit.down, edit.up))
    if edit.experts:
        return bool(edit.scale and down.any() and up.any())
    square = ((up.T @ up) * (down @ down.T)).sum()
    return bool(edit.scale) and not square <= (NOISE * up.norm() * down.norm()) ** 2


def _check_effect(base: DenseModel, recipe: Recipe) -> None:
    """Refuse a merge that would write the base again, since its updates cancel or round away."""
    tensors, result = recipe.model.tensors, merged(base, recipe)
    for name in sorted(recipe.changed, key=lambda name: (tensors[name].count, name)):
        before, after = _starting_value(base, recipe, name).float(), result.load(name).float()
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
        theirs, ours = _read(adapter.folder, stored), _starting_value(base, recipe, name).float()
        # The copy may have been rounded to bfloat16.
        if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=2**-8, atol=1e-7):
            raise refusal(
                f"its {name} is not the base's, and the adapter does not hold it",
                adapter.folder / stored.file,
                "If this is the trained model, name it as `model`, with no `merge`. Otherwise "
                f"check `model`, or add `ignore: [{Path(stored.file).name}]`.",
            )


def _read(folder: Path, tensor: StoredTensor) -> torch.Tensor:
    return read_tensor(folder, tensor).float()


def _changes(start: torch.Tensor, folder: Path, edit: Edit) -> bool:
    start = _with_new_length(start, folder, [edit]).float()
    if isinstance(edit, NewRows) and max(edit.rows) >= len(start):
        return True
    return not torch.equal(start, _edited(start.clone(), folder, [edit]))


def _with_new_length(start: torch.Tensor, folder: Path, edits: Sequence[Edit]) -> torch.Tensor:
    """The table at the adapter's vocabulary size. New tokens start from the adapter's own rows."""
    first = edits[0]
    if not isinstance(first, Replacement) or first.value.info.shape == start.shape:
        return start
    table = _read(folder, first.value)
    table[: len(start)] = start[: len(table)]
    return table


def _edited(weight: torch.Tensor, folder: Path, edits: Sequence[Edit]) -> torch.Tensor:
    """Apply the edits to `weight`, in place."""
    for edit in edits:
        match edit:
            case Replacement(value):
                weight.copy_(read_tensor(folder, value))
            case NewRows(rows, values):
                weight[list(rows)] = _read(folder, values)
            case Offset(value, scale):
                weight.add_(_read(folder, value), alpha=scale)
            case LowRank():
                _add_low_rank(weight, folder, edit)
    return weight


def _add_low_rank(weight: torch.Tensor, folder: Path, edit: LowRank) -> None:
    # A convolution's kernel counts as more inputs.
    down, up = (_read(folder, factor).flatten(1) for factor in (edit.down, edit.up))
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
        magnitude = _read(folder, edit.magnitude).flatten()[source]
        outputs *= (magnitude / outputs.norm(dim=1).clamp(min=1e-30))[:, None]


BLOCK, NESTED_BLOCK = 64, 256
# fmt: off
LEVELS = {
    "nf4": (  # from the QLoRA paper (Dettmers et al., 2023), appendix E
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sorted({s * n / 12 for n in (0, 0.0625, 2, 3, 4, 6, 8, 12) for s in (1, -1)})),
}
# fmt: on
_NOT_LINEAR = re.compile(r"embed(?!.*proj)|^wte$|^wpe$|^shared$|^score$|_bias$")


def as_trained(
    base: DenseModel, how: QLoraConfig, linears: Collection[str] | None = None
) -> DenseModel:
    """The base as bitsandbytes rounded it. Without a list of `linears`, names show which are."""
    tables = find_embedding_and_head(base.info.tensors) or ()

    def load(name: str) -> torch.Tensor:
        weight, module = base.load(name), name.removesuffix(".weight")
        is_linear = module != name and weight.ndim == 2 and not _NOT_LINEAR.search(leaf(module))
        is_linear &= linears is None or name in linears
        is_left = module in tables[:1] or (how.text_only and _is_left_by_swift(module))
        is_left |= module in tables if how.skipped is None else _is_listed(module, how.skipped)
        if not is_linear or is_left:
            return weight
        weight = weight.to(getattr(torch, how.dtype)) if how.dtype else weight
        if is_conv1d(base.info.config, module):
            return _rounded(weight.T.contiguous(), how).T.contiguous()
        return _rounded(weight, how)

    return DenseModel(base.info, load)


def _is_listed(module: str, skipped: Sequence[str]) -> bool:
    """Whether transformers would skip a module, which it may know with other wrappers."""
    name = f".{canonical_name(module)}."
    for key in skipped:
        with suppress(re.error):
            if module.endswith(key) or re.match(rf"(?:{key})(\.|$)", module):
                return True
        if f".{canonical_name(key)}." in name:
            return True
    return False


def _is_left_by_swift(module: str) -> bool:
    return tower(module) != "language" or leaf(module) in ("gate", "shared_expert_gate")


def _rounded(weight: torch.Tensor, how: QLoraConfig) -> torch.Tensor:
    if how.kind == "int8":
        weight = weight.half().float()  # its int8 layers take only float16
        absmax = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
        return weight.mul_(127 / absmax).round_().mul_(absmax / 127)
    values, absmax = _nearest(weight.float().flatten(), torch.tensor(LEVELS[how.kind]), BLOCK)
    if how.double:
        offset = absmax.mean()
        absmax = scale_blocks(
            *_nearest(absmax - offset, _dynamic_levels(), NESTED_BLOCK), NESTED_BLOCK
        )
        absmax += offset
    return scale_blocks(values, absmax, BLOCK).view(weight.shape)


def _nearest(
    values: torch.Tensor, levels: torch.Tensor, block: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each value's nearest level, in units of its block's largest magnitude; and those."""
    blocks = in_blocks(values, block)
    absmax = blocks.abs().amax(1)
    scaled = (blocks * absmax.clamp(min=1e-38).reciprocal()[:, None]).flatten()[: len(values)]
    index = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return levels.index_select(0, index), absmax


def _dynamic_levels() -> torch.Tensor:
    """bitsandbytes' 8-bit levels: seven decades, each with twice the steps of the one below."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    sizes = torch.cat([10 ** (n - 6) * ((e[1:] + e[:-1]) / 2) for n, e in enumerate(edges)])
    return torch.cat([-sizes, sizes, torch.tensor([0.0, 1.0])]).sort().values
