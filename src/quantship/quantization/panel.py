"""The solver's one sequential loop: the columns of a panel, in turn.

    changes[j] = base[j] - round(targets[j] + sum over i < j of coupling[j, i] * changes[i])

On a GPU that is one Triton launch, where torch would need five for each column.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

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
