"""Quantized linears, dequantized once, after vLLM's own loaders have cut and repacked them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)


class ReferenceKernel(MPLinearKernel):  # type: ignore[misc]
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        inputs, group = config.partition_weight_shape[0], config.group_size
        if group != -1 and inputs % group:
            return False, f"a rank's {inputs} inputs are not a multiple of the group size {group}"
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        def part(name: str) -> Tensor:
            """Return a parameter with inputs or groups first, whichever way it is stored."""
            parameter = getattr(layer, name)
            data: Tensor = parameter.data
            return (data.T if parameter.output_dim == 0 else data).contiguous()

        kind = self.config.weight_type
        scales = part(self.w_s_name).float()[:, None]
        codes = unpack_quantized_values_into_int32(part(self.w_q_name), kind, 0)
        zeros = kind.bias
        if self.config.zero_points:
            zeros = unpack_quantized_values_into_int32(part(self.w_zp_name), kind, 1)[:, None]
        weight = (codes.unflatten(0, (len(scales), -1)) - zeros) * scales
        # Without AVX-512, 16-bit products are many times slower than float32's.
        layer.reference_weight = weight.flatten(0, 1).T.contiguous()

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = torch.nn.functional.linear(x.float(), layer.reference_weight)
        return (product if bias is None else product + bias).to(x.dtype)
