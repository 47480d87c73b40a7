"""Choosing a device. A script stands in for nvidia-smi, and CUDA's errors are in its own words."""

import pytest
import torch

from quantship.errors import RefusedError, TransientError, expected
from quantship.model import device
from quantship.model.device import choose_device
from quantship.system import machine

from support.gpus import Card, fake_gpus, fake_nvidia_smi

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def failing_with(monkeypatch, error):
    def launch(chosen):
        raise error

    monkeypatch.setattr(device, "_launch_a_kernel", launch)


def test_the_build_is_read_as_torch_reports_it():
    assert machine.torch_cuda() == torch.version.cuda


@pytest.mark.parametrize(("name", "chosen"), [("auto", "cuda"), ("cuda",) * 2, ("cuda:1",) * 2])
def test_a_visible_gpu_is_tried_and_taken(tmp_path, monkeypatch, name, chosen):
    fake_gpus(tmp_path, monkeypatch)
    monkeypatch.setattr(device, "_launch_a_kernel", (tried := []).append)
    assert [choose_device(name)] == tried == [torch.device(chosen)]
    with pytest.raises(RefusedError, match="not available: this machine shows 2 GPUs"):
        choose_device("cuda:2")


@without_cuda
@pytest.mark.parametrize("hidden", ["", "-1"])
def test_the_cpu_can_be_asked_for_beside_a_broken_driver(tmp_path, monkeypatch, hidden):
    fake_nvidia_smi(tmp_path, monkeypatch, "echo 'Driver/library version mismatch'; exit 18")
    with pytest.raises(RefusedError, match="version mismatch"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(RefusedError, match="not available"):
        choose_device("cuda")


@without_cuda
def test_auto_never_gives_the_cpu_when_torch_cannot_start_a_visible_gpu(tmp_path, monkeypatch):
    fake_gpus(tmp_path, monkeypatch)
    with pytest.raises(RefusedError, match=r"GPU 0 \(.*\) cannot be used"):
        choose_device("auto")


def test_a_step_repeats_the_checks_of_a_plan_made_elsewhere(tmp_path, monkeypatch):
    fake_gpus(tmp_path, monkeypatch, driver="570.86.10")
    with pytest.raises(RefusedError, match="needs driver 580"):
        choose_device("auto")


def test_a_build_without_kernels_for_the_gpu_is_refused(tmp_path, monkeypatch):
    fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa", "NVIDIA B200", "10.0")], cuda="12.6")
    said = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
    failing_with(monkeypatch, RuntimeError(said))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])
    with pytest.raises(RefusedError, match=r"is 10\.0, and torch has only sm_80, sm_90\n.*cu130"):
        choose_device("auto")


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", "Update the NVIDIA"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
        ("Unexpected error. Error 802: system not yet initialized", "nvidia-fabricmanager"),
        ("CUDA unknown error", "dmesg"),
    ],
)
def test_cuda_s_errors_get_a_remedy(tmp_path, monkeypatch, said, remedy):
    fake_gpus(tmp_path, monkeypatch)
    failing_with(monkeypatch, RuntimeError(said))
    with pytest.raises(RefusedError, match="cannot be used") as raised:
        choose_device("auto")
    assert remedy in raised.value.problems[0].remedy


def test_a_full_gpu_is_worth_another_try(tmp_path, monkeypatch):
    fake_gpus(tmp_path, monkeypatch)
    failing_with(monkeypatch, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(RuntimeError) as raised:
        choose_device("auto")
    assert isinstance(expected(raised.value), TransientError)


@pytest.mark.gpu
def test_a_real_gpu_is_taken():
    assert torch.ones(1, device=choose_device("auto")).is_cuda
