"""The whole smoke test: serve, ask, stop the server, and compare with our own reading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.data.tokens import Encoder
from quantship.errors import Problem
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.families import block_count, family_of, linear_shape
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace, choose_device
from quantship.progress import Progress, tracked
from quantship.serving import verdicts
from quantship.serving.probes import Question, Reply, ask, end_of_turn, make_probes
from quantship.serving.server import Launch, serve
from quantship.system.machine import gpu_count


@dataclass(frozen=True)
class Examination:
    command: Sequence[str]
    arguments: Sequence[str]
    ranks: int
    track_weights: bool
    asks: Sequence[Question]
    max_tokens: int
    stop: bool
    no_loops: bool
    max_logprob_gap: float


@dataclass(frozen=True)
class Findings:
    metrics: Mapping[str, Any]
    problems: Sequence[Problem]


def examine(
    checkpoint: Checkpoint, examination: Examination, scratch: Path, progress: Progress
) -> Findings:
    encoder = Encoder(checkpoint)
    chat = bool(encoder.tokenizer.chat_template)
    context = text_config(checkpoint.info.config).get("max_position_embeddings") or 2048
    probes = make_probes(encoder, examination.asks, examination.max_tokens, context)
    length = max(probe.most_tokens for probe in probes)
    launch = Launch(
        command=examination.command,
        checkpoint=checkpoint.path,
        ranks=examination.ranks,
        max_length=length,
        cpu_cache_bytes=None if gpu_count() else _cache_bytes(checkpoint.info, length),
        track_weights=examination.track_weights,
        extra_arguments=examination.arguments,
    )
    with serve(launch, scratch, progress) as server:
        replies = [ask(server, probe, chat) for probe in tracked(probes, "asking vLLM", progress)]
        looped = [r.probe for r in replies if examination.no_loops and verdicts.is_loop(r)]
        replies += [ask(server, probe.reworded, chat) for probe in looped if probe.reworded]
        progress("stopping vLLM")

    metrics: dict[str, Any] = {
        "vllm": server.version,
        "cpu_reference_kernels": server.reference_kernels,
        "replies": [_transcript(reply) for reply in replies],
        "looped": [reply.probe.name for reply in replies if verdicts.is_loop(reply)],
    }
    if problems := list(verdicts.non_finite(replies)):
        return Findings(metrics, problems)

    # Only now, so that vLLM had the GPU to itself.
    model = StreamedModel(checkpoint.dense(), Workspace(choose_device("auto"), scratch))
    rows = [replace(r.probe.row, ids=r.probe.row.ids + r.ids) for r in replies]
    readings = token_log_probabilities(model, rows, progress)
    gaps = [verdicts.gaps(*pair) or [0.0] for pair in zip(replies, readings, strict=True)]
    typical = list(map(verdicts.typical_gap, gaps))
    metrics |= {"logprob_gap": max(typical), "largest_logprob_gap": max(map(max, gaps))}
    for reply, gap in zip(replies, typical, strict=True):
        problems += verdicts.disagreement(reply, gap, examination.max_logprob_gap)
    if examination.no_loops:
        problems += verdicts.loops(replies)
    if examination.stop and chat:  # a model without a template has no turns to end
        problems += verdicts.missed_stops(replies, end_of_turn(encoder))
    return Findings(metrics, [*problems, *verdicts.wrong_answers(replies)])


def _cache_bytes(model: ModelInfo, length: int) -> int:
    """Room for keys and values in float32, twice over, which covers vLLM's rounding to blocks."""
    family = family_of(model)
    width = linear_shape(model, f"{family.blocks}.0.{family.sublayers[0].output_path}")[1]
    return 2 * 2 * 4 * block_count(model) * width * (length + 256)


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
