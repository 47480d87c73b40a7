import json
import subprocess
import sys

import pytest

import quantship

from support import models
from support.project import MERGE, PUBLISH, QUANTSHIP, ROUND

QUANTIZE = {"uses": "quantize", "calibration": "calibration.jsonl"}
EVALUATE = {"uses": "evaluate", "data": "heldout.jsonl"}


def refusal(project):
    with pytest.raises(quantship.RefusedError) as raised:
        quantship.plan(project.spec, store=project.store)
    return str(raised.value)


def test_plan_loads_no_heavy_library_and_writes_nothing(project):
    project.write(MERGE, QUANTIZE, {"uses": "check-shards"}, EVALUATE, {"uses": "smoke"}, PUBLISH)
    command = [sys.executable, "-X", "importtime", *project.command("plan", "--json")[1:]]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "quantship.steps.smoke" in imported
    assert not imported & {"torch", "prefect", "transformers", "huggingface_hub", "numpy"}
    assert not project.store.exists()
    planned = json.loads(done.stdout)
    assert [step["reason"] for step in planned["steps"].values()] == ["not run before"] * 6
    assert planned["memory_bytes"] > 0
    assert planned["disk_bytes"] > 0


def test_a_refused_spec_exits_2_and_does_not_hide_the_next(project):
    good = project.write(MERGE)
    bad = project.folder / "bad.yaml"
    bad.write_text("steps:\n  - uses: merge\n    adaptor: adapter\n")
    command = [*QUANTSHIP, "plan", bad, project.folder / "absent.yaml", good]
    done = subprocess.run([*command, "--store", project.store], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "bad.yaml:3: unknown key `adaptor`\n  Did you mean `adapter`?" in done.stderr
    assert "absent.yaml: cannot be read" in done.stderr
    assert "will run" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("sizes", "group"), [([1], 128), ([1, 2], 64), ([4], 32)])
def test_auto_takes_the_largest_group_that_every_target_allows(project, sizes, group):
    project.write(ROUND, target={"tensor_parallel": sizes})
    assert f"group {group}" in quantship.plan(project.spec).steps["quantize"].summary


def test_an_export_that_could_not_be_served_is_refused_before_it_is_made(project):
    project.write(MERGE, ROUND | {"group_size": 128}, target={"tensor_parallel": [2]})
    assert "128 / 2 = 64 inputs are not a multiple of the group size 128" in refusal(project)
    assert "group_size: 64" in refusal(project)


def test_problems_in_different_steps_come_together(project):
    (project.folder / "heldout.jsonl").write_text('{"text": "fine"}\n\n{"txet": "x"}\n')
    (project.folder / "exports" / "latest").mkdir(parents=True)
    project.write(MERGE, EVALUATE, PUBLISH)
    assert "heldout.jsonl:3: the row holds no chat" in refusal(project)
    assert "will not replace what it did not write" in refusal(project)


def test_chats_need_a_template(project):
    (project.folder / "base" / "chat_template.jinja").unlink()
    project.write(QUANTIZE)
    assert "has no chat template" in refusal(project)


def test_a_type_that_transformers_lacks_is_refused_by_name(project):
    made_up = {"model_type": "kite", "architectures": ["KiteForCausalLM"]}
    models.edit_json(project.folder / "base" / "config.json", **made_up)
    project.write(QUANTIZE)
    assert "`kite` models" in refusal(project)


def test_a_missing_tensor_is_named(project):
    name = "model.layers.1.input_layernorm.weight"
    models.edit_tensors(project.folder / "base" / "model.safetensors", lambda t: t.pop(name))
    project.write({"uses": "smoke"})
    assert f"tensors are missing: {name}" in refusal(project)


def test_the_adapter_can_name_the_model(project, inputs):
    project.write(MERGE, model=None)
    assert quantship.plan(project.spec).model == str(inputs / "base")


def test_another_vllm_needs_its_own_command(project):
    project.write({"uses": "smoke"}, target={"vllm": "0.6"})
    assert "`command` that runs vLLM 0.6" in refusal(project)


def test_a_store_from_a_later_release_is_left_alone(project):
    project.write(MERGE)
    project.store.mkdir()
    (project.store / "store.json").write_text('{"format": 99}')
    assert "Upgrade quantship" in refusal(project)
