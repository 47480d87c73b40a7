"""Load a spec file as a checked `Spec`, or refuse it with every problem, each at its line."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from quantship.errors import refusal, refuse_any
from quantship.spec.document import Document, Location, apply_override, nearest_place, read_document
from quantship.spec.graph import MODEL, Node, Precedence, in_running_order
from quantship.spec.schema import MAX_STEPS, Runner, Schedule, StepKeys, TopLevel, Trigger
from quantship.steps import STEPS
from quantship.steps.common.contract import Step
from quantship.steps.common.locations import SpecContext
from quantship.steps.common.options import Options, Target
from quantship.system.files import absolute_path
from quantship.system.text import natural_order, suggestion

_DEPLOYED = {"name", "schedule", "trigger", "steps"}
_FOR_ANCHORS = ("x-", ".")  # top-level keys that only hold what aliases refer to

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class StepSpec:
    """One step of a spec: its place in the graph, its kind and its validated options."""

    node: Node
    step: Step[Any]
    options: Options
    retries: int
    timeout: float | None
    place: str

    @property
    def id(self) -> str:
        return self.node.id

    @property
    def compared(self) -> str | None:
        """The step, or `model`, whose checkpoint this one is measured against."""
        return self.step.compares_with(self.options) if self.step.compares_with else None


@dataclass(frozen=True)
class Spec:
    """A validated spec."""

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


def load_spec(
    path: Path, overrides: Sequence[str] = (), context: SpecContext | None = None
) -> Spec:
    """Read, override and validate a spec. Its remote inputs are left for the planner to fetch."""
    context = context or SpecContext()
    document = read_document(path, reads_environment=not context.deploying)
    if not isinstance(document.data, dict):
        remedy = "A spec is a YAML mapping with `model:` and a list of `steps:`."
        raise refusal("this is not a spec", f"{path}:1", remedy)
    for assignment in overrides:
        apply_override(document, assignment, _keys_of(TopLevel))

    path = absolute_path(path)  # a linked spec keeps the link's folder
    context = replace(context, folder=path.parent)
    own = {key: value for key, value in document.data.items() if not key.startswith(_FOR_ANCHORS)}
    header = _validate(TopLevel, own, document, (), context)
    listed = own.get("steps")
    steps = _steps(listed[:MAX_STEPS] if isinstance(listed, list) else [], document, context)
    refuse_any(sorted(document.problems, key=lambda problem: natural_order(problem.place)))
    if not header:  # it has values that only the other machine's environment can give
        header = TopLevel.model_validate(
            {k: own[k] for k in own.keys() & _DEPLOYED}, context=context
        )
    return Spec(
        path,
        header.name or name_from(path.stem),
        header.model,
        header.target,
        "target" in header.model_fields_set,
        tuple(steps) if context.deploying else _gate_publishing(steps),
        header.schedule,
        header.trigger,
        header.runner,
        document.places,
    )


def name_from(title: str) -> str:
    """Turn a file's or a folder's name into a valid spec name."""
    return (
        re.sub(r"[^\w.-]+", "-", title).strip(".-").encode()[:100].decode(errors="ignore")
        or "export"
    )


def _steps(listed: list[Any], document: Document, context: SpecContext) -> list[StepSpec]:
    nodes: list[Node] = []
    specs: dict[Node, StepSpec] = {}
    common_keys = _keys_of(StepKeys)
    for position, entry in enumerate(listed):
        at = ("steps", position)
        if not isinstance(entry, dict):
            document.add_problem(at, "a step must be a mapping", "Write it as `- uses: NAME`.")
            continue
        shared = {key: value for key, value in entry.items() if key in common_keys}
        own = {key: value for key, value in entry.items() if key not in common_keys}
        common = _validate(StepKeys, shared, document, at, context)
        step = STEPS.get(str(entry.get("uses")).lower())
        options = _validate(step.options, own, document, at, context, common_keys) if step else None
        # Built from the raw entry, so that the graph is checked even when an option is wrong.
        needs = entry.get("needs") or []
        node = Node(
            position,
            id=str(entry.get("id") or str(entry.get("uses")).lower()),
            source=str(entry.get("from") or (nodes[-1].id if nodes else MODEL)),
            needs=tuple(map(str, needs if isinstance(needs, list) else [needs])),
        )
        nodes.append(node)
        if common and step and options is not None:
            place = document.place(at)
            specs[node] = StepSpec(node, step, options, common.retries, common.timeout, place)
    ids = dict.fromkeys(node.id for node in nodes)
    for index, node in enumerate(nodes):
        compared = specs[node].compared if node in specs else None
        if compared in ids and compared not in node.upstream:
            nodes[index] = waiting = replace(node, needs=(*node.needs, compared))
            specs[waiting] = replace(specs[node], node=waiting)
        elif compared and compared not in ids and compared != MODEL:
            cause = f"it compares with `{compared}`, which is not a step"
            document.add_problem(("steps", node.position), cause, suggestion(compared, ids))
    return [specs[node] for node in in_running_order(nodes, document) if node in specs]


def _gate_publishing(steps: list[StepSpec]) -> tuple[StepSpec, ...]:
    """Make each publish wait for every check of its checkpoint, even one on a side branch."""
    maker, checks = {MODEL: MODEL}, defaultdict[str, set[str]](set)
    for spec in steps:
        maker[spec.id] = spec.id if spec.step.kind == "transform" else maker[spec.node.source]
        if spec.step.kind == "check":
            checks[maker[spec.id]].add(spec.id)
    order, gated = Precedence([spec.node for spec in steps]), {}
    for spec in steps:
        node = spec.node
        if spec.step.kind == "publish":
            gates = checks[maker[spec.id]] - order.before[spec.id] - order.after[spec.id]
            order.make_wait(spec.id, gates)
            node = replace(node, needs=(*node.needs, *order.in_order(gates)))
        gated[node] = replace(spec, node=node)
    return tuple(gated[node] for node in in_running_order(list(gated), Document("")))


def _keys_of(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _validate(
    model: type[M],
    data: Any,
    document: Document,
    at: Location,
    context: SpecContext,
    shared_keys: Iterable[str] = (),
) -> M | None:
    """Return the validated value, or None after adding every problem to the document."""
    try:
        return model.model_validate(data, context=context)
    except ValidationError as error:
        details = error.errors()
    for detail in details:
        location = detail["loc"]
        # A list whose only item is wrong is also reported as empty.
        if any(other["loc"][: len(location)] == location != other["loc"] for other in details):
            continue
        known = [*_sibling_keys(model, location), *(shared_keys if len(location) == 1 else ())]
        document.add_problem((*at, *location), *_explain(detail, known))
    return None


def _explain(detail: ErrorDetails, known: list[str]) -> tuple[str, str]:
    """Reword one of pydantic's errors as a cause and a remedy."""
    name = next((part for part in reversed(detail["loc"]) if isinstance(part, str)), "")
    context, given = detail.get("ctx", {}), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key `{name}`", suggestion(name, known)
        case "missing":
            return f"`{name}` is missing", f"Add `{name}:` and its value here."
        case "invalid":
            return context["cause"], context["remedy"]
        case "literal_error":
            choices = context["expected"].replace("'", "").replace(" or ", ", ").split(", ")
            hint = suggestion(given, choices) if isinstance(given, str) and given.isalpha() else ""
            return f"`{name}` cannot be `{given}`", hint or f"Choose from: {', '.join(choices)}."
        case "model_type" | "dict_type":
            wanted = "It should be a mapping, of `key: value` lines"
        case "tuple_type" | "list_type":
            wanted = "It should be a list"
        case "too_short" | "string_too_short":
            wanted = "It should not be empty"
        case "path_type":
            wanted = "It should be a path"
        case _:
            wanted = detail["msg"].replace("Input", "It").split(", unable")[0]
    shown = "empty" if given is None else f"`{given}`"
    # These may hold a prompt, and a deployment's errors go to Prefect.
    if isinstance(given, list | dict):
        shown = "a list" if isinstance(given, list) else "a mapping"
    elif len(str(given).split()) > 1 or len(str(given)) > 60:
        shown = "this text"
    return f"`{name}` cannot be {shown}" if name else f"this cannot be {shown}", f"{wanted}."


def _sibling_keys(model: type[BaseModel], location: Location) -> list[str]:
    for part in location[:-1]:
        if field := model.model_fields.get(str(part)):
            model = next(_models_in(field.annotation), model)
    return _keys_of(model)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
