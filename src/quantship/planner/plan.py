"""Carry a description of the model through every step's `check`."""

import importlib.util
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem, RefusedError, refuse_any
from quantship.machine import assuming_gpus
from quantship.planner.ends import judge_ends
from quantship.planner.origin import Origin, find_origin
from quantship.remote.git import GitSource
from quantship.spec.graph import MODEL
from quantship.spec.loading import Spec, StepSpec, ancestry, load_spec
from quantship.steps.contract import Forecast
from quantship.steps.places import Surroundings
from quantship.store.entries import Store
from quantship.text import suggestion


@dataclass(frozen=True)
class PlannedStep:
    spec: StepSpec
    forecast: Forecast
    ancestors: tuple[str, ...]  # all that must pass first, in running order
    makers: tuple[str, ...]  # those of them that its checkpoint was made by
    forced: bool

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def cited(self) -> tuple[str, ...]:
        """The ancestors whose keys are part of its own. A publish records them all."""
        step = self.spec.step
        if not step.reads_ancestors:
            return ()
        return self.ancestors if step.kind == "publish" else self.makers


@dataclass(frozen=True)
class Plan:
    spec: Spec
    origin: Origin
    steps: Mapping[str, PlannedStep]  # in running order
    store: Store
    overrides: tuple[str, ...]
    serving_warnings: tuple[str, ...]
    git: GitSource | None

    @property
    def has_branches(self) -> bool:
        return any(len(step.ancestors) < n for n, step in enumerate(self.steps.values()))

    @property
    def warnings(self) -> list[str]:
        of_steps = (f"{s.id}: {w}" for s in self.steps.values() for w in s.forecast.warnings)
        of_model = (f"model: {warning}" for warning in self.origin.info.warnings)
        return list(dict.fromkeys([*of_model, *of_steps, *self.serving_warnings]))


def make_plan(
    path: Path,
    root: Path,
    overrides: Sequence[str] = (),
    force: Collection[str] = (),
    git: GitSource | None = None,
    direct: bool = False,
) -> Plan:
    """`root` is the store's. A `direct` run stays on this machine, whatever its `runner`."""
    (store := Store(root)).check()
    spec = load_spec(path, overrides, Surroundings(mirrors=store.mirrors))
    spec = replace(spec, runner=None) if direct else spec
    ids = [step.id for step in spec.steps]
    unknown = [name for name in force if name not in ids]
    refuse_any(Problem(f"`{n}` is not a step", "--force", suggestion(n, ids)) for n in unknown)
    origin = find_origin(spec)
    with assuming_gpus(spec.runner.gpus if spec.runner else None):
        steps, warnings = _forecast(spec, origin, force)
    plan = Plan(spec, origin, steps, store, tuple(overrides), tuple(warnings), git)
    refuse_any(_misplaced(plan))
    return plan


def _misplaced(plan: Plan) -> Iterator[Problem]:
    if plan.spec.runner and not importlib.util.find_spec("prefect_ray"):
        yield Problem(
            "`runner` needs prefect-ray", str(plan.spec.path), "Install `quantship[ray]`."
        )
    for step in plan.steps.values():
        if plan.spec.runner and step.forecast.gpus.pinned is not None:
            yield Problem("Ray chooses each step's GPU", step.spec.place, "Write `device: cuda`.")
        to = getattr(step.spec.options, "to", None)
        if plan.git and isinstance(to, Path) and to.is_relative_to(plan.store.root):
            cause = "`to` would be inside a temporary checkout"
            yield Problem(cause, step.spec.place, "Give an absolute folder or a URL.")


def _forecast(
    spec: Spec, origin: Origin, force: Collection[str]
) -> tuple[dict[str, PlannedStep], list[str]]:
    models: dict[str, ModelInfo] = {MODEL: origin.info}
    makers: dict[str, tuple[str, ...]] = {MODEL: ()}
    before = ancestry(spec.steps)
    steps, problems = {}, []
    for step in spec.steps:
        source, transforms = step.node.source, step.step.kind == "transform"
        makers[step.id] = (*makers[source], step.id) if transforms else makers[source]
        if source not in models:
            continue  # its input cannot be described, and we have already said why
        try:
            options = step.options
            if foresee := step.step.foresee:
                later = [other.options for other in spec.steps if step.id in before[other.id]]
                options = foresee(options, models[source], later)
            forecast = step.step.check(options, models[source], spec.target)
        except RefusedError as error:
            problems += [problem.within(f"{step.place}: {step.id}") for problem in error.problems]
            if not transforms:
                models[step.id] = models[source]
            continue
        models[step.id] = forecast.model
        ancestors = tuple(other.id for other in spec.steps if other.id in before[step.id])
        steps[step.id] = PlannedStep(step, forecast, ancestors, makers[source], step.id in force)
    unservable, warnings = judge_ends(spec, models, makers)
    refuse_any([*problems, *unservable])
    return steps, warnings
