"""The multiple-choice knapsack: one item of each group, for the least cost within a size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BEAM = 2048  # partial choices that are kept. While there are no more, the answer is exact.

Items = Sequence[tuple[int, float]]  # each one's size and cost


def cheapest_within(groups: Sequence[Items], room: int) -> list[int]:
    """The index of the item to take from each group. The smallest of each must fit together.

    Groups are added in turn to every partial choice that no other beats in both size and cost
    (Nemhauser and Ullmann, 1969). Those that come last are small, and fill what room is left.
    """
    sizes = [np.array([size for size, _ in items], np.int64) for items in groups]
    costs = [np.array([cost for _, cost in items], np.float64) for items in groups]
    price = _price(sizes, costs, room)
    order = sorted(range(len(groups)), key=lambda group: -sizes[group].max())
    size, cost, trail = np.zeros(1, np.int64), np.zeros(1), []
    to_come = sum(each.min() for each in sizes)
    for group in order:
        to_come -= sizes[group].min()
        size, cost = (size[:, None] + sizes[group]).ravel(), (cost[:, None] + costs[group]).ravel()
        kept = _undominated(size, cost)
        kept = kept[size[kept] + to_come <= room]
        best = np.argsort(cost[kept] + price * size[kept], kind="stable")[:BEAM]
        kept = kept[np.union1d(best, [0])]  # the smallest can always be completed
        size, cost = size[kept], cost[kept]
        trail.append(kept)
    at, choice = int(cost.argmin()), [0] * len(groups)
    for group, kept in zip(order[::-1], trail[::-1], strict=True):
        at, choice[group] = divmod(int(kept[at]), len(groups[group]))
    return choice


def _undominated(size: NDArray[np.int64], cost: NDArray[np.float64]) -> NDArray[np.intp]:
    """The indices of those that cost less than every smaller one, from the smallest up."""
    order = np.lexsort((cost, size))
    lowest = np.minimum.accumulate(cost[order])
    return order[np.r_[True, lowest[1:] < lowest[:-1]]]


def _price(
    sizes: Sequence[NDArray[np.int64]], costs: Sequence[NDArray[np.float64]], room: int
) -> float:
    """The lowest price of size at which each group's best bargain, taken alone, fits the room."""
    low, high = -200.0, 200.0  # as powers of two
    for _ in range(48):
        middle = (low + high) / 2
        taken = (s[(c + 2.0**middle * s).argmin()] for s, c in zip(sizes, costs, strict=True))
        low, high = (low, middle) if sum(taken) <= room else (middle, high)
    return float(2.0**high)
