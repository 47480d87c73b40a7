"""The smoke test: ask a served model, judge its replies, and compare them with our own run."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from statistics import pstdev
from typing import Any

from quantship.checkpoint.reader import Checkpoint
from quantship.data.prompts import Question
from quantship.data.rows import placeholder_tokens
from quantship.data.tokens import Encoder
from quantship.errors import Problem
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.batches import TokenRow
from quantship.progress import Progress, tracked
from quantship.serving.chat import REASONING_MARKERS, request_tools
from quantship.serving.parsers import TOOL_CALL_MARKUP, tool_call_parser
from quantship.serving.probes import Reply, Route, ask, end_of_turn, make_probes
from quantship.serving.reference import own_readings
from quantship.serving.server import Server
from quantship.system.text import listed

REPLY_TOKENS, THINKING_TOKENS = 256, 2048
LOOP_TOKENS, MAX_LOOP_PERIOD = 40, 8
MIN_GAP_TOKENS = 48
VLLM_MINUS_INFINITY = -9999.0  # what vLLM puts in JSON, which has no infinity
_BROKEN = "The checkpoint serves, but is broken. Check `evaluate`'s figures and the dtype."
_OWN_CHAT_FORMAT = ("gpt_oss",)  # vLLM writes their chats with Harmony, and not with the template
_AS_TOKENS = (
    "vLLM ignores this model's chat template, so the prompts were sent as the template's tokens. "
    "Its chat route was not tested."
)
_LET_IT_FINISH = (
    "Raise `max_tokens`, and `max_model_len` if that is the limit. Or turn thinking off with "
    "`chat_template_kwargs` in `target.serve`."
)


@dataclass(frozen=True)
class SmokeTest:
    """What to ask the served model, and which faults in its replies count."""

    questions: Sequence[Question]
    context: int  # the most tokens that a prompt and its reply can have
    template_kwargs: Mapping[str, Any]
    reading_bytes: int  # the memory that our own run of the checkpoint takes
    max_tokens: int | None  # None to go by whether the model thinks
    stop: bool
    no_loops: bool


@dataclass(frozen=True)
class SmokeResult:
    """What a smoke test measured, and the faults that it found in the replies."""

    metrics: Mapping[str, Any]
    problems: Sequence[Problem]
    gaps: Mapping[str, float] = field(default_factory=dict)  # by probe, for the step's gate
    notes: Sequence[str] = ()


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
    encoder = Encoder(checkpoint, template_kwargs=test.template_kwargs)
    tokenizer, config = encoder.tokenizer, checkpoint.info.config
    template = str(tokenizer.chat_template or "")
    route: Route = "text"
    if template:
        route = "tokens" if config.get("model_type") in _OWN_CHAT_FORMAT else "chat"
    thinks = any(opening in template for opening in REASONING_MARKERS)
    max_tokens = test.max_tokens or (THINKING_TOKENS if thinks else REPLY_TOKENS)
    probes = make_probes(encoder, test.questions, max_tokens, test.context)
    with start_server(max(probe.max_length for probe in probes)) as server:
        asked = tracked(probes, "asking vLLM", progress)
        replies = [ask(server, probe, route, tokenizer) for probe in asked]
        looped = [r.probe for r in replies if test.no_loops and _is_loop(r)]
        replies += [ask(server, p.reworded, route, tokenizer) for p in looped if p.reworded]
        progress("finishing with vLLM")

    metrics = server.metrics | {
        "replies": [_transcript(reply) for reply in replies],
        "looped": [reply.probe.name for reply in replies if _is_loop(reply)],
    }
    if problems := list(non_finite(replies)):
        return SmokeResult(metrics, problems)

    rows = [_as_row(reply, placeholder_tokens(config)) for reply in replies]
    readings, jittered = own_readings(
        lambda model: token_log_probabilities(model, rows, progress),
        checkpoint,
        server,
        test.reading_bytes,
        scratch,
    )
    gaps = [_token_gaps(*pair) or [0.0] for pair in zip(replies, readings, strict=True)]
    noise = [[abs(a[at] - b[at]) for at in a] for a, b in zip(readings, jittered, strict=True)]
    typical = list(map(unexplained_gap, gaps, noise))
    metrics |= {"logprob_gap": max(typical), "largest_logprob_gap": max(map(max, gaps))}
    if readings is not jittered:
        metrics["raw_gap"] = max(map(typical_gap, gaps))
        metrics["rounding_gap"] = max(map(typical_gap, noise))
    if test.no_loops:
        problems += loops(replies)
    if test.stop and template:  # a model without a template has no turns to end
        problems += missed_stops(replies, end_of_turn(encoder))
    if route == "chat":
        problems += unparsed_calls(replies, template)
    problems += wrong_answers(replies, parses_calls=route == "chat")
    by_probe = {reply.probe.name: gap for reply, gap in zip(replies, typical, strict=True)}
    notes = [*([_AS_TOKENS] if route == "tokens" else []), *_notes(replies)]
    return SmokeResult(metrics, problems, by_probe, notes)


def _as_row(reply: Reply, placeholders: Collection[int]) -> TokenRow:
    """The prompt and its reply, up to any placeholder, which transformers cannot read as text."""
    said = takewhile(lambda token: token not in placeholders, reply.ids)
    return replace(reply.probe.row, ids=(*reply.probe.row.ids, *said))


def _transcript(reply: Reply) -> dict[str, Any]:
    probe, answer, text = reply.probe, reply.answer, reply.probe.question.text
    return {
        "probe": probe.name,
        "ask": text.partition("\n")[0] if probe.is_built_in else text,
        "expect": probe.question.expect,
        "prompt_tokens": len(probe.row.ids),
        "reply": answer.content,
        "reasoning": answer.reasoning,
        "tool_calls": list(map(str, answer.tool_calls)),
        "stopped": answer.stopped,
        "cut_off": answer.cut_off_thinking,
    }


def _notes(replies: Sequence[Reply]) -> Iterator[str]:
    own = [reply for reply in replies if not reply.probe.is_built_in]
    if cut := [reply.probe.name for reply in own if reply.answer.cut_off_thinking]:
        yield f"The reply to {listed(cut)} was cut off while still thinking. {_LET_IT_FINISH}"
    if rewritten := [reply.probe.name for reply in own if reply.rewritten]:
        yield (
            f"vLLM turned {listed(rewritten)} into other tokens than transformers does, so it may "
            "not show tools and earlier turns as training did. Its own tokens were compared."
        )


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
            said = reply.answer.text or reply.answer.reasoning
            yield Problem("the reply is a loop", reply.probe.name, _BROKEN, quote=said[-60:])


def _is_loop(reply: Reply) -> bool:
    tail: Sequence[object] = (reply.ids or reply.answer.text)[-LOOP_TOKENS:]
    periods = range(1, MAX_LOOP_PERIOD + 1)
    return len(tail) == LOOP_TOKENS and any(tail[p:] == tail[:-p] for p in periods)


def missed_stops(replies: Sequence[Reply], end_of_turn: int | None) -> Iterator[Problem]:
    """Yield a problem if vLLM ran past the end of a turn, or if no reply ended."""
    if any(end_of_turn in reply.ids[:-1] for reply in replies):
        cause = f"the model ended its turn with token {end_of_turn}, and vLLM went on generating"
        remedy = f"Add {end_of_turn} to `eos_token_id` in the base's generation_config.json."
        yield Problem(cause, "", remedy)
    elif any(reply.answer.stopped for reply in replies):
        return
    elif any(reply.answer.cut_off_thinking for reply in replies):
        most = max(reply.probe.max_tokens for reply in replies)
        cause = f"no reply came to a stop in {most} tokens: it was cut off while still thinking"
        yield Problem(cause, "", _LET_IT_FINISH)
    else:
        remedy = "Train with the end token in the labels. For long answers, raise `max_tokens`."
        yield Problem("no reply came to a stop before the token limit", "", remedy)


def unparsed_calls(replies: Sequence[Reply], template: str) -> Iterator[Problem]:
    """Yield a problem for each reply whose tool call would reach a client as plain text."""
    for reply in replies:
        answer, is_offered = reply.answer, bool(_tool_names(reply.probe.question))
        if is_offered and answer.stopped and TOOL_CALL_MARKUP.search(answer.content):
            remedy = (
                "Check that `tool_call_parser` fits the model, and that the call is well formed."
            )
            if fitting := tool_call_parser(template):
                remedy += f" Its template writes calls for `{fitting}`."
            cause = "the reply holds a tool call that vLLM could not parse"
            yield Problem(cause, reply.probe.name, remedy, quote=_exchange(reply))


def wrong_answers(replies: Sequence[Reply], parses_calls: bool = True) -> Iterator[Problem]:
    """Yield a problem for each reply whose answer, as against its reasoning, lacks `expect`."""
    for reply in replies:
        question, answer = reply.probe.question, reply.answer
        if not question.expect:
            continue
        if parses_calls and question.expect in _tool_names(question):
            cause = "the reply does not call the expected tool"
            is_right = any(call.name == question.expect for call in answer.tool_calls)
        else:
            cause = "the answer lacks the expected words"
            is_right = question.expect.casefold() in answer.text.casefold()
        remedy = "Check that the fine-tune gives this answer, and calibrate on chats like it."
        if answer.cut_off_thinking:
            cause = (
                f"the reply was cut off while still thinking, at {reply.probe.max_tokens} tokens"
            )
            remedy = _LET_IT_FINISH
        elif answer.still_thinking:
            cause = "the reply ended within its reasoning, with no answer"
            remedy = "If this model does not think, remove `reasoning_parser` from `target.serve`."
        elif not answer.stopped:
            remedy = f"It was cut off at {reply.probe.max_tokens} tokens: raise `max_tokens`."
        if not is_right:
            yield Problem(cause, reply.probe.name, remedy, quote=_exchange(reply))


def _tool_names(question: Question) -> list[str]:
    tools = question.chat.tools if question.chat else None
    return [tool["function"].get("name") for tool in request_tools(tools or [])]


def _exchange(reply: Reply) -> str:
    question, answer = reply.probe.question, reply.answer
    lines = {"asked": question.text, "expected": question.expect, "answer": answer.text}
    lines["reasoning"] = "" if answer.text else answer.reasoning[-200:]
    return "\n".join(f"{label}: {text[:200]}" for label, text in lines.items() if text)


def _token_gaps(reply: Reply, reference: Mapping[int, float]) -> list[float]:
    return [abs(reply.log_probabilities[at - 1] - ours) for at, ours in reference.items()]


def typical_gap(gaps: Sequence[float]) -> float:
    """Average the gaps, each capped, since rounding to bfloat16 can move one token by 10 nats."""
    return sum(min(gap, 1.0) for gap in gaps) / max(len(gaps), MIN_GAP_TOKENS)


def unexplained_gap(gaps: Sequence[float], noise: Sequence[float]) -> float:
    """Take from the typical gap that between our own two readings, and twice its standard error.

    Without the latter, one of many short prompts would fail by chance.
    """
    spread = pstdev([min(gap, 1.0) for gap in noise] or [0.0])
    error = spread * math.sqrt(2 * len(noise)) / max(len(noise), MIN_GAP_TOKENS)
    return max(0.0, typical_gap(gaps) - typical_gap(noise) - 2 * error)
