"""Whole runs through the command line, without Prefect."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import quantship

from support import models
from support.project import MERGE, PUBLISH, ROUND, statuses


def reasons(project, *overrides):
    planned = quantship.plan(project.spec, store=project.store, overrides=overrides)
    return {id: step.reason for id, step in planned.steps.items()}


def test_only_what_changed_is_run_again(project):
    project.write(MERGE, ROUND, PUBLISH)
    first = project.run_here()
    assert set(statuses(first).values()) == {"done"}

    assert set(reasons(project).values()) == {""}
    again = project.run("--set", "merge.retries=5", "--set", "quantize.device=cpu")
    assert set(statuses(again).values()) == {"cached"}
    assert again["quantize"]["metrics"] == first["quantize"]["metrics"]
    assert again["publish"]["checkpoint"] == first["publish"]["checkpoint"]

    assert reasons(project, "quantize.bits=8") == {
        "merge": "",
        "quantize": "bits changed from the default to 8",
        "publish": "it follows quantize",
    }
    edited = project.run_here(overrides=["quantize.bits=8"])
    assert statuses(edited) == {"merge": "cached", "quantize": "done", "publish": "done"}

    # The same size and modification time, as `cp -p` would leave them.
    file = project.folder / "adapter" / "adapter_model.safetensors"
    before = file.stat()
    models.edit_tensors(file, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert reasons(project)["merge"] == "adapter/adapter_model.safetensors changed"
    assert set(statuses(project.run_here()).values()) == {"done"}


def test_keys_follow_contents_not_paths_and_damage_is_repaired(project):
    project.write(MERGE)
    weights = Path(project.run_here()["merge"]["checkpoint"]) / "model.safetensors"
    good = weights.read_bytes()

    (project.folder / "adapter").rename(project.folder / "moved")
    project.write(MERGE | {"adapter": "moved", "id": "renamed"})
    assert statuses(project.run_here()) == {"renamed": "cached"}
    assert statuses(project.run("--force", "renamed")) == {"renamed": "done"}

    weights.write_bytes(good[:-2] + b"\x01\x02")
    repaired = project.run_here()["renamed"]
    assert (repaired["status"], weights.read_bytes()) == ("done", good)
    assert "damaged" in repaired["notes"][0]


def test_a_failed_gate_stops_its_own_branch_and_whatever_needs_it(project):
    project.write(
        ROUND | {"id": "small"},
        {
            "uses": "evaluate",
            "data": "heldout.jsonl",
            "max_length": 15,
            "require": {"max_kl": 1e-9},
        },
        PUBLISH | {"id": "publish-small", "to": "small"},
        PUBLISH | {"id": "publish-dense", "to": "dense", "from": "model"},
        PUBLISH | {"id": "publish-if", "to": "if", "from": "model", "needs": ["evaluate"]},
    )
    done = project.cli("run", "--direct", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (1, "failed")
    assert statuses(result["steps"]) == {
        "small": "done",
        "evaluate": "failed",
        "publish-small": "skipped",
        "publish-dense": "done",
        "publish-if": "skipped",
    }
    gate = result["steps"]["evaluate"]
    assert gate["attempts"] == 1
    assert gate["metrics"]["kl"] > 1e-9
    assert "keeps every reply whole" in done.stderr, "a gate that fails still gives its notes"
    assert [(project.folder / to).exists() for to in ("small", "dense", "if")] == [
        False,
        True,
        False,
    ]
    assert "above `max_kl: 1e-09`" in done.stderr
    assert "above `max_kl: 1e-09`" in Path(result["report"]).read_text()
    assert "above `max_kl: 1e-09`" in Path(gate["log"]).read_text()
    assert reasons(project)["evaluate"] == "not run before", "a failure is never cached"


def test_bad_input_found_in_the_weights_exits_2_without_a_retry(project):
    file = project.folder / "adapter" / "adapter_model.safetensors"
    models.edit_tensors(file, lambda tensors: next(iter(tensors.values())).fill_(float("nan")))
    project.write(MERGE, PUBLISH)
    steps = project.run(status=2)
    assert steps["merge"]["attempts"] == 1
    assert "NaN" in steps["merge"]["summary"]
    assert not list(project.store.glob("entries/*")) + list(project.store.glob("staging/*"))


def test_the_manifest_tells_the_whole_story(project):
    project.write(MERGE, PUBLISH, target={"tensor_parallel": [2, 4]})
    result = quantship.run(project.spec, store=project.store, direct=True)
    latest = project.folder / "exports" / "latest"
    assert (result.status, result.steps["publish"].checkpoint) == ("passed", latest.resolve())

    shutil.rmtree(project.store)
    manifest = json.loads((latest / "manifest.json").read_text())
    sha256 = lambda path: hashlib.sha256(path.read_bytes()).hexdigest()  # noqa: E731
    files = {file.name: sha256(file) for file in latest.iterdir() if file.name != "manifest.json"}
    assert {name: entry["sha256"] for name, entry in manifest["files"].items()} == files
    merge, adapter = manifest["steps"]["merge"], "adapter/adapter_model.safetensors"
    assert merge["inputs"][adapter] == sha256(project.folder / adapter)
    assert merge["options"]["dtype"] == "float16"
    assert merge["metrics"] == result.steps["merge"].metrics
    assert merge["versions"]["torch"] == models.torch.__version__
    assert (manifest["format"], manifest["version"]) == (1, "v0001")
    flags = "--served-model-name tiny --tensor-parallel-size 2"
    assert manifest["serve"] == f"vllm serve . {flags}"
    assert result.steps["publish"].metrics["serve"] == f"vllm serve '{latest}' {flags}"


def test_a_deleted_export_is_published_again(project):
    project.write(PUBLISH)
    project.run_here()
    shutil.rmtree(project.folder / "exports")
    assert statuses(project.run_here()) == {"publish": "done"}
    assert (project.folder / "exports" / "latest" / "model.safetensors").exists()


def test_two_runs_at_once_share_the_work(project):
    project.write(MERGE, PUBLISH)
    with project.started("--direct") as one, project.started("--direct") as other:
        results = [json.loads(process.communicate()[0]) for process in (one, other)]
    for id in ("merge", "publish"):
        assert sorted(result["steps"][id]["status"] for result in results) == ["cached", "done"]


def test_an_unknown_step_to_force_is_refused_in_json_too(project):
    project.write(MERGE)
    done = project.cli("run", "--json", "--force", "merg")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (2, "failed")
    assert result["problems"][0]["remedy"] == "Did you mean `merge`?"
