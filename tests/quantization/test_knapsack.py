import random
from itertools import product

import pytest

from quantship.quantization import knapsack
from quantship.quantization.knapsack import cheapest_within


def groups_of(count, dice):
    """Sizes and costs as units have them: a bit more costs about a quarter as much."""

    def items(weights, sensitivity):
        widths = dice.sample(range(2, 9), dice.randint(1, 4))
        return [(b * weights, sensitivity * 4.0**-b * dice.uniform(0.3, 3)) for b in widths]

    return [items(dice.choice([1, 7, 300]), dice.choice([0, 1, 1, 50])) for _ in range(count)]


def totals(groups, choice):
    taken = [items[at] for items, at in zip(groups, choice, strict=True)]
    return sum(size for size, _ in taken), sum(cost for _, cost in taken)


def ends(groups):
    return [sum(end(items)[0] for items in groups) for end in (min, max)]


def test_it_finds_what_trying_every_choice_finds():
    dice = random.Random(0)
    for _ in range(20):
        groups = groups_of(6, dice)
        every = [totals(groups, choice) for choice in product(*map(range, map(len, groups)))]
        for room in (*ends(groups), dice.randint(*ends(groups))):
            size, cost = totals(groups, cheapest_within(groups, room))
            assert size <= room
            assert cost == pytest.approx(min(cost for size, cost in every if size <= room))


def test_a_narrow_beam_stays_within_the_room_and_loses_little(monkeypatch):
    groups = groups_of(80, random.Random(1))
    least, most = ends(groups)
    for room in (least, (2 * least + most) // 3):
        monkeypatch.setattr(knapsack, "BEAM", 10**6)
        exact = totals(groups, cheapest_within(groups, room))[1]
        monkeypatch.setattr(knapsack, "BEAM", 16)
        size, cost = totals(groups, cheapest_within(groups, room))
        assert size <= room
        assert exact <= cost <= 1.01 * exact
