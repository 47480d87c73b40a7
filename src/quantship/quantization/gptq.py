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

PANEL = 64  # columns whose feedback from all earlier panels arrives in one product


@dataclass(frozen=True)
class _Columns:
    """The problem in solving order. `error` is weight minus its quantized value."""

    weight: torch.Tensor
    error: torch.Tensor
    group: torch.Tensor
    scales: torch.Tensor  # groups x outputs, like the next two
    lowest: torch.Tensor  # in steps from zero
    highest: torch.Tensor

    def grid(self, panel: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        groups = self.group[panel]
        return self.scales[groups], self.lowest[groups], self.highest[groups]


def solve(weight: torch.Tensor, hessian: Factored, grid: Grid, sweeps: int = 0) -> PackedWeight:
    """Quantize so as to keep the layer's output, then refine by coordinate descent."""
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
    panels = [slice(start, start + PANEL) for start in range(0, len(order), PANEL)]
    for panel in panels:
        _round_with_feedback(columns, hessian.upper, panel)
    for _ in range(sweeps):
        for panel in panels:
            _descend(columns, hessian.matrix, panel)

    quantized = grid.grouped((ordered - columns.error)[restore].T)
    codes = quantized.div_(scales[..., None]).round_().add_(zeros[..., None]).flatten(1)
    return PackedWeight(codes.byte().contiguous(), scales, zeros.byte(), grid.scheme)


def _round_with_feedback(columns: _Columns, upper: torch.Tensor, panel: slice) -> None:
    feedback = (upper[: panel.stop, panel] / upper.diagonal()[panel]).T.contiguous()
    weight, error = columns.weight[panel], columns.error[panel]
    earlier = slice(0, panel.start)
    targets = torch.addmm(weight, feedback[:, earlier], columns.error[earlier])
    within = feedback[:, panel]
    for j, (target, scale, lowest, highest) in enumerate(
        zip(targets, *columns.grid(panel), strict=True)
    ):
        steps = target.addmv_(error[:j].T, within[j, :j]).div_(scale).round_()
        torch.addcmul(weight[j], steps.clamp_(lowest, highest), scale, value=-1, out=error[j])


def _descend(columns: _Columns, hessian: torch.Tensor, panel: slice) -> None:
    """Move each column to its best grid point, given all the others."""
    coupling = hessian[panel] / hessian.diagonal()[panel, None]
    error = columns.error[panel]
    quantized = columns.weight[panel] - error
    targets = torch.addmm(quantized, coupling, columns.error)
    within, moves = coupling[:, panel].contiguous(), torch.zeros_like(error)
    for j, (target, scale, lowest, highest) in enumerate(
        zip(targets, *columns.grid(panel), strict=True)
    ):
        steps = target.addmv_(moves[:j].T, within[j, :j]).div_(scale).round_()
        torch.addcmul(quantized[j], steps.clamp_(lowest, highest), scale, value=-1, out=moves[j])
    error += moves
