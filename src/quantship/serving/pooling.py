"""The smoke test of a classifier or an embedding model, on vLLM's pooling routes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.data.prompts import Question
from quantship.data.rows import Row
from quantship.data.tokens import Encoder
from quantship.errors import FailedError, Problem
from quantship.evaluation.kinds import labels_of, output_of
from quantship.evaluation.scores import padding_note, row_results
from quantship.model.batches import TokenRow
from quantship.progress import Progress, tracked
from quantship.serving.chat import request_messages
from quantship.serving.probes import NOTES, OTHER_TOKENS
from quantship.serving.reference import own_readings
from quantship.serving.server import Server
from quantship.serving.smoke import SmokeResult, SmokeTest
from quantship.system.files import read_json

_PARAGRAPHS = {f"text {n}": text for n, text in enumerate(NOTES.split("\n\n"), 1)}
_TEXTS = {"short": "Hello", **_PARAGRAPHS, "long": NOTES}
_CHAT = (("user", "What is a lighthouse for?"), ("assistant", "It marks a coast or a reef."))


@dataclass(frozen=True)
class Probe:
    """One row, as it is sent to vLLM and as we tokenize it."""

    name: str
    question: Question
    request: Mapping[str, Any]
    row: TokenRow


def run_pooling_test(
    checkpoint: Checkpoint,
    test: SmokeTest,
    start_server: Callable[[int], AbstractContextManager[Server]],
    scratch: Path,
    progress: Progress,
) -> SmokeResult:
    """Ask a server for some rows' scores or embeddings, and compare them with our own."""
    info, probes = checkpoint.info, _make_probes(checkpoint, test)
    embeds = output_of(info) == "embedding"
    with start_server(max(len(probe.row.ids) for probe in probes) + 1) as server:
        served = [_ask(server, p, embeds) for p in tracked(probes, "asking vLLM", progress)]
        progress("finishing with vLLM")
    answers = list(zip(probes, served, strict=True))
    metrics = server.metrics | {"replies": [_transcript(info, *pair) for pair in answers]}
    remedy = "Activations probably overflow float16. Export with `dtype: bfloat16`."
    if broken := [probe for probe, result in answers if not result.isfinite().all()]:
        cause = "its result is not finite"
        return SmokeResult(metrics, [Problem(cause, probe.name, remedy) for probe in broken])

    rows, theirs = [probe.row for probe in probes], torch.stack(served)
    ours, jittered = own_readings(
        lambda model: row_results(model, rows, "running the checkpoint", progress),
        checkpoint,
        server,
        test.reading_bytes,
        scratch,
    )
    if ours.shape != theirs.shape:
        cause = f"vLLM gives {theirs.shape[1]} numbers for a row, and we compute {ours.shape[1]}"
        return SmokeResult(metrics, [Problem(cause, "", "Check the labels, or the pooling files.")])
    # Against the typical size, since one row's score may be near zero.
    size = ours.square().sum(1).mean().sqrt().clamp(min=1e-12)
    # A row may give one number, too few to measure its noise by, so each gets twice the worst.
    rounding_gap = float((ours - jittered).norm(dim=1).max() / size)
    raw = ((theirs - ours).norm(dim=1) / size).tolist()
    gaps = [max(0.0, gap - 2 * rounding_gap) for gap in raw]
    if ours is not jittered:
        metrics |= {"raw_gap": max(raw), "rounding_gap": rounding_gap}
    by_probe = {probe.name: gap for probe, gap in zip(probes, gaps, strict=True)}
    problems = list(_wrong_labels(info, answers))
    notes = list(padding_note(info, rows))
    return SmokeResult(metrics | {"output_gap": max(gaps)}, problems, by_probe, notes)


