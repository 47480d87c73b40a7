"""Carry out a repair, and check that what was written computes what was given."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PackedWeight, Parts
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme
from quantship.errors import Problem, refusal
from quantship.model.catalog import structure_of
from quantship.model.rewrites import Rewritten, rewritten_weights
from quantship.progress import Progress, tracked
from quantship.serving.layers import INPUTS, OUTPUTS
from quantship.serving.parts import CODES, WITHOUT_WORDS, lies_along, narrowed
from quantship.serving.repaired import Growth, paddable


def aligned_tensors(
    source: Checkpoint, rewritten: Rewritten, aligned: ModelInfo
) -> Callable[[str], torch.Tensor]:
    """Return a function that computes each of `aligned`'s tensors from the source's."""
    before = paddable(rewritten.model, structure_of(rewritten.model))
    read = rewritten.loader(source.read)

    @lru_cache(maxsize=1)
    def unpacked(stored: str) -> PackedWeight:
        packing = source.info.packed[stored]
        weight = WRITABLE[packing.format].unpack(source.parts(stored), packing, source.note)
        _require_as_declared(weight, f"{source.path}: {stored}")
        return weight

    @lru_cache(maxsize=1)
    def parts(module: str) -> Parts:
        rows, packing = rewritten.source(module), aligned.packed[module]
        if f"{module}.bias" not in aligned.tensors:
            source.require_zero(f"{rows.module}.bias")
        if packing.format in WITHOUT_WORDS:
            stored = source.info.packed[rows.module]
            start, stop = rows.span(stored.shape[OUTPUTS])
            own = narrowed(source.parts(rows.module), stored, OUTPUTS, start, stop - start)
            return {part: as_stored(module, part, tensor) for part, tensor in own.items()}
        weight = unpacked(rows.module)
        weight = _regrouped(weight.rows(*rows.span(len(weight.codes))), packing.scheme)
        if weight.codes.shape != packing.shape:
            weight = _padded(weight, before[f"{module}.weight"], packing.shape)
        return WRITABLE[packing.format].pack(weight)

    def as_stored(module: str, part: str, tensor: torch.Tensor) -> torch.Tensor:
        """Pad one part of an FP8, FP4 or int8 layer, in all of which the code 0 is 0."""
        shape, growth = aligned.tensors[f"{module}.{part}"].shape, before.get(f"{module}.weight")
        along = growth and lies_along(aligned.packed[module], part, tensor.ndim, growth.axis)
        if not growth or not along:
            return tensor.reshape(shape)
        pad = grown if part in CODES else _extended
        return pad(tensor, replace(growth, axis=along[0]), shape)

    def produce(name: str) -> torch.Tensor:
        module, _, part = name.rpartition(".")
        if module in aligned.packed and part in aligned.packed[module].parts:
            return parts(module)[part]
        shape = aligned.tensors[name].shape
        return grown(read(name), before[name], shape) if name in before else read(name)

    return produce


def _require_as_declared(weight: PackedWeight, place: str) -> None:
    if weight.column_groups is not None:
        cause = "its g_idx reorders the columns, though the config says `desc_act: false`"
        raise refusal(cause, place, "There is no exact repair: run `dequantize`, then `quantize`.")
    if weight.scheme.symmetric and (weight.zeros != 1 << (weight.scheme.bits - 1)).any():
        cause = "its zero points vary, though the config says that it is symmetric"
        raise refusal(cause, place, "Set `sym` to false in the config, and run `align` again.")


def _regrouped(weight: PackedWeight, scheme: Scheme) -> PackedWeight:
    """Express the same values with smaller groups, or more bits."""
    starts = torch.arange(scheme.groups(weight.codes.shape[1])) * max(scheme.group_size, 0)
    old = weight.group_of_each_column()[starts]
    shift = (1 << (scheme.bits - 1)) - (1 << (weight.scheme.bits - 1))
    return PackedWeight(
        weight.codes + shift, weight.scales[:, old], weight.zeros[:, old] + shift, scheme
    )


def _padded(weight: PackedWeight, growth: Growth, shape: tuple[int, ...]) -> PackedWeight:
    """Pad a packed weight with zeros: a code that equals its zero point is exactly 0."""
    scheme = weight.scheme
    middle, grid = 1 << (scheme.bits - 1), (shape[0], scheme.groups(shape[1]))
    codes = grown(weight.codes, growth, shape, middle)
    # W4AFP8's kernel rounds a row's scales relative to the largest, which must stay the same.
    is_relative = bool(scheme.inputs)
    scales = (
        _extended(weight.scales, growth, grid)
        if is_relative
        else grown(weight.scales, growth, grid, 1)
    )
    zeros = grown(weight.zeros, growth, grid, middle)
    padded = PackedWeight(codes, scales, zeros, scheme)
    if growth.axis == INPUTS:  # new columns may fall in an old group
        width = growth.layer.width
        codes[:, width:] = zeros[:, padded.group_of_each_column()[width:]]
    return padded


def grown(
    tensor: torch.Tensor, growth: Growth, shape: tuple[int, ...], fill: int = 0
) -> torch.Tensor:
    """Pad a tensor along its axis. Fused gate and up are each padded at their own end."""
    if tensor.shape == shape:
        return tensor
    axis, count = growth.axis, growth.runs
    grown = tensor.new_full(shape, fill)
    for old, new in zip(tensor.chunk(count, axis), grown.chunk(count, axis), strict=True):
        new.narrow(axis, 0, old.shape[axis]).copy_(old)
    return grown


def _extended(scales: torch.Tensor, growth: Growth, shape: tuple[int, ...]) -> torch.Tensor:
    """Pad scales as `grown` does, but with copies of each run's last, which suit any type."""
    old, new = (size[growth.axis] // growth.runs for size in (scales.shape, shape))
    index = torch.arange(new).clamp(max=old - 1) + old * torch.arange(growth.runs)[:, None]
    return scales.index_select(growth.axis, index.flatten())


def differences(source: Checkpoint, written: Checkpoint, progress: Progress) -> Iterator[Problem]:
    """Yield a problem for each written weight that is not the original's, padded with zeros.

    Weights are read back and dequantized for the comparison.
    """
    expected, found = rewritten_weights(source.dense()), written.dense()
    growths = paddable(written.info, structure_of(written.info))
    for name in tracked(list(found.info.tensors), "verifying", progress):
        ours, theirs = found.load(name), expected.load(name)
        same = torch.ones((), dtype=torch.bool)
        if ours.shape != theirs.shape:
            axis = growths[name].axis
            pieces = ours.chunk(growths[name].runs, axis)
            kept = [piece.narrow(axis, 0, theirs.shape[axis] // len(pieces)) for piece in pieces]
            same = sum(map(torch.count_nonzero, kept), torch.tensor(0)) == ours.count_nonzero()
            ours = torch.cat(kept, axis)
        if not same or not torch.equal(ours, theirs.to(ours.dtype)):
            remedy = "Nothing was kept. Run `dequantize` then `quantize`, and please report this."
            yield Problem("the repaired tensor differs from the original", name, remedy)
