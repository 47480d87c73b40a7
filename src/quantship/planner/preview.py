"""Preview a plan: what a run would reuse or redo and why, and the memory and disk it needs."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from quantship.data.shown import ShownRow
from quantship.errors import Problem, refuse_any
from quantship.planner.keys import COMPARED, HUB_FILES, changes, key_ingredients
from quantship.planner.plan import Plan
from quantship.planner.ties import PlannedStep
from quantship.progress import Progress
from quantship.serving.fit import GpuVerdict
from quantship.spec.graph import MODEL
from quantship.steps.common.contract import Outcome
from quantship.storage.digests import checkpoint_digest, digest_of
from quantship.storage.store import Entry, Store
from quantship.system.files import nearest_existing
from quantship.system.text import listed, size_text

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
    details: tuple[str, ...] = ()  # what else it will do, such as what it takes from a folder
    first_row: ShownRow | None = None  # of its data file, as the model will see it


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
    # With `target.gpu`: each checkpoint on it, by the step that writes it.
    gpu: Mapping[str, GpuVerdict] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"gpu": {id: found.to_json() for id, found in self.gpu.items()}}


def preview(plan: Plan, first_rows: Mapping[str, ShownRow] | None = None) -> Preview:
    """Preview a run, and refuse one that will not fit on disk.

    This hashes no large file, and writes nothing.
    """
    known = cache(plan.store.digests.known)  # many steps may read one file
    digests = {MODEL: plan.model.digest(known)}
    keys: dict[str, str | None] = {}
    steps = {}
    writes: list[tuple[Path, int]] = []
    elsewhere: dict[tuple[Path, int], None] = {}
    for step in plan.steps.values():
        node, checked = step.spec.node, step.checked
        keys[step.id], made, reason = _cache_status(plan, step, digests, keys, known)
        digests[step.id] = made if step.spec.step.kind == "transform" else digests[node.source]
        written = {plan.store.root: checked.disk, **checked.disk_elsewhere} if reason else {}
        # Every step has its own room in the store, but two may share one install of vLLM.
        writes += [new for new in written.items() if new[0] == plan.store.root]
        elsewhere |= {new: None for new in written.items() if new[0] != plan.store.root}
        needs = (checked.memory if reason else 0, sum(written.values()))
        steps[step.id] = StepPreview(
            step.spec.step.name,
            node.source,
            node.needs,
            checked.summary,
            not reason,
            reason,
            *needs,
            details=tuple(checked.details),
            first_row=(first_rows or {}).get(step.id),
        )
    writes += elsewhere
    memory = max(step.memory_bytes for step in steps.values())
    if memory and not plan.model.downloaded:
        writes.append((plan.model.path, plan.model.info.size))
    refuse_any(_disk_problems(writes))
    disk = sum(size for _, size in writes)
    store = str(plan.store.root)
    return Preview(
        plan.spec.name, plan.model.name, store, steps, plan.warnings, memory, disk, plan.on_gpu
    )


def look_up(
    store: Store, step: PlannedStep, key: str, checkpoint: str, progress: Progress | None
) -> Entry | Outcome | str | None:
    """Return a reusable result, or the name of its damaged file, or None if there is none."""
    kind, options = step.spec.step, step.checked.options
    if kind.recall:
        return kind.recall(options, key, checkpoint, store, progress)
    found = store.find(key, progress)
    if isinstance(found, Entry) and kind.is_current:
        return found if kind.is_current(options, found.metrics, checkpoint) else None
    return found


def _cache_status(
    plan: Plan,
    step: PlannedStep,
    digests: Mapping[str, str | None],
    keys: Mapping[str, str | None],
    known: Callable[[Path], str | None],
) -> tuple[str | None, str | None, str]:
    """Return the step's key and its output's digest, where known, and why it must run, if so."""
    store, kind, checkpoint = plan.store, step.spec.step, digests[step.spec.node.source]
    last = store.last_ingredients(plan.spec.name, step.id)
    inputs = {name: known(path) for name, path in step.checked.inputs.items()}
    if compared := step.spec.compared:
        inputs[COMPARED] = digests[compared]
    if plan.model.hub and step.takes_model_as_it_is:
        inputs[HUB_FILES] = plan.model.contents(known)
    keyed_ancestors = [key for name in step.keyed_ancestors if (key := keys[name])]
    if (
        not checkpoint
        or len(keyed_ancestors) < len(step.keyed_ancestors)
        or not all(inputs.values())
    ):
        waiting = _UNHASHED
        if step.producers and not checkpoint:
            waiting = f"it follows {step.producers[-1]}"
        elif compared in plan.steps and not inputs[COMPARED]:
            waiting = f"it compares with {compared}"
        return None, None, waiting if last else "not run before"

    ingredients = key_ingredients(kind, step.checked, checkpoint, inputs, keyed_ancestors)
    key = digest_of(ingredients)
    if step.forced:
        return key, None, "forced"
    found = look_up(store, step, key, checkpoint, None)
    if isinstance(found, str):
        return key, None, f"its stored {found} is damaged"
    if found:
        return key, checkpoint_digest(found.files) if isinstance(found, Entry) else None, ""
    if not last:
        return key, None, "not run before"
    stale = "another version is published" if store.folder(key).exists() else "its result is gone"
    return key, None, "; ".join(changes(last, ingredients)) or stale


def _disk_problems(writes: Sequence[tuple[Path, int]]) -> Iterator[Problem]:
    """Yield a problem for each disk that lacks room for the bytes to be written to it."""
    by_disk: dict[int, list[tuple[Path, int]]] = defaultdict(list)
    for folder, size in writes:
        if size:
            by_disk[nearest_existing(folder).stat().st_dev].append((folder, size))
    for shares in by_disk.values():
        needed = sum(size for _, size in shares)
        free = shutil.disk_usage(nearest_existing(shares[0][0])).free
        if needed > free:
            yield Problem(
                f"the run needs about {size_text(needed)} on this disk, which has "
                f"{size_text(free)} free",
                listed(dict.fromkeys(folder for folder, _ in shares)),
                "Run `quantship gc`, free some space, or choose another `--store` or `to`.",
                "disk",
            )
