"""What `model` may name: a model's folder, or the output folder of a full fine-tune."""

import shutil

import pytest

from quantship.errors import RefusedError
from quantship.planner.inspection import inspect
from quantship.planner.plan import make_plan
from quantship.serving.versions import CURRENT

from support.project import MERGE, ROUND
from support.saves import save_checkpoint
from support.steps import run_step


def planned(project, model, *steps):
    return make_plan(project.write(*steps, ROUND, model=model), project.store)


def test_the_newest_complete_checkpoint_is_taken_and_then_the_final_save(project):
    base, output = project.folder / "base", project.folder / "output"
    *_, newest = (save_checkpoint(base, output, step) for step in (9, 10))
    shutil.copy(base / "config.json", output)  # as Axolotl does before it starts
    save_checkpoint(base, output, 11, finished=False)
    (save_checkpoint(base, output, 12) / "model.safetensors").write_bytes(b"")
    plan = planned(project, "output")
    assert plan.model.path == newest
    assert "optimizer.pt" not in plan.model.files
    assert [f"checkpoint-{n}" in w for n, w in zip((12, 11), plan.warnings, strict=True)] == [1, 1]
    assert inspect(str(output), [1], CURRENT, None).model == str(newest)

    shutil.copytree(base, output, dirs_exist_ok=True)
    (output / "value_head.safetensors").write_bytes(b"")
    plan = planned(project, "output")
    assert plan.model.path == output
    assert "value_head.safetensors is left out" in plan.warnings[0]


def test_verls_gathered_model_is_taken_and_its_shards_are_named(project):
    actor = project.folder / "output" / "global_step_5" / "actor"
    shutil.copytree(project.folder / "base", actor / "huggingface")
    (actor / "model_world_size_2_rank_0.pt").write_bytes(b"a shard")
    assert planned(project, "output").model.path == actor / "huggingface"
    (actor / "huggingface" / "model.safetensors").unlink()
    with pytest.raises(RefusedError, match="verl's shards"):
        planned(project, "output")


def test_an_adapter_in_a_models_folder_is_merged_or_refused(project):
    shutil.copytree(project.folder / "adapter", project.folder / "base", dirs_exist_ok=True)
    for steps in ([], [MERGE]):
        with pytest.raises(RefusedError, match=r"adapter_model\.safetensors, beside a whole model"):
            planned(project, "base", *steps)
    assert "merge" in planned(project, "base", MERGE | {"adapter": "base"}).steps


def test_an_adapter_left_beside_its_own_merge_is_only_a_warning(project):
    base, adapter = project.folder / "base", project.folder / "adapter"
    merged = run_step("merge", base, project.folder, adapter=adapter).path
    shutil.copytree(adapter, merged, dirs_exist_ok=True)
    assert "Only the model is taken" in planned(project, str(merged)).warnings[0]
