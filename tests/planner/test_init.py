"""From what a trainer left behind to a spec."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from peft import PeftModel

from quantship.errors import RefusedError
from quantship.planner.init import init_spec
from quantship.planner.plan import make_plan
from quantship.spec.loading import load_spec

from support import models, pooling, thinking
from support.project import QUANTSHIP, Project, retrain, statuses
from support.saves import save_checkpoint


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


def test_the_trainers_columns_go_with_its_rows(project, run):
    models.write_rows(project.folder / "faq.jsonl", [{"asked": "Is it red?", "told": "Yes."}])
    as_ms_swift(
        run, dataset=["faq.jsonl"], val_dataset=[], columns={"asked": "query", "told": "response"}
    )
    init(run, "-o", "spec.yaml")
    options = {step.id: step.options for step in load_spec(project.spec).steps}
    columns = {"prompt": ("asked",), "completion": ("told",)}
    assert options["quantize"].calibration.columns == options["evaluate"].columns == columns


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
    init("lora", "--tp", "2", "--data", "my-heldout.jsonl", "--name", "narrow")
    assert load_spec(project.folder / "narrow.yaml").steps[1].id == "align"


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


def written(folder, model=None, **options):
    """Run `init` in this process, from the working folder."""
    store = Path("store").absolute()
    return init_spec(Path(folder), [1], None, model, options.pop("data", None), store, **options)


def steps_of(result):
    assert not result.problems
    return {step["uses"]: step for step in yaml.safe_load(result.path.read_text())["steps"]}


def without_vllm(result):
    spec = yaml.safe_load(result.path.read_text())
    spec["steps"] = [step for step in spec["steps"] if step["uses"] != "smoke"]
    project = Project(result.path.parent)
    project.spec.write_text(yaml.safe_dump(spec))
    return project


@pytest.fixture
def shop(kites, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(kites, tmp_path / "kite-shop"))
    return folder


@pytest.mark.parametrize("is_whole", [False, True])
def test_sound_weeks_are_published_and_worse_ones_are_not(shop, is_whole):
    def train(step, adapter, strength=1.0):
        source = shutil.copytree(shop / adapter, shop / f"week-{step}")
        retrain(source, strength)
        if is_whole:
            live = PeftModel.from_pretrained(models.load_model(shop / "base"), source)
            source = shutil.copytree(shop / "base", shop / f"whole-{step}")
            live.merge_and_unload().half().save_pretrained(source)
        save_checkpoint(source, shop / "outputs", step)

    def failure(step, adapter):
        train(step, adapter)
        steps = project.run_here("failed")
        assert steps["evaluate"]["status"] == "failed"
        return json.dumps(steps["evaluate"]["problems"])

    train(1, "good")
    result = written("outputs")
    assert ("merge" in steps_of(result), result.next_time) == (not is_whole, "")
    assert steps_of(result)["publish"] == {"uses": "publish", "to": "exports/kite-shop", "keep": 8}
    project = without_vllm(result)
    project.run_here()
    train(2, "good", 0.97)
    assert project.run_here()["evaluate"]["metrics"]["previous"] == "v0001"
    assert "max_regression" in failure(3, "worse")
    assert ("max_regression" if is_whole else "max_base_ratio") in failure(4, "ruined")
    assert (shop / "exports" / "kite-shop" / "latest").resolve().name == "v0002"


def test_a_full_fine_tune_takes_its_data_from_the_trainers_record(shop):
    (shop / "calibration.jsonl").rename(shop / "orders.jsonl")
    final = shutil.copytree(shop / "base", shop / "saves" / "refunds-week52")
    (final / "args.json").write_text(json.dumps({"dataset": ["orders.jsonl"], "system": "Be kind"}))
    steps = steps_of(result := written(final))
    assert list(steps) == ["quantize", "check-shards", "evaluate", "smoke", "publish"]
    assert steps["quantize"]["calibration"] == {"data": "orders.jsonl", "system": "Be kind"}
    assert result.next_time.endswith("quantship run refunds.yaml --set model=FOLDER")
    with pytest.raises(RefusedError, match="holds a whole model"):
        written(final, "base")


def test_next_weeks_folder_leads_to_the_same_spec_and_says_how_to_use_it(shop):
    first, second = (
        shutil.copytree(shop / "good", shop / "runs" / "support bot" / day)
        for day in ("2026-12-28", "2027-01-04")
    )
    result = written(first)
    assert result.next_time.endswith("support-bot.yaml --set merge.adapter=FOLDER")
    with pytest.raises(RefusedError, match="this file exists") as raised:
        written(second)
    *_, spec, _, setting = shlex.split(raised.value.problems[0].remedy.partition(": ")[2])
    plan = make_plan(shop / spec, shop / "store", [setting])
    assert plan.steps["merge"].checked.options.adapter[0].path == second

    checkpoint = save_checkpoint(shop / "good", shop / "output" / "v3-20261228-101500", 300)
    assert written(checkpoint).next_time.endswith("set `adapter: output`.")


def test_what_init_cannot_use_is_named(shop):
    models.edit_json(shop / "good" / "adapter_config.json", base_model_name_or_path=None)
    (shop / "empty").mkdir()
    (save_checkpoint(shop / "worse", shop / "early", 1) / "adapter_model.safetensors").unlink()
    for folder, options, words in [
        ("good", {}, "(?s)it names no base.*`--model`"),
        ("worse", {"name": "a/b"}, "cannot be a name"),
        ("worse", {"held_out": Path("none.jsonl")}, "no such file"),
        ("empty", {}, "no adapter_config.json or config.json here"),
        ("early", {}, "no adapter_model.safetensors"),
    ]:
        with pytest.raises(RefusedError, match=words):
            written(folder, **options)
    assert not list(shop.glob("*.yaml"))
    assert "merge" in steps_of(written("good", "base"))


def test_rows_with_one_right_answer_are_graded_against_the_published_version(shop):
    assert "grade" not in steps_of(result := written("good", name="prose"))
    assert "  # - uses: grade" in result.path.read_text()
    rows = [{"messages": models.chat(f"Order {n}?", f'{{"order": {n}}}')} for n in range(4)]
    result = written("good", held_out=models.write_rows(shop / "orders.jsonl", rows))
    assert steps_of(result)["grade"]["require"] == {"max_drop": 0.05}


@pytest.mark.parametrize(
    ("labels", "is_whole", "gates"),
    [
        (3, False, {"max_kl", "min_top1", "max_score_error"}),
        (1, False, {"max_score_error", "min_rank_correlation"}),
        (0, False, {"min_cosine", "min_rank_correlation"}),
        (1, True, {"max_score_error", "min_rank_correlation"}),
        (0, True, {"min_cosine", "min_rank_correlation"}),
    ],
)
def test_a_model_that_does_not_generate_gets_its_own_gates(
    project, monkeypatch, labels, is_whole, gates
):
    monkeypatch.chdir(project.folder)
    base, folder = project.folder / "base", project.folder / "scorer"
    model = pooling.classifier(base, labels) if labels else pooling.bare(base)
    if is_whole:
        models.save_model(model, folder)
    else:
        pooling.save_adapter(model, folder, "SEQ_CLS" if labels else "FEATURE_EXTRACTION")
    steps = steps_of(result := written(folder))
    assert set(steps["evaluate"]["require"]) == gates
    assert "prompts" not in steps["smoke"]
    assert without_vllm(result).run_here()["publish"]["status"] == "done"


@pytest.mark.parametrize(
    "fixture",
    [
        "axolotl-plain",
        "llama-factory-rope",
        "mlx-plain",
        "swift-4-plain",
        "trl-dpo",
        "unsloth-plain",
        "verl-plain",
    ],
)
def test_each_trainers_own_folder_gives_a_spec_that_plans(tmp_path, monkeypatch, fixture):
    trainers = Path(__file__).parents[1] / "fixtures" / "trainers"
    monkeypatch.chdir(shutil.copytree(trainers / fixture, tmp_path / "kites"))
    shutil.copytree(trainers / "base", "base")
    shutil.copy(trainers / "chats.jsonl", "chats.jsonl")
    steps = steps_of(result := written("run"))
    assert (result.path.name, steps["merge"]["adapter"]) == ("kites.yaml", "run")
    assert steps["evaluate"]["require"]["max_regression"]
