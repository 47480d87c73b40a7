"""Paged attention. A cache is blocks x heads x positions x features."""

import torch
from torch import Tensor


def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    """Do nothing: the compiled kernel plans its threads here, and ours has nothing to plan."""


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    mapping: Tensor,
    isa: str,
    **_: object,
) -> None:
    places = mapping[: len(key)]
    real = places >= 0
    blocks, offsets = places[real] // key_cache.shape[2], places[real] % key_cache.shape[2]
    for cache, states in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, offsets] = states[: len(places)][real]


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
    **options: object,
) -> None:
    for name in ("alibi_slopes", "s_aux", "dynamic_causal"):
        if options.get(name) is not None:
            raise NotImplementedError(f"quantship's CPU kernels do not support {name}")
    starts = query_start_loc.tolist()
    for blocks, length, start, stop in zip(
        block_table, seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        if start == stop:
            continue
        queries = query[start:stop].transpose(0, 1).float()
        keys, values = (_gather(c, blocks, length, len(queries)) for c in (key_cache, value_cache))
        scores = queries @ keys.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        distance = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if sliding_window > 0:
            scores.masked_fill_(distance.abs() >= sliding_window, -torch.inf)
        output[start:stop] = (scores.softmax(-1) @ values).transpose(0, 1)


def _gather(cache: Tensor, blocks: Tensor, length: int, heads: int) -> Tensor:
    """One request's cached states, with shared heads repeated: heads x length x features."""
    used = blocks[: -(-length // cache.shape[2])].long()
    states = cache[used].transpose(0, 1).flatten(1, 2)[:, :length].float()
    return states.repeat_interleave(heads // len(states), dim=0)


OPERATIONS = (
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
)
