"""The inner loops of ops.py as Triton kernels, each one launch for a whole stack of matrices.

Every function here has its twin there, which says what it computes. No kernel uses atomics, so
results repeat.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl

from quantship.quantization.levels import Integers, Levels

SWEEP_TILE = {"panel": 64, "share": 32}
CLIPPING_TILE = {"share": 32}
PRODUCT_TILE = {"side": 128, "depth": 32, "num_warps": 8}


@triton.jit
def nearest(values, zero, top, mantissa: tl.constexpr, smallest_normal: tl.constexpr):
    """The nearest level, less the zero point. An integer has no mantissa."""
    if mantissa == 0:
        steps = tl.minimum(tl.maximum(tl.floor(values + 0.5), -zero), top - zero)
    else:
        values = tl.minimum(tl.maximum(values, -top), top)
        exponent = tl.maximum(tl.abs(values), smallest_normal).to(tl.int32, bitcast=True) >> 23
        spacing = ((exponent - mantissa) << 23).to(tl.float32, bitcast=True)
        inverse = ((254 + mantissa - exponent) << 23).to(tl.float32, bitcast=True)
        steps = tl.floor(values * inverse + 0.5) * spacing
    return steps


def _constants(levels: Levels) -> dict[str, float]:
    if isinstance(levels, Integers):
        return {"mantissa": 0, "smallest_normal": 0.0}
    return {"mantissa": levels.number.mantissa, "smallest_normal": levels.number.smallest_normal}


@triton.jit
def clipping_kernel(
    weights, importance, scales, zeros, errors, cells, cells_per_matrix, groups, size, top,
    candidates, share: tl.constexpr, width: tl.constexpr,
    mantissa: tl.constexpr, smallest_normal: tl.constexpr,
):  # fmt: skip
    """A program takes `share` cells, each one group of one output, through every candidate."""
    cell = tl.program_id(0).to(tl.int64) * share + tl.arange(0, share)
    real = cell < cells
    group = cell // cells_per_matrix * groups + cell % groups
    at = cell
    for _ in range(candidates):
        scale, zero = tl.load(scales + at, real, other=1.0), tl.load(zeros + at, real, other=0.0)
        error = tl.zeros((share,), tl.float32)
        for start in range(0, size, width):
            column = start + tl.arange(0, width)[None, :]
            inside = real[:, None] & (column < size)
            exact = tl.load(weights + cell[:, None] * size + column, inside, other=0.0)
            exact *= (1.0 / scale)[:, None]
            miss = nearest(exact, zero[:, None], top, mantissa, smallest_normal) - exact
            cost = tl.load(importance + group[:, None] * size + column, inside, other=0.0)
            error += tl.sum(miss * miss * cost, 1)
        tl.store(errors + at, error * scale * scale, real)
        at += cells


def clipping_errors(
    groups: torch.Tensor,
    importance: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    levels: Levels,
) -> torch.Tensor:
    stack, outputs, count, size = groups.shape
    errors, cells = scales.new_empty(scales.shape), stack * outputs * count
    tensors = (tensor.contiguous() for tensor in (groups, importance, scales, zeros))
    clipping_kernel[(triton.cdiv(cells, CLIPPING_TILE["share"]),)](
        *tensors, errors, cells, outputs * count, count, size, int(levels.top), len(scales),
        width=min(128, triton.next_power_of_2(size)), **CLIPPING_TILE, **_constants(levels),
    )  # fmt: skip
    return errors


@triton.jit
def sweep_kernel(
    targets, base, feedback, groups, scales, zeros, errors, columns, outputs, group_count, top,
    panel: tl.constexpr, share: tl.constexpr, mantissa: tl.constexpr, smallest_normal: tl.constexpr,
):  # fmt: skip
    """Outputs are independent, so a program takes `share` of them, and keeps them in registers."""
    member = tl.program_id(1).to(tl.int64)
    column, output = tl.arange(0, panel), tl.program_id(0) * share + tl.arange(0, share)
    inside = (column < columns)[:, None] & (output < outputs)[None, :]
    at = (member * columns + column[:, None]) * outputs + output[None, :]
    group = tl.load(groups + member * columns + column, column < columns, other=0)
    cell = (member * group_count + group[:, None]) * outputs + output[None, :]
    scale = tl.load(scales + cell, inside, other=1.0)
    zero = tl.load(zeros + cell, inside, other=0.0)
    tile, value = tl.load(targets + at, inside, other=0.0), tl.load(base + at, inside, other=0.0)
    inverse = 1.0 / scale
    for j in range(columns - 1):
        steps = nearest(tile * inverse, zero, top, mantissa, smallest_normal)
        error = tl.sum(tl.where(column[:, None] == j, value - steps * scale, 0.0), 0)
        later = (column > j) & (column < columns)
        weight = tl.load(feedback + (member * columns + j) * columns + column, later, other=0.0)
        tile += weight[:, None] * error[None, :]
    steps = nearest(tile * inverse, zero, top, mantissa, smallest_normal)
    tl.store(errors + at, value - steps * scale, inside)


def sweep(
    targets: torch.Tensor,
    base: torch.Tensor,
    feedback: torch.Tensor,
    groups: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    levels: Levels,
) -> torch.Tensor:
    stack, columns, outputs = base.shape
    errors = base.new_empty(base.shape)
    tensors = (tensor.contiguous() for tensor in (targets, base, feedback, groups, scales, zeros))
    sweep_kernel[triton.cdiv(outputs, SWEEP_TILE["share"]), stack](
        *tensors, errors, columns, outputs, scales.shape[1], int(levels.top),
        **SWEEP_TILE, **_constants(levels),
    )  # fmt: skip
    return errors


@triton.jit
def linear_kernel(
    inputs, weights, tokens, offsets, tile_ends, results, experts, outputs, features,
    slots: tl.constexpr, side: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    """A program takes `side` of one expert's tokens, and `side` of its outputs."""
    across = tl.cdiv(outputs, side)
    tile, output = tl.program_id(0) // across, tl.program_id(0) % across * side + tl.arange(0, side)
    slot = tl.arange(0, slots)
    ends = tl.load(tile_ends + slot, slot < experts, other=0)
    passed = (ends <= tile) & (slot < experts)
    expert = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
    if expert < experts:  # the grid is an upper bound, since only the device knows the counts
        first = tl.load(offsets + expert) + (tile - tl.max(tl.where(passed, ends, 0), 0)) * side
        route = first + tl.arange(0, side)
        real, wanted = route < tl.load(offsets + expert + 1), output < outputs
        rows = inputs + tl.load(tokens + route, real, other=0)[:, None] * features
        columns = weights + (expert * outputs + output[None, :]) * features
        total = tl.zeros((side, side), tl.float32)
        for start in range(0, features, depth):
            k = start + tl.arange(0, depth)
            x = tl.load(rows + k[None, :], real[:, None] & (k < features)[None, :], other=0.0)
            w = tl.load(columns + k[:, None], (k < features)[:, None] & wanted[None, :], other=0.0)
            total = tl.dot(x, w, total)
        at = results + route[:, None] * outputs + output[None, :]
        tl.store(at, total.to(results.dtype.element_ty), real[:, None] & wanted[None, :])


