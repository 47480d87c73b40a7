"""The smoke test: ask a served model, judge its replies, and compare them with our own run."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import placeholder_tokens
from quantship.data.tokens import Encoder
from quantship.errors import Problem
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.batches import TokenRow
from quantship.model.device import choose_device
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress, tracked
from quantship.serving.probes import Question, Reply, Route, ask, end_of_turn, make_probes
from quantship.serving.server import Server

LOOP_TOKENS, MAX_LOOP_PERIOD = 40, 8
MIN_GAP_TOKENS = 48
VLLM_MINUS_INFINITY = -9999.0  # what vLLM puts in JSON, which has no infinity
_BROKEN = "The checkpoint serves, but is broken. Check `evaluate`'s figures and the dtype."
_OWN_CHAT_FORMAT = ("gpt_oss",)  # vLLM writes their chats with Harmony, and not with the template
_AS_TOKENS = (
    "vLLM ignores this model's chat template, so the prompts were sent as the template's tokens. "
    "Its chat route was not tested."
)


@dataclass(frozen=True)
class SmokeTest:
    """What to ask the served model, and which faults in its replies count."""

    questions: Sequence[Question]
    max_tokens: int
    stop: bool
    no_loops: bool


@dataclass(frozen=True)
class SmokeResult:
    """What a smoke test measured, and the faults that it found in the replies."""

    metrics: Mapping[str, Any]
    problems: Sequence[Problem]
    gaps: Mapping[str, float] = field(default_factory=dict)  # by probe, for the step's gate
    notes: Sequence[str] = ()


def server_metrics(server: Server) -> dict[str, Any]:
    return {
        "vllm": server.version,
        "cpu_reference_kernels": server.reference_kernels,
        "serve_flags": list(server.serve_flags),
    }


def run_smoke_test(
    checkpoint: Checkpoint,
    test: SmokeTest,
    start_server: Callable[[int], AbstractContextManager[Server]],
    scratch: Path,
    progress: Progress,
) -> SmokeResult:
    """Ask a server the test's prompts, and compare its log-probabilities with our own.

    `start_server` is given the longest prompt and reply that will be asked for, in tokens.
    """
    encoder = Encoder(checkpoint)
    chat, config = bool(encoder.tokenizer.chat_template), checkpoint.info.config
    route: Route = "text"
    if chat:
        route = "tokens" if config.get("model_type") in _OWN_CHAT_FORMAT else "chat"
    context = text_config(config).get("max_position_embeddings") or 2048
    probes = make_probes(encoder, test.questions, test.max_tokens, context)
    with start_server(max(probe.max_length for probe in probes)) as server:
        replies = [ask(server, probe, route) for probe in tracked(probes, "asking vLLM", progress)]
        looped = [r.probe for r in replies if test.no_loops and _is_loop(r)]
        replies += [ask(server, probe.reworded, route) for probe in looped if probe.reworded]
        progress("stopping vLLM")

    metrics = server_metrics(server) | {
        "replies": [_transcript(reply) for reply in replies],
        "looped": [reply.probe.name for reply in replies if _is_loop(reply)],
    }
    if problems := list(non_finite(replies)):
        return SmokeResult(metrics, problems)

    # Only now, so that vLLM had the GPU to itself.
    model = StreamedModel(checkpoint.dense(), Workspace(choose_device("auto"), scratch))
    rows = [_as_row(reply, placeholder_tokens(config)) for reply in replies]
    readings = token_log_probabilities(model, rows, progress)
    gaps = [_token_gaps(*pair) or [0.0] for pair in zip(replies, readings, strict=True)]
    typical = list(map(typical_gap, gaps))
    metrics |= {"logprob_gap": max(typical), "largest_logprob_gap": max(map(max, gaps))}
    if test.no_loops:
        problems += loops(replies)
    if test.stop and chat:  # a model without a template has no turns to end
        problems += missed_stops(replies, end_of_turn(encoder))
    by_probe = {reply.probe.name: gap for reply, gap in zip(replies, typical, strict=True)}
    notes = [_AS_TOKENS] if route == "tokens" else []
    return SmokeResult(metrics, [*problems, *wrong_answers(replies)], by_probe, notes)


def _as_row(reply: Reply, placeholders: Collection[int]) -> TokenRow:
    """The prompt and its reply, up to any placeholder, which transformers cannot read as text."""
    said = takewhile(lambda token: token not in placeholders, reply.ids)
    return replace(reply.probe.row, ids=(*reply.probe.row.ids, *said))


def _transcript(reply: Reply) -> dict[str, Any]:
    probe = reply.probe
    return {
        "probe": probe.name,
        "ask": probe.question.text.partition("\n")[0]
        if probe.name.startswith("long")
        else probe.question.text,
        "prompt_tokens": len(probe.row.ids),
        "reply": reply.text,
        "stopped": reply.stopped,
    }


def non_finite(replies: Sequence[Reply]) -> Iterator[Problem]:
    for reply in replies:
        scores = reply.log_probabilities
        if any(s is None or not math.isfinite(s) or s <= VLLM_MINUS_INFINITY for s in scores):
            remedy = "Activations probably overflow float16. Export with `dtype: bfloat16`."
            yield Problem("log-probabilities are not finite", reply.probe.name, remedy)


def loops(replies: Sequence[Reply]) -> Iterator[Problem]:
    """Yield a problem for each reply that loops. A probe with a rewording is judged by that."""
    for reply in replies:
        if _is_loop(reply) and not reply.probe.reworded:
            yield Problem(f"the reply is a loop: {reply.text[-60:]!r}", reply.probe.name, _BROKEN)


def _is_loop(reply: Reply) -> bool:
    tail: Sequence[object] = (reply.ids or reply.text)[-LOOP_TOKENS:]
    periods = range(1, MAX_LOOP_PERIOD + 1)
    return len(tail) == LOOP_TOKENS and any(tail[p:] == tail[:-p] for p in periods)


def missed_stops(replies: Sequence[Reply], end_of_turn: int | None) -> Iterator[Problem]:
    """Yield a problem if vLLM ran past the end of a turn, or if no reply ended."""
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


def _token_gaps(reply: Reply, reference: Mapping[int, float]) -> list[float]:
    return [abs(reply.log_probabilities[at - 1] - ours) for at, ours in reference.items()]


def typical_gap(gaps: Sequence[float]) -> float:
    """Average the gaps, each capped, since rounding to bfloat16 can move one token by 10 nats."""
    return sum(min(gap, 1.0) for gap in gaps) / max(len(gaps), MIN_GAP_TOKENS)
