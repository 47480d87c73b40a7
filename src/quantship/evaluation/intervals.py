"""How much a figure would vary if other rows had been drawn: 95% intervals, by the bootstrap."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

CONFIDENCE = 0.95
RESAMPLES = 1000
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Drawn: TypeAlias = "NDArray[np.int64]"  # the numbers of the rows in one resample, with repeats


def bootstrap(
    measure: Callable[[Drawn], Mapping[str, float]],
    rows: int,
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> dict[str, list[float]]:
    """The lowest and highest likely value of each figure that `measure` gives for some rows.

    A figure that compares two models is paired, as both are measured on the same resample. One row
    shows no spread, so it gives no intervals; nor does a figure whose bounds are not finite.
    """
    import numpy as np  # which planning does without

    generator, drawn = np.random.default_rng(abs(seed)), defaultdict(list)
    for _ in range(resamples if rows > 1 else 0):
        for name, value in measure(generator.integers(rows, size=rows)).items():
            drawn[name].append(value)
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    bounds = {name: np.quantile(values, tails, method="nearest") for name, values in drawn.items()}
    return {name: pair.tolist() for name, pair in bounds.items() if np.isfinite(pair).all()}


def share_interval(count: int, rows: int) -> list[float]:
    """Wilson's interval for `count` of `rows`. Unlike the bootstrap's, it has width at 0 and 1."""
    middle = count + _Z**2 / 2
    reach = _Z * math.sqrt(count * (rows - count) / rows + _Z**2 / 4)
    low, high = ((middle + sign * reach) / (rows + _Z**2) for sign in (-1, 1))
    return [low if count else 0.0, high if count < rows else 1.0]


def is_within_noise(limit: float, interval: Sequence[float]) -> bool:
    """Whether other rows might well have put the figure on the other side of its limit."""
    low, high = interval
    return low <= limit <= high and low < high


def rows_to_settle(value: float, limit: float, interval: Sequence[float], rows: int) -> int | None:
    """About how many rows would leave the limit outside the interval, if the figure stayed put.

    An interval narrows with the square root of the rows. It is None if the verdict is settled
    already, or if the figure is the limit itself, which no number of rows could settle.
    """
    if not is_within_noise(limit, interval) or value == limit:
        return None
    reach = interval[1] - value if value < limit else value - interval[0]
    return max(rows + 1, math.ceil(rows * (reach / (limit - value)) ** 2))
