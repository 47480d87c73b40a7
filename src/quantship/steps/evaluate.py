"""evaluate: compare the checkpoint, reloaded from disk, with the fine-tune."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import family_of
from quantship.checkpoint.rewrites import rewritten_weights
from quantship.errors import FailedError, Problem, refusal
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.merge import Merge, fine_tune_and_base
from quantship.steps.needs import block_memory, check_device
from quantship.steps.sampling import Sampling, check_rows, load_rows
from quantship.steps.values import Device, Options, Target

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel

_TOO_COARSE = "Calibrate on more of the fine-tune's own rows, or use a smaller group or more bits."
_ERASED = (
    "Rounding undid the fine-tune. Merge with `dtype: float16`, and quantize with `effort: best` "
    "on the fine-tune's own rows."
)


class Require(Options):
    """Each limit is named for its metric, and `null` turns it off."""

    max_kl: NonNegativeFloat | None = 0.5
    min_top1: Annotated[float, Field(ge=0, le=1)] | None = 0.5
    max_perplexity_ratio: PositiveFloat | None = 2.0
    min_retention: float | None = 0.5


class Evaluate(Sampling):
    samples: PositiveInt = 64
    require: Require = Require()
    trust_remote_code: bool = False
    device: Device = "auto"

    unkeyed = frozenset({"device", "trust_remote_code"})


def check(options: Evaluate, model: ModelInfo, target: Target) -> Forecast:
    check_device(options.device)
    family = family_of(model)
    require = options.require
    if not model.is_merged:
        if "min_retention" in require.model_fields_set and require.min_retention is not None:
            cause = "`min_retention` measures an adapter's effect, and no `merge` comes before this"
            raise refusal(cause, remedy="Merge the adapter in this spec, or remove the limit.")
        require = require.model_copy(update={"min_retention": None})
    limits = [f"{name} {limit:g}" for name, limit in require if limit is not None]
    return Forecast(
        model,
        options,
        ", ".join(limits) or "no limits",
        inputs=check_rows(options, "data", model, options.trust_remote_code),
        memory=block_memory(model, family, copies=6),
    )


def _references(job: Job) -> tuple[DenseModel, DenseModel | None]:
    """The fine-tune before any rounding, and its base. With no merge, just the spec's own model."""
    makers = [ancestor for ancestor in job.ancestors if ancestor.made_this]
    for maker in reversed(makers):
        if isinstance(maker.options, Merge):
            stored = maker.given.open(job.progress)
            return fine_tune_and_base(maker.options, stored.info, stored.dense())
    return (makers[0].given if makers else job.given).open(job.progress).dense(), None


def _shortfalls(require: Require, metrics: Mapping[str, float]) -> Iterator[Problem]:
    if not math.isfinite(metrics["kl"]):
        yield Problem(
            "the model's outputs are not finite", remedy="Check the base and the adapter."
        )
        return
    for name, limit in require:
        side, _, metric = name.partition("_")
        value = metrics.get(metric)
        if (
            limit is not None
            and value is not None
            and not (value <= limit if side == "max" else value >= limit)
        ):
            relation = "above" if side == "max" else "below"
            remedy = _ERASED if metric == "retention" else _TOO_COARSE
            yield Problem(f"{metric} is {value:.4g}, {relation} `{name}: {limit:g}`", remedy=remedy)


def run(options: Evaluate, job: Job) -> Outcome:
    from quantship.data.tokens import token_counts
    from quantship.fidelity.compare import compare
    from quantship.streaming.model import StreamedModel
    from quantship.streaming.workspace import Workspace, choose_device

    checkpoint = job.given.open(job.progress)
    rows = load_rows(options, checkpoint, options.trust_remote_code)
    if not (scored := [row for row in rows if len(row.ids) > 1]):
        raise refusal("no row has a second token to predict", options.data, "Give longer rows.")
    workspace = Workspace(choose_device(options.device), job.scratch)
    reference, base = _references(job)
    against = "fine-tune" if base else "model"
    candidate, exact = (
        StreamedModel(rewritten_weights(model), workspace)
        for model in (checkpoint.dense(), reference)
    )
    before = StreamedModel(rewritten_weights(base), workspace) if base else None
    scores = compare(candidate, exact, before, scored, job.progress)

    notes = list(checkpoint.notes)
    if scores.get("base_kl") == 0:
        cause = "the adapter changes nothing on these rows, so its retention cannot be measured"
        if "min_retention" in options.require.model_fields_set and options.require.min_retention:
            raise refusal(cause, options.data, "Evaluate on rows like those it was trained on.")
        notes.append(cause)
    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    metrics = {**finite, **token_counts(rows), "reference": against}
    if problems := list(_shortfalls(options.require, scores)):
        raise FailedError(*problems, metrics=metrics)
    summary = "KL {kl:.4f}, top-1 {top1:.1%}, perplexity {perplexity:.2f}".format(**scores)
    summary += f" ({against} {scores['reference_perplexity']:.2f})"
    summary += f", retention {scores['retention']:.1%}" if "retention" in scores else ""
    return Outcome(summary, metrics, notes)


STEP = Step("evaluate", 1, "check", Evaluate, check, run, reads_ancestors=True)
