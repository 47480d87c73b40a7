"""How many threads a step should compute with, and how they should wait for each other."""

import math
import os
from pathlib import Path

import psutil

# OpenMP's threads spin at each barrier, by default for milliseconds. When another program has
# taken one thread's core, the others then spin through their time slices, thousands of times.
SPINS = 2000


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


def thread_variables() -> dict[str, str]:
    """Defaults for a child's environment. Those that the user has set are left out."""
    variables = {"OMP_NUM_THREADS": str(usable_cores())}
    if "OMP_WAIT_POLICY" not in os.environ:
        variables["GOMP_SPINCOUNT"] = str(SPINS)
    return {name: value for name, value in variables.items() if name not in os.environ}
