"""One step: make its key, then reuse its result or make it."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.errors import FailedError, Problem
from quantship.keys import Ingredients, checkpoint_digest, key_ingredients
from quantship.machine import package_versions
from quantship.planner.plan import Plan, PlannedStep
from quantship.planner.preview import look_up
from quantship.progress import Progress
from quantship.runner.resources import reserved
from quantship.spec.graph import MODEL
from quantship.steps.contract import Ancestor, Job, Outcome, Source
from quantship.store.digests import digest_of
from quantship.store.entries import CHECKPOINT, LOG, Entry
from quantship.store.history import RunFolder
from quantship.supervisor import supervise


@dataclass(frozen=True)
class Passed:
    """A step that passed, as later steps need it."""

    entry: Entry
    cached: bool
    model: Source
    given: Source
    yielded: Source
    read: Mapping[Path, str]  # the user's files that it rests on, as they were when hashed


def execute(
    plan: Plan, step: PlannedStep, passed: Mapping[str, Passed], run: RunFolder, progress: Progress
) -> Passed:
    store, kind, source = plan.store, step.spec.step, step.spec.node.source
    read: dict[Path, str] = {}

    def hashed(path: Path) -> str:
        return read.setdefault(path, store.digests.of(path, progress))

    if source == MODEL:
        model = given = Source(plan.origin.path, str(plan.origin.digest(hashed)), plan.origin.hub)
    else:
        model, given = passed[source].model, passed[source].yielded
        if not step.makers:  # still the user's own files
            read |= passed[source].read
    inputs = {name: hashed(path) for name, path in step.forecast.inputs.items()}
    if kind.reads_ancestors and kind.kind != "publish":
        read |= {path: digest for id in step.makers for path, digest in passed[id].read.items()}
    cited = [passed[id].entry.key for id in step.cited]
    ingredients = key_ingredients(kind, step.forecast, given.digest, inputs, cited)
    key = digest_of(ingredients)

    run.hold(store.folder(key))
    with store.claim(key, lambda: progress("waiting for another run of the same step")):
        found = None if step.forced else _find(plan, step, key, ingredients, progress)
        if isinstance(found, Entry):
            entry = found
        else:
            with store.staging(key) as staged, store.journal(key, step.forced) as journal:
                job = Job(
                    name=plan.spec.name,
                    key=key,
                    target=plan.spec.target,
                    given=given,
                    model={"name": plan.origin.name, "digest": model.digest},
                    ancestors=[
                        _ancestor(plan.steps[id], passed[id], step) for id in step.ancestors
                    ],
                    output=staged / CHECKPOINT,
                    scratch=staged / "scratch",
                    journal=journal,
                    digests=store.digests,
                    git=vars(plan.git) if plan.git else None,
                )
                entry = _make(plan, step, job, ingredients, read, run.log(step.id), progress)
            if found:
                repaired = f"Its stored {found} was damaged, so the step was run again."
                entry = replace(entry, notes=[*entry.notes, repaired])
    store.record_ingredients(plan.spec.name, step.id, ingredients)

    yielded = given
    if kind.kind == "transform":
        yielded = Source(store.folder(key) / CHECKPOINT, checkpoint_digest(entry.files))
    return Passed(entry, isinstance(found, Entry), model, given, yielded, read)


def _find(
    plan: Plan, step: PlannedStep, key: str, ingredients: Ingredients, progress: Progress
) -> Entry | str | None:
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
    forecast, timeout = step.forecast, step.spec.timeout
    with reserved(forecast.memory, forecast.gpus, progress) as variables:
        if plan.has_branches and "OMP_WAIT_POLICY" not in os.environ:
            variables["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the others
        outcome = supervise(kind.name, forecast.options, job, variables, log, timeout, progress)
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


def _ancestor(earlier: PlannedStep, passed: Passed, step: PlannedStep) -> Ancestor:
    entry, options = passed.entry, earlier.forecast.options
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
    return Ancestor(earlier.id, options, passed.given, earlier.id in step.makers, record)
