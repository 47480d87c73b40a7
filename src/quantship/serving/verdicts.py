"""Whether a served model's replies show it to be sound."""

import math
from collections.abc import Iterator, Mapping, Sequence

from quantship.errors import Problem
from quantship.serving.probes import Reply

LOOP_TOKENS, LONGEST_LOOP = 40, 8
FEWEST_TOKENS = 48
VLLM_MINUS_INFINITY = -9999.0  # what vLLM puts in JSON, which has no infinity
_BROKEN = "The checkpoint serves, but is broken. Check `evaluate`'s figures and the dtype."


def non_finite(replies: Sequence[Reply]) -> Iterator[Problem]:
    for reply in replies:
        scores = reply.log_probabilities
        if any(s is None or not math.isfinite(s) or s <= VLLM_MINUS_INFINITY for s in scores):
            remedy = "Activations probably overflow float16. Export with `dtype: bfloat16`."
            yield Problem("log-probabilities are not finite", reply.probe.name, remedy)


def is_loop(reply: Reply) -> bool:
    tail: Sequence[object] = (reply.ids or reply.text)[-LOOP_TOKENS:]
    periods = range(1, LONGEST_LOOP + 1)
    return len(tail) == LOOP_TOKENS and any(tail[p:] == tail[:-p] for p in periods)


def loops(replies: Sequence[Reply]) -> Iterator[Problem]:
    """A probe that has a rewording is judged by the reply to that."""
    for reply in replies:
        if is_loop(reply) and not reply.probe.reworded:
            yield Problem(f"the reply is a loop: {reply.text[-60:]!r}", reply.probe.name, _BROKEN)


def missed_stops(replies: Sequence[Reply], end_of_turn: int | None) -> Iterator[Problem]:
    if any(end_of_turn in reply.ids[:-1] for reply in replies):
        cause = f"the model ended its turn with token {end_of_turn}, and vLLM went on generating"
        remedy = f"Add {end_of_turn} to `eos_token_id` in the base's generation_config.json."
        yield Problem(cause, "", remedy)
    elif not any(reply.stopped for reply in replies):
        remedy = "Train with the end token in the labels. For long answers, raise `max_tokens`."
        yield Problem("no reply came to a stop before the token limit", "", remedy)


def wrong_answers(replies: Sequence[Reply]) -> Iterator[Problem]:
    for reply in replies:
        probe, expect = reply.probe, reply.probe.question.expect
        if expect and expect.casefold() not in reply.text.casefold():
            cause = f"the reply to {probe.question.text!r} lacks {expect!r}: {reply.text[:200]!r}"
            remedy = "Check that the fine-tune gives this answer, and calibrate on chats like it."
            yield Problem(cause, probe.name, remedy)


def gaps(reply: Reply, own_reading: Mapping[int, float]) -> list[float]:
    return [abs(reply.log_probabilities[at - 1] - ours) for at, ours in own_reading.items()]


def typical_gap(gaps: Sequence[float]) -> float:
    """The mean, tamed: rounding to bfloat16 alone can move a single token by 10 nats."""
    return sum(min(gap, 1.0) for gap in gaps) / max(len(gaps), FEWEST_TOKENS)
