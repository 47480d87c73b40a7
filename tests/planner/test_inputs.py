"""Remote inputs: left alone while a spec is validated, and fetched by the planner."""

import json
import subprocess
import sys

import fsspec
import pytest

from quantship.errors import RefusedError
from quantship.planner.plan import make_plan

from support.project import MERGE

# In a process of its own, because an audit hook cannot be removed.
LOAD_AND_WATCH = """
import json, pathlib, sys
from quantship.spec.loading import load_spec

def watch(event, arguments):
    if event.startswith("socket.") or event == "subprocess.Popen":
        raise SystemExit(f"validation tried {event}")
    if event in ("open", "os.mkdir"):
        touched.append(str(arguments[0]))

touched = []
sys.addaudithook(watch)
spec = load_spec(pathlib.Path(sys.argv[1]))
print(json.dumps({"steps": len(spec.steps), "touched": touched, "modules": list(sys.modules)}))
"""


@pytest.fixture
def bucket(project, tmp_path):
    """The project's adapter and rows, at a URL of fsspec's in-memory file system."""
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.put(str(project.folder / "adapter"), f"{url}/adapter", recursive=True)
    system.put(str(project.folder / "heldout.jsonl"), f"{url}/heldout.jsonl")
    yield url
    system.rm(url, recursive=True)


def test_validating_a_spec_opens_no_other_file_and_no_connection(project, monkeypatch):
    monkeypatch.setenv("QUANTSHIP_STORE", str(project.store))
    project.write(
        MERGE | {"adapter": ["adapter", "hf://acme/lora"]},
        {"uses": "quantize", "calibration": {"data": "acme/chats", "split": "test"}},
        {"uses": "evaluate", "data": "heldout.jsonl"},
        {"uses": "smoke", "prompts": [{"ask": "What is it?", "image": "s3://acme/cat.png"}]},
        {"uses": "publish", "to": "s3://acme/bot"},
    )
    command = [sys.executable, "-c", LOAD_AND_WATCH, project.spec]
    seen = json.loads(subprocess.check_output(command))
    assert seen["steps"] == 5
    assert [path for path in seen["touched"] if str(project.folder) in path] == [str(project.spec)]
    assert not {"fsspec", "huggingface_hub", "datasets"} & set(seen["modules"])


def test_the_planner_gives_steps_local_copies_and_changes_no_other_option(project, bucket):
    def planned(place):
        merge = MERGE | {"adapter": [{"path": f"{place}/adapter", "weight": 0.5}]}
        spec = project.write(merge, {"uses": "evaluate", "data": f"{place}/heldout.jsonl"})
        return [step.options for step in make_plan(spec, project.store).spec.steps]

    (merge, evaluate), (_, local) = planned(bucket), planned(".")
    assert merge.adapter[0].path.is_relative_to(project.store / "mirrors")
    assert merge.adapter[0].weight == 0.5
    assert evaluate.data.is_relative_to(project.store / "mirrors")
    assert evaluate.data.read_bytes() == local.data.read_bytes()
    assert evaluate.model_dump(exclude_unset=True).keys() == {"data"}


def test_every_input_that_cannot_be_fetched_is_named_at_its_line(project, bucket):
    merge = MERGE | {"adapter": [f"{bucket}/adapter", f"{bucket}/absent"]}
    project.write(merge, {"uses": "evaluate", "data": f"{bucket}/adapter"})
    with pytest.raises(RefusedError) as raised:
        make_plan(project.spec, project.store)
    absent, folder = raised.value.problems
    assert (absent.place, folder.place) == (f"{project.spec}:7", f"{project.spec}:9")
    assert absent.message.startswith(f"{bucket}/absent: it does not exist")
    assert folder.message.endswith("adapter is not a file")


def test_nothing_is_fetched_for_a_spec_with_a_mistake(project, bucket):
    project.write(MERGE | {"adapter": f"{bucket}/adapter"}, {"uses": "quantize", "bitz": 4})
    with pytest.raises(RefusedError, match="unknown key `bitz`"):
        make_plan(project.spec, project.store)
    assert not project.store.exists()
