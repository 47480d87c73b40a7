"""The quantizer's inner loops in PyTorch, and the choice between them and the Triton kernels.

In PyTorch each of these launches work for every column, candidate or expert. That suits a CPU. On a
GPU each is one launch of a kernel in kernels.py, once that has been seen to give the same results.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch

from quantship.checkpoint.numbers import FP4, FP8
from quantship.model.experts import grouped_linear
from quantship.model.hardware import cpu_has_bfloat16, float32_products_in
from quantship.quantization.levels import Floats, Integers, Levels

PANEL = 64  # the most columns that `sweep` takes
STRIP = 192  # the fewest rows of a Hessian that are worth a product of their own
MOST_STRIPS = 12
WEIGHTS_IN_CACHE = 1 << 18


def add_product(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor | None = None, weight: float = 1
) -> None:
    """Add weight * left' right to a float32 total. With no `right`, half of left' left will do."""
    if left.is_cpu:
        dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
        left, right = left.to(dtype), None if right is None else right.to(dtype)
    if right is not None:
        total.add_(_product(left.T, right), alpha=weight)
        return
    width = STRIP * -(-len(total) // (STRIP * MOST_STRIPS))
    for start in range(0, len(total), width):
        strip = slice(start, start + width)
        total[strip, start:].add_(_product(left[:, strip].T, left[:, start:]), alpha=weight)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A product summed in float32. A CPU then rounds it once, which shrinkage far outweighs."""
    if left.is_cpu or left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)


