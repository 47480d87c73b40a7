"""evaluate: compare the checkpoint, reloaded from disk, with the fine-tune."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.data.doubled import doubling_facts
from quantship.data.notes import sample_notes
from quantship.data.rows import Row, Sample, image_token, read_rows, with_system
from quantship.data.scoring import ScoredRow, cut_off_note, dropped_notes, replies_of
from quantship.data.shown import RowUse
from quantship.errors import FailedError, Problem, refusal, refuse_any
from quantship.evaluation.comparison import Comparison, References
from quantship.evaluation.kinds import IN_PROSE, METRICS, Output, output_of
from quantship.evaluation.pooling import read_pooling
from quantship.model.catalog import structure_of
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.gates import failed_gates
from quantship.steps.common.locations import Location
from quantship.steps.common.options import Choice, Device, Options, Target
from quantship.steps.common.previous import (
    check_previous,
    default_previous,
    published_version,
    still_holds,
)
from quantship.steps.common.resources import block_memory, gpus_for
from quantship.steps.common.sampling import Sampling, check_sample, sampled
from quantship.steps.merge import Merge, unrounded
from quantship.steps.quantize import Quantize

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel
    from quantship.data.tokens import Encoder
    from quantship.model.workspace import Workspace

FEWEST_ROWS = 3  # of scores or embeddings, which are measured against their spread
_OF_ADAPTERS = ("max_base_ratio", "min_retention")

_TOO_COARSE = "Calibrate on more of the fine-tune's own rows, or use a smaller group or more bits."
_WORSE = "It predicts these rows worse than the published version does. Check the training run."
_RUINED = (
    "It predicts these rows far worse than the base did before any adapter. Check the training "
    "run, and that the rows are like those it was trained on."
)
_ONLY_ITSELF = (
    "it has only itself to compare with, since no `merge` or `quantize` comes before it, so its "
    "agreement with the reference shows nothing about its quality"
)
_ERASED = (
    "Rounding undid the fine-tune. Merge with `dtype: float16`, and quantize with `effort: best` "
    "on the fine-tune's own rows."
)
_SUMMARY = {
    "kl": "KL {kl:.4f}",
    "top1": "top-1 {top1:.1%}",
    "perplexity": "perplexity {perplexity:.2f} ({reference} {reference_perplexity:.2f})",
    "base_perplexity": "base ratio {base_ratio:.3g}",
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
    max_base_ratio: PositiveFloat | None = 3.0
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
    score: Annotated[Literal["replies", "all"], Choice] = "replies"
    require: Require = Require()
    previous: Location | None = None
    trust_remote_code: bool = False
    device: Device = "auto"

    unkeyed = frozenset({"device", "trust_remote_code"})


def resolve_options(options: Evaluate, model: ModelInfo, followers: Sequence[Options]) -> Evaluate:
    """Default `previous` to the destination of the `publish` that follows."""
    if options.previous or options.require.max_regression is None or output_of(model) != "tokens":
        return options
    return options.model_copy(update={"previous": default_previous(followers, "max_regression")})


def check(options: Evaluate, model: ModelInfo, target: Target) -> CheckResult:
    structure_of(model)  # which refuses a model that cannot be run
    refuse_any(_inapplicable(options, output := output_of(model)))
    check_previous(options.previous)
    if output == "embedding":
        read_pooling(model)
    if options.require.is_asked_for("min_retention") and not model.is_merged:
        cause = "`min_retention` measures an adapter's effect, and no `merge` comes before this"
        raise refusal(cause, remedy="Merge the adapter in this spec, or remove the limit.")
    require = _applied(options.require, model.is_merged)
    applied = {name: getattr(require, name) for name in _limits(output)}
    limits = [f"{name} {limit:g}" for name, limit in applied.items() if limit is not None]
    # These two apply more strictly when written out, which the options' values do not show.
    asked = [name for name in _OF_ADAPTERS if options.require.is_asked_for(name)]
    facts = {"limits_written_out": asked, "previous": bool(options.previous)}
    facts |= _rounding_facts(model, target)
    data = check_sample(options, "data", model, target, options.trust_remote_code)
    has_reference = model.is_merged or model.is_quantized_here or options.previous
    return CheckResult(
        model,
        options.model_copy(update={"require": require}),
        ", ".join(limits) or "no limits",
        inputs=data.inputs,
        facts=facts | data.facts | doubling_facts(data.rows),
        warnings=[*data.notes, *([] if has_reference else [_ONLY_ITSELF])],
        memory=block_memory(model, copies=6),
        disk=model.size if isinstance(options.previous, str) else 0,
        gpus=gpus_for(options.device),
    )


def first_row(options: Evaluate, model: ModelInfo, target: Target) -> RowUse:
    row = with_system(next(read_rows(options.data, options.columns)), options.system)
    return RowUse(row, options.score, options.max_length, target.chat_template_kwargs)


def _rounding_facts(model: ModelInfo, target: Target) -> dict[str, Any]:
    """What decides how activations are rounded, in this model or in the published version."""
    is_rounded = model.kv_cache or any(packing.scheme.inputs for packing in model.packings)
    facts = {"rounds_activations": is_rounded, "gpu": target.gpu}
    return {name: fact for name, fact in facts.items() if fact}


def _applied(require: Require, is_merged: bool) -> Require:
    """The limits without those defaults that need an adapter, if there is none."""
    idle = [] if is_merged else [name for name in _OF_ADAPTERS if not require.is_asked_for(name)]
    return require.model_copy(update=dict.fromkeys(idle))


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
    return not options.previous or still_holds(options.previous, metrics, checkpoint)


def _calibrated_on(sample: Sample, job: Job) -> int:
    makers = (ancestor.options for ancestor in job.ancestors if ancestor.is_producer)
    used = [m.calibration for m in makers if isinstance(m, Quantize) and m.calibration]
    seen = {row.identity for calibration in used for row in sampled(calibration).rows}
    return sum(row.identity in seen for row in sample.rows)


def _encoded(row: Row, options: Evaluate, encoder: Encoder) -> ScoredRow:
    turns = row.reply_turns if options.score == "replies" else ()
    return ScoredRow(row, encoder.encode(row, options.max_length, turns=turns))


def _scored_rows(
    rows: Sequence[ScoredRow], options: Evaluate, model: ModelInfo
) -> tuple[Sequence[ScoredRow], list[str]]:
    """The rows that count, and notes on what does not."""
    from quantship.evaluation.fidelity import scored_positions
    from quantship.evaluation.scores import padding_note

    tokens = [each.tokens for each in rows]
    if (output := output_of(model)) != "tokens":
        if (count := len({row.ids for row in tokens})) < FEWEST_ROWS:
            cause = f"{IN_PROSE[output]} needs {FEWEST_ROWS} different rows, and there are {count}"
            remedy = "Give more rows, or raise `samples` or `max_length`."
            raise refusal(cause, options.data, remedy)
        return rows, list(padding_note(model, tokens))
    if options.score == "replies":
        rows, notes = replies_of(rows, options.data)
    else:
        notes = list(dropped_notes(tokens))
    placeholder = image_token(model.config)
    if not (rows := [each for each in rows if scored_positions(each.tokens, placeholder)]):
        raise refusal("no row has a second token to predict", options.data, "Give longer rows.")
    return rows, [*cut_off_note(tokens), *notes]


def _unmeasured(
    options: Evaluate, output: Output, scores: Mapping[str, float], has_base: bool
) -> Iterator[str]:
    """Yield a note for a metric that these rows cannot show, or refuse if it was to be a gate."""
    if {"score_error", "rank_correlation"} & (set(METRICS[output]) - scores.keys()):
        remedy = "Check the training run, and that the rows differ within `max_length`."
        raise refusal("the fine-tune gives every row the same result", options.data, remedy)
    if output == "tokens" and "base_ratio" not in scores:
        cause = "every scored token was added by an adapter, so the base has no perplexity"
        if options.require.is_asked_for("max_base_ratio"):
            raise refusal(cause, options.data, "Add rows with other tokens, or remove the limit.")
        yield cause
    if has_base and "retention" not in scores:
        cause = "the adapter changes nothing on these rows, so its retention cannot be measured"
        if output in ("tokens", "embedding"):
            remedy = "Evaluate on rows like those it was trained on."
        else:
            remedy = "If only the head was trained, remove the limit: no head is quantized."
        if options.require.is_asked_for("min_retention") and options.require.min_retention:
            raise refusal(cause, options.data, remedy)
        yield cause


@dataclass(frozen=True)
class _Measured:
    comparison: Comparison
    metrics: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


def _measure_tokens(
    options: Evaluate,
    rows: Sequence[ScoredRow],
    candidate: DenseModel,
    references: References,
    encoder: Encoder,
    workspace: Workspace,
    job: Job,
) -> _Measured:
    """Compare a language model with its references, and with the published version."""
    from quantship.checkpoint.reader import Checkpoint
    from quantship.data.tokens import Encoder
    from quantship.evaluation.fidelity import compare_quickly
    from quantship.evaluation.figures import summarize
    from quantship.steps.common.regression import previous_notes, previous_sums

    tokens = [each.tokens for each in rows]
    scores = compare_quickly(candidate, references, tokens, workspace, job.progress)
    sums, dtype = dict(scores.sums), str(scores.dtype).removeprefix("torch.")
    metrics: dict[str, Any] = {"score": options.score, "tokens_scored": len(scores.rows)}
    notes: list[str] = []
    if options.previous:
        with published_version(options.previous, job) as previous:
            metrics |= previous.metrics
            if previous.folder:
                kwargs = job.target.chat_template_kwargs
                theirs = Encoder(Checkpoint(previous.folder), options.trust_remote_code, kwargs)
                both = (encoder, theirs, job.target.card)
                sums |= previous_sums(rows, scores, *both, workspace, job.progress)
                metrics["rows_compared"] = int((sums["previous_tokens"] > 0).sum())
        notes += previous_notes(previous, sums, job.given)
    return _Measured(summarize(sums, options.seed, dtype), metrics, notes)


def run(options: Evaluate, job: Job) -> Outcome:
    from quantship.data.tokens import Encoder, token_counts
    from quantship.evaluation.scores import compare_results
    from quantship.evaluation.worst import worst_rows
    from quantship.model.device import choose_device
    from quantship.model.workspace import Workspace
    from quantship.serving.reference import served_on
    from quantship.steps.common.regression import noise_in_verdict

    checkpoint, sample = job.given.open(job.progress), sampled(options)
    encoder = Encoder(checkpoint, options.trust_remote_code, job.target.chat_template_kwargs)
    every = [_encoded(row, options, encoder) for row in sample.rows]
    rows, notes = _scored_rows(every, options, checkpoint.info)
    weights = block_memory(checkpoint.info, copies=3)
    workspace = Workspace(choose_device(options.device), job.scratch, reserved=weights)
    references, output = unrounded(job), output_of(checkpoint.info)
    candidate = served_on(checkpoint, job.target.card)
    if output == "tokens":
        measured = _measure_tokens(options, rows, candidate, references, encoder, workspace, job)
    else:
        compared = (candidate, references, [each.tokens for each in rows])
        measured = _Measured(compare_results(*compared, workspace, options.seed, job.progress))

    comparison, has_base = measured.comparison, bool(references.base)
    figures, require = comparison.figures, options.require
    notes = [*checkpoint.notes, *sample_notes(sample, checkpoint.info), *notes, *measured.notes]
    notes += _unmeasured(options, output, figures, has_base)
    makers = [ancestor.options for ancestor in job.ancestors if ancestor.is_producer]
    if is_alone := not any(isinstance(maker, Merge | Quantize) for maker in makers):
        notes.append(f"{_ONLY_ITSELF.capitalize()}.")
    if seen := _calibrated_on(sample, job):
        notes.append(
            f"{seen} of its {len(every)} rows were also calibration rows, so these figures flatter "
            "it. Evaluate on rows that were held out."
        )
    to_settle, doubt = noise_in_verdict(require.max_regression, comparison, sample)
    missed = [gate.metric for gate in failed_gates(require, figures)]
    metrics = {
        **measured.metrics,
        **{name: value if math.isfinite(value) else None for name, value in figures.items()},
        "intervals": dict(comparison.intervals),
        **({"rows_to_settle": to_settle} if "regression" in figures else {}),
        **token_counts([each.tokens for each in every]),
        "rows_scored": len(rows),
        "rows_not_decoded": sum(any(r.missing for r in each.tokens.replies) for each in every),
        "rows_in_file": sample.available,
        "rows_also_calibrated_on": seen,
        "compute_dtype": comparison.dtype,
        **_rounded(candidate),
        "reference": "fine-tune" if has_base else "model",
        "compared_with_itself": is_alone,
        **worst_rows(rows, comparison, missed, is_alone, encoder),
    }
    if problems := list(_shortfalls(require, figures, doubt)):
        raise FailedError(*problems, metrics=metrics, notes=notes)
    return Outcome(_summary({**metrics, **figures}), metrics, [*notes, doubt] if doubt else notes)


def _rounded(candidate: DenseModel) -> dict[str, int]:
    if not (rounding := candidate.rounding):
        return {}
    return {"inputs_rounded": len(rounding.inputs), "caches_rounded": len(rounding.cache)}


def _shortfalls(require: Require, figures: Mapping[str, float], doubt: str) -> Iterator[Problem]:
    if not all(math.isfinite(figures.get(name, 0)) for name in ("kl", "score_error", "cosine")):
        cause = "the model's outputs are not finite"
        yield Problem(cause, remedy="Check the base and the adapter.")
        return
    remedies = {"retention": _ERASED, "base_ratio": _RUINED, "regression": doubt or _WORSE}
    for gate in failed_gates(require, figures):
        yield Problem(gate.failure, remedy=remedies.get(gate.metric, _TOO_COARSE))


def _summary(metrics: Mapping[str, Any]) -> str:
    parts = [text.format_map(metrics) for name, text in _SUMMARY.items() if name in metrics]
    alone = ["compared only with itself"] if metrics["compared_with_itself"] else []
    kinds = {"inputs_rounded": "activations", "caches_rounded": "the KV cache"}
    if rounded := [kind for name, kind in kinds.items() if metrics.get(name)]:
        parts.append(f"with {' and '.join(rounded)} rounded")
    return ", ".join([*parts, *alone])


STEP = Step(
    "evaluate",
    2,
    "check",
    Evaluate,
    check,
    run,
    reads_ancestors=True,
    is_current=is_current,
    resolve_options=resolve_options,
    first_row=first_row,
)
