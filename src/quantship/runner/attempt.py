"""One attempt at one step: back off, compute its key, then reuse its stored result or run it.

An attempt can be made on any machine that sees the store.
"""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.errors import (
    FailedError,
    Problem,
    QuantshipError,
    RefusedError,
    TransientError,
    expected,
)
from quantship.planner.keys import Ingredients, checkpoint_digest, key_ingredients
from quantship.planner.plan import Plan, PlannedStep
from quantship.planner.preview import look_up
from quantship.progress import Progress
from quantship.runner.resources import reserved
from quantship.runner.results import Finished, Listener, Retrying, Started, StepResult, Working
from quantship.runner.supervisor import supervise
from quantship.spec.graph import MODEL
from quantship.steps.common.contract import Ancestor, Job, Outcome, Source
from quantship.storage.digests import digest_of
from quantship.storage.history import RunFolder
from quantship.storage.store import CHECKPOINT, LOG, Entry
from quantship.system.cpu import thread_variables
from quantship.system.machine import package_versions

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 300.0


@dataclass(frozen=True)
class PassedStep:
    """A step that passed, as later steps need it."""

    entry: Entry
    cached: bool
    model: Source
    given: Source
    yielded: Source
    read: Mapping[Path, str]  # the user's files that it rests on, as they were when hashed


class StoppedError(QuantshipError):
    """The run was interrupted or cancelled."""


def stopped() -> StoppedError:
    return StoppedError(
        Problem("the run was interrupted", remedy="The next run goes on from here.")
    )


def failure(error: QuantshipError) -> StepResult:
    """Build the result of a step that raised `error`."""
    return StepResult(
        status="failed",
        summary=error.problems[0].message,
        metrics=getattr(error, "metrics", {}),
        problems=error.problems,
        refused=isinstance(error, RefusedError),
    )


def attempt(
    plan: Plan,
    folder: RunFolder,
    id: str,
    passed: Mapping[str, PassedStep],
    before: StepResult,
    listener: Listener,
    is_stopped: Callable[[], bool],
) -> PassedStep:
    """Make one attempt at a step, and report its events to `listener`.

    `before` is the step's result so far. After a TransientError, the caller may try again.
    """
    step, log = plan.steps[id], folder.log(id)

    def progress(activity: str, done: int = 0, total: int = 0, /) -> None:
        if is_stopped():
            raise stopped()
        listener(Working(id, activity, done, total))

    # We wait here and not in Prefect's retry delay, which nothing can interrupt.
    resume = time.time() + (_backoff_seconds(before.attempts) if before.attempts else 0)
    while time.time() < resume and not is_stopped():
        time.sleep(0.1)
    if is_stopped() and not before.attempts:
        raise stopped()
    now, attempts = time.time(), before.attempts + 1

    def timed(result: StepResult) -> StepResult:
        seconds = round(before.seconds + time.time() - now, 3)
        result = replace(result, attempts=attempts, started=before.started or now, seconds=seconds)
        return replace(result, log=log) if log.exists() else result

    listener(Started(id, timed(StepResult("running"))))
    try:
        progress("checking the store")
        done = _reuse_or_run(plan, step, passed, folder, progress)
    except KeyboardInterrupt:
        listener(Finished(id, timed(failure(stopped()))))
        raise
    except Exception as raised:
        if not (error := expected(raised)):
            raise
        result = timed(failure(error))
        if isinstance(error, TransientError) and attempts <= step.spec.retries:
            listener(Retrying(id, replace(result, status="running"), _backoff_seconds(attempts)))
        else:
            listener(Finished(id, result))
        raise error from None
    listener(Finished(id, timed(_success(plan, done))))
    return done


def _backoff_seconds(attempts: int) -> float:
    return min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** (attempts - 1))


def _success(plan: Plan, passed: PassedStep) -> StepResult:
    entry, kept_log = passed.entry, plan.store.folder(passed.entry.key) / LOG
    published = Path(entry.metrics.get("location", ""))
    return StepResult(
        status="cached" if passed.cached else "done",
        summary=entry.summary,
        checkpoint=published if published.is_absolute() else passed.yielded.path,
        metrics=entry.metrics,
        notes=entry.notes,
        log=kept_log if kept_log.exists() else None,
        key=entry.key,
        inputs=entry.ingredients["inputs"],
    )


