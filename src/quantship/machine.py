"""What this machine offers, found out without importing torch."""

import ctypes
import os
import platform
import socket
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",  # the server's heartbeat ignores DO_NOT_TRACK
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "VLLM_NO_USAGE_STATS": "1",
}


def turn_telemetry_off() -> None:
    """Call before importing Prefect or huggingface_hub. Child processes inherit it."""
    os.environ.update(NO_TELEMETRY)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantship"


def default_store() -> Path:
    return Path(os.environ.get("QUANTSHIP_STORE") or cache_folder() / "store")


def available_memory() -> int:
    """Free memory in bytes, capped by the container's limit."""
    available = psutil.virtual_memory().available
    try:
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no cgroup, or the word "max"
        return available


def reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and page faults can cost more than the arithmetic."""
    trim_threshold, mmap_max = -1, -4  # mallopt's names for them
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**28)


def gpu_count() -> int:
    """The NVIDIA GPUs that this process may use."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return 0
    installed = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return installed
    return min(installed, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def package_versions() -> dict[str, str]:
    """Of the packages that decide a step's result."""
    names = ("quantship", "torch", "transformers")
    return {"python": platform.python_version(), **{n: metadata.version(n) for n in names}}
