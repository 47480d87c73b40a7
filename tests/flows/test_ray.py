"""Two real Ray nodes. Ray probes its surroundings, so they get a network with only loopback."""

import json
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from quantship.system.processes import guarded

from support import idle_server
from support.gpus import Card, fake_cuda_build, fake_gpus
from support.project import (
    MERGE,
    PUBLISH,
    descendants,
    require_namespaces,
    statuses,
    step_processes,
    survivors,
    wait_for,
)

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.1:6379"
RAY = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
RAY += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
QUANTIZE = {"uses": "quantize", "calibration": "calibration.jsonl"}
# Brings `lo` up, with SIOCSIFFLAGS, and keeps the namespace open.
KEEPER = """
import fcntl, socket, struct, time
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 0x41))
print([name for _, name in socket.if_nameindex()], flush=True)
time.sleep(3600)
"""


def test_a_step_that_loses_its_node_finishes_on_the_other(project, tmp_path, monkeypatch):
    require_namespaces()
    project.write(MERGE, QUANTIZE)
    expected = project.weights(project.run("--store", tmp_path / "unbroken")["quantize"])
    fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa")])
    fake_cuda_build(tmp_path, monkeypatch, steps_on_cpu=True)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    starts = tmp_path / "starts"
    project.write(
        MERGE,
        QUANTIZE,
        {"uses": "run", "command": "true", "serve": {"command": idle_server.command(starts)}},
        {"uses": "run", "id": "shares", "command": "true # too", "serve": True},
        PUBLISH,
        {"uses": "run", "id": "later", "command": "true # later", "serve": True},
        {"uses": "run", "id": "fails", "command": "false", "serve": True},
        {"uses": "align", "from": "quantize"},
        PUBLISH | {"id": "twin", "to": "twin"},
        {
            "uses": "evaluate",
            "from": "merge",
            "data": "heldout.jsonl",
            "require": {"min_retention": 2},
        },
        PUBLISH | {"id": "gated", "to": "gated"},
        runner={"ray": ADDRESS},
    )

    with ExitStack() as stack:
        piped = {"stdout": subprocess.PIPE, "text": True}
        keeper = stack.enter_context(
            guarded(["unshare", "-rn", sys.executable, "-c", KEEPER], **piped)
        )
        assert keeper.stdout.readline() == "['lo']\n"
        inside = ["nsenter", "-t", str(keeper.pid), "-U", "-n", "--preserve-credentials"]

        def node(*options):
            process = stack.enter_context(guarded([*inside, *RAY, *options]))
            wait_for(lambda: process.poll() or descendants(process, "raylet"), pause=0.2)
            assert process.poll() is None
            return process

        node("--head", "--include-dashboard=false", "--num-cpus=0", "--num-gpus=0")
        nodes = [node(f"--address={ADDRESS}", "--num-cpus=1", "--num-gpus=1") for _ in range(2)]
        run = stack.enter_context(guarded([*inside, *project.command("run", "--json")], **piped))

        def quantizing():
            assert run.poll() is None
            return [(n, step) for n in nodes for step in step_processes(n, "quantize")]

        ((lost, step),) = wait_for(quantizing, seconds=300, pause=0.1)
        assert step.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        for process in (psutil.Process(lost.pid), *descendants(lost, "raylet"), step.parent()):
            process.kill()
        wait_for(lambda: not survivors([step]), seconds=30)
        steps = json.loads(run.communicate(timeout=400)[0])["steps"]

    assert (steps["quantize"]["status"], steps["quantize"]["attempts"]) == ("done", 2)
    assert (project.folder / "exports" / "latest" / "model.safetensors").read_bytes() == expected
    assert (statuses(steps)["evaluate"], statuses(steps)["gated"]) == ("failed", "skipped")
    assert "below `min_retention: 2`" in steps["evaluate"]["summary"]
    assert (steps["fails"]["status"], steps["fails"]["attempts"]) == ("failed", 1)
    assert len(idle_server.started(starts)) == 2, "one for each chain"
    assert "`fails` did not pass" in steps["twin"]["summary"]
