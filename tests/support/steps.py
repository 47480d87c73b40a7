"""Run a step's `check` and `run` in this process, which saves the seconds that a child costs.

All else is as the runner has it: what crosses to the child is pickled, digests are of contents,
scratch space is removed, and the output must be what `check` promised.
"""

import json
import pickle
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.steps import STEPS
from quantship.steps.common.contract import Ancestor, Job, Outcome, Source
from quantship.steps.common.options import Target
from quantship.steps.merge import Merge
from quantship.storage.digests import Digests, checkpoint_digest
from quantship.storage.store import Store
from quantship.system.machine import package_versions


@dataclass(frozen=True)
class Ran:
    path: Path
    outcome: Outcome
    ancestors: tuple

    @property
    def metrics(self):
        return self.outcome.metrics

    @property
    def weights(self):
        return (self.path / "model.safetensors").read_bytes()

    @property
    def notes(self):
        return " ".join(self.outcome.notes)


def _source(path):
    """With a digest of its contents, made as the runner makes that of a step's output."""
    files = Digests(None).listing(path)
    return Source(path, checkpoint_digest(files), None, files)


def _as_sent(value):
    return pickle.loads(pickle.dumps(value))


def run_as_sent(uses, options, job):
    """Run a step on copies that were pickled, as a child's are, and send its outcome back so."""
    return _as_sent(STEPS[uses].run(*_as_sent((options, job))))


def check_step(uses, model, target=None, **options):
    step, path = STEPS[uses], model.path if isinstance(model, Ran) else model
    merges = [a.options for a in getattr(model, "ancestors", ()) if isinstance(a.options, Merge)]
    quantized = any(a.id == "quantize" for a in getattr(model, "ancestors", ()))
    info = replace(
        describe(local_folder(path)),
        is_merged=bool(merges),
        is_quantized_here=quantized,
        merged_adapters=tuple(adapter.path for merge in merges for adapter in merge.adapter),
    )
    settings = step.options.model_validate(options)
    if step.resolve_options:
        settings = step.resolve_options(settings, info, [])
    return step.check(settings, info, Target(**target or {}))


def run_step(uses, model, work, target=None, journal=None, compared=None, **options):
    """`model` is a folder, or the result of the step before."""
    step, checked = STEPS[uses], check_step(uses, model, target, **options)
    path, ancestors = (model.path, model.ancestors) if isinstance(model, Ran) else (model, ())
    folder = Path(tempfile.mkdtemp(prefix=uses, dir=work))
    given = _source(path)
    first = ancestors[0].given if ancestors else given
    job = Job(
        name="test",
        key=folder.name,
        target=Target(**target or {}),
        given=given,
        model={"name": str(first.path), "digest": first.digest},
        ancestors=ancestors,
        output=folder / "checkpoint",
        scratch=folder / "scratch",
        journal=journal or folder / "journal",
        store=Store(work / "store"),
        compared=compared and _source(compared),
    )
    job.scratch.mkdir()
    outcome = run_as_sent(uses, checked.options, job)
    shutil.rmtree(job.scratch)
    if not work.is_relative_to(path):
        assert _source(path) == given, "a step must not change its input"
    if makes := step.kind == "transform":
        _assert_as_promised(path := job.output, checked.model, outcome)
    record = {
        "uses": uses,
        "from": ancestors[-1].id if ancestors else "model",
        "key": job.key,
        "options": checked.options.model_dump(mode="json"),
        "inputs": {name: job.digests.of(file) for name, file in checked.inputs.items()},
        "versions": package_versions(),
        "metrics": json.loads(json.dumps(outcome.metrics, allow_nan=False)),
        "notes": list(outcome.notes),
    }
    ancestor = Ancestor(
        uses, checked.options, given, _source(path) if makes else given, makes, record
    )
    return Ran(path, outcome, (*ancestors, ancestor))


def _assert_as_promised(output, planned, outcome):
    written, files = describe(local_folder(output)), Digests(None).listing(output)
    hashed = {name: files[name]["sha256"] for name in outcome.digests}
    assert outcome.digests == hashed, "the store trusts the digests that a step reports"
    if "cost" in outcome.metrics.get("mix", ()):  # the plan's mix only stands in for this one
        assert written.packed.keys() == planned.packed.keys(), "the plan must know what is packed"
        assert written.size == outcome.metrics["bytes"]
        return
    assert written.tensors == planned.tensors, "the plan must foresee every tensor"
    schemes = [{m: (p.format, p.scheme) for m, p in i.packed.items()} for i in (written, planned)]
    assert schemes[0] == schemes[1], "the plan must foresee how each layer is packed"
