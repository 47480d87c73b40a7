"""The geometry of the maps of a mix: a cell for each unit, by its block and its kind."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

WIDTH, WIDEST_CELL = 760, 32
DECADES = 1  # of sensitivity on each side of the median, over which the colour runs
Unit = Mapping[str, Any]


@dataclass(frozen=True)
class Cell:
    block: int
    kind: str
    unit: Unit
    sensitivity: float | None  # its cost for each weight under one scheme, over the median unit's

    @property
    def heat(self) -> float:
        """From 0 to 1, and a half for the median."""
        decades = math.log10(self.sensitivity) if self.sensitivity else -DECADES
        return round(min(1, max(0, 0.5 + decades / (2 * DECADES))), 2)


@dataclass(frozen=True)
class Share:
    """The units that have one scheme."""

    scheme: str
    units: int
    bits: float
    weights: float  # as a share of all
    size: int
    cost: float


@dataclass(frozen=True)
class Map:
    cells: list[Cell]
    kinds: list[str]
    cell_width: float
    ticks: range
    shares: list[Share]  # from the fewest bits up

    def colour(self, scheme: str) -> str:
        """From orange through white to blue, by rank, so that like sizes can be told apart."""
        rank = [share.scheme for share in self.shares].index(scheme)
        position = 2 * rank / max(1, len(self.shares) - 1) - 1
        return f"hsl({28 if position < 0 else 207} 75% {90 - 36 * abs(position):.0f}%)"


def mix_map(units: Mapping[str, Unit]) -> Map:
    weights = {name: 8 * unit["bytes"] / unit["bits"] for name, unit in units.items()}
    costs = {n: u["uniform_cost"] / weights[n] for n, u in units.items() if "uniform_cost" in u}
    typical = median(costs.values()) if costs else 0
    cells, by_scheme = [], defaultdict[str, list[str]](list)
    for name, unit in units.items():
        found = re.search(r"(?:^|\.)(\d+)\.(.*)", name)
        block, kind = (int(found[1]), found[2]) if found else (0, name)
        cells.append(Cell(block, kind, unit, costs[name] / typical if typical else None))
        by_scheme[unit["scheme"]].append(name)

    def share(scheme: str, names: list[str]) -> Share:
        own, size = sum(map(weights.__getitem__, names)), sum(units[n]["bytes"] for n in names)
        cost = sum(units[name].get("cost", 0) for name in names)
        return Share(scheme, len(names), 8 * size / own, own / sum(weights.values()), size, cost)

    blocks = 1 + max(cell.block for cell in cells)
    width = min(WIDEST_CELL, WIDTH / blocks)
    return Map(
        sorted(cells, key=lambda cell: cell.block),
        list(dict.fromkeys(cell.kind for cell in cells)),
        round(width, 2),
        range(0, blocks, 1 if width > 24 else 5),
        sorted((share(*item) for item in by_scheme.items()), key=lambda each: each.bits),
    )
