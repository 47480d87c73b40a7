"""The geometry of the plot of each layer's error."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 740, 200


@dataclass(frozen=True)
class Plot:
    lines: Mapping[str, list[tuple[float, float, str]]]  # by kind of layer: x, y and a caption
    x_ticks: Mapping[int, float]
    y_ticks: Mapping[str, float]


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
        x, y = WIDTH * block / max(last, 1), HEIGHT * (1 - error / (4 * tick))
        return round(x, 1), round(y, 1), f"block {block}, {kind}: {error:.3g}"

    return Plot(
        {
            kind: [point(kind, block, fmean(found)) for block, found in sorted(blocks.items())]
            for kind, blocks in by_kind.items()
        },
        {block: point("", block, 0)[0] for block in range(0, last + 1, last // 12 + 1)},
        {f"{n * tick:.3g}": HEIGHT * (1 - n / 4) for n in range(5)},
    )
