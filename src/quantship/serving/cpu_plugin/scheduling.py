"""The model runner's bookkeeping. Names and argument order are those of `vllm._cpu_ops`.

A request has a row in the current batch and a slot in the runner's lasting state. `slots` maps the
one to the other, and `starts` gives each row's span among the batch's tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, slice]]:
    bounds = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, slice(bounds[row], bounds[row + 1])


def gather_block_table_cpu(
    table: Tensor, output: Tensor, slots: Tensor, block_counts: Tensor, padded_rows: int
) -> None:
    output[len(slots) : padded_rows] = 0
    for row, slot in enumerate(slots.tolist()):
        used = int(block_counts[slot])
        output[row, :used] = table[slot, :used]


def compute_slot_mapping_cpu(
    table: Tensor,
    mapping: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    mapping.fill_(padding)
    for _, slot, span in _requests(slots, starts):
        if enabled and slot >= 0:
            blocks = table[slot, positions[span] // block_size].long()
            mapping[span] = blocks * block_size + positions[span] % block_size


def map_encoder_slots(
    starts: Tensor, positions: Tensor, table: Tensor, mapping: Tensor, block_size: int
) -> None:
    """The same for attention in both directions, whose cache lasts for one batch."""
    rows = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(table, mapping, rows, starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    upcoming: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for _, slot, span in _requests(slots, starts):
        remaining = tokens[slot, int(computed[slot]) : int(prompt_lengths[slot])]
        if len(remaining):
            count = span.stop - span.start
            input_ids[span] = tokens[slot, int(computed[slot]) :][:count]
            ahead = remaining[count : count + len(upcoming)]
            upcoming[:, slot] = 0
            upcoming[: len(ahead), slot] = ahead


def get_prompt_logprobs_token_ids_cpu(
    count: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    targets = torch.zeros(count, dtype=torch.int64)
    for _, slot, span in _requests(slots, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: span.stop - span.start]
        targets[span][: len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, slot, span in _requests(slots, starts):
        positions[span] = int(computed[slot]) + torch.arange(span.stop - span.start)
        lengths[row] = computed[slot] + span.stop - span.start


def prepare_mrope_positions_cpu(
    positions: Tensor,
    in_prompts: Tensor,
    offsets: Tensor,
    slots: Tensor,
    starts: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    """M-RoPE: a prompt's positions are stored for each axis, and a reply's count on from them."""
    stored = in_prompts.unflatten(0, (-1, len(positions)))
    for _, slot, span in _requests(slots, starts):
        places = int(computed[slot]) + torch.arange(span.stop - span.start)
        in_prompt = places < prompt_lengths[slot]
        positions[:, span] = torch.where(in_prompt, stored[slot][:, places], places + offsets[slot])


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    new_tokens: int,
) -> Tensor:
    if logit_count != len(slots) or new_tokens != 1:
        raise NotImplementedError("quantship's CPU kernels have no speculative decoding")
    for row, slot, span in _requests(slots, starts):
        if lengths[row] > prompt_lengths[slot]:
            input_ids[span.stop - 1] = last_sampled.flatten()[slot]
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        scheduled = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[slot] += scheduled - int(rejected_counts[row])
        for token in sampled[row, : int(sampled_counts[row])].tolist():
            tokens[slot, int(lengths[slot])] = last_sampled[slot] = token
            lengths[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: bool,
) -> Tensor:
    scores = logits.float().clone()
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and (temperature := float(temperatures[slot])):
            seed = hash((int(seeds[slot]), int(positions[row])))
            noise = torch.empty_like(scores[row]).exponential_(
                generator=torch.Generator().manual_seed(seed)
            )
            scores[row] = scores[row] / (temperature if apply_temperature else 1) - noise.log()
    return scores.argmax(-1)


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    restore_when_all_masked: Tensor,
    stops: Tensor,
    check_all_masked: bool,
) -> None:
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if count := int(allowed_counts[slot]):
            barred = torch.ones_like(scores, dtype=torch.bool)
            barred[allowed[slot, :count].long()] = False
            scores.masked_fill_(barred, -torch.inf)
        count = int(bias_counts[slot])
        scores[biased[slot, :count].long()] += biases[slot, :count]
        if position + 1 < min_lengths[slot]:
            scores[stops[slot, : int(stop_counts[slot])].long()] = -torch.inf


OPERATIONS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    get_prompt_logprobs_token_ids_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
    apply_logit_bias_cpu,
)
