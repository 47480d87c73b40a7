"""A pytest plugin: with `--sample SEED`, a test marked `sweep(N)` runs only N of its cases."""

import random
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="SEED", help="run a few cases of each sweep, not all")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep(count): `--sample` runs this many of its cases")


def pytest_report_header(config):
    return [f"sweeps: --sample {seed}"] if (seed := config.getoption("sample")) else []


@pytest.hookimpl(trylast=True)  # after `-m` and `-k`, so that only cases which would run are drawn
def pytest_collection_modifyitems(config, items):
    if not (seed := config.getoption("sample")):
        return
    sweeps, left_out = defaultdict(list), []
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            sweeps[item.nodeid.partition("[")[0], *mark.args].append(item)
    for (name, count), cases in sweeps.items():
        random.Random(f"{seed} {name}").shuffle(cases)
        left_out += cases[count:]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
