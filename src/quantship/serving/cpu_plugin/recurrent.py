"""Layers that keep a state in place of a KV cache: short convolutions, gated delta nets, Mamba 2.

Each runs token by token, as its paper defines it. Names and arguments are those of `vllm._cpu_ops`.
"""

# ruff: noqa: N803

from itertools import pairwise
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.nn import functional


def install() -> None:
    _allow_float16()
    _cache_no_prefixes()


def _cache_no_prefixes() -> None:
    """Turn that default off for these models: vLLM's CPU code keeps only a prompt's last state."""
    from vllm.config import ModelConfig

    supported = ModelConfig.is_prefix_caching_supported.fget
    ModelConfig.is_prefix_caching_supported = property(
        lambda model: supported(model) and not (model.is_hybrid or model.is_attention_free)
    )


def _allow_float16() -> None:
    """Let gated delta nets run in float16 too, which vLLM refuses for its compiled kernels."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as gdn

    def core(mixed_qkv: Any, b: Any, a: Any, core_attn_out: Any, layer_name: Any) -> None:
        context = get_forward_context()
        layer = context.no_compile_layers[gdn._resolve_layer_name(layer_name)]
        if context.attn_metadata:
            batch = context.attn_metadata[layer.prefix]
            gdn._cpu_gdn_attention_nonspec(layer, batch, mixed_qkv, b, a, core_attn_out)

    # torch takes the operation's schema from these.
    core.__annotations__ = get_type_hints(gdn.cpu_gdn_attention_core) | {"return": None}
    gdn.cpu_gdn_attention_core = core


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *_: object,
) -> Tensor:
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    own = states[slots.flatten()]
    result: Tensor = causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
    states[slots.flatten()] = own
    return result[..., 0].to(x.dtype)


def fused_gdn_gating_cpu(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each token's log decay and the strength of its write."""
    log_decay = -A_log.float().exp() * functional.softplus(a.float() + dt_bias)
    return log_decay[None], b.float().sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Inputs are 1 x tokens x heads x features, and a state is heads x keys x values."""
    repeats = value.shape[2] // key.shape[2]
    queries, keys = (_unit(x[0].float()).repeat_interleave(repeats, dim=1) for x in (query, key))
    decay, output = g[0].exp(), torch.empty_like(value)
    spans = pairwise(cu_seqlens.tolist())
    for slot, (start, stop) in zip(initial_state_indices.tolist(), spans, strict=True):
        state = initial_state[slot].float()
        for at in range(start, stop):
            state = state * decay[at, :, None, None]
            error = value[0, at, :, None] - keys[at, :, None] @ state
            state += keys[at, :, :, None] * error * beta[0, at, :, None, None]
            output[0, at] = (queries[at, :, None] @ state)[:, 0] * key.shape[-1] ** -0.5
        initial_state[slot] = state
    return output, initial_state


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def fused_sigmoid_gating_delta_rule_update_cpu(
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    **batch: Any,
) -> Tensor:
    g, beta = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    output, _ = chunk_gated_delta_rule_cpu(
        query=q, key=k, value=v, g=g, beta=beta, initial_state=initial_state_source, **batch
    )
    return output.transpose(0, 1)


def mamba_chunk_scan_fwd_cpu(
    output: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    starts: Tensor,
) -> None:
    skip = None if D is None else D.view(len(A), -1)
    for state, (start, stop) in zip(states, pairwise(starts.tolist()), strict=True):
        for at in range(start, stop):
            scanned = _mamba_step(state, x[at], dt[at, :, None], A[:, None, None], B[at], C[at])
            output[at] = _mamba_output(scanned, x[at], skip, None if z is None else z[at])


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    padding: int,
    output: Tensor,
    *_: object,
) -> None:
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    steps = functional.softplus(steps) if dt_softplus else steps
    targets = sources if targets is None else targets
    for at, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        if source != padding:
            state = states[source].to(torch.float32, copy=True)
            scanned = _mamba_step(state, x[at], steps[at], A, B[at], C[at])
            output[at] = _mamba_output(scanned, x[at], D, None if z is None else z[at])
            states[target] = state


def _mamba_step(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Move a state of heads x features x size on by one token, in place, and read it."""
    write, read = (t.float().repeat_interleave(len(x) // len(t), dim=0)[:, None] for t in (B, C))
    state.mul_((dt[..., None] * A).exp()).add_((dt * x)[..., None] * write)
    return (state * read).sum(-1)


def _mamba_output(scanned: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    result = scanned if skip is None else scanned + skip * x.float()
    return result if gate is None else result * functional.silu(gate.float())


OPERATIONS = (
    causal_conv1d_update_cpu_vec,
    fused_gdn_gating_cpu,
    chunk_gated_delta_rule_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
)
