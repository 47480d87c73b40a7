"""evaluate: compare the checkpoint, reloaded from disk, with the fine-tune."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import family_of
from quantship.data.rows import first_rows, sample_rows
from quantship.data.templates import check_tokenizable
from quantship.errors import FailedError, Problem, refusal
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.merge import Merge, fine_tune
from quantship.steps.needs import block_memory, check_device
from quantship.steps.values import Device, InputFile, Options, Target

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel


class Require(Options):
    """Each limit is named for its metric, and `null` turns it off."""

    max_kl: NonNegativeFloat | None = 0.5
    min_top1: Annotated[float, Field(ge=0, le=1)] | None = 0.5
    max_perplexity_ratio: PositiveFloat | None = 2.0


class Evaluate(Options):
    data: InputFile
    samples: PositiveInt = 64
    max_length: Annotated[int, Field(ge=2)] = 2048
    seed: int = 0
    require: Require = Require()
    device: Device = "auto"

    unkeyed = frozenset({"device"})


def check(options: Evaluate, model: ModelInfo, target: Target) -> Forecast:
    check_device(options.device)
    family = family_of(model)
    check_tokenizable(first_rows(options.data), model)
    limits = [f"{name} {limit:g}" for name, limit in options.require if limit is not None]
    return Forecast(
        model,
        options,
        ", ".join(limits) or "no limits",
        inputs={"data": options.data},
        memory=block_memory(model, family, copies=6),
    )


def _reference(job: Job) -> tuple[str, DenseModel]:
    """The fine-tune before any rounding. With no merge before us, the spec's own model."""
    makers = [ancestor for ancestor in job.ancestors if ancestor.made_this]
    for maker in reversed(makers):
        if isinstance(maker.options, Merge):
            base = maker.given.open(job.progress)
            return "fine-tune", fine_tune(maker.options, base.info, base.dense())
    return "model", (makers[0].given if makers else job.given).open(job.progress).dense()


def _shortfalls(require: Require, metrics: Mapping[str, float]) -> Iterator[Problem]:
    remedy = "Calibrate on more of the fine-tune's own rows, or use a smaller group or more bits."
    if not math.isfinite(metrics["kl"]):
        yield Problem(
            "the model's outputs are not finite", remedy="Check the base and the adapter."
        )
        return
    for name, limit in require:
        side, _, metric = name.partition("_")
        value = metrics[metric]
        if limit is not None and not (value <= limit if side == "max" else value >= limit):
            relation = "above" if side == "max" else "below"
            yield Problem(f"{metric} is {value:.4g}, {relation} `{name}: {limit:g}`", remedy=remedy)


def run(options: Evaluate, job: Job) -> Outcome:
    from quantship.data.tokens import token_counts, tokenize
    from quantship.fidelity.compare import compare
    from quantship.streaming.model import StreamedModel
    from quantship.streaming.workspace import Workspace, choose_device

    checkpoint = job.given.open(job.progress)
    sampled = sample_rows(options.data, options.samples, options.seed)
    rows = tokenize(sampled, checkpoint.info, checkpoint.path, options.max_length)
    if not (scored := [row.ids for row in rows if len(row.ids) > 1]):
        raise refusal("no row has a second token to predict", options.data, "Give longer rows.")
    workspace = Workspace(choose_device(options.device), job.scratch)
    against, reference = _reference(job)
    candidate, exact = (
        StreamedModel(model, workspace) for model in (checkpoint.dense(), reference)
    )
    scores = compare(candidate, exact, scored, job.progress)

    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    metrics = {**finite, **token_counts(rows), "reference": against}
    if problems := list(_shortfalls(options.require, scores)):
        raise FailedError(*problems, metrics=metrics)
    summary = "KL {kl:.4f}, top-1 {top1:.1%}, perplexity {perplexity:.2f}".format(**scores)
    summary += f" ({against} {scores['reference_perplexity']:.2f})"
    return Outcome(summary, metrics, checkpoint.notes)


STEP = Step("evaluate", 1, "check", Evaluate, check, run, reads_ancestors=True)
