"""What this machine offers, found out without importing torch."""

import ctypes
import os
import platform
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",  # the server's heartbeat ignores DO_NOT_TRACK
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
_assumed_gpus: ContextVar[int | None] = ContextVar("assumed_gpus", default=None)


def turn_telemetry_off() -> None:
    """Call before importing Prefect or huggingface_hub. Child processes inherit it."""
    os.environ.update(NO_TELEMETRY)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantship"


def store_at(chosen: str | os.PathLike[str] | None = None) -> Path:
    folder = chosen or os.environ.get("QUANTSHIP_STORE") or cache_folder() / "store"
    return Path(folder).expanduser().absolute()


def available_memory() -> int:
    return _within_container(psutil.virtual_memory().available)


def total_memory() -> int:
    return _within_container(psutil.virtual_memory().total)


def _within_container(memory: int) -> int:
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no cgroup, or the word "max"
        return memory


def reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and page faults can cost more than the arithmetic."""
    trim_threshold, mmap_max = -1, -4  # mallopt's names for them
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**28)


def visible_gpus() -> dict[str, str]:
    """The NVIDIA GPUs that this process may use: CUDA's name for each, and its UUID."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return {}
    installed = dict(re.findall(r"^GPU (\d+): .*\(UUID: (\S+)\)", listing.stdout, re.MULTILINE))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed
    uuids = re.findall(r"\(UUID: (\S+)\)", listing.stdout)  # with MIG instances
    return {
        name: uuid
        for name in filter(None, map(str.strip, chosen.split(",")))
        if (uuid := installed.get(name) or next((u for u in uuids if u.startswith(name)), None))
    }


def gpu_count() -> int:
    assumed = _assumed_gpus.get()
    return len(visible_gpus()) if assumed is None else assumed


@contextmanager
def assuming_gpus(count: int | None) -> Iterator[None]:
    """For planning steps that will run on other machines."""
    token = _assumed_gpus.set(count)
    try:
        yield
    finally:
        _assumed_gpus.reset(token)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def package_versions() -> dict[str, str]:
    """Of the packages that decide a step's result."""
    names = ("quantship", "torch", "transformers")
    return {"python": platform.python_version(), **{n: metadata.version(n) for n in names}}
