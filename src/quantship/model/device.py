"""Choosing the device that a step computes on."""

import torch

from quantship.errors import refusal
from quantship.system.machine import CPU_REMEDY, Gpu, require_usable, torch_remedy, visible_gpus


def choose_device(name: str) -> torch.device:
    """The device for a `device` option. `auto` is the CPU only where no GPU is visible.

    A GPU is tried before it is returned, and one that does not work is refused.
    """
    if name != "auto" and not name.startswith("cuda"):
        return torch.device(name)
    gpus = visible_gpus()
    if name == "auto" and not gpus and not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    index = device.index or 0
    if index >= (count := len(gpus) or torch.cuda.device_count()):
        cause = f"`device: {name}` is not available: this machine shows {count} GPUs"
        raise refusal(cause, remedy="Use `device: auto`, which takes a GPU when there is one.")
    gpu = gpus[index] if gpus else None  # torch may have a device that nvidia-smi does not list
    require_usable([gpu] if gpu else [])
    try:
        _launch_a_kernel(device)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        if "out of memory" in str(error):  # it may pass, so the step is retried
            raise
        cause, remedy = _explain(error, device, gpu)
        cause = f"{gpu or device} cannot be used: {cause}"
        raise refusal(cause, remedy=f"{remedy} {CPU_REMEDY}") from error
    return device


def _launch_a_kernel(device: torch.device) -> None:
    """Start CUDA and compute on it. `is_available` hides its reason, and tries no kernel."""
    if device.index is not None:
        torch.cuda.set_device(device)
    torch.ones(1, device=device).add_(1).item()


def _explain(error: Exception, device: torch.device, gpu: Gpu | None) -> tuple[str, str]:
    """The cause and the remedy for an error from starting CUDA."""
    said = str(error).strip().partition("\n")[0]
    install = torch_remedy(gpu) if gpu else "Install a build of torch that is made for it."
    if "no kernel image" in said:
        major, minor = torch.cuda.get_device_capability(device)
        built = ", ".join(torch.cuda.get_arch_list())
        return f"its compute capability is {major}.{minor}, and torch has only {built}", install
    if "too old" in said or "driver version is insufficient" in said:
        cause = f"the driver is too old for torch, which is built for CUDA {torch.version.cuda}"
        return cause, "Update the NVIDIA driver, or install torch for the CUDA that it supports."
    if "busy or unavailable" in said:
        return said, "Another process has it in exclusive mode. `nvidia-smi` shows which."
    if "not yet initialized" in said:
        return said, "Start nvidia-fabricmanager, at the same version as the driver."
    return said, "Check `nvidia-smi` and `dmesg`, and that a container was started with its GPUs."
