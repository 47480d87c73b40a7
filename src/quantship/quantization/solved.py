"""A block's quantized weights, as they are gathered and as they will be stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.writer import is_finite
from quantship.errors import refusal


@dataclass(frozen=True)
class FinishedBlock:
    tensors: Mapping[str, torch.Tensor]
    errors: Mapping[str, float]
    recoveries: Mapping[str, str]
    peak: float = 0.0  # the largest activation, if it was watched


@dataclass(frozen=True)
class SolvedBlock:
    packed: dict[str, PackedWeight] = field(default_factory=dict)  # by module
    rescaled: dict[str, torch.Tensor] = field(default_factory=dict)  # norms and biases, by AWQ
    errors: dict[str, float] = field(default_factory=dict)
    recoveries: dict[str, str] = field(default_factory=dict)

    def finished(self, planned: ModelInfo, peak: float = 0.0) -> FinishedBlock:
        tensors = dict(self.rescaled)
        for module, weight in self.packed.items():
            parts = WRITABLE[planned.packed[module].format].pack(weight)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        return FinishedBlock(on_host, self.errors, self.recoveries, peak)


def require_finite(weight: torch.Tensor, module: str) -> None:
    if not is_finite(weight):
        remedy = "The model is damaged, or its training diverged. Use an earlier one."
        raise refusal("its weight holds NaN or infinity", module, remedy)
