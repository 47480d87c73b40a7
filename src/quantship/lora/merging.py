"""A base with an adapter folded in, one tensor at a time and in float32."""

from collections.abc import Mapping
from pathlib import Path

import torch

from quantship.checkpoint.reader import DenseModel, read_tensor
from quantship.errors import refusal
from quantship.lora.matching import Update


def merged(base: DenseModel, folder: Path, updates: Mapping[str, Update]) -> DenseModel:
    if not any(read_tensor(folder, update.up).any() for update in updates.values()):
        remedy = "It was saved before training, or its gradients were cut. Use a trained adapter."
        raise refusal("the adapter's update is all zeros", folder, remedy)

    def load(name: str) -> torch.Tensor:
        weight = base.load(name)
        if not (update := updates.get(name)):
            return weight
        down, up = (read_tensor(folder, factor).float() for factor in (update.down, update.up))
        return weight.float().addmm_(up, down, alpha=update.scale)

    return DenseModel(base.info, load)
