"""grade: ask the served model, and mark its replies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from quantship.checkpoint.description import ModelInfo
from quantship.data.notes import sample_notes
from quantship.data.rows import Sample, check_tokenizable
from quantship.data.shown import RowUse
from quantship.errors import FailedError, Problem, QuantshipError, refusal, refuse_any
from quantship.evaluation.intervals import rows_to_settle
from quantship.evaluation.kinds import IN_PROSE, output_of
from quantship.grading import HARNESS
from quantship.grading.cases import Case, case_warnings, cases_of, unanswerable
from quantship.grading.findings import cut_off, doubts, failed_rows, remedy_for, summary
from quantship.grading.marking import Match
from quantship.grading.schemas import Schema, checked_schema
from quantship.grading.scores import Grades, figures
from quantship.grading.task_files import TaskFile, read_task_file
from quantship.serving.chat import as_served
from quantship.steps.common.columns import ColumnMap
from quantship.steps.common.contract import CheckResult, Job, Outcome, Source, Step
from quantship.steps.common.gates import failed_gates
from quantship.steps.common.locations import DataFile, InputFile, Location
from quantship.steps.common.options import (
    BesideSpec,
    Choice,
    OneOrMore,
    Options,
    Target,
    invalid,
    typed,
)
from quantship.steps.common.previous import (
    NOTHING_PUBLISHED,
    check_previous,
    default_previous,
    published_version,
    still_holds,
)
from quantship.steps.common.sampling import draw, reading_facts
from quantship.steps.common.served import Served, check_served, context_length, serving
from quantship.storage.digests import digest_of
from quantship.storage.store import Entry
from quantship.system.files import read_json
from quantship.system.machine import gpu_count
from quantship.system.text import listed

VERSION = 1
MAX_TOKENS = 1024  # of a reply, unless `max_tokens` says otherwise
USUAL_MIN_SCORE, USUAL_MAX_DROP = 0.8, 0.02

_ONLY_WITH = {
    "data": ("match", "json_schema", "seed", "subset", "split", "columns"),
    "tasks": ("metric", "chat_template"),
}
_FILE: TypeAdapter[Path] = TypeAdapter(InputFile)


def _schema(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict):
        return typed(value)
    if not isinstance(value, str | Path) or str(value).lstrip().startswith("{"):
        raise invalid("`schema` must be a mapping or a file", "Write it like {type: object}.")
    return _FILE.validate_python(value, context=info.context)


def _task(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise invalid("a task must be a name or a file", "Write it like gsm8k or tasks/mine.yaml.")
    if isinstance(value, Path) or "/" in value or value.lower().endswith((".yaml", ".yml")):
        return _FILE.validate_python(value, context=info.context)
    if "," in value:
        raise invalid("a task's name cannot hold a comma", "Write several as a list: [a, b].")
    return str(value)


InlineOrFile = Annotated[Any, PlainValidator(_schema, json_schema_input_type=dict[str, Any] | str)]
NameOrFile = Annotated[Any, PlainValidator(_task, json_schema_input_type=str)]


class Require(Options):
    """Both are shares of the rows. With neither written, the usual ones apply."""

    min_score: Annotated[float, Field(ge=0, le=1)] | None = None
    max_drop: Annotated[float, Field(ge=-1, lt=1)] | None = None


class Grade(Served, BesideSpec):
    """Ask the served model, and mark its replies."""

    model_config = ConfigDict(serialize_by_alias=True)

    subset: str | None = None
    split: str = "train"
    data: DataFile | None = None
    columns: ColumnMap = Field(default_factory=dict)
    match: Annotated[Match, Choice] | None = None
    json_schema: InlineOrFile | None = Field(None, alias="schema")  # pydantic has a `schema`
    tasks: Annotated[tuple[NameOrFile, ...], OneOrMore] = ()
    metric: str | None = None
    chat_template: bool = True
    samples: PositiveInt = 512
    seed: int = 0
    system: str | None = None
    max_tokens: PositiveInt | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    require: Require = Require()
    previous: Location | None = None
    against: str | None = None
    trust_remote_code: bool = False

    unkeyed = frozenset({"concurrency", "trust_remote_code", "tasks"})  # tasks are among its facts

    @model_validator(mode="after")
    def _consistent(self) -> Grade:
        if not self.data and not self.tasks:
            remedy = "Add `data:` with a file of chats, or `tasks:` for lm-evaluation-harness."
            raise invalid("`grade` has nothing to ask", remedy)
        if self.data and self.tasks:
            remedy = "Give each a `grade` step with its own `id` and limits. They share a server."
            raise invalid("`data` and `tasks` cannot share one score", remedy)
        absent = "tasks" if self.data else "data"
        for name in _ONLY_WITH[absent]:
            field = Grade.model_fields[name]
            if getattr(self, name) != field.get_default(call_default_factory=True):
                raise invalid(f"`{field.alias or name}` applies only to `{absent}`", "Remove it.")
        if self.json_schema is not None and self.match not in (None, "json"):
            raise invalid(f"`match: {self.match}` takes no `schema`", "Use `match: json`.")
        if self.previous and self.against:
            remedy = "Keep one, or give each a `grade` step with its own `id`."
            raise invalid("`previous` and `against` both name what to compare with", remedy)
        return self


def resolve_options(options: Grade, model: ModelInfo, followers: Sequence[Options]) -> Grade:
    """Default the limits, and `previous` to the destination of the `publish` that follows."""
    compares = options.previous or options.against
    if not options.require.model_fields_set:
        usual = Require(min_score=USUAL_MIN_SCORE, max_drop=USUAL_MAX_DROP if compares else None)
        return options.model_copy(update={"require": usual})
    if compares or options.require.max_drop is None:
        return options
    try:
        return options.model_copy(update={"previous": default_previous(followers, "max_drop")})
    except QuantshipError as error:
        ways = "Name a destination with `previous`, or a step or `model` with `against`."
        raise refusal(error.problems[0].message, remedy=ways) from None


def check(options: Grade, model: ModelInfo, target: Target) -> CheckResult:
    if (output := output_of(model)) != "tokens":
        cause = f"{IN_PROSE[output]} writes no replies to mark"
        raise refusal(cause, remedy="Use `evaluate`, or a `run` step with `serve: true`.")
    check_previous(options.previous)
    served = check_served(options, model, target)
    limits = [f"{name} {limit:g}" for name, limit in options.require if limit is not None]
    warnings = []
    if not options.require.min_score and options.require.max_drop is None:
        warnings.append("it has no limit, so it measures the score and cannot fail on it")
    if options.data:
        cases = _cases(options, sample := _sample(options, options.data))
        arguments = [*target.serve_flags, *options.args, *(options.command or ())]
        refuse_any(unanswerable(cases, model, arguments))
        check_tokenizable([case.prompt for case in cases], model, options.trust_remote_code)
        _schema_of(options)
        warnings += [*case_warnings(cases), *sample_notes(sample, model)]
        facts = reading_facts(sample)
        asks = f"{len(cases)} rows by {', '.join(sorted({case.match for case in cases}))}"
    else:
        cases, asks = [], listed(Path(task).name for task in options.tasks)
        facts = _task_facts(options)
    return replace(
        served,
        summary=f"{asks}, {', '.join(limits) or 'no limits'}, {served.summary}",
        inputs=_inputs(options, cases),
        facts={**served.facts, **facts, "previous": bool(options.previous)},
        warnings=[*served.warnings, *warnings],
        disk=model.size if isinstance(options.previous, str) else 0,
        disk_elsewhere={**served.disk_elsewhere, **(HARNESS.disk_needed if options.tasks else {})},
    )


def first_row(options: Grade, model: ModelInfo, target: Target) -> RowUse | None:
    if not options.data:
        return None
    case = _cases(options, _sample(options, options.data))[0]
    return RowUse(as_served(case.prompt), "prompt", None, target.chat_template_kwargs)


def _sample(options: Grade, data: Path) -> Sample:
    return draw(data, options.samples, options.seed, options.system, options.columns)


def _cases(options: Grade, sample: Sample) -> list[Case]:
    return cases_of(sample.rows, options.match, has_schema=options.json_schema is not None)


def _schema_of(options: Grade) -> Schema | None:
    if isinstance(given := options.json_schema, Path):
        return checked_schema(read_json(given), str(given))
    return None if given is None else checked_schema(given, "schema")


def _inputs(options: Grade, cases: Sequence[Case]) -> dict[str, Path]:
    """Every file that decides what is asked, or how it is marked."""
    named = {"data": options.data, "schema": options.json_schema}
    inputs = {name: file for name, file in named.items() if isinstance(file, Path)}
    images = (image for case in cases for image in case.prompt.image_files)
    inputs |= {f"data image {n}": image for n, image in enumerate(images, 1)}
    for number, task in enumerate(_task_files(options), 1):
        inputs |= {f"task {number} file {n}": file for n, file in enumerate(task.files, 1)}
    return inputs


def _task_names(options: Grade) -> list[str]:
    return [task for task in options.tasks if isinstance(task, str)]


def _task_files(options: Grade) -> list[TaskFile]:
    return [read_task_file(t, options.folder) for t in options.tasks if isinstance(t, Path)]


def _task_facts(options: Grade) -> dict[str, Any]:
    return {"tasks": _task_names(options), "harness": HARNESS.recipe} if options.tasks else {}


def is_current(options: Grade, metrics: Mapping[str, Any], checkpoint: str) -> bool:
    return not options.previous or still_holds(options.previous, metrics, checkpoint)


def run(options: Grade, job: Job) -> Outcome:
    sample = _sample(options, options.data) if options.data else None
    metrics: dict[str, Any] = {"rows_in_file": sample.available} if sample else {}
    notes = sample_notes(sample, job.given.open(job.progress).info) if sample else []
    with _rival(options, job) as (rival, about_rival):
        ours, theirs = _grade_both(options, job, sample, rival)
    metrics |= {**about_rival, **figures(ours, theirs)}
    if (limit := options.require.max_drop) is not None and theirs:
        drop, interval = metrics["drop"], metrics["intervals"]["drop"]
        metrics["rows_to_settle"] = rows_to_settle(drop, limit, interval, metrics["rows"])
    if gates := failed_gates(options.require, metrics):
        problems = [Problem(gate.failure, "", remedy_for(gate.metric, metrics)) for gate in gates]
        raise FailedError(*problems, *failed_rows(metrics), metrics=metrics, notes=notes)
    return Outcome(summary(metrics), metrics, [*_notes(options, metrics), *notes])


def _notes(options: Grade, metrics: Mapping[str, Any]) -> Iterator[str]:
    if options.previous and not metrics["previous"]:
        advice = "Add `min_score`, to judge a first version too."
        yield NOTHING_PUBLISHED if options.require.min_score else f"{NOTHING_PUBLISHED} {advice}"
    if (limit := options.require.max_drop) is not None and "drop" in metrics:
        yield from doubts(limit, metrics)
    yield from cut_off(metrics)
    if metrics.get("rows_in_file", 0) > metrics["rows"]:
        yield f"It asked {metrics['rows']} of {metrics['rows_in_file']} rows. `samples` sets that."


@dataclass(frozen=True)
class _Rival:
    """The version to compare with, and the metrics of `grade` steps that may have marked it."""

    name: str
    source: Source
    records: Sequence[Mapping[str, Any]]


@contextmanager
def _rival(options: Grade, job: Job) -> Iterator[tuple[_Rival | None, Mapping[str, Any]]]:
    """Give the version to compare with, if there is one, and the metrics that say which it is."""
    records = [step.record["metrics"] for step in job.ancestors if isinstance(step.options, Grade)]
    if options.against and job.compared:
        yield _Rival(options.against, job.compared, records), {"against": options.against}
    elif not options.previous:
        yield None, {}
    else:
        with published_version(options.previous, job) as found:
            rival = None
            if found.folder and found.manifest:
                source = Source(found.folder, found.manifest["checkpoint"])
                rival = _Rival(found.metrics["previous"], source, _stored(found.manifest, job))
            yield rival, found.metrics


def _stored(manifest: Mapping[str, Any], job: Job) -> list[Mapping[str, Any]]:
    """A manifest holds no replies, but the store does, for as long as it keeps those steps."""
    keys = (step["key"] for step in manifest["steps"].values() if step["uses"] == "grade")
    return [entry.metrics for key in keys if isinstance(entry := job.store.find(key), Entry)]


def _grade_both(
    options: Grade, job: Job, sample: Sample | None, rival: _Rival | None
) -> tuple[Grades, Grades | None]:
    """Mark our checkpoint and its rival, with as few vLLM starts as will do."""
    if not rival or rival.source.digest == job.given.digest:
        ours = _grade(options, job, sample, job.given)
        return ours, ours if rival else None

    def serve_rival() -> Grades:
        try:
            return _grade(options, job, sample, rival.source)
        except QuantshipError as error:
            problems = (problem.within(f"`{rival.name}`") for problem in error.problems)
            raise type(error)(*problems) from None

    wanted = _grading_key(options, job, sample, rival.source)
    same = (record for record in rival.records if record.get("grading_key") == wanted)
    theirs = None if job.forced else next(filter(None, map(Grades.recorded_in, same)), None)
    if not theirs and job.slot and job.slot.keep:  # ours goes last, and stays for the next check
        theirs = serve_rival()
    ours = _grade(options, job, sample, job.given)
    return ours, theirs if theirs and theirs.is_comparable(ours) else serve_rival()


def _grading_key(options: Grade, job: Job, sample: Sample | None, source: Source) -> str:
    """A digest of all that decides a checkpoint's marks. Limits and rivals are no part of it."""
    apart = {*options.unkeyed, "data", "require", "previous", "against"}
    apart |= {"json_schema"} if isinstance(options.json_schema, Path) else set()
    apart |= set() if options.columns else {"columns"}
    cases = _cases(options, sample) if sample else []
    facts = reading_facts(sample) if sample else _task_facts(options)
    return digest_of(
        {
            "code": VERSION,
            "options": options.model_dump(mode="json", exclude=apart),
            "inputs": {name: job.digests.of(f) for name, f in _inputs(options, cases).items()},
            "facts": {**job.target.facts, **facts, "gpu": bool(gpu_count())},
            "checkpoint": source.digest,
        }
    )