def clipping_errors(
    groups: torch.Tensor,
    importance: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    levels: Levels,
) -> torch.Tensor:
    """The weighted squared error of rounding each group onto each candidate grid.

    `groups` is stack x outputs x groups x size, and `importance` lacks the outputs. `scales`,
    `zeros` and the result are candidates x stack x outputs x groups.
    """
    errors, outputs = torch.empty_like(scales), groups.shape[1]
    count = max(1, WEIGHTS_IN_CACHE // importance.numel()) if groups.is_cpu else outputs
    operands, roots = (
        (errors, (1 / scales)[..., None], zeros[..., None]),
        importance.sqrt()[:, None],
    )
    for start in range(0, outputs, count):
        rows = slice(start, start + count)
        chunk, candidates = groups[:, rows], (tensor[:, :, rows] for tensor in operands)
        for error, inverse, zero in zip(*candidates, strict=True):
            exact = (chunk * inverse).add_(zero)
            miss = levels.nearest(exact).sub_(exact)
            torch.linalg.vector_norm(miss.mul_(roots), dim=-1, out=error)
    return errors.mul_(scales).square_()


def sweep(
    targets: torch.Tensor,
    base: torch.Tensor,
    feedback: torch.Tensor,
    groups: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    levels: Levels,
) -> torch.Tensor:
    """Round a panel's columns in turn, which is GPTQ's one sequential loop.

        errors[j] = base[j] - round(targets[j] + sum over i < j of feedback[i, j] * errors[i])

    `targets`, `base` and the result are stack x columns x outputs. `groups` gives each column's row
    of `scales` and `zeros`, which are stack x groups x outputs. `targets` is overwritten.
    """
    member = torch.arange(len(base), device=base.device)[:, None]
    scale, errors = scales[member, groups], torch.zeros_like(targets)
    round_ = levels.rounder(base)
    offset = zeros[member, groups].mul_(scale)  # with it, a value over its scale is a level
    panel = (targets.add_(offset), feedback.triu(1).mT.contiguous(), base + offset, scale, errors)
    columns = zip(*(t[:, :, None].unbind(1) for t in panel), strict=True)
    with float32_products_in(torch.backends.mkldnn, "ieee"):  # oneDNN is slow for a single row
        for target, weight, value, step, error in columns:
            level = round_(target.baddbmm_(weight, errors), step)
            torch.addcmul(value, level, step, value=-1, out=error)
    return errors


def add_grouped_product(
    totals: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor | None,
    tokens: torch.Tensor,
    shares: torch.Tensor,
    offsets: torch.Tensor,
) -> None:
    """`add_product` for each expert, over its own tokens, each multiplied by its share."""
    for total, (start, stop) in zip(totals, pairwise(offsets.tolist()), strict=True):
        rows, share = tokens[start:stop], shares[start:stop, None]
        other = None if right is None else (right[rows] * share).to(right.dtype)
        add_product(total, (left[rows] * share).to(left.dtype), other)


@dataclass(frozen=True)
class Ops:
    """One implementation of the inner loops, and why it is not the fastest, if it is not."""

    clipping_errors: Callable[..., torch.Tensor]
    sweep: Callable[..., torch.Tensor]
    grouped_linear: Callable[..., torch.Tensor]
    add_grouped_product: Callable[..., None]
    warning: str = ""


TORCH_OPS = Ops(clipping_errors, sweep, grouped_linear, add_grouped_product)


@functools.cache
def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    """The fastest implementation that is seen to be right there, for activations in `dtype`."""
    return TORCH_OPS if device.type == "cpu" else checked_triton_ops(device, dtype)


def triton_ops() -> Ops:
    from quantship.quantization import kernels

    return Ops(
        kernels.clipping_errors, kernels.sweep, kernels.grouped_linear, kernels.add_grouped_product
    )


def checked_triton_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    try:
        ops = triton_ops()
        results = zip(*(trial(each, device, dtype) for each in (ops, TORCH_OPS)), strict=True)
        wrong = [
            name
            for (name, found), (_, expected) in results
            if not torch.allclose(found, expected, rtol=1e-5, atol=1e-5)
        ]
        if not wrong:
            return ops
        fault = f"The Triton kernel `{wrong[0]}` gave a wrong result on a known input"
    except Exception as error:  # no Triton, no C compiler, or a GPU that it does not support
        fault = f"The Triton kernels failed with {type(error).__name__}: {str(error).strip()[:200]}"
    warning = f"{fault}. The slower PyTorch solver was used."
    return Ops(clipping_errors, sweep, grouped_linear, add_grouped_product, warning)


def trial(ops: Ops, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Each loop's result on small inputs of ragged sizes.

    Every value is a short binary fraction, so that sums are exact in any order and any type.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=generator).float().to(device)

    def grid(levels: Levels, *shape: int) -> tuple[torch.Tensor, torch.Tensor, Levels]:
        return 2 ** draw(-1, 2, *shape), draw(4, 12, *shape) * isinstance(levels, Integers), levels

    types: tuple[Levels, ...] = (Integers(15), Floats(FP4), Floats(FP8))
    for size, levels in zip((160, 16, 160), types, strict=True):
        groups, importance = draw(-80, 80, 2, 9, 5, size) / 8, draw(1, 4, 2, 5, size)
        yield "clipping_errors", ops.clipping_errors(groups, importance, *grid(levels, 3, 2, 9, 5))

    # Feedback from the column before alone keeps the fractions short, and from the first, far.
    columns = PANEL - 8
    feedback = torch.eye(columns, device=device).roll(1, 1) * draw(-1, 2, 2, columns, columns)
    feedback[:, 0] = draw(-2, 3, 2, columns)
    base, groups = draw(-24, 24, 2, columns, 40) / 8, draw(0, 3, 2, columns).long()
    for count, levels in zip((columns, 6, 6), types, strict=True):
        panel = base[:, :count], feedback[:, :count, :count], groups[:, :count]
        targets = panel[0] + 2**-13  # which keeps every target off a tie
        yield "sweep", ops.sweep(targets, *panel, *grid(levels, 2, 3, 40))

    inputs, others = (draw(-1, 2, 90, 136).to(dtype) for _ in range(2))
    tokens, shares = draw(0, 90, 200).long(), 2 ** draw(-1, 1, 200)
    offsets = torch.tensor([0, 150, 150, 200], device=device)  # the second expert has no token
    weights = draw(-1, 2, 3, 144, 136).to(dtype)
    yield "grouped_linear", ops.grouped_linear(inputs, weights, tokens, offsets)
    for right in (None, others):
        totals = draw(0, 9, 3, 136, 136)
        ops.add_grouped_product(totals, inputs, right, tokens, shares, offsets)
        yield "add_grouped_product", totals.triu() if right is None else totals
