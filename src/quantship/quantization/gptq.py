"""The GPTQ solver (Frantar et al., 2022), without an inverse.

With H = U U' and V = U / diag(U), column j is rounded at w_j + sum over i < j of (w_i - q_i) V_ij.
Groups are fixed beforehand, so columns can be solved in order of importance while the file keeps
them in plain order. Matrices here are transposed, so that a column is contiguous.
"""

from dataclasses import dataclass

import torch

from quantship.checkpoint.packed import PackedWeight
from quantship.quantization.grid import Grid, fit_grid
from quantship.quantization.hessian import Factored
from quantship.quantization.panel import WIDTH, Panel, sweep_for


@dataclass(frozen=True)
class _Columns:
    """The problem in solving order. `error` is weight minus its quantized value."""

    weight: torch.Tensor
    error: torch.Tensor
    group: torch.Tensor
    scales: torch.Tensor  # groups x outputs, like the next two
    lowest: torch.Tensor  # in steps from zero
    highest: torch.Tensor

    @property
    def panels(self) -> list[slice]:
        return [slice(start, start + WIDTH) for start in range(0, len(self.weight), WIDTH)]

    def sweep(
        self, at: slice, targets: torch.Tensor, base: torch.Tensor, coupling: torch.Tensor
    ) -> torch.Tensor:
        grid = (values[self.group[at]] for values in (self.scales, self.lowest, self.highest))
        return sweep_for(base.device.type)[0](Panel(targets, base, coupling, *grid))

    def steps(self, at: slice | torch.Tensor) -> torch.Tensor:
        return (self.weight[at] - self.error[at]).div_(self.scales[self.group[at]]).round_()


def solve(
    weight: torch.Tensor, hessian: Factored, grid: Grid, refine: bool = False
) -> PackedWeight:
    """Quantize so as to keep the layer's output. `refine` then improves codes and scales."""
    order, restore = hessian.order, hessian.order.argsort()
    scales, zeros = fit_grid(weight, grid, hessian.matrix.diagonal()[restore])
    ordered = weight.T[order].contiguous()
    columns = _Columns(
        weight=ordered,
        error=torch.zeros_like(ordered),
        group=order // (len(order) // scales.shape[1]),
        scales=scales.T.contiguous(),
        lowest=-zeros.T.contiguous(),
        highest=grid.top - zeros.T.contiguous(),
    )
    _round_with_feedback(columns, hessian.upper)
    if refine:
        _refit_scales(columns, hessian.matrix, restore, grid)
        _descend(columns, hessian.matrix)

    codes = torch.empty(ordered.shape, dtype=torch.uint8, device=ordered.device)
    for at in columns.panels:
        codes[order[at]] = (columns.steps(at) - columns.lowest[columns.group[at]]).byte()
    return PackedWeight(codes.T.contiguous(), columns.scales.T, zeros.byte(), grid.scheme)


def _round_with_feedback(columns: _Columns, upper: torch.Tensor) -> None:
    for at in columns.panels:
        feedback = (upper[: at.stop, at] / upper.diagonal()[at]).T.contiguous()
        earlier, weight = slice(0, at.start), columns.weight[at]
        targets = torch.addmm(weight, feedback[:, earlier], columns.error[earlier])
        columns.error[at] = columns.sweep(at, targets, weight, feedback[:, at])


def _descend(columns: _Columns, hessian: torch.Tensor) -> None:
    """Move each column to its best grid point, given all the others."""
    for at in columns.panels:
        coupling = hessian[at] / hessian.diagonal()[at, None]
        quantized = columns.weight[at] - columns.error[at]
        targets = torch.addmm(quantized, coupling, columns.error)
        columns.error[at] += columns.sweep(at, targets, quantized, coupling[:, at])


def _refit_scales(
    columns: _Columns, hessian: torch.Tensor, restore: torch.Tensor, grid: Grid
) -> None:
    """Move each group's scale to its best value, given the codes and all the other groups."""
    for scales, members in zip(columns.scales, grid.grouped(restore), strict=True):
        steps, rows = columns.steps(members), hessian[members]
        gain = (steps * (rows @ columns.error)).sum(0)
        curvature = (steps * (rows[:, members] @ steps)).sum(0)
        move = (gain / curvature.clamp(min=1e-30)).clamp(-scales / 4, scales / 4)
        scales.copy_(grid.storable(scales + move))
        columns.error[members] = columns.weight[members] - steps * scales
