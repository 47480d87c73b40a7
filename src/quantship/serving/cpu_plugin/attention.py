"""Paged attention. A cache is blocks x heads x positions x features."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_FP8_CACHES = {"fp8_e5m2": torch.float8_e5m2}  # any other is e4m3


def install() -> None:
    _show_images()
    _allow_fp8_cache()


def _allow_fp8_cache() -> None:
    """Take an FP8 cache on any CPU, and have vLLM round queries as for Hopper and Blackwell."""
    from vllm.v1.attention.backends import cpu_attn

    backend, kernel = cpu_attn.CPUAttentionBackend, cpu_attn.CPUAttentionBackendImpl
    takes = backend.supports_kv_cache_dtype
    backend.supports_kv_cache_dtype = staticmethod(
        lambda name: name in backend.supported_kv_cache_dtypes or takes(name)
    )
    cpu_attn._get_attn_isa = lambda *_: "vec"  # the choice of a compiled kernel
    kernel.supports_quant_query_input = property(lambda self: self.kv_cache_dtype != "fp8_e5m2")
    forward = kernel.forward

    def forward_scaled(self: Any, layer: Any, query: Tensor, *rest: Any, **named: Any) -> Any:
        if query.dtype == torch.float8_e4m3fn:
            scales = layer._q_scale.view(-1, 1)  # one, or one for each KV head
            query = query.float() * scales.repeat_interleave(query.shape[1] // len(scales), 0)
        return forward(self, layer, query, *rest, **named)

    kernel.forward = forward_scaled


def _show_images() -> None:
    """Tell the kernel where the images are, since some models let an image see all of itself."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder

    build = CPUAttentionMetadataBuilder.build

    def build_with_images(
        self: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = build(self, common_prefix_len, common_attn_metadata, fast_build)
        # Named as on a GPU, since Gemma 4 clears it for some layers.
        batch.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        batch.scheduler_metadata = batch  # the one argument that reaches the kernel unread
        return batch

    CPUAttentionMetadataBuilder.build = build_with_images
    configure = CpuPlatform.check_and_update_config

    def configure_for_whole_images(_: type, config: Any) -> None:
        configure(config)
        if config.model_config and config.model_config.is_mm_prefix_lm:
            config.scheduler_config.disable_chunked_mm_input = True

    CpuPlatform.check_and_update_config = classmethod(configure_for_whole_images)


def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    """Do nothing: the compiled kernel plans its threads here, and ours has nothing to plan."""


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    mapping: Tensor,
    isa: str,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    places = mapping[: len(key)]
    real = places >= 0
    blocks, offsets = places[real] // key_cache.shape[2], places[real] % key_cache.shape[2]
    for cache, given, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        states = given[: len(places)][real]
        cache[blocks, :, offsets] = _encoded(states, cache, scale, kv_cache_dtype)


def _encoded(states: Tensor, cache: Tensor, scale: float, name: str) -> Tensor:
    """States as the cache holds them. vLLM allocates an FP8 one as bytes."""
    if cache.dtype != torch.uint8:
        return states
    kind = _FP8_CACHES.get(name, torch.float8_e4m3fn)
    largest = torch.finfo(kind).max
    return (states.float() / scale).clamp(-largest, largest).to(kind).view(torch.uint8)


def _decoded(cached: Tensor, scale: float, name: str) -> Tensor:
    if cached.dtype != torch.uint8:
        return cached.float()
    return cached.view(_FP8_CACHES.get(name, torch.float8_e4m3fn)).float() * scale


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None,
    scheduler_metadata: Any,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
    **_: object,
) -> None:
    if dynamic_causal is not None:
        raise NotImplementedError("quantship's CPU kernels do not support diffusion models")
    images = scheduler_metadata.mm_prefix_range or {}
    for row, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        if start == stop:
            continue
        queries, length = query[start:stop].transpose(0, 1).float(), int(seq_lens[row])
        keys, values = (
            _decoded(_gather(cache, block_table[row], length, len(queries)), by, kv_cache_dtype)
            for cache, by in ((key_cache, k_scale), (value_cache, v_scale))
        )
        scores = queries @ keys.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        asking, asked = torch.arange(length - (stop - start), length)[:, None], torch.arange(length)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * (asking - asked).abs()
        seen = _visible(asking, asked, causal, sliding_window, images.get(row, []))
        weights = _softmax(scores.masked_fill_(~seen, -torch.inf), sinks=s_aux)
        output[start:stop] = (weights @ values).transpose(0, 1)


def _visible(
    asking: Tensor, asked: Tensor, causal: bool, window: int, images: list[tuple[int, int]]
) -> Tensor:
    """Which positions each query sees. An image is given by its first and last position."""
    distance, reach = asking - asked, window if window > 0 else len(asked)
    seen = distance >= 0 if causal else distance > -reach
    for first, last in images:
        seen |= (first <= asking) & (asking <= last) & (first <= asked) & (asked <= last)
    return seen & (distance < reach)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A head's sink is one more score, whose share of the attention goes nowhere."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def mla_decode_kvcache_cpu(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, lengths: Tensor
) -> None:
    """Latent attention: all heads share one cached vector, whose first features are the value."""
    for row, length in enumerate(lengths.tolist()):
        latents = _gather(cache[:, None], table[row], length, heads=1)[0].float()
        weights = (query[row].float() @ latents.T * scale).softmax(-1)
        output[row] = weights @ latents[:, : output.shape[-1]]


def _gather(cache: Tensor, blocks: Tensor, length: int, heads: int) -> Tensor:
    """One request's cached states, with shared heads repeated: heads x length x features."""
    used = blocks[: -(-length // cache.shape[2])].long()
    states = cache[used].transpose(0, 1).flatten(1, 2)[:, :length]
    return states.repeat_interleave(heads // len(states), dim=0)


OPERATIONS = (
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    mla_decode_kvcache_cpu,
)
