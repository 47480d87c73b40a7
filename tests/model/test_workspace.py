import gc

import pytest
import torch

from quantship.model import workspace
from quantship.model.hardware import Cpu

CPU = torch.device("cpu")


@pytest.fixture
def sized(monkeypatch, tmp_path):
    def make(device_bytes, host_bytes, device=CPU, **options):
        monkeypatch.setattr(workspace, "hardware_for", lambda _: Cpu())
        monkeypatch.setattr(Cpu, "free_memory", lambda _: device_bytes)
        monkeypatch.setattr(workspace, "available_memory", lambda: host_bytes)
        return workspace.Workspace(device, tmp_path, **options)

    return make


def test_activations_fill_the_device_then_the_host_then_the_disk_and_give_room_back(
    sized, tmp_path, monkeypatch
):
    tensors, space, left = torch.randn(5, 10, 25), sized(1600, 7500), []
    download = Cpu.download
    monkeypatch.setattr(Cpu, "download", lambda self, t: left.append(t) or download(self, t))

    def store_all():
        stored = [space.store(tensor) for tensor in tensors]
        assert torch.equal(torch.stack([load() for load in stored]), tensors)
        return len(list(tmp_path.glob("*/*")))

    for _ in range(2):
        assert store_all() == 2
        assert torch.equal(torch.stack(left), tensors[1:])
        left.clear()
        gc.collect()
        assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("gib", "halvings", "tokens"), [(80, 0, 32768), (24, 0, 8192), (23, 0, 8192), (24, 1, 4096)]
)
def test_batches_are_sized_from_free_memory(sized, gib, halvings, tokens):
    space = sized(gib * 2**30, 0, torch.device("meta"), reserved=10 * 2**30, halvings=halvings)
    assert space.batch_tokens(bytes_per_token=344_064) == tokens
