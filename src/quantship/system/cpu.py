"""How many threads a step should compute with, and how they should wait for each other."""

import math
import os
from pathlib import Path

import psutil

# OpenMP's threads spin at each barrier for milliseconds, which is fastest on a quiet machine. When
# another program has taken one thread's core, the others spin through their time slices.
SPINS_UNDER_LOAD = 2000
WATCH_SECONDS = 0.1


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The physical cores that this process's affinity and its container's quota allow."""
    cores = min(
        len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1
    )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2 and v1
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # no such cgroup, or the word "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def idle_cpus() -> float:
    """How many of the CPUs that this process may run on have nothing to do just now."""
    allowed, used = os.sched_getaffinity(0), psutil.cpu_percent(WATCH_SECONDS, percpu=True)
    return sum(1 - percent / 100 for cpu, percent in enumerate(used) if cpu in allowed)


def thread_variables(has_company: bool) -> dict[str, str]:
    """Defaults for a child's environment. Those that the user has set are left out.

    `has_company` says that other work will start beside it, though the cores may be idle now.
    """
    threads = usable_cores()
    variables = {"OMP_NUM_THREADS": str(threads)}
    if "OMP_WAIT_POLICY" not in os.environ and (has_company or idle_cpus() < threads - 0.5):
        variables["GOMP_SPINCOUNT"] = str(SPINS_UNDER_LOAD)
    return {name: value for name, value in variables.items() if name not in os.environ}
