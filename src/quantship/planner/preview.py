"""What a run would reuse, what it would redo and why, and what that needs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from quantship.keys import changes, checkpoint_digest, key_ingredients
from quantship.planner.plan import Plan, PlannedStep
from quantship.spec.graph import MODEL
from quantship.store.digests import digest_of
from quantship.store.entries import Entry

_UNHASHED = "a large input is new or was touched, and the run will hash it"


@dataclass(frozen=True)
class StepPreview:
    uses: str
    source: str
    needs: tuple[str, ...]
    summary: str
    cached: bool
    reason: str  # why it is not cached
    memory_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Preview:
    """What `quantship.plan` returns."""

    name: str
    model: str
    store: str
    steps: Mapping[str, StepPreview]
    warnings: list[str]
    memory_bytes: int
    disk_bytes: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def preview(plan: Plan) -> Preview:
    """Hashes no large file, and writes nothing."""
    digests = {MODEL: plan.origin.digest(plan.store.digests.known)}
    keys: dict[str, str | None] = {}
    steps = {}
    for step in plan.steps.values():
        node, forecast = step.spec.node, step.forecast
        keys[step.id], made, reason = _look_up(plan, step, digests[node.source], keys)
        digests[step.id] = made if step.spec.step.kind == "transform" else digests[node.source]
        needs = (forecast.memory, forecast.disk) if reason else (0, 0)
        steps[step.id] = StepPreview(
            step.spec.step.name,
            node.source,
            node.needs,
            forecast.summary,
            not reason,
            reason,
            *needs,
        )
    memory = max(step.memory_bytes for step in steps.values())
    disk = sum(step.disk_bytes for step in steps.values())
    if memory and not plan.origin.downloaded:
        disk += plan.origin.info.size
    store = str(plan.store.root)
    return Preview(plan.spec.name, plan.origin.name, store, steps, plan.warnings, memory, disk)


def _look_up(
    plan: Plan, step: PlannedStep, checkpoint: str | None, keys: Mapping[str, str | None]
) -> tuple[str | None, str | None, str]:
    """The step's key and its output's digest, where known, and why it has to run, if it does."""
    store, kind = plan.store, step.spec.step
    last = store.last_ingredients(plan.spec.name, step.id)
    inputs = {name: store.digests.known(path) for name, path in step.forecast.inputs.items()}
    cited = [key for name in step.cited if (key := keys[name])]
    if not checkpoint or len(cited) < len(step.cited) or not all(inputs.values()):
        waiting = f"it follows {step.makers[-1]}" if step.makers and not checkpoint else _UNHASHED
        return None, None, waiting if last else "not run before"

    ingredients = key_ingredients(kind, step.forecast, checkpoint, inputs, cited)
    key = digest_of(ingredients)
    if step.forced:
        return key, None, "forced"
    found = (
        kind.recall(step.forecast.options, key, store.digests, None)
        if kind.recall
        else store.find(key)
    )
    if isinstance(found, str):
        return key, None, f"its stored {found} is damaged"
    if found:
        return key, checkpoint_digest(found.files) if isinstance(found, Entry) else None, ""
    if not last:
        return key, None, "not run before"
    return key, None, "; ".join(changes(last, ingredients)) or "its result is gone"
