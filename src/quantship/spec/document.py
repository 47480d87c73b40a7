"""A spec's YAML as plain data that remembers the line of every value, and `--set` on that data.

Scalars stay text, and each option converts its own. So `vllm: 0.30` keeps its zero, `expect: no`
stays a word, and a value from the environment can be a number. For options that take any JSON,
text that may be a number or a boolean is marked as `Unquoted`.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from quantship.errors import Problem, RefusedError, is_secret_name, redact, refusal, secret_values
from quantship.steps.common.options import Unquoted
from quantship.steps.run import VARIABLES as RUN_VARIABLES
from quantship.system.files import read_bytes, unicode_encoding
from quantship.system.text import suggestion

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
Location = tuple[str | int, ...]
_VARIABLE = re.compile(r"\$(\$)(?=\{)|\$\{(\w+)(?::-([^}]{0,4096}))?\}")
_HALF_A_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the rest are a path's raw bytes
_READ_WHEN_DEPLOYED = (("name",), ("schedule",), ("trigger",))
_INHERITED = "Steps inherit the environment. For Docker, write `-e NAME` with no value."


@dataclass
class Document:
    """A spec's raw data, with the place of each value and the problems found so far."""

    label: str
    data: Any = None
    places: dict[Location, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unresolved: set[Location] = field(default_factory=set)  # already reported; judge no further
    commands: set[Location] = field(default_factory=set)  # those of `run` steps
    values: int = 0
    characters: int = 0
    reads_environment: bool = True  # false if it will run with another machine's
    secrets: list[str] = field(default_factory=secret_values)

    def place(self, location: Location) -> str:
        """Return the file and line of a value, or of the nearest one that contains it."""
        return nearest_place(self.places, location, self.label)

    def add_problem(self, location: Location, cause: str, remedy: str) -> None:
        if location not in self.unresolved:
            self.problems.append(Problem(cause, self.place(location), remedy))


def nearest_place(places: Mapping[Location, str], location: Location, default: str) -> str:
    while location and location not in places:
        location = location[:-1]
    return places.get(location, default)


def read_document(path: Path, reads_environment: bool = True) -> Document:
    content = read_bytes(path, limit=MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise refusal("this is over 1 MiB, too large for a spec", path, "Check the path.")
    try:
        text = content.decode(unicode_encoding(content[:4]))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise refusal("not Unicode text", f"{path}:{line}", "Save it as UTF-8.") from None
    document = Document(str(path), reads_environment=reads_environment)
    document.data = _parse(text.rstrip("\x1a"), document, ())
    return document


def _parse(text: str, document: Document, location: Location, place: str = "") -> Any:
    """Parse a value that belongs at `location`. `place` stands in for line numbers."""
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"not valid YAML: {error.problem}"
        remedy = (
            "Indent with spaces. Quote a value that holds `: ` or starts with `*`, "
            "and `${...}` inside brackets."
        )
        if "\xa0" in text:
            remedy = f"It has no-break spaces, which YAML does not take for spaces. {remedy}"
        raise refusal(cause, place or f"{document.label}:{line}", remedy) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        cause = "it holds a control character, or is not Unicode text"
        raise refusal(cause, place or document.label, "Save it as plain UTF-8.") from None
    except RecursionError:
        raise _too_deep(place or document.label) from None
    return None if node is None else _Converter(document, place).convert(node, location)


def _too_deep(place: str) -> Exception:
    cause = (
        f"the spec nests over {MAX_DEPTH} deep, or expands to over {MAX_VALUES:,} values or 16 MiB"
    )
    return refusal(cause, place, "Look for an alias that contains itself or many others.")


@dataclass(frozen=True)
class _Converter:
    """Turns YAML nodes into plain data, filling in `${...}` and enforcing the size limits."""

    document: Document
    fixed_place: str

    def convert(self, node: yaml.Node, location: Location) -> Any:
        self._count(node, len(location))
        self.document.places.setdefault(location, self._place(node))
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*location, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            mapping, entries = {}, self._entries(node, len(location))
            uses = entries["uses"][1] if "uses" in entries else None
            if isinstance(uses, yaml.ScalarNode) and uses.value.lower() == "run":
                self.document.commands.add((*location, "command"))
            for name, (key, value) in entries.items():
                self.document.places[(*location, name)] = self._place(key)
                mapping[name] = self.convert(value, (*location, name))
            return mapping
        if node.tag.endswith(":null"):
            return None
        text = _VARIABLE.sub(lambda match: self._variable(match, location), self._text(node))
        if redact(text, self.document.secrets) != text:
            cause = "this holds a token or a password, and a spec's values end up in reports"
            self.document.add_problem(location, cause, _INHERITED)
            self.document.unresolved.add(location)
        # Inside brackets, a variable can only be written in quotes.
        is_plain = not getattr(node, "style", None) or _VARIABLE.fullmatch(node.value)
        return Unquoted.if_ambiguous(text) if is_plain else text

    def _text(self, node: yaml.Node) -> str:
        """A scalar's text. JSON escapes an emoji in two halves, which YAML leaves apart."""
        halves = node.value.encode("utf-16", "surrogatepass")
        text: str = halves.decode("utf-16", "surrogatepass")
        if _HALF_A_CHARACTER.search(text):
            raise refusal("a `\\u` escape is half a character", self._place(node), "Remove it.")
        return text

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's keys and values, including those that `<<` merges in."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise refusal(
                            "`<<` needs a mapping", self._place(key), "Write `<<: *name`."
                        )
                    merged = self._entries(source, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise refusal("a key must be a word", self._place(key), "Write `key: value`.")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                remedy = f"It is already on line {first}. Keep one, or start a new step with `- `."
                problem = Problem(f"duplicate key `{key.value}`", self._place(key), remedy)
                self.document.problems.append(problem)
            else:
                own[key.value] = (key, value)
        return merged | own

    def _variable(self, match: re.Match[str], location: Location) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return escaped
        if name in RUN_VARIABLES and not self.document.commands.isdisjoint(
            [location, location[:-1]]
        ):
            return match[0]
        if is_secret_name(name):
            cause = f"${{{name}}} looks like a secret, and a spec's values end up in reports"
            remedy = _INHERITED
        elif not self.document.reads_environment and location[:1] not in _READ_WHEN_DEPLOYED:
            self.document.unresolved.add(location)
            return match[0]
        elif os.environ.get(name) or default is not None:
            return os.environ.get(name) or default
        else:
            cause = f"the environment variable {name} is not set"
            remedy = f"Set it, or give a default: ${{{name}:-value}}."
        self.document.add_problem(location, cause, remedy)
        self.document.unresolved.add(location)
        return match[0]

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.document.values += 1
        self.document.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        is_vast = self.document.values > MAX_VALUES or self.document.characters > 16 * MAX_BYTES
        if depth > MAX_DEPTH or is_vast:
            raise _too_deep(self._place(node))

    def _place(self, node: yaml.Node) -> str:
        return self.fixed_place or f"{self.document.label}:{node.start_mark.line + 1}"


def apply_override(document: Document, assignment: str, top_level: Collection[str]) -> None:
    """Apply one `--set KEY=VALUE`. KEY is a dotted path, with steps named by id or position."""
    try:
        _assign(document, assignment, top_level)
    except RefusedError as error:
        document.problems += error.problems


def adapter_override(spec: Path, adapter: str) -> str:
    """Return the assignment that gives the spec's one `merge` step another adapter."""
    data = read_document(spec).data
    steps = data.get("steps") if isinstance(data, dict) else None
    uses = [isinstance(step, dict) and str(step.get("uses")).lower() for step in steps or ()]
    if uses.count("merge") != 1:
        cause = f"`adapter` needs one `merge` step, and the spec has {uses.count('merge')}"
        raise refusal(cause, spec, 'Use `overrides` instead: ["ID.adapter=FOLDER"].')
    return f"steps.{uses.index('merge')}.adapter={json.dumps(adapter, ensure_ascii=False)}"


def _assign(document: Document, assignment: str, top_level: Collection[str]) -> None:
    key, equals, text = assignment.partition("=")
    place, names = f"--set {key}", key.strip().split(".")
    if not equals or not all(names):
        raise refusal("expected KEY=VALUE", place, "For example: --set steps.quantize.bits=8")
    if names[0] not in top_level and len(names) > 1:
        names.insert(0, "steps")

    container: Any = document.data
    location: Location = ()
    for depth, name in enumerate(names, 1):
        slot = _slot(container, name, place)
        location = (*location, slot)
        if depth == len(names):
            break
        if isinstance(container, dict) and container.get(slot) is None:
            container[slot] = {}
            document.places[location] = place
        container = container[slot]

    # Whatever was wrong with the old value, such as an unset variable, no longer matters.
    replaced = [at for at in document.places if at[: len(location)] == location]
    stale = {document.places[at] for at in replaced if at in document.unresolved}
    document.problems = [problem for problem in document.problems if problem.place not in stale]
    for at in replaced:
        del document.places[at]
        document.unresolved.discard(at)
    container[slot] = _parse(text, document, location, place)


def _slot(container: Any, name: str, place: str) -> str | int:
    if isinstance(container, dict):  # vLLM's options are spelled with either
        return next((k for k in container if k.replace("-", "_") == name.replace("-", "_")), name)
    if not isinstance(container, list):
        cause = f"`{name}` would be inside a plain value"
        raise refusal(cause, place, "Set the whole value, as in KEY='{a: 1, b: 2}'.")
    ids = [_id_of(item) for item in container]
    if name in ids:
        return ids.index(name)
    if re.fullmatch(r"\d{1,9}", name) and int(name) < len(container):
        return int(name)
    choices = [str(id or position) for position, id in enumerate(ids)]
    raise refusal(f"there is no `{name}` in that list", place, suggestion(name, choices))


def _id_of(step: Any) -> str | None:
    return str(step.get("id") or str(step.get("uses")).lower()) if isinstance(step, dict) else None
