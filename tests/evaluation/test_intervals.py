import numpy as np
import pytest

from quantship.evaluation.intervals import bootstrap, rows_to_settle, share_interval


def mean_interval(values, seed=0):
    return bootstrap(lambda drawn: {"mean": values[drawn].mean()}, len(values), seed)["mean"]


def test_the_interval_of_a_mean_is_the_textbooks():
    values = np.random.default_rng(0).normal(3, 2, 400)
    reach = 1.96 * values.std() / 20
    low, high = mean_interval(values)
    assert [values.mean() - low, high - values.mean()] == pytest.approx([reach] * 2, rel=0.12)
    assert mean_interval(values) == [low, high] != mean_interval(values, seed=1)


def test_one_row_and_figures_that_are_not_finite_have_no_interval():
    assert bootstrap(lambda _: {"mean": 1.0}, rows=1) == {}
    assert bootstrap(lambda _: {"a": np.inf, "b": np.nan, "c": 1.0}, rows=2) == {"c": [1, 1]}


def test_wilsons_interval():
    assert share_interval(8, 8) == pytest.approx([0.6756, 1], abs=1e-4)
    assert share_interval(5, 10) == pytest.approx([0.2366, 0.7634], abs=1e-4)


def test_four_times_the_rows_halve_an_interval():
    assert rows_to_settle(0.0, 0.25, [-0.1, 0.5], rows=10) == 40
    assert rows_to_settle(0.5, 0.25, [-0.25, 0.6], rows=10) == 90
    assert rows_to_settle(0.0, 0.25, [-0.1, 0.1], rows=10) is None
    assert rows_to_settle(0.25, 0.25, [0.0, 0.5], rows=10) is None
