"""Quantized linears, dequantized once, after vLLM's own loaders have cut them and fused scales."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types as types

from . import rounding
from .rounding import Rounding

Verdict = tuple[bool, str | None]


def install() -> None:
    """Stand in for each scheme's native kernel, so that vLLM reads a file as it does for those."""
    cpu = PlatformEnum.CPU
    kernels._POSSIBLE_KERNELS[cpu] = [PackedKernel, W4AFp8Kernel]
    kernels._POSSIBLE_INT8_KERNELS[cpu] = [Int8Kernel]
    kernels._POSSIBLE_FP8_KERNELS[cpu] = [Fp8Kernel]
    kernels._POSSIBLE_FP8_BLOCK_KERNELS[cpu] = [Fp8Kernel]
    kernels._POSSIBLE_WFP8A16_KERNELS[cpu] = [Fp8A16Kernel]
    kernels._POSSIBLE_MXFP4_KERNELS[cpu] = [Mxfp4Kernel]
    kernels._POSSIBLE_NVFP4_KERNELS[cpu] = [Nvfp4Kernel]
    kernels.MarlinNvFp4LinearKernel = Nvfp4A16Kernel  # which vLLM takes by name
    _custom_ops.scaled_fp8_quant = rounding.scaled_fp8_quant

    fp8.cutlass_fp8_supported = lambda: True  # or a whole batch would share one input scale
    config = compressed_tensors.CompressedTensorsConfig
    config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)
    # What a GPU takes, by whether there are zero points. vLLM's own CPU kernels lack 8 bits.
    on_a_gpu = {True: [types.uint4], False: [types.uint4b8, types.uint8b128]}
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda zero_points, _: on_a_gpu.get(
        zero_points, on_a_gpu[True] + on_a_gpu[False]
    )


class ReferenceKernel:
    """A product in float32, since without AVX-512 a 16-bit one is many times slower."""

    config: Any

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return True, None

    def dequantized(self, layer: Any) -> Tensor:
        """The layer's float32 weight, with a row for each output."""
        raise NotImplementedError

    def input_rounding(self, layer: Any) -> Rounding:
        return rounding.unrounded

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.reference_weight = self.dequantized(layer).contiguous()
        layer.round_inputs = self.input_rounding(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = layer.round_inputs(x.reshape(-1, x.shape[-1]).float())
        product = torch.nn.functional.linear(rows.view(x.shape), layer.reference_weight)
        return (product if bias is None else product + bias).to(x.dtype)


class PackedKernel(ReferenceKernel, kernels.MPLinearKernel):  # type: ignore[misc]
    """Packed integers, with 16-bit inputs."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        inputs, group = config.partition_weight_shape[0], config.group_size
        if config.act_type.itemsize == 1:
            return False, "it does not round its inputs"
        if group != -1 and inputs % group:
            return False, f"a rank's {inputs} inputs are not a multiple of the group size {group}"
        return True, None

    def dequantized(self, layer: Any) -> Tensor:
        kind = self.config.weight_type
        scales = _part(layer, self.w_s_name)
        codes = rounding.unpack(_part(layer, self.w_q_name), kind.size_bits)
        codes = codes[:, : self.config.partition_weight_shape[0]]
        zeros = kind.bias
        if self.config.zero_points:  # which are packed along the outputs
            zeros = rounding.unpack(_part(layer, self.w_zp_name).T, kind.size_bits)
            zeros = zeros.T[: len(codes), :, None]
        groups = torch.unflatten(codes, 1, (scales.shape[1], -1)).float()
        return groups.sub_(zeros).mul_(scales[..., None]).flatten(1)


def _part(layer: Any, name: str) -> Tensor:
    """Return a parameter with its outputs first, whichever way it is stored."""
    parameter = getattr(layer, name)
    data: Tensor = parameter.data
    return data if parameter.output_dim == 0 else data.T


class W4AFp8Kernel(ReferenceKernel, kernels.MPLinearKernel):  # type: ignore[misc]
    """Packed 4-bit integers with FP8 inputs, within the limits of Hopper's kernel."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        if config.act_type != torch.float8_e4m3fn:
            return False, "it is for FP8 inputs"
        if any(size % 128 for size in config.partition_weight_shape):
            return False, f"a rank's sizes {config.partition_weight_shape} are not multiples of 128"
        if config.out_type != torch.bfloat16:
            return False, "W4AFP8 needs bfloat16"
        return True, None

    def dequantized(self, layer: Any) -> Tensor:
        codes = rounding.unpack(_part(layer, self.w_q_name), 4).float() - 8
        return rounding.int4_through_fp8(codes, _part(layer, self.w_s_name))

    def input_rounding(self, layer: Any) -> Rounding:
        return rounding.fp8_rounding(GroupShape.PER_TOKEN)


class Int8Kernel(ReferenceKernel, kernels.CutlassInt8ScaledMMLinearKernel):  # type: ignore[misc]
    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return (True, None) if config.input_symmetric else (False, "has no inputs with zero points")

    def process_weights_after_loading(self, layer: Any) -> None:
        kernels.CutlassInt8ScaledMMLinearKernel.process_weights_after_loading(self, layer)
        super().process_weights_after_loading(layer)

    def dequantized(self, layer: Any) -> Tensor:
        return rounding.scaled(layer.weight.T, layer.weight_scale)

    def input_rounding(self, layer: Any) -> Rounding:
        return partial(rounding.to_int8, scale=layer.input_scale)


class Fp8A16Kernel(ReferenceKernel, kernels.FP8ScaledMMLinearKernel):  # type: ignore[misc]
    """FP8 with a scale for the tensor, for each row or for each block, and 16-bit inputs."""

    apply_scaled_mm = None  # abstract, and a part of the `apply_weights` that ours replaces

    def dequantized(self, layer: Any) -> Tensor:
        block = self.config.weight_quant_key.scale.group_shape
        if block.row > 1 and block.col > 1:  # vLLM transposes all other weights
            scales = getattr(layer, "weight_scale_inv", None)
            scales = layer.weight_scale if scales is None else scales
            return rounding.scaled(layer.weight, scales, block)
        return rounding.scaled(layer.weight.T, layer.weight_scale.reshape(-1, 1))


class Fp8Kernel(Fp8A16Kernel):
    def input_rounding(self, layer: Any) -> Rounding:
        scale = self.config.activation_quant_key.scale
        return rounding.fp8_rounding(scale.group_shape, layer.input_scale if scale.static else None)


class Nvfp4A16Kernel(ReferenceKernel, kernels.NvFp4LinearKernel):  # type: ignore[misc]
    def dequantized(self, layer: Any) -> Tensor:
        parts = layer.weight, layer.weight_scale, layer.weight_global_scale
        return torch.as_tensor(dequantize_to_dtype(*parts, torch.float32, swizzle=False))


class Nvfp4Kernel(Nvfp4A16Kernel):
    def input_rounding(self, layer: Any) -> Rounding:
        return partial(rounding.to_nvfp4, global_scale=layer.input_global_scale_inv)


class Mxfp4Kernel(ReferenceKernel, kernels.MxFp4LinearKernel):  # type: ignore[misc]
    def dequantized(self, layer: Any) -> Tensor:
        parts = layer.weight, layer.weight_scale
        return torch.as_tensor(dequantize_mxfp4_e8m0(*parts, torch.float32))

    def input_rounding(self, layer: Any) -> Rounding:
        return rounding.to_mxfp4 if self.config.activation_quant_key else rounding.unrounded
