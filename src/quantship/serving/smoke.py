"""The whole smoke test: serve, ask, stop the server, and compare with our own reading."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.reader import Checkpoint
from quantship.data.tokens import Encoder
from quantship.errors import Problem
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace, choose_device
from quantship.progress import Progress, tracked
from quantship.serving import verdicts
from quantship.serving.probes import Question, Reply, ask, end_of_turn, make_probes
from quantship.serving.server import Server


@dataclass(frozen=True)
class SmokeTest:
    """What to ask the served model, and which faults in its replies count."""

    questions: Sequence[Question]
    max_tokens: int
    stop: bool
    no_loops: bool


@dataclass(frozen=True)
class SmokeResult:
    metrics: Mapping[str, Any]
    problems: Sequence[Problem]
    logprob_gaps: Mapping[str, float] = field(default_factory=dict)  # by probe, for the step's gate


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
    chat = bool(encoder.tokenizer.chat_template)
    context = text_config(checkpoint.info.config).get("max_position_embeddings") or 2048
    probes = make_probes(encoder, test.questions, test.max_tokens, context)
    with start_server(max(probe.most_tokens for probe in probes)) as server:
        replies = [ask(server, probe, chat) for probe in tracked(probes, "asking vLLM", progress)]
        looped = [r.probe for r in replies if test.no_loops and verdicts.is_loop(r)]
        replies += [ask(server, probe.reworded, chat) for probe in looped if probe.reworded]
        progress("stopping vLLM")

    metrics: dict[str, Any] = {
        "vllm": server.version,
        "cpu_reference_kernels": server.reference_kernels,
        "replies": [_transcript(reply) for reply in replies],
        "looped": [reply.probe.name for reply in replies if verdicts.is_loop(reply)],
    }
    if problems := list(verdicts.non_finite(replies)):
        return SmokeResult(metrics, problems)

    # Only now, so that vLLM had the GPU to itself.
    model = StreamedModel(checkpoint.dense(), Workspace(choose_device("auto"), scratch))
    rows = [replace(r.probe.row, ids=r.probe.row.ids + r.ids) for r in replies]
    readings = token_log_probabilities(model, rows, progress)
    gaps = [verdicts.gaps(*pair) or [0.0] for pair in zip(replies, readings, strict=True)]
    typical = list(map(verdicts.typical_gap, gaps))
    metrics |= {"logprob_gap": max(typical), "largest_logprob_gap": max(map(max, gaps))}
    if test.no_loops:
        problems += verdicts.loops(replies)
    if test.stop and chat:  # a model without a template has no turns to end
        problems += verdicts.missed_stops(replies, end_of_turn(encoder))
    by_probe = {reply.probe.name: gap for reply, gap in zip(replies, typical, strict=True)}
    return SmokeResult(metrics, [*problems, *verdicts.wrong_answers(replies)], by_probe)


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
