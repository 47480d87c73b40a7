"""The geometry of the report's graph of steps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from quantship.planner.plan import Plan
from quantship.spec.graph import MODEL

BOX_HEIGHT, ROW_HEIGHT, GAP = 40, 56, 26


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    width: int


@dataclass(frozen=True)
class Graph:
    boxes: Mapping[str, Box]
    width: int
    height: int


def graph(plan: Plan) -> Graph:
    """Lay out the steps, each one column to the right of the last one that it waits for."""
    columns, rows, filled = {MODEL: 0}, {MODEL: 0}, Counter[int]()
    for id, step in plan.steps.items():
        node = step.spec.node
        columns[id] = column = 1 + max(columns[name] for name in (node.source, *node.needs))
        rows[id] = max(filled[column], rows[node.source])
        filled[column] = rows[id] + 1
    widths = [
        max(76, *(8 * len(id) + 16 for id in columns if columns[id] == column))
        for column in range(max(columns.values()) + 1)
    ]
    boxes = {
        id: Box(sum(widths[:column]) + GAP * column, ROW_HEIGHT * rows[id], widths[column])
        for id, column in columns.items()
    }
    height = ROW_HEIGHT * max(rows.values()) + BOX_HEIGHT
    return Graph(boxes, sum(widths) + GAP * (len(widths) - 1), height)