def _grade(options: Grade, job: Job, sample: Sample | None, source: Source) -> Grades:
    from quantship.data.tokens import Encoder
    from quantship.grading.asking import SPARE_TOKENS, ask_all, mark, prompt_lengths
    from quantship.grading.harness import Tasks, run_tasks

    checkpoint, kwargs = source.open(job.progress), job.target.chat_template_kwargs
    encoder = Encoder(checkpoint, options.trust_remote_code, kwargs)
    found: dict[str, Any] = {"grading_key": _grading_key(options, job, sample, source)}
    if not sample:
        HARNESS.program("python", job.progress)  # install it before a server holds the GPUs
        tasks = Tasks(
            _task_names(options),
            _task_files(options),
            options.metric,
            options.samples,
            options.concurrency,
            options.max_tokens,
            options.system,
            options.chat_template and bool(encoder.tokenizer.chat_template),
            kwargs,
        )
        with serving(options, job, None, checkpoint.path) as server:
            marks, by_task = run_tasks(tasks, server, encoder.tokenizer, job.scratch, job.progress)
        return Grades(marks, found | by_task | server.metrics)

    cases = _cases(options, sample)
    context, most = context_length(checkpoint.info, job.target), options.max_tokens or MAX_TOKENS
    lengths = prompt_lengths(cases, encoder, context)
    needed = min(max(lengths) + SPARE_TOKENS + most, context)
    with serving(options, job, needed, checkpoint.path) as server:
        answers = ask_all(server, encoder, cases, lengths, most, options.concurrency, job.progress)
    schema = _schema_of(options)
    marks = [mark(case, answer, schema) for case, answer in zip(cases, answers, strict=True)]
    return Grades(marks, found | server.metrics)


STEP = Step(
    "grade",
    VERSION,
    "check",
    Grade,
    check,
    run,
    is_current=is_current,
    resolve_options=resolve_options,
    compares_with=lambda options: options.against,
    first_row=first_row,
)
