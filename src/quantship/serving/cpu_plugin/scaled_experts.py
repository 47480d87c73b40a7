"""Experts in FP8, int8 and FP4, and W4AFP8's, once vLLM's own loaders have fused their scales."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, cutlass_moe
from vllm.model_executor.layers.fused_moe.oracle import base, fp8, int8, mxfp4, nvfp4, w4a8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4_loader,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_loader,
)
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from . import rounding
from .experts import ReferenceExperts
from .rounding import Rounding


def install() -> None:
    """Stand in for the backends that take weights nearly as they are stored, and for no other."""
    fp8.backend_to_kernel_cls = _offering(TRITON=RoundingExperts)
    int8.backend_to_kernel_cls = _offering(TRITON=RoundingExperts)
    nvfp4.backend_to_kernel_cls = _offering(MARLIN=ScaledExperts, EMULATION=RoundingExperts)
    mxfp4.backend_to_kernel_cls = _offering(CPU=ScaledExperts)  # for gpt-oss
    mxfp4_loader.CutlassExpertsMxfp4 = RoundingExperts
    w4a8.backend_to_kernel_cls = _offering(CUTLASS=RoundingExperts)

    nvfp4.prepare_nvfp4_moe_layer_for_marlin = lambda **parts: [
        parts[name + part] for name in ("w13", "w2") for part in ("", "_scale", "_scale_2")
    ]
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *parts: parts
    cutlass_moe.swizzle_mxfp4_scales = lambda scales, *_: scales
    w4a8_loader.convert_to_w4a8_moe_kernel_format = _dequantize_w4a8
    w4a8_loader.make_w4a8_moe_kernel = _make_w4a8_kernel


def _offering(**by_backend: type) -> Callable[[Any], list[type]]:
    return lambda backend: [kind for name, kind in by_backend.items() if name == backend.name]


class ScaledExperts(ReferenceExperts):
    """Experts whose weights are dequantized by the scales that vLLM hands its kernel."""

    def process_weights_after_loading(self, layer: Any) -> None:
        config = self.quant_config
        for name, parts in (("w13_weight", config._w1), ("w2_weight", config._w2)):
            dense = _dequantized(getattr(layer, name).data, parts, config.block_shape)
            setattr(layer, name, torch.nn.Parameter(dense, requires_grad=False))


def _dequantized(codes: Tensor, parts: Any, block: tuple[int, int] | None) -> Tensor:
    if parts.dtype == "nvfp4":
        scales = parts.scale, parts.alpha_or_gscale
        return torch.as_tensor(dequantize_to_dtype(codes, *scales, torch.float32, swizzle=False))
    if parts.dtype == "mxfp4":
        return torch.as_tensor(dequantize_mxfp4_e8m0(codes, parts.scale, torch.float32))
    if block:
        return rounding.scaled(codes, parts.scale, block)
    return rounding.scaled(codes, parts.scale.view(len(codes), -1, 1))


class RoundingExperts(ScaledExperts):
    """The same, with the inputs of both products rounded."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.round_inputs = _rounding(quant_config._a1)
        self.round_inner = _rounding(quant_config._a2)

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        return True


def _rounding(inputs: Any) -> Rounding:
    if inputs.dtype == "nvfp4":
        return partial(rounding.to_nvfp4, global_scale=inputs.alpha_or_gscale)
    if inputs.dtype == "mxfp4":
        return rounding.to_mxfp4
    if inputs.dtype == torch.int8:
        return rounding.to_int8
    if inputs.dtype != torch.float8_e4m3fn:
        raise NotImplementedError(f"quantship's CPU kernels have no {inputs.dtype} inputs")
    is_grouped = inputs.shape.col > 1  # it is then the shape of the weights' blocks
    shape = GroupShape(1, inputs.shape.col) if is_grouped else inputs.shape
    return rounding.fp8_rounding(shape, inputs.scale)


def _dequantize_w4a8(**parts: Any) -> tuple[Tensor | None, ...]:
    """Return dense weights where vLLM would repack them, and scales that nothing will read."""
    scales = [parts[f"{name}_weight_scale"] for name in ("w13", "w2")]
    codes = [rounding.unpack(parts[f"{name}_weight"], 4).float() - 8 for name in ("w13", "w2")]
    of_rows = [scale.amax(-1) for scale in scales]
    return *map(rounding.int4_through_fp8, codes, scales), *scales, *of_rows, None, None


def _make_w4a8_kernel(**given: Any) -> Any:
    names = ("moe_quant_config", "moe_config", "experts_cls", "routing_tables")
    return base.make_moe_kernel(*(given[name] for name in names))