def grouped_linear(
    inputs: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    (experts, outputs, features), side = weights.shape, PRODUCT_TILE["side"]
    results = inputs.new_empty(len(tokens), outputs)
    tile_ends = ((offsets.diff() + side - 1) // side).cumsum(0)
    linear_kernel[((len(tokens) // side + experts) * triton.cdiv(outputs, side),)](
        inputs.contiguous(), weights.contiguous(), tokens, offsets, tile_ends, results,
        experts, outputs, features, slots=triton.next_power_of_2(experts + 1), **PRODUCT_TILE,
    )  # fmt: skip
    return results


@triton.jit
def product_kernel(
    totals, left, right, tokens, shares, offsets, features,
    upper: tl.constexpr, side: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    """A program takes one square of one expert's total, and reads its tokens where they lie."""
    expert = tl.program_id(2).to(tl.int64)
    if tl.program_id(1) * upper <= tl.program_id(0):
        row = tl.program_id(1) * side + tl.arange(0, side)
        column = tl.program_id(0) * side + tl.arange(0, side)
        has_row, has_column = (row < features)[:, None], (column < features)[None, :]
        first, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
        total = tl.zeros((side, side), tl.float32)
        for start in range(first, stop, depth):
            route = start + tl.arange(0, depth)
            real = route < stop
            token = tl.load(tokens + route, real, other=0) * features
            share = tl.load(shares + route, real, other=0.0)
            x = tl.load(left + token[None, :] + row[:, None], has_row & real[None, :], other=0.0)
            y = tl.load(
                right + token[:, None] + column[None, :], real[:, None] & has_column, other=0.0
            )
            x, y = (x * share[None, :]).to(x.dtype), (y * share[:, None]).to(y.dtype)
            total = tl.dot(x, y, total)
        at = totals + (expert * features + row[:, None]) * features + column[None, :]
        tl.store(at, tl.load(at, has_row & has_column) + total, has_row & has_column)


def add_grouped_product(
    totals: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor | None,
    tokens: torch.Tensor,
    shares: torch.Tensor,
    offsets: torch.Tensor,
) -> None:
    experts, features, _ = totals.shape
    left, tiles = left.contiguous(), triton.cdiv(features, PRODUCT_TILE["side"])
    product_kernel[tiles, tiles, experts](
        totals, left, left if right is None else right.contiguous(), tokens, shares, offsets,
        features, upper=int(right is None), **PRODUCT_TILE,
    )  # fmt: skip
