"""Values as a GPU's kernels round and decode them, by vLLM's own reference code where it has any.

A rounding takes float32 rows, and returns the float32 values that their codes stand for.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as fp4
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

Rounding = Callable[[Tensor], Tensor]
_FP8, _FP8_LARGEST = torch.float8_e4m3fn, 448.0


def unrounded(rows: Tensor) -> Tensor:
    return rows


def to_int8(rows: Tensor, scale: Tensor | None = None) -> Tensor:
    """Round with a stored scale, or else with one for each row."""
    if scale is not None:
        return (rows / scale).round().clamp(-128, 127) * scale
    largest = rows.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return (rows * (127 / largest)).round() * (largest / 127)


def fp8_rounding(shape: GroupShape, scale: Tensor | None = None) -> Rounding:
    """Make the rounding for groups of a shape, with a stored scale or else with their own."""
    quantize = QuantFP8(static=scale is not None, group_shape=shape, use_ue8m0=False)

    def to_fp8(rows: Tensor) -> Tensor:
        codes, scales = quantize.forward_native(rows, scale)
        return scaled(codes, scales, (1, shape.col) if shape.is_per_group() else None)

    return to_fp8


def to_nvfp4(rows: Tensor, global_scale: Tensor) -> Tensor:
    return torch.as_tensor(fp4.ref_nvfp4_quant_dequant(rows, global_scale, block_size=16))


def to_mxfp4(rows: Tensor) -> Tensor:
    """Round as on Blackwell, where a group's scale is the least power of two that clips nothing."""
    groups = rows.unflatten(-1, (-1, 32))
    fraction, exponent = torch.frexp(groups.abs().amax(-1, keepdim=True) / 6)
    scales = torch.exp2((exponent - (fraction == 0.5).int()).clamp(min=-126))
    return torch.as_tensor(fp4.cast_to_fp4(groups / scales) * scales).flatten(-2)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Unpack the last dimension, whose bytes or words hold their lowest code first."""
    octets = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1, 1)
    width = 1 if 8 % bits else bits  # codes that straddle bytes go through single bits
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)
    fields = (octets >> shifts).bitwise_and((1 << width) - 1).flatten(-2)
    if width == bits:
        return fields
    return (fields.unfold(-1, bits, bits) << shifts[:bits]).sum(-1, dtype=torch.uint8)


def scaled(codes: Tensor, scales: Tensor, block: tuple[int, int] | None = None) -> Tensor:
    """Multiply by scales that broadcast, or by one for each block. The last may be short."""
    scales = scales.float()
    if block:
        rows, columns = codes.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2)[..., :rows, :]
        scales = scales.repeat_interleave(block[1], -1)[..., :columns]
    return codes.float() * scales


def int4_through_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """W4AFP8's weights as Hopper has them, from signed codes and their groups' scales.

    Its kernel keeps a scale for each row. Under that, each group's scale is rounded to FP8, and so
    is its product with each code.
    """
    row_scales = scales.float().abs().amax(-1, keepdim=True) / _FP8_LARGEST
    row_scales.clamp_(min=1 / (512 * _FP8_LARGEST))
    eighths = (scaled_fp8_quant(scales, row_scales)[0].float() / 8).to(_FP8)
    products = torch.unflatten(codes, -1, (scales.shape[-1], -1)) * eighths.float()[..., None]
    return products.to(_FP8).float().flatten(-2) * (8 * row_scales)


def scaled_fp8_quant(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The compiled operation by which vLLM's loaders bring fused parts to their largest scale."""
    return (values.float() / scale).clamp(-_FP8_LARGEST, _FP8_LARGEST).to(_FP8), scale
