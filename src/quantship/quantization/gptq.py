"""The GPTQ solver (Frantar et al., 2022), for a stack of matrices and without an inverse.

With H = U U' and V = U / diag(U), column j is rounded at w_j + sum over i < j of (w_i - q_i) V_ij.
Groups are fixed beforehand, so columns can be solved in order of importance while the file keeps
them in plain order. NVFP4's groups are so short that a scale can fit their very values, so there
whole groups are put in order, and each scale is chosen when its group's turn comes.

Matrices here are transposed, so that a column is contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from quantship.checkpoint.packed import PackedWeight
from quantship.quantization.grid import Grid, candidates, choose, fit_grid
from quantship.quantization.hessian import Factored, diagonal, take_columns, take_rows
from quantship.quantization.ops import PANEL, TORCH_OPS, Ops

CPU_PANEL = 32  # PyTorch's sweep reads the whole panel for each column

Rescale = Callable[[slice, torch.Tensor], None]  # is given a panel and its targets


@dataclass(frozen=True)
class _Columns:
    """The problem in solving order: stack x inputs x outputs."""

    weight: torch.Tensor
    error: torch.Tensor  # the weight less its quantized value
    groups: torch.Tensor  # stack x inputs: each column's row of the next two
    scales: torch.Tensor  # stack x groups x outputs
    zeros: torch.Tensor
    grid: Grid
    ops: Ops

    @property
    def panels(self) -> list[slice]:
        width = CPU_PANEL if self.weight.is_cpu else PANEL
        return [slice(start, start + width) for start in range(0, self.weight.shape[1], width)]

    def sweep(
        self, at: slice, targets: torch.Tensor, base: torch.Tensor, feedback: torch.Tensor
    ) -> torch.Tensor:
        grid = (self.groups[:, at], self.scales, self.zeros, self.grid.levels)
        return self.ops.sweep(targets, base, feedback, *grid)


def solved_together(grid: Grid, inputs: int) -> int:
    """How many neighbouring columns the solving order should keep together."""
    size = grid.group_size(inputs)
    fits = CPU_PANEL % size == inputs % size == 0
    return size if grid.scheme.has_global_scale and fits else 1


def solve(
    weight: torch.Tensor, hessian: Factored, grid: Grid, rounds: int = 0, ops: Ops = TORCH_OPS
) -> PackedWeight:
    """Quantize so as to keep the layer's output. Each of the `rounds` improves scales and codes."""
    grid, order, restore = grid.shared_by(weight), hessian.order, hessian.order.argsort()
    # What is left of a column's cost, once later ones have made up for its error.
    importance, waits = diagonal(hessian.upper).square(), hessian.group_size > 1
    scales, zeros = fit_grid(weight, grid, None if waits else importance.gather(1, restore), ops)
    ordered = take_rows(weight.mT, order)
    columns = _Columns(
        weight=ordered,
        error=torch.empty_like(ordered),
        groups=order // grid.group_size(order.shape[1]),
        scales=scales.mT.contiguous(),
        zeros=zeros.mT.contiguous(),
        grid=grid,
        ops=ops,
    )
    rescale = _scale_chooser(columns, importance) if waits else None
    _round_with_feedback(columns, hessian.upper, rescale)
    for _ in range(rounds):
        if grid.can_refit:
            _refit_scales(columns, hessian.matrix, restore)
        _descend(columns, hessian.matrix)

    steps = ordered.sub_(columns.error).div_(take_rows(columns.scales, columns.groups))
    codes = grid.levels.encode_(steps, take_rows(columns.zeros, columns.groups))
    return grid.pack(take_rows(codes, restore).mT.contiguous(), columns.scales.mT, zeros)


def _scale_chooser(columns: _Columns, importance: torch.Tensor) -> Rescale:
    """What gives a panel's groups the scales that best fit their targets."""
    grid, size = columns.grid, columns.grid.group_size(importance.shape[1])
    every = candidates(columns.weight.mT, grid)

    def rescale(at: slice, targets: torch.Tensor) -> None:
        among = [part[..., at.start // size : at.stop // size] for part in every]
        best, _ = choose(targets.mT.contiguous(), importance[:, at], among, grid, columns.ops)
        groups = columns.groups[:, at][:, ::size, None].expand_as(best.mT)
        columns.scales.scatter_(1, groups, best.mT)

    return rescale


def _round_with_feedback(columns: _Columns, upper: torch.Tensor, rescale: Rescale | None) -> None:
    """Round the columns in order, each toward making up for the errors of those before it."""
    for at in columns.panels:
        feedback = upper[:, : at.stop, at] / diagonal(upper)[:, None, at]
        earlier, weight = slice(0, at.start), columns.weight[:, at]
        targets = torch.baddbmm(weight, feedback[:, earlier].mT, columns.error[:, earlier])
        if rescale:
            rescale(at, targets)
        columns.error[:, at] = columns.sweep(at, targets, weight, feedback[:, at])


def _descend(columns: _Columns, hessian: torch.Tensor) -> None:
    """Coordinate descent: move each column to its best grid point, given all the others."""
    for at in columns.panels:
        feedback = hessian[:, at] / diagonal(hessian)[:, at, None]
        quantized = columns.weight[:, at] - columns.error[:, at]
        targets = torch.baddbmm(quantized, feedback, columns.error)
        columns.error[:, at] += columns.sweep(at, targets, quantized, feedback[:, :, at].mT)


def _refit_scales(columns: _Columns, hessian: torch.Tensor, restore: torch.Tensor) -> None:
    """Move each group's scale to its best value, given the codes and all the other groups."""
    member = torch.arange(len(restore), device=restore.device)[:, None]
    groups = restore.split(columns.grid.group_size(restore.shape[1]), 1)
    for scale, at in zip(columns.scales.split(1, 1), groups, strict=True):
        weight, rows = take_rows(columns.weight, at), take_rows(hessian, at)
        steps = (weight - take_rows(columns.error, at)).div_(scale).round_()
        gain = (steps * (rows @ columns.error)).sum(1, keepdim=True)
        curvature = (steps * (take_columns(rows, at) @ steps)).sum(1, keepdim=True)
        move = (gain / curvature.clamp(min=1e-30)).clamp(-scale / 4, scale / 4)
        scale.copy_(columns.grid.storable(scale + move))
        columns.error[member, at] = weight.addcmul_(steps, scale, value=-1)
