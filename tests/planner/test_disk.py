import json
import subprocess

import pytest

import quantship
from quantship.checkpoint.description import ModelInfo
from quantship.errors import RefusedError
from quantship.model.from_config import describe_from_config

from support import models
from support.hollow import write_hollow
from support.project import MERGE, PUBLISH, assert_whole, require_namespaces

# Mounts a small disk, and fills it once the run has been planned and has started.
FILLED = """
mount -t tmpfs -o size=16m small "$DISK" || exit
"$@" --set publish.to="$DISK/exports" --set merge.dtype=float32 > /dev/null
runs=$(ls "$STORE/runs" | wc -l)
(until [ "$(ls "$STORE"/runs/*/run.json | wc -l)" -gt "$runs" ]; do sleep 0.02; done
 cat /dev/zero > "$DISK/fill") &
"$@" --set publish.to="$DISK/exports"
wait; cp -rL "$DISK/exports/latest" "$KEPT/during"; rm "$DISK/fill"
"$@" --set publish.to="$DISK/exports"
cp -rL "$DISK/exports/latest" "$KEPT/after"
"""


def test_plan_refuses_a_run_that_will_not_fit(project):
    config = models.SHAPE | {"model_type": "llama", "vocab_size": 2**31}
    write_hollow(describe_from_config(ModelInfo("", config, {}, {})), project.folder / "vast")
    copies = [PUBLISH | {"id": f"copy-{n}", "to": f"copy-{n}"} for n in range(100)]
    with pytest.raises(RefusedError, match=r"needs about 100\.0 TiB on this disk, which has"):
        quantship.plan(project.write(*copies, model="vast"), store=project.store)


@pytest.mark.slow
@pytest.mark.parametrize("full", ["store", "destination"])
def test_a_full_disk_loses_nothing(project, tmp_path, full, monkeypatch):
    require_namespaces()
    project.write(MERGE, PUBLISH)
    (disk := tmp_path / "disk").mkdir()
    store = disk / "store" if full == "store" else project.store
    for name, value in {"DISK": disk, "STORE": store, "KEPT": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    command = project.command("run", "--direct", "--json", "--store", store)
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", FILLED, "sh", *command], capture_output=True, text=True
    )
    during, after = map(json.loads, done.stdout.splitlines())
    assert (during["status"], after["status"]) == ("failed", "passed")
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert assert_whole(tmp_path / "during")["version"] == "v0001"
    assert_whole(tmp_path / "after")
    assert (tmp_path / "after" / "model.safetensors").read_bytes() == project.weights(
        project.run()["merge"]
    )
