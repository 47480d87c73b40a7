"""From an adapter folder to a spec."""

import json
import shutil
import subprocess

import jsonschema
import pytest
import yaml

from quantship.planner.init import init_spec
from quantship.spec.loading import load_spec

from support import models, thinking
from support.project import QUANTSHIP, statuses


@pytest.fixture
def run(project, monkeypatch):
    """A training run from another machine, copied beside its base."""
    folder = project.folder / "output" / "客服 bot"
    shutil.copytree(project.folder / "adapter", folder / "checkpoint-7")
    models.edit_json(
        folder / "checkpoint-7" / "adapter_config.json", base_model_name_or_path="D:\\models\\base"
    )
    for name in ("calibration", "heldout"):
        (project.folder / f"{name}.jsonl").rename(project.folder / f"my-{name}.jsonl")
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("QUANTSHIP_STORE", str(project.store))
    return folder


def init(*arguments, status=0):
    done = subprocess.run([*QUANTSHIP, "init", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def as_ms_swift(run, **more):
    arguments = {
        "dataset": ["/far/away/my-calibration.jsonl#500"],
        "val_dataset": ["my-heldout.jsonl"],
    }
    (run / "args.json").write_text(json.dumps(arguments | more))


def test_ms_swifts_record_gives_the_data_and_the_system_prompt(project, run):
    as_ms_swift(run, system=(system := 'Say "hi": it costs ${PRICE}.\n好'))
    assert "quantship run '客服-bot.yaml'" in init(run, "--tp", "2")
    spec = load_spec(file := project.folder / "客服-bot.yaml")
    options = {step.id: step.options for step in spec.steps}
    assert (spec.model, spec.target.tensor_parallel) == (str(project.folder / "base"), (2,))
    assert options["quantize"].calibration.data.name == "my-calibration.jsonl"
    assert options["evaluate"].data.name == "my-heldout.jsonl"
    assert {
        o.system for o in (options["quantize"].calibration, options["evaluate"], options["smoke"])
    } == {system}
    schema = json.loads((project.folder / "quantship.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(file.read_text()), schema)
    assert "this file exists" in init(run, status=2)


def test_llama_factorys_names_stand_for_files(project, run):
    (run / "training_args.yaml").write_text("dataset: ours,theirs\ndataset_dir: .\n")
    (project.folder / "dataset_info.json").write_text(
        '{"ours": {"file_name": "my-calibration.jsonl"}}'
    )
    assert "no held-out data" in init(run, "-o", "spec.yaml")
    assert load_spec(project.spec).steps[1].options.calibration.data.name == "my-calibration.jsonl"


def test_with_no_data_it_says_so_and_it_adds_align_only_where_that_helps(project, run):
    assert "found no training data" in init(run, "-o", "spec.yaml")
    assert [step.id for step in load_spec(project.spec).steps] == [
        "merge",
        "quantize",
        "check-shards",
        "smoke",
        "publish",
    ]
    assert "heads do not divide by 3" in init(run, "--tp", "3", status=2)
    narrow = models.save_model(models.make_model(intermediate_size=96), project.folder / "narrow")
    models.random_adapter(models.load_model(narrow)).save_pretrained(project.folder / "lora")
    init("lora", "--tp", "2", "--data", "my-heldout.jsonl")
    assert load_spec(project.folder / "lora.yaml").steps[1].id == "align"


@pytest.mark.slow
def test_two_commands_give_a_passing_export(project, run):
    as_ms_swift(run)
    init(run, "-o", "spec.yaml")
    assert list(statuses(project.run()).values()) == ["done"] * 6


def test_parsers_come_from_the_adapters_template_or_else_the_bases(project, run):
    def serve(data=None):
        project.spec.unlink(missing_ok=True)
        assert not init_spec(run, [1], project.spec, None, data, project.store).problems
        return load_spec(project.spec).target.serve

    assert serve() == {}
    (project.folder / "base" / "chat_template.jinja").write_text(thinking.TEMPLATE)
    assert serve() == {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}

    only_in_history = models.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    (run / "checkpoint-7" / "chat_template.jinja").write_text(only_in_history)
    assert serve() == {}
    assert "If it thinks before it answers" in project.spec.read_text()
    rows = [{"messages": models.chat("Hi", "<think>hm</think>Hello")}]
    assert serve(models.write_rows(project.folder / "a.jsonl", rows)) == {
        "reasoning_parser": "qwen3"
    }
