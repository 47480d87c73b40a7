"""evaluate: compare the checkpoint, reloaded from disk, with the fine-tune."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Sample
from quantship.errors import FailedError, Problem, refusal, refuse_any
from quantship.evaluation.kinds import IN_PROSE, METRICS, Output, output_of
from quantship.evaluation.pooling import read_pooling
from quantship.model.catalog import structure_of
from quantship.model.rewrites import rewritten_weights
from quantship.steps.common import regression
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.gates import failed_gates
from quantship.steps.common.locations import Location
from quantship.steps.common.options import Device, Options, Target
from quantship.steps.common.resources import block_memory, gpus_for
from quantship.steps.common.sampling import Sampling, check_rows, encode_rows, sampled
from quantship.steps.merge import Merge, fine_tune_and_base
from quantship.steps.publish import Publish
from quantship.steps.quantize import Quantize

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel
    from quantship.model.batches import TokenRow

FEWEST_ROWS = 3  # of scores or embeddings, which are measured against their spread

_TOO_COARSE = "Calibrate on more of the fine-tune's own rows, or use a smaller group or more bits."
_WORSE = "It predicts these rows worse than the published version does. Check the training run."
_ERASED = (
    "Rounding undid the fine-tune. Merge with `dtype: float16`, and quantize with `effort: best` "
    "on the fine-tune's own rows."
)
_SUMMARY = {
    "kl": "KL {kl:.4f}",
    "top1": "top-1 {top1:.1%}",
    "perplexity": "perplexity {perplexity:.2f} ({reference} {reference_perplexity:.2f})",
    "cosine": "cosine {cosine:.4f}",
    "score_error": "score error {score_error:.3f}",
    "rank_correlation": "rank correlation {rank_correlation:.3f}",
    "retention": "retention {retention:.1%}",
    "regression": "{regression:+.1%} on {previous}'s perplexity",
}


class Require(Options):
    """Each limit is named for its metric, and `null` turns it off.

    A default applies only to the kinds of model that have its metric.
    """

    max_kl: NonNegativeFloat | None = 0.5
    min_top1: Annotated[float, Field(ge=0, le=1)] | None = 0.5
    max_perplexity_ratio: PositiveFloat | None = 2.0
    min_retention: float | None = 0.5
    max_regression: float | None = None
    max_score_error: NonNegativeFloat | None = 0.5
    min_rank_correlation: Annotated[float, Field(ge=-1, le=1)] | None = 0.5
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = 0.8

    def is_asked_for(self, limit: str) -> bool:
        return limit in self.model_fields_set and getattr(self, limit) is not None


class Evaluate(Sampling):
    """Compare the checkpoint, reloaded from disk, with the fine-tune."""

    samples: PositiveInt = 64
    require: Require = Require()
    previous: Location | None = None
    trust_remote_code: bool = False
    device: Device = "auto"

    unkeyed = frozenset({"device", "trust_remote_code"})


def resolve_options(options: Evaluate, model: ModelInfo, followers: Sequence[Options]) -> Evaluate:
    """Default `previous` to the destination of the `publish` that follows."""
    if options.previous or options.require.max_regression is None or output_of(model) != "tokens":
        return options
    places = {follower.to for follower in followers if isinstance(follower, Publish)}
    if len(places) != 1:
        cause = f"`max_regression` needs one published version, and {len(places)} `publish` follow"
        raise refusal(cause, remedy="Name its destination, with `previous`.")
    return options.model_copy(update={"previous": places.pop()})


def check(options: Evaluate, model: ModelInfo, target: Target) -> CheckResult:
    gpus, require = gpus_for(options.device), options.require
    structure_of(model)  # which refuses a model that cannot be run
    refuse_any(_inapplicable(options, output := output_of(model)))
    if output == "embedding":
        read_pooling(model)
    if not model.is_merged:
        if require.is_asked_for("min_retention"):
            cause = "`min_retention` measures an adapter's effect, and no `merge` comes before this"
            raise refusal(cause, remedy="Merge the adapter in this spec, or remove the limit.")
        require = require.model_copy(update={"min_retention": None})
    applied = {name: getattr(require, name) for name in _limits(output)}
    limits = [f"{name} {limit:g}" for name, limit in applied.items() if limit is not None]
    return CheckResult(
        model,
        options,
        ", ".join(limits) or "no limits",
        inputs=check_rows(options, "data", model, options.trust_remote_code),
        memory=block_memory(model, copies=6),
        disk=model.size if isinstance(options.previous, str) else 0,
        gpus=gpus,
    )


def _limits(output: Output) -> list[str]:
    return [name for name in Require.model_fields if name.partition("_")[2] in METRICS[output]]


def _inapplicable(options: Evaluate, output: Output) -> Iterator[Problem]:
    limits, kind = _limits(output), IN_PROSE[output]
    for name in Require.model_fields:
        if name not in limits and options.require.is_asked_for(name):
            remedy = f"Remove it. The limits for such a model are {', '.join(limits)}."
            yield Problem(f"`{name}` cannot be measured on {kind}", remedy=remedy)
    if options.previous and output != "tokens":
        yield Problem(f"`previous` compares perplexities, and {kind} has none", remedy="Remove it.")


def is_current(options: Evaluate, metrics: Mapping[str, Any], checkpoint: str) -> bool:
    return not options.previous or regression.still_holds(options.previous, metrics, checkpoint)


def _references(job: Job) -> tuple[DenseModel, DenseModel | None]:
    """Load the fine-tune before any rounding, and its base.

    With no `merge`, the reference is the spec's own model, and there is no base.
    """
    makers = [ancestor for ancestor in job.ancestors if ancestor.is_producer]
    for maker in reversed(makers):
        if isinstance(maker.options, Merge):
            stored = maker.given.open(job.progress)
            return fine_tune_and_base(maker.options, stored.info, stored.dense())
    return (makers[0].given if makers else job.given).open(job.progress).dense(), None


def _calibrated_on(sample: Sample, job: Job) -> int:
    makers = (ancestor.options for ancestor in job.ancestors if ancestor.is_producer)
    used = [m.calibration for m in makers if isinstance(m, Quantize) and m.calibration]
    seen = {row.identity for calibration in used for row in sampled(calibration).rows}
    return sum(row.identity in seen for row in sample.rows)


def _shortfalls(require: Require, metrics: Mapping[str, float]) -> Iterator[Problem]:
    if not all(math.isfinite(metrics.get(name, 0)) for name in ("kl", "score_error", "cosine")):
        yield Problem(
            "the model's outputs are not finite", remedy="Check the base and the adapter."
        )
        return
    for gate in failed_gates(require, metrics):
        remedy = {"retention": _ERASED, "regression": _WORSE}.get(gate.metric, _TOO_COARSE)
        yield Problem(gate.failure, remedy=remedy)


def _scorable(rows: Sequence[TokenRow], output: Output, options: Evaluate) -> Sequence[TokenRow]:
    if output != "tokens":
        if (count := len({row.ids for row in rows})) < FEWEST_ROWS:
            cause = f"{IN_PROSE[output]} needs {FEWEST_ROWS} different rows, and there are {count}"
            raise refusal(
                cause, options.data, "Give more rows, or raise `samples` or `max_length`."
            )
        return rows
    if not (scored := [row for row in rows if len(row.ids) > 1]):
        raise refusal("no row has a second token to predict", options.data, "Give longer rows.")
    return scored


def _unmeasured(
    options: Evaluate, output: Output, scores: Mapping[str, float], has_base: bool
) -> Iterator[str]:
    """Yield a note for a metric that these rows cannot show, or refuse if it was to be a gate."""
    if {"score_error", "rank_correlation"} & (set(METRICS[output]) - scores.keys()):
        remedy = "Check the training run, and that the rows differ within `max_length`."
        raise refusal("the fine-tune gives every row the same result", options.data, remedy)
    if has_base and "retention" not in scores:
        cause = "the adapter changes nothing on these rows, so its retention cannot be measured"
        if output in ("tokens", "embedding"):
            remedy = "Evaluate on rows like those it was trained on."
        else:
            remedy = "If only the head was trained, remove the limit: no head is quantized."
        if options.require.is_asked_for("min_retention") and options.require.min_retention:
            raise refusal(cause, options.data, remedy)
        yield cause


def run(options: Evaluate, job: Job) -> Outcome:
    import torch

    from quantship.data.tokens import token_counts
    from quantship.evaluation.fidelity import compare_quickly
    from quantship.evaluation.scores import compare_results, padding_note
    from quantship.model.device import choose_device
    from quantship.model.workspace import Workspace

    checkpoint = job.given.open(job.progress)
    sample, output = sampled(options), output_of(checkpoint.info)
    rows = encode_rows(sample, options, checkpoint, options.trust_remote_code)
    scored = _scorable(rows, output, options)
    weights = block_memory(checkpoint.info, copies=3)
    workspace = Workspace(choose_device(options.device), job.scratch, reserved=weights)
    reference, base = _references(job)
    candidate, exact = map(rewritten_weights, (checkpoint.dense(), reference))
    compared = (candidate, exact, rewritten_weights(base) if base else None, scored, workspace)
    if output == "tokens":
        scores, dtype = compare_quickly(*compared, job.progress)
        notes = list(checkpoint.notes)
    else:
        scores, dtype = compare_results(*compared, job.progress), torch.float32
        notes = [*checkpoint.notes, *padding_note(checkpoint.info, rows)]

    notes += _unmeasured(options, output, scores, has_base=bool(base))
    if seen := _calibrated_on(sample, job):
        notes.append(
            f"{seen} of its {len(rows)} rows were also calibration rows, so these figures flatter "
            "it. Evaluate on rows that were held out."
        )
    rival: Mapping[str, Any] = {}
    if options.previous:
        ours = regression.Score(scores["perplexity"], int(scores["tokens_scored"]))
        encode = partial(encode_rows, sample, options, trusted=options.trust_remote_code)
        rival = regression.against_latest(options.previous, ours, encode, workspace, dtype, job)
        scores |= {name: rival[name] for name in rival.keys() & {"regression"}}
        notes += [] if rival["previous"] else ["Nothing is published yet to compare it with."]
    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    metrics = {
        **rival,
        **finite,
        **token_counts(rows),
        "compute_dtype": str(dtype).removeprefix("torch."),
        "reference": "fine-tune" if base else "model",
    }
    metrics |= {"rows_in_file": sample.available, "rows_also_calibrated_on": seen}
    if problems := list(_shortfalls(options.require, scores)):
        raise FailedError(*problems, metrics=metrics)
    return Outcome(_summary({**metrics, **scores}), metrics, notes)


def _summary(metrics: Mapping[str, Any]) -> str:
    return ", ".join(text for name, text in _SUMMARY.items() if name in metrics).format_map(metrics)


STEP = Step(
    "evaluate",
    1,
    "check",
    Evaluate,
    check,
    run,
    reads_ancestors=True,
    is_current=is_current,
    resolve_options=resolve_options,
)
