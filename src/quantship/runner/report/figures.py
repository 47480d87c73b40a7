"""The geometry of the page's graph and plot, and the rows of its table of gates."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from quantship.planner.plan import Plan
from quantship.runner.results import RunResult
from quantship.spec.graph import MODEL
from quantship.steps.common.gates import Gate, measured_gates

BOX_HEIGHT, ROW_HEIGHT, GAP = 40, 56, 26
PLOT_WIDTH, PLOT_HEIGHT = 740, 200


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


@dataclass(frozen=True)
class Plot:
    lines: Mapping[str, list[tuple[float, float, str]]]  # by kind of layer: x, y and a caption
    x_ticks: Mapping[int, float]
    y_ticks: Mapping[str, float]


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


def error_plot(errors: Mapping[str, float]) -> Plot:
    """Plot each kind of layer's error against its block, averaging a block's experts."""
    by_kind: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, error in errors.items():
        block = re.search(r"\.(\d+)\.", name)
        by_kind[name.rpartition(".")[2]][int(block[1]) if block else 0].append(error)
    last = max(block for blocks in by_kind.values() for block in blocks)
    largest = max(errors.values()) or 1.0
    unit = 10 ** math.floor(math.log10(largest / 4))
    tick = next(unit * n for n in (1, 2, 2.5, 5, 10) if 4 * unit * n >= largest)

    def point(kind: str, block: int, error: float) -> tuple[float, float, str]:
        x, y = PLOT_WIDTH * block / max(last, 1), PLOT_HEIGHT * (1 - error / (4 * tick))
        return round(x, 1), round(y, 1), f"block {block}, {kind}: {error:.3g}"

    return Plot(
        {
            kind: [point(kind, block, fmean(found)) for block, found in sorted(blocks.items())]
            for kind, blocks in by_kind.items()
        },
        {block: point("", block, 0)[0] for block in range(0, last + 1, last // 12 + 1)},
        {f"{n * tick:.3g}": PLOT_HEIGHT * (1 - n / 4) for n in range(5)},
    )


def gates(plan: Plan, result: RunResult) -> Iterator[tuple[str, Gate]]:
    """Yield each step's id with each of its gates that was measured."""
    for id, step in plan.steps.items():
        limits = getattr(step.checked.options, "require", ())
        yield from ((id, gate) for gate in measured_gates(limits, result.steps[id].metrics))
