import os

import psutil
import pytest

from quantship.system import cpu
from quantship.system.cpu import thread_variables, usable_cores


@pytest.fixture(autouse=True)
def _sixteen_of_32_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64 if logical else 32)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cores_are_those_that_affinity_and_the_cgroup_allow(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.fixture
def load(monkeypatch):
    """Sets each CPU's percentage in use, for a step of 16 threads and no settings of the user's."""
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 16)
    return lambda used: monkeypatch.setattr(psutil, "cpu_percent", lambda *_, percpu: used)


@pytest.mark.parametrize(
    ("used", "has_company", "spins_briefly"),
    [
        ([2] * 64, False, False),
        ([0] * 16 + [100] * 48, False, False),  # those are not this process's CPUs
        ([100] + [0] * 63, False, True),
        ([0] * 64, True, True),
    ],
)
def test_threads_spin_briefly_only_beside_other_work(load, used, has_company, spins_briefly):
    load(used)
    variables = thread_variables(has_company)
    assert variables["OMP_NUM_THREADS"] == "16"
    assert ("GOMP_SPINCOUNT" in variables) == spins_briefly


@pytest.mark.parametrize("waiting", [("OMP_WAIT_POLICY", "ACTIVE"), ("GOMP_SPINCOUNT", "7")])
def test_the_users_own_thread_settings_win(load, monkeypatch, waiting):
    load([100] * 64)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv(*waiting)
    assert thread_variables(has_company=True) == {}
