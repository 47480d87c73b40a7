"""How a packed layer's stored tensors lie along its outputs and inputs, to cut or to pad them."""

from __future__ import annotations

from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import Packing, Parts
from quantship.serving.layers import INPUTS, OUTPUTS
from quantship.system.lazy import torch

WITHOUT_WORDS = ("fp8", "int8", "fp4")  # the formats that do not pack codes into 32-bit words
CODES = ("weight", "weight_packed")
_GRIDS = ("weight_scale", "weight_scale_inv", "scale", "weight_zero_point")


def lies_along(packing: Packing, part: str, ndim: int, axis: int) -> tuple[int, int] | None:
    """Find a part's dimension for one of the layer's axes, and the weights that an entry covers.

    It has none if it is the same all along that axis. This is for the formats without words.
    """
    if part in CODES:
        return axis, 2 if (packing.format, axis) == ("fp4", INPUTS) else 1
    covered = (packing.scheme.rows, packing.scheme.group_size)[axis]
    if part not in _GRIDS or covered < 0:
        return None
    return axis * 2 if ndim == 4 else axis, covered  # ModelOpt gives blocks' scales four axes


def resized(packing: Packing, part: str, stored: TensorInfo) -> TensorInfo:
    """Describe a stored part for a packing whose shape has changed."""
    shape = list(stored.shape)
    for axis in (OUTPUTS, INPUTS):
        if found := lies_along(packing, part, len(shape), axis):
            shape[found[0]] = -(-packing.shape[axis] // found[1])
    return TensorInfo(stored.dtype, tuple(shape))


def narrowed(parts: Parts, packing: Packing, axis: int, start: int, size: int) -> Parts:
    """Return what one rank loads. That is never a g_idx."""

    def cut(part: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (found := lies_along(packing, part, tensor.ndim, axis)):
            return tensor
        dimension, covered = found
        return tensor.narrow(dimension, start // covered, -(-size // covered))

    def cut_words(tensor: torch.Tensor) -> torch.Tensor:
        along, whole = axis ^ WRITABLE[packing.format].output_axis, packing.shape[axis]
        length = tensor.shape[along]
        if length == 1:  # with one group per row, every rank gets the same scales
            return tensor
        return tensor.narrow(along, start * length // whole, size * length // whole)

    if packing.format in WITHOUT_WORDS:
        return {part: cut(part, tensor) for part, tensor in parts.items()}
    return {part: cut_words(tensor) for part, tensor in parts.items() if tensor.ndim == 2}