def _reuse_or_run(
    plan: Plan,
    step: PlannedStep,
    passed: Mapping[str, PassedStep],
    run: RunFolder,
    progress: Progress,
) -> PassedStep:
    """Compute the step's key and, under that key's lock, reuse its entry or make one."""
    store, kind, source = plan.store, step.spec.step, step.spec.node.source
    read: dict[Path, str] = {}

    def hashed(path: Path) -> str:
        return read.setdefault(path, store.digests.of(path, progress))

    if source == MODEL:
        files = {n: store.digests.entry(p) for n, p in plan.model.files.items()}
        model = given = Source(
            plan.model.path, str(plan.model.digest(hashed)), plan.model.hub, files
        )
    else:
        model, given = passed[source].model, passed[source].yielded
        if not step.producers:  # still the user's own files
            read |= passed[source].read
    inputs = {name: hashed(path) for name, path in step.checked.inputs.items()}
    if kind.reads_ancestors and kind.kind != "publish":
        read |= {path: digest for id in step.producers for path, digest in passed[id].read.items()}
    keyed_ancestors = [passed[id].entry.key for id in step.keyed_ancestors]
    ingredients = key_ingredients(kind, step.checked, given.digest, inputs, keyed_ancestors)
    key = digest_of(ingredients)

    run.hold(store.folder(key))
    with store.claim(key, lambda: progress("waiting for another run of the same step")):
        found = None if step.forced else _cached(plan, step, key, ingredients, progress)
        if isinstance(found, Entry):
            entry = found
        else:
            with store.staging(key) as staged, store.journal(key, step.forced) as journal:
                job = Job(
                    name=plan.spec.name,
                    key=key,
                    target=plan.spec.target,
                    given=given,
                    model={"name": plan.model.name, "digest": model.digest},
                    ancestors=[
                        _ancestor(plan.steps[id], passed[id], step) for id in step.ancestors
                    ],
                    output=staged / CHECKPOINT,
                    scratch=staged / "scratch",
                    journal=journal,
                    store=store,
                    forced=step.forced,
                    git=vars(plan.git) if plan.git else None,
                )
                entry = _make(plan, step, job, ingredients, read, run.log(step.id), progress)
            if found:
                repaired = f"Its stored {found} was damaged, so the step was run again."
                entry = replace(entry, notes=[*entry.notes, repaired])
    store.record_ingredients(plan.spec.name, step.id, ingredients)

    yielded = given
    if kind.kind == "transform":
        yielded = Source(
            store.folder(key) / CHECKPOINT, checkpoint_digest(entry.files), None, entry.files
        )
    return PassedStep(entry, isinstance(found, Entry), model, given, yielded, read)


def _cached(
    plan: Plan, step: PlannedStep, key: str, ingredients: Ingredients, progress: Progress
) -> Entry | str | None:
    """Return a reusable entry, or the name of its damaged file, or None if there is none."""
    found = look_up(plan.store, step, key, ingredients["checkpoint"], progress)
    return _entry(key, ingredients, found) if isinstance(found, Outcome) else found


def _make(
    plan: Plan,
    step: PlannedStep,
    job: Job,
    ingredients: Ingredients,
    read: Mapping[Path, str],
    log: Path,
    progress: Progress,
) -> Entry:
    kind, store = step.spec.step, plan.store
    job.scratch.mkdir()
    checked, timeout = step.checked, step.spec.timeout
    with reserved(checked.memory, checked.gpus, progress) as gpu_variables:
        variables = gpu_variables | thread_variables(has_company=plan.has_branches)
        outcome = supervise(kind.name, checked.options, job, variables, log, timeout, progress)
    for path, digest in read.items():
        if store.digests.of(path, progress) != digest:
            remedy = "Nothing was kept. Run again once the file is no longer being written."
            raise FailedError(Problem("this file changed during the run", str(path), remedy))
    entry = _entry(job.key, ingredients, outcome)
    if kind.recall:
        return entry
    for name, digest in outcome.digests.items():
        store.digests.remember(job.output / name, digest)
    entry = replace(entry, files=store.digests.listing(job.output, progress))
    shutil.rmtree(job.scratch)
    shutil.copyfile(log, job.output.parent / LOG)
    store.commit(entry, job.output.parent)
    return entry


def _entry(key: str, ingredients: Ingredients, outcome: Outcome) -> Entry:
    return Entry(
        key=key,
        ingredients=ingredients,
        files={},
        summary=outcome.summary,
        metrics=outcome.metrics,
        notes=list(outcome.notes),
        versions=package_versions(),
    )


def _ancestor(earlier: PlannedStep, passed: PassedStep, step: PlannedStep) -> Ancestor:
    """Describe an earlier step to a later one, with the record that a manifest keeps."""
    entry, options = passed.entry, earlier.checked.options
    record: dict[str, Any] = {
        "uses": earlier.spec.step.name,
        "from": earlier.spec.node.source,
        "key": entry.key,
        "options": options.model_dump(mode="json"),
        "inputs": entry.ingredients["inputs"],
        "versions": entry.versions,
        "metrics": entry.metrics,
        "notes": entry.notes,
    }
    return Ancestor(
        earlier.id, options, passed.given, passed.yielded, earlier.id in step.producers, record
    )
