"""Routed experts, dequantized once, after vLLM's own loaders have cut them for this rank."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, moe_wna16
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)

from .rounding import Rounding, unpack, unrounded

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def install() -> None:
    """Stand in for Marlin and its Triton fallback, so that vLLM chooses loaders as on a GPU."""
    backends = int_wna16.WNA16MoEBackend
    int_wna16._get_priority_backends = lambda: [backends.MARLIN, backends.TRITON]
    int_wna16.MarlinExperts = int_wna16.TritonWNA16Experts = ReferenceExperts
    auto_awq.AutoAWQConfig.get_min_capability = classmethod(lambda _: -1)  # a CPU's
    cpu_moe.CPUUnquantizedExperts = ReferenceExperts
    for loader in (auto_awq, auto_gptq, moe_wna16, compressed_tensors_moe_wna16):
        loader.convert_to_wna16_moe_kernel_format = _dequantize_experts
    # On a GPU, Humming takes the widths that this refuses. Our kernel never reads the width.
    compressed_tensors_moe_wna16.make_wna16_moe_quant_config = lambda **given: (
        int_wna16.make_wna16_moe_quant_config(**given | {"num_bits": 8})
    )

    check = FusedMoEConfig.__post_init__

    def check_but_allow_no_gate(config: Any) -> None:
        try:
            check(config)
        except NotImplementedError as error:  # its last check, and one about the compiled kernel
            if "is_act_and_mul" not in str(error):
                raise

    FusedMoEConfig.__post_init__ = check_but_allow_no_gate


class ReferenceExperts(cpu_moe.CPUUnquantizedExperts):  # type: ignore[misc]
    """Runs the experts that this rank holds, one at a time, in float32."""

    output_alignment = 1

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.round_inputs: Rounding = unrounded
        self.round_inner: Rounding = unrounded

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value.removesuffix("_no_mul") in (*_ACTIVATIONS, "swigluoai")

    @staticmethod
    def _supports_quant_scheme(weight_key: object, activation_key: object) -> bool:
        return activation_key is None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Do nothing: the compiled kernel reorders its weights here."""

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        # With expert parallelism, the map gives -1 for another rank's experts.
        chosen = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        total = torch.zeros_like(output, dtype=torch.float32)
        inputs = self.round_inputs(hidden_states.float())
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            inner = _project(inputs[tokens], w1, self.w1_bias, expert)
            inner = self.round_inner(self._activate(activation, inner))
            result = _project(inner, w2, self.w2_bias, expert)
            if not apply_router_weight_on_input:  # or else vLLM has scaled the input already
                result *= topk_weights[tokens, choices, None]
            total.index_add_(0, tokens, result)
        output.copy_(total)

    def _activate(self, activation: Any, inner: Tensor) -> Tensor:
        if activation.value == "swigluoai":  # gpt-oss, with the constants of vLLM's kernel
            gate, up = inner[:, ::2].clamp(max=7), inner[:, 1::2].clamp(-7, 7)
            return gate * (1.702 * gate).sigmoid() * (up + 1)
        function: Any = _ACTIVATIONS[activation.value.removesuffix("_no_mul")]
        if not activation.is_gated:
            return torch.as_tensor(function(inner))
        gate, up = inner.chunk(2, dim=-1)
        if limit := self.activation_config.clamp_limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return up.mul(function(gate))


def _project(inputs: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    product = functional.linear(inputs, weights[expert].float())
    return product if biases is None else product + biases[expert]


def _dequantize_experts(*, layer: Any, quant_config: Any, **parts: Any) -> None:
    """Give the layer dense weights, where vLLM would repack them for a kernel."""
    bits = getattr(quant_config, "weight_bits", None) or quant_config.num_bits
    for name in ("w13", "w2"):
        codes, scales, zeros = (parts[name + part] for part in ("", "_scale", "_qzeros"))
        if isinstance(quant_config, auto_awq.AutoAWQConfig):
            codes, scales, zeros = _from_awq(codes), scales.mT, _from_awq(zeros)
        elif zeros is None or isinstance(quant_config, auto_gptq.AutoGPTQConfig):
            codes, zeros = unpack(codes, bits), None  # Marlin never reads GPTQ's zero points
        else:
            codes, zeros = unpack(codes, bits), unpack(zeros.mT, bits).mT
        groups = codes.unflatten(-1, (scales.shape[-1], -1)).float()
        groups -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
        setattr(layer, f"{name}_weight", groups.mul_(scales[..., None]).flatten(-2))


def _from_awq(packed: Tensor) -> Tensor:
    """Unpack AWQ's interleaved outputs, and put them before the inputs or groups."""
    words: Tensor = unpack(packed, 4).unflatten(-1, (-1, 8))
    return words[..., _AWQ_ORDER].flatten(-2).mT
