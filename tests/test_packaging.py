"""The package as users install it, in a fresh environment and outside the checkout."""

import json
import os
import shutil
import subprocess

import pytest
import uv

from support import models
from support.installing import ROOT, floors, install, lock_with
from support.project import MERGE, PUBLISH, statuses

pytestmark = pytest.mark.slow


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, uncommitted changes included, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_a_flow(repository, project, tmp_path, way):
    tool, environment = uv.find_uv_bin(), tmp_path / "environment"
    source = f"git+{repository.as_uri()}"
    if way == "wheel":
        call(tool, "build", "--out-dir", tmp_path / "dist", repository)
        (source,) = (tmp_path / "dist").glob("*.whl")
    install(environment, source)
    (installed,) = environment.glob("lib/*/site-packages/quantship")
    for name in ("serving/vllm.lock", "serving/cpu_plugin/linear.py", "flows/export.py"):
        assert (installed / name).is_file()

    for own in ("tasks", "flows", "torch"):  # the user's own modules must not get in our way
        (project.folder / f"{own}.py").write_text("raise SystemExit('shadowed')")
    project.write(MERGE, {"uses": "evaluate", "data": "heldout.jsonl"}, PUBLISH)
    command = [environment / "bin" / "quantship", "run", "spec.yaml", "--json", "--store", "store"]
    steps = json.loads(call(*command, cwd=project.folder))["steps"]
    assert statuses(steps) == {"merge": "done", "evaluate": "done", "publish": "done"}
    shutil.rmtree(environment)


def test_the_oldest_supported_versions_merge_quantize_and_evaluate(repository, project, tmp_path):
    oldest, environment = floors("torch", "transformers", "huggingface-hub"), tmp_path / "floors"
    programs = install(environment, repository, locked=lock_with(oldest, tmp_path / "floors.lock"))
    listed = call(uv.find_uv_bin(), "pip", "list", "-p", environment, "--format=json")
    installed = {package["name"]: package["version"] for package in json.loads(listed)}
    assert {name: installed[name].partition("+")[0] for name in oldest} == {
        name: f"{version}.0" for name, version in oldest.items()
    }

    experts = models.save_model(models.make_model("qwen3_moe"), project.folder / "experts")
    attention = models.random_adapter(models.load_model(experts), target_modules=["q_proj"])
    attention.save_pretrained(project.folder / "experts-adapter")
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # this torch may not suit the driver
    variables.pop("PYTHONPATH", None)
    for model, adapter in (("base", "adapter"), ("experts", "experts-adapter")):
        project.write(
            MERGE | {"adapter": adapter},
            {"uses": "quantize", "method": "gptq", "calibration": "calibration.jsonl"},
            {"uses": "evaluate", "data": "heldout.jsonl"},
            model=model,
        )
        command = [programs / "quantship", "run", "spec.yaml", "--direct", "--json", "--store", "s"]
        steps = json.loads(call(*command, cwd=project.folder, env=variables))["steps"]
        assert statuses(steps) == {"merge": "done", "quantize": "done", "evaluate": "done"}
        assert 0 < steps["evaluate"]["metrics"]["kl"] < 0.1
    shutil.rmtree(environment)
