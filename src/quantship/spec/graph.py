"""The order of steps, from `from` and `needs`."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantship.spec.document import Document
from quantship.system.text import suggestion

MODEL = "model"  # what `from` calls the spec's input


@dataclass(frozen=True)
class Node:
    position: int
    id: str
    source: str
    needs: tuple[str, ...]

    @property
    def upstream(self) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys((self.source, *self.needs)) if name != MODEL)


def in_running_order(nodes: Sequence[Node], document: Document) -> list[Node]:
    """Sort the steps, keeping the spec's order where the graph allows.

    Duplicate ids, unknown names and cycles are added to the document's problems.
    """
    by_id = _index(nodes, document)
    edges = {node.id: [name for name in node.upstream if name in by_id] for node in by_id.values()}
    while cycle := _find_cycle(edges):
        first = min((by_id[name] for name in cycle), key=lambda node: node.position)
        key = "from" if first.source in cycle else "needs"
        remedy = "Remove a `from` or `needs`. Without `from`, a step follows the one above it."
        cause = f"these steps form a cycle: {' -> '.join(cycle)}"
        document.add_problem(("steps", first.position, key), cause, remedy)
        edges[first.id] = []
    ordered: list[str] = []
    while len(ordered) < len(edges):
        waiting = (name for name in edges if name not in ordered)
        ordered.append(next(name for name in waiting if set(edges[name]) <= set(ordered)))
    return [by_id[name] for name in ordered]


def _index(nodes: Sequence[Node], document: Document) -> dict[str, Node]:
    by_id: dict[str, Node] = {}
    for node in nodes:
        if node.id in by_id or node.id == MODEL:
            cause = f"the id `{node.id}` is taken"
            document.add_problem(
                ("steps", node.position, "id"), cause, "Give this step its own `id`."
            )
        else:
            by_id[node.id] = node
    for node in nodes:
        for key, names in (("from", {node.source} - {MODEL}), ("needs", node.needs)):
            for name in names:
                if name not in by_id:
                    remedy = suggestion(name, [*by_id, MODEL] if key == "from" else by_id)
                    cause = f"`{key}` names `{name}`, which is not a step"
                    document.add_problem(("steps", node.position, key), cause, remedy)
    return by_id


def _find_cycle(edges: Mapping[str, Sequence[str]]) -> list[str]:
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []
