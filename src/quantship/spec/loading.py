"""A spec file as a checked `Spec`, or every problem with it at once."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from quantship.errors import refusal, refuse_any
from quantship.spec.document import Document, Location, nearest_place, read_document
from quantship.spec.graph import MODEL, Node, in_running_order
from quantship.spec.operation import Runner, Schedule, Trigger
from quantship.spec.overrides import apply_override
from quantship.spec.validation import keys_of, validate
from quantship.steps import STEPS
from quantship.steps.common.contract import Step
from quantship.steps.common.locations import SpecContext, model_location
from quantship.steps.common.options import Duration, OneOrMore, Options, Target, invalid
from quantship.system.text import natural_order, suggestion

MAX_STEPS = 200
_DEPLOYED = {"name", "schedule", "trigger", "steps"}
_FOR_ANCHORS = ("x-", ".")  # top-level keys that only hold what aliases refer to


def _safe_name(pattern: str, others: str) -> AfterValidator:
    """Names become file names in the store."""

    def check(name: str) -> str:
        if not re.fullmatch(pattern, name) or len(name.encode()) > 100:
            raise invalid(f"`{name}` cannot be a name", f"Use up to 100 letters, digits, {others}.")
        return name

    return AfterValidator(check)


def _known_step(name: str) -> str:
    if name not in STEPS:
        raise invalid(f"there is no step `{name}`", suggestion(name, STEPS))
    return name


class Header(Options):
    """The spec's top level."""

    name: Annotated[str, _safe_name(r"\w[\w.-]*", "`-`, `_` and `.`")] | None = None
    model: Annotated[str, Field(min_length=1), AfterValidator(model_location)] | None = None
    target: Annotated[Target, BeforeValidator(lambda value: value or {})] = Target()
    schedule: Schedule | None = None
    trigger: Trigger | None = None
    runner: Runner | None = None
    steps: Annotated[list[Any], Field(min_length=1, max_length=MAX_STEPS)]


class Wiring(Options):
    """The keys that every step has."""

    uses: Annotated[str, AfterValidator(str.lower), AfterValidator(_known_step)]
    id: Annotated[str, _safe_name(r"\w[\w-]*", "`-` and `_`")] | None = None
    source: str | None = Field(None, alias="from")
    needs: Annotated[tuple[str, ...], OneOrMore] = ()
    retries: Annotated[int, Field(ge=0, le=100)] = 2
    timeout: Duration | None = None


@dataclass(frozen=True)
class StepSpec:
    node: Node
    step: Step[Any]
    options: Options
    retries: int
    timeout: float | None
    place: str

    @property
    def id(self) -> str:
        return self.node.id


@dataclass(frozen=True)
class Spec:
    path: Path
    name: str
    model: str | None  # an absolute folder, or a hub name
    target: Target
    names_target: bool
    steps: tuple[StepSpec, ...]  # in running order
    schedule: Schedule | None
    trigger: Trigger | None
    runner: Runner | None
    places: Mapping[Location, str]  # the file and line of every value

    def place(self, *location: str | int) -> str:
        """Return the file and line of a value, or of the nearest one that contains it."""
        return nearest_place(self.places, location, str(self.path))


def name_from(title: str) -> str:
    return (
        re.sub(r"[^\w.-]+", "-", title).strip(".-").encode()[:100].decode(errors="ignore")
        or "export"
    )


def load_spec(path: Path, overrides: Sequence[str] = (), around: SpecContext | None = None) -> Spec:
    around = around or SpecContext()
    document = read_document(path, reads_environment=not around.elsewhere)
    if not isinstance(document.data, dict):
        remedy = "A spec is a YAML mapping with `model:` and a list of `steps:`."
        raise refusal("this is not a spec", f"{path}:1", remedy)
    for assignment in overrides:
        apply_override(document, assignment, keys_of(Header))

    path = Path(os.path.abspath(path))  # noqa: PTH100 - a linked spec keeps the link's folder
    around = replace(around, folder=path.parent)
    own = {key: value for key, value in document.data.items() if not key.startswith(_FOR_ANCHORS)}
    header = validate(Header, own, document, (), around)
    listed = own.get("steps")
    steps = _steps(listed[:MAX_STEPS] if isinstance(listed, list) else [], document, around)
    refuse_any(sorted(document.problems, key=lambda problem: natural_order(problem.place)))
    if not header:  # it has values that only the other machine's environment can give
        header = Header.model_validate({k: own[k] for k in own.keys() & _DEPLOYED}, context=around)
    return Spec(
        path,
        header.name or name_from(path.stem),
        header.model,
        header.target,
        "target" in header.model_fields_set,
        tuple(steps) if around.elsewhere else _gate_publishing(steps),
        header.schedule,
        header.trigger,
        header.runner,
        document.places,
    )


def _steps(listed: list[Any], document: Document, around: SpecContext) -> list[StepSpec]:
    nodes: list[Node] = []
    specs: dict[Node, StepSpec] = {}
    wiring_keys = keys_of(Wiring)
    for position, entry in enumerate(listed):
        at = ("steps", position)
        if not isinstance(entry, dict):
            document.complain(at, "a step must be a mapping", "Write it as `- uses: NAME`.")
            continue
        shared = {key: value for key, value in entry.items() if key in wiring_keys}
        own = {key: value for key, value in entry.items() if key not in wiring_keys}
        wiring = validate(Wiring, shared, document, at, around)
        step = STEPS.get(str(entry.get("uses")).lower())
        options = validate(step.options, own, document, at, around, wiring_keys) if step else None
        # Built from the raw entry, so that the graph is checked even when an option is wrong.
        needs = entry.get("needs") or []
        node = Node(
            position,
            id=str(entry.get("id") or str(entry.get("uses")).lower()),
            source=str(entry.get("from") or (nodes[-1].id if nodes else MODEL)),
            needs=tuple(map(str, needs if isinstance(needs, list) else [needs])),
        )
        nodes.append(node)
        if wiring and step and options is not None:
            place = document.place(at)
            specs[node] = StepSpec(node, step, options, wiring.retries, wiring.timeout, place)
    return [specs[node] for node in in_running_order(nodes, document) if node in specs]


def _gate_publishing(steps: list[StepSpec]) -> tuple[StepSpec, ...]:
    """A publish waits for every check of its checkpoint, even one on a side branch."""
    maker = {MODEL: MODEL}
    for spec in steps:
        maker[spec.id] = spec.id if spec.step.kind == "transform" else maker[spec.node.source]
    for spec in [spec for spec in steps if spec.step.kind == "publish"]:
        before = ancestry(steps)
        gates = [
            other.id
            for other in steps
            if other.step.kind == "check"
            and maker[other.id] == maker[spec.id]
            and other.id not in before[spec.id]
            and spec.id not in before[other.id]
        ]
        gated = replace(spec, node=replace(spec.node, needs=(*spec.node.needs, *gates)))
        steps = [gated if other.id == spec.id else other for other in steps]
        by_node = {other.node: other for other in steps}
        steps = [by_node[node] for node in in_running_order(list(by_node), Document(""))]
    return tuple(steps)


def ancestry(steps: Sequence[StepSpec]) -> dict[str, set[str]]:
    """For steps in running order: all that must pass before each."""
    before: dict[str, set[str]] = {}
    for spec in steps:
        before[spec.id] = {a for name in spec.node.upstream for a in (name, *before[name])}
    return before