def _make_probes(checkpoint: Checkpoint, test: SmokeTest) -> list[Probe]:
    """The user's rows, and built-in ones that fit the context."""
    encoder = Encoder(checkpoint, template_kwargs=test.template_kwargs)
    context = _context(checkpoint.info, test.context)

    def plain(name: str, question: Question) -> Probe:
        row = encoder.encode_request(Row(name, text=question.text), context)
        return Probe(name, question, {"input": question.text}, row)

    def own(name: str, question: Question) -> Probe:
        if not (row := question.chat):
            return plain(name, question)
        request = {"messages": request_messages(row), "add_generation_prompt": False}
        if kwargs := {**test.template_kwargs, **row.template_kwargs}:
            request["chat_template_kwargs"] = kwargs
        return Probe(name, question, request, encoder.encode_request(row, context, prompt=False))

    def fitted(name: str, text: str) -> Probe:
        while len((made := plain(name, Question(text))).row.ids) >= context and len(text) > 1:
            text = text[: len(text) * 3 // 4]
        return made

    probes = [own(f"prompt {n}", question) for n, question in enumerate(test.questions, 1)]
    if crowded := next((probe for probe in probes if len(probe.row.ids) >= context), None):
        cause = f"its {crowded.row.length_text} tokens fill the model's context of {context}"
        raise FailedError(Problem(cause, crowded.name, "Shorten the prompt."))
    probes += [fitted(name, text) for name, text in _TEXTS.items()]
    if output_of(checkpoint.info) != "embedding" and encoder.tokenizer.chat_template:
        turns = tuple({"role": role, "content": text} for role, text in _CHAT)
        probes.append(own("chat", Question(_CHAT[0][1], chat=Row("chat", turns))))
    return [probe for probe in probes if len(probe.row.ids) < context]


def _context(model: ModelInfo, context: int) -> int:
    file = model.side_files.get("sentence_bert_config.json")  # vLLM obeys its limit too
    return int(min(context, (file and read_json(file).get("max_seq_length")) or context))


def _ask(server: Server, probe: Probe, embeds: bool) -> torch.Tensor:
    """A row's embedding, or its logits before any softmax."""
    if embeds:
        answer = server.post("/v1/embeddings", {**probe.request, "encoding_format": "float"})
    else:
        answer = server.post("/classify", {**probe.request, "use_activation": False})
    if (count := answer["usage"]["prompt_tokens"]) != len(probe.row.ids):
        cause = f"vLLM made {count} tokens of it, and transformers makes {len(probe.row.ids)}"
        raise FailedError(Problem(cause, probe.name, OTHER_TOKENS))
    values = answer["data"][0]["embedding" if embeds else "probs"]
    return torch.tensor([torch.nan if value is None else value for value in values])


def _chosen(model: ModelInfo, logits: torch.Tensor) -> list[str]:
    """The likeliest class, or every label that is more likely than not."""
    is_chosen = logits > 0 if output_of(model) == "labels" else logits == logits.max()
    return [label for label, yes in zip(labels_of(model), is_chosen, strict=False) if yes]


def _transcript(model: ModelInfo, probe: Probe, result: torch.Tensor) -> dict[str, Any]:
    said = ", ".join(f"{value:.3g}" for value in result[:8].tolist())
    if (output := output_of(model)) == "embedding":
        said = f"{len(result)} numbers, starting with {said}"
    elif output != "scores":
        said = ", ".join(_chosen(model, result)) or "no label"
    return {
        "probe": probe.name,
        "ask": probe.question.text.partition(". ")[0]
        if probe.name in _TEXTS
        else probe.question.text,
        "expect": probe.question.expect,
        "prompt_tokens": len(probe.row.ids),
        "reply": said,
        "stopped": True,
    }


def _wrong_labels(
    model: ModelInfo, answers: Sequence[tuple[Probe, torch.Tensor]]
) -> Iterator[Problem]:
    for probe, logits in answers:
        if (expect := probe.question.expect) and expect not in (chosen := _chosen(model, logits)):
            cause = f"it is labelled {chosen}, not {expect!r}"
            remedy = "Check that the fine-tune gives this label, and calibrate on rows like it."
            yield Problem(cause, probe.name, remedy, quote=probe.question.text[:200])
