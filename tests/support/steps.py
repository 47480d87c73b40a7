"""Run a step's `check` and `run` in this process, which saves the seconds that a child costs."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.steps import STEPS
from quantship.steps.common.contract import Ancestor, Job, Outcome, Source
from quantship.steps.common.options import Target
from quantship.steps.merge import Merge
from quantship.storage.digests import Digests


@dataclass(frozen=True)
class Ran:
    path: Path
    outcome: Outcome
    ancestors: tuple

    @property
    def metrics(self):
        return self.outcome.metrics

    @property
    def notes(self):
        return " ".join(self.outcome.notes)


def check_step(uses, model, target=None, **options):
    step, path = STEPS[uses], model.path if isinstance(model, Ran) else model
    settings = step.options.model_validate(options)
    merged = any(isinstance(a.options, Merge) for a in getattr(model, "ancestors", ()))
    return step.check(
        settings, replace(describe(local_folder(path)), is_merged=merged), Target(**target or {})
    )


def run_step(uses, model, work, target=None, journal=None, **options):
    """`model` is a folder, or the result of the step before."""
    step, checked = STEPS[uses], check_step(uses, model, target, **options)
    path, ancestors = (model.path, model.ancestors) if isinstance(model, Ran) else (model, ())
    folder = Path(tempfile.mkdtemp(prefix=uses, dir=work))
    given = Source(path, str(path))
    job = Job(
        name="test",
        key=folder.name,
        target=Target(**target or {}),
        given=given,
        model={"name": str(path)},
        ancestors=ancestors,
        output=folder / "checkpoint",
        scratch=folder,
        journal=journal or folder / "journal",
        digests=Digests(folder / "digests"),
    )
    outcome = step.run(checked.options, job)
    makes, record = (
        step.kind == "transform",
        {"uses": uses, "metrics": outcome.metrics, "notes": []},
    )
    if makes:
        written = describe(local_folder(path := job.output))
        assert written.tensors == checked.model.tensors, "the plan must foresee every tensor"
    return Ran(path, outcome, (*ancestors, Ancestor(uses, checked.options, given, makes, record)))
