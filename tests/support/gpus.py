"""A script that stands in for nvidia-smi, and prints what the real one does."""

import os
import shlex
from dataclasses import dataclass

from quantship.system import machine


@dataclass(frozen=True)
class Card:
    uuid: str
    model: str = "NVIDIA H100 80GB HBM3"
    capability: str = "9.0"
    memory: str = "81559"
    instances: tuple = ()


TWO = (Card("GPU-aa11"), Card("GPU-bb22"))


def fake_nvidia_smi(folder, monkeypatch, script):
    (program := folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)


def fake_gpus(folder, monkeypatch, cards=TWO, driver="580.105.08", cuda="13.0"):
    """Give the machine these cards. In this process, torch seems to be built for `cuda`."""
    listing, table = [], []
    for index, card in enumerate(cards):
        listing.append(f"GPU {index}: {card.model} (UUID: {card.uuid})")
        for number, uuid in enumerate(card.instances):
            listing.append(f"  MIG 2g.20gb     Device  {number}: (UUID: {uuid})")
        table.append(f"{card.uuid}, {driver}, {card.capability}, {card.memory}")
    listed, queried = (f"printf '%s\\n' {shlex.join(lines)}" for lines in (listing, table))
    fake_nvidia_smi(folder, monkeypatch, f'if [ "$1" = -L ]; then {listed}; else {queried}; fi')
    monkeypatch.setattr(machine, "torch_cuda", lambda: cuda)
    monkeypatch.setattr(machine, "_library_cuda", lambda: 0)


def fake_cuda_build(folder, monkeypatch, steps_on_cpu=False):
    """Make commands plan as if torch had CUDA. A step may hold its GPU and compute on the CPU."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"""
import os, sys
if "quantship.runner.child" in sys.orig_argv and {steps_on_cpu}:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
elif any("quantship" in os.path.basename(word) for word in sys.orig_argv[1:4]):
    from quantship.system import machine
    machine.torch_cuda = lambda: "13.0"
""")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
