"""The GPTQ solver (Frantar et al., 2022), without an inverse.

With H = U U' and V = U / diag(U), column j is rounded at w_j + sum over i < j of (w_i - q_i) V_ij.
Groups are fixed beforehand, so columns can be solved in order of importance while the file keeps
them in plain order. Matrices here are transposed, so that a column is contiguous.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from quantship.checkpoint.packed import PackedWeight
from quantship.quantization.grid import Grid, fit_grid
from quantship.quantization.hessian import Factored

# The solver's one sequential loop: the columns of a panel, in turn.
#
#     changes[j] = base[j] - round(targets[j] + sum over i < j of coupling[j, i] * changes[i])
#
# On a GPU that is one Triton launch, where torch would need five for each column.

WIDTH = 64


class Panel(NamedTuple):
    """Each is columns x outputs, except `coupling`, which is columns x columns."""

    targets: torch.Tensor
    base: torch.Tensor
    coupling: torch.Tensor
    scales: torch.Tensor
    lowest: torch.Tensor  # in steps from zero
    highest: torch.Tensor


Sweep = Callable[[Panel], torch.Tensor]


def sweep_in_torch(panel: Panel) -> torch.Tensor:
    changes = torch.empty_like(panel.base)
    rows = (panel.targets.clone(), panel.base, panel.scales, panel.lowest, panel.highest, changes)
    for j, (target, base, scale, lowest, highest, change) in enumerate(zip(*rows, strict=True)):
        steps = target.addmv_(changes.T[:, :j], panel.coupling[j, :j]).div_(scale).round_()
        torch.addcmul(base, steps.clamp_(lowest, highest), scale, value=-1, out=change)
    return changes


@functools.cache
def sweep_for(device_type: str) -> tuple[Sweep, str]:
    """The fastest sweep that is seen to be right there, and why if it is the slow one."""
    return checked_kernel(torch.device("cuda")) if device_type == "cuda" else (sweep_in_torch, "")


def checked_kernel(device: torch.device) -> tuple[Sweep, str]:
    try:
        from quantship.quantization.kernel import sweep_in_triton

        panel = trial_panel(WIDTH - 8, 200, device)
        if torch.allclose(sweep_in_triton(panel), sweep_in_torch(panel), atol=1e-6):
            return sweep_in_triton, ""
        fault = "gave a wrong result on a known input"
    except Exception as error:  # no Triton, no C compiler, or a GPU that it does not support
        fault = f"failed with {type(error).__name__}: {str(error).strip()[:200]}"
    return sweep_in_torch, f"The Triton kernel {fault}. The slower torch loop was used."


def trial_panel(columns: int, outputs: int, device: torch.device, seed: int = 0) -> Panel:
    """Every value is a short binary fraction, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low: int, high: int, width: int = outputs) -> torch.Tensor:
        return torch.randint(low, high, (columns, width), generator=generator).float().to(device)

    base, zeros = draw(-80, 80) / 8, draw(4, 12)
    # The odd sixty-fourth keeps every target off a tie.
    return Panel(
        base + 1 / 64, base, draw(-1, 2, columns) / 4, 2 ** draw(-1, 2), -zeros, 15 - zeros
    )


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
