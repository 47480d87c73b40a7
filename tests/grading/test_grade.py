"""The `grade` step: what `plan` refuses, its key, and whom it asks.

These tests script the server's replies. test_grade_served.py and the examples use real vLLM.
"""

import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from transformers import AutoTokenizer

import quantship
from quantship.errors import FailedError, RefusedError
from quantship.planner.keys import key_ingredients
from quantship.planner.plan import make_plan
from quantship.serving.server import Server
from quantship.steps import grade
from quantship.storage.digests import Digests, digest_of

from support import models
from support.listening import listening
from support.project import PUBLISH, Project, statuses
from support.steps import check_step, run_step

TOOLS = [{"name": "find", "parameters": {"type": "object"}}]
HERMES = {"serve": {"tool_call_parser": "hermes"}}
GRADE = {"uses": "grade", "data": "rows.jsonl"}
TASK = "task: t\ndataset_path: json\ndataset_kwargs: {data_files: {test: data/*.jsonl}}\n"


def row(question, answer, **more):
    return {"messages": models.chat(question, answer), **more}


def calling(arguments, name="find", tools=TOOLS):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"messages": [{"role": "user", "content": "Find it."}, turn], "tools": tools}


def says(content, finish="stop", **more):
    return {"choices": [{"message": {"content": content, **more}, "finish_reason": finish}]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grade") / "base"
    models.save_model(models.make_model(num_hidden_layers=1), folder)
    (folder / "chat_template.jinja").write_text("{{ tools | tojson if tools }}" + models.TEMPLATE)
    return folder


@pytest.fixture
def project(base, tmp_path):
    shutil.copytree(base, tmp_path / "base")
    models.write_rows(tmp_path / "rows.jsonl", [row(str(n), "right") for n in range(10)])
    return Project(tmp_path)


@dataclass
class Script:
    """Stands in for vLLM. Unless `answer` is set, a model gets as many rows right as it `knows`."""

    answer: object = None
    version: str = "0.35.0"
    served: list = field(default_factory=list)
    folders: list = field(default_factory=list)
    requests: list = field(default_factory=list)


@pytest.fixture
def script(monkeypatch, tmp_path):
    script = Script()
    (log := tmp_path / "vllm.log").touch()

    @contextmanager
    def serving(options, job, max_length, folder):
        knows = json.loads((folder / "config.json").read_text()).get("knows", 0)
        script.served.append(knows)
        script.folders.append(folder.name)
        usual = lambda body: says("right" if int(body["messages"][-1]["content"]) < knows else "no")  # noqa: E731
        with listening(script.answer or usual) as (address, script.requests):
            yield Server(address, "scripted", script.version, True, log, [], max_length or 512)

    monkeypatch.setattr(grade, "serving", serving)
    return script


def retrain(project, knows):
    models.edit_json(project.folder / "base" / "config.json", knows=knows)


def graded(base, tmp_path, rows, target=None, **options):
    data = models.write_rows(tmp_path / "rows.jsonl", rows)
    return run_step("grade", base, tmp_path, target, data=data, **options)


def refusals(project, step, **top):
    with pytest.raises(RefusedError) as caught:
        quantship.plan(project.write(step, **top), store=project.store)
    return str(caught.value)


def key_of(project):
    checked = make_plan(project.spec, project.store).steps["grade"].checked
    inputs = {name: Digests(None).of(file) for name, file in checked.inputs.items()}
    return digest_of(key_ingredients(grade.STEP, checked, "the checkpoint", inputs, []))


def test_a_prompt_is_all_but_the_last_turn_with_its_tools_and_kwargs(base, tmp_path, script):
    call = calling('{"id": 1}')["messages"]
    result = {"role": "tool", "content": "In Tromso."}
    chat = [*call, result, *models.chat("And the other?", "Fine.")[:1], call[1], result]
    rows = [{"messages": chat, "tools": TOOLS, "chat_template_kwargs": {"brief": True}}]
    script.answer = lambda _: says(None, "tool_calls", tool_calls=call[1]["tool_calls"])
    assert graded(base, tmp_path, rows, HERMES, system="Be kind.").metrics["score"] == 1
    (sent,) = script.requests
    assert [m["role"] for m in sent["messages"]] == ["system", "user", "assistant", "tool", "user"]
    assert sent["tools"] == [{"type": "function", "function": TOOLS[0]}]
    assert (sent["chat_template_kwargs"], sent["temperature"]) == ({"brief": True}, 0)


def test_every_spelling_of_an_expected_call_is_that_call(base, tmp_path, script):
    written = '{"name": "find", "arguments": {"a": 1, "b": 2}}'
    turns = [{"from": "human", "value": "Find it."}, {"from": "function_call", "value": written}]
    rows = [
        calling({"a": 1, "b": 2}),
        calling('{"b": 2.0, "a": 1}'),
        row("Find it.", f"<think>Hm.</think><tool_call>\n{written}\n</tool_call>", tools=TOOLS),
        {"conversations": turns, "tools": json.dumps(TOOLS)},
    ]
    made = calling('{"b": 2, "a": 1}')["messages"][1]["tool_calls"]
    script.answer = lambda _: says(None, "tool_calls", tool_calls=made)
    assert graded(base, tmp_path, rows, HERMES).metrics["score"] == 1
    script.answer = lambda _: says("I found it.")
    with pytest.raises(FailedError, match=r"score is 0, below `min_score: 0\.8`"):
        graded(base, tmp_path, rows, HERMES)


def test_marks_go_by_the_answer_and_never_by_the_reasoning(base, tmp_path, script):
    replies = {
        "apart": says("Paris", reasoning="Rome?"),
        "inline": says("<think>Rome?</think>\nParis"),
        "only in thought": says("<think>Paris?</think>Rome"),
        "thinking": says("<think>Paris", "length"),
        "rambling": says("Well, well", "length"),
    }
    script.answer = lambda body: replies[body["messages"][0]["content"]]
    rows = [row(question, "<think>Let me see.</think>\n\nParis") for question in replies]
    with pytest.raises(FailedError) as caught:
        graded(base, tmp_path, rows, match="contains")
    metrics, message = caught.value.metrics, str(caught.value)
    assert [r["passed"] for r in metrics["graded_rows"]] == [True, True, False, False, False]
    assert (metrics["rows_cut_off"], metrics["rows_cut_off_thinking"]) == (2, 1)
    assert "rows.jsonl:4: the reply was cut off while still thinking" in message
    assert "rows.jsonl:5: the reply was cut off at the token limit" in message
    assert "Raise `max_tokens`" in message
    assert "Paris" not in message
    assert "expected: Paris\nreply: Rome" in caught.value.problems[1].quote


def test_requests_run_concurrently_and_keep_their_rows(base, tmp_path, script):
    together, lock, busy = threading.Barrier(4, timeout=60), threading.Lock(), Counter()

    def echo(body):
        with lock:
            busy["now"] += 1
            busy["most"] = max(busy["most"], busy["now"])
        together.wait()
        with lock:
            busy["now"] -= 1
        return says(body["messages"][0]["content"])

    script.answer = echo
    ran = graded(
        base, tmp_path, [row(f"n{n}", f"n{n}") for n in range(20)], concurrency=4, samples=12
    )
    assert (ran.metrics["score"], ran.metrics["rows"], busy["most"]) == (1, 12, 4)
    assert "12 of 20 rows" in ran.notes


def test_a_request_that_vllm_refuses_fails_the_step_at_its_row(base, tmp_path, script):
    script.answer = lambda body: says("a") if body["messages"][0]["content"] == "fine" else None
    with pytest.raises(FailedError, match=r"rows\.jsonl:2: vLLM answered 400"):
        graded(base, tmp_path, [row("fine", "a"), row("odd", "a")])


def test_a_reply_gets_what_is_left_of_the_context(base, tmp_path, script):
    script.answer, short = lambda _: says("a"), {"serve": {"max_model_len": 128}}
    graded(base, tmp_path, [row("Hi", "a")], short)
    assert "max_tokens" not in script.requests[0]
    graded(base, tmp_path, [row("Hi", "a")], short, max_tokens=8)
    assert script.requests[0]["max_tokens"] == 8
    with pytest.raises(RefusedError, match=r"rows\.jsonl:1: the prompt takes \d+ tokens"):
        graded(base, tmp_path, [row("Hi " * 200, "a")], short)


def test_a_schema_is_inline_or_a_file_and_needs_no_expected_reply(project, script):
    asks = [{"messages": models.chat(reply, "")[:1]} for reply in ('{"n": 2}', '{"n": 0}')]
    models.write_rows(project.folder / "rows.jsonl", asks)
    script.answer = lambda body: says(body["messages"][0]["content"])
    schema = {"properties": {"n": {"minimum": 1}}, "additionalProperties": False}
    (project.folder / "schema.json").write_text(json.dumps(schema), encoding="utf-16")
    for given in (schema, "schema.json"):
        project.write(GRADE | {"schema": given, "require": {"min_score": 0.5}})
        rows = project.run_here()["grade"]["metrics"]["graded_rows"]
        assert [row["passed"] for row in rows] == [True, False]


def test_a_drop_from_the_published_version_blocks_it_with_no_second_server(project, script):
    project.write(GRADE | {"require": {"max_drop": 0.15}}, PUBLISH)
    retrain(project, 8)
    assert "Add `min_score`" in project.run_here()["grade"]["notes"][0]
    assert statuses(project.run_here()) == {"grade": "cached", "publish": "cached"}

    retrain(project, 3)
    steps = project.run_here("failed")
    metrics = steps["grade"]["metrics"]
    assert (metrics["previous"], metrics["drop"], metrics["rows_lost"]) == ("v0001", 0.5, 5)
    lost = metrics["graded_rows"][5]
    assert (lost["reply"], lost["previous_reply"], lost["previous_passed"]) == ("no", "right", True)
    assert (project.folder / "exports" / "latest").resolve().name == "v0001"

    retrain(project, 7)
    passed = project.run_here()["grade"]
    low, high = passed["metrics"]["intervals"]["drop"]
    assert low < 0.1 < 0.15 < high
    assert f"About {passed['metrics']['rows_to_settle']} rows would settle it" in passed["notes"][0]
    assert script.served == [8, 3, 7]

    retrain(project, 3)  # it failed against v0001, and is now compared with v0002
    assert project.run_here("failed")["grade"]["metrics"]["drop"] == 0.4


@pytest.mark.parametrize("change", ["rows", "option", "target", "vllm", "store", "limit"])
def test_the_published_version_is_served_unless_its_marks_are_comparable(project, script, change):
    step = GRADE | {"require": {"max_drop": 0.5}}
    retrain(project, 8)
    project.write(step, PUBLISH)
    project.run_here()
    retrain(project, 9)
    if change == "rows":
        models.write_rows(project.folder / "rows.jsonl", [row(str(n), "no") for n in range(10)])
    elif change == "option":
        project.write(step | {"system": "Be kind."}, PUBLISH)
    elif change == "target":
        project.write(step, PUBLISH, target={"serve": {"chat_template_kwargs": {"a": 1}}})
    elif change == "vllm":
        script.version = "0.35.1"
    elif change == "store":
        shutil.rmtree(project.store)
    else:
        project.write(GRADE | {"require": {"max_drop": 0.4}, "concurrency": 2}, PUBLISH)
    metrics = project.run_here()["grade"]["metrics"]
    assert metrics["previous_score"] == (0.2 if change == "rows" else 0.8)
    assert script.served == ([8, 9] if change == "limit" else [8, 9, 8])


def test_against_another_step_serves_it_first_if_a_later_check_wants_our_server(project, script):
    retrain(project, 9)
    rounded = {"uses": "quantize", "method": "rtn", "from": "model"}
    against = GRADE | {"against": "model"}
    project.write(rounded, against, GRADE | {"id": "later", "samples": 9})
    metrics = project.run_here()["grade"]["metrics"]
    assert (metrics["against"], metrics["drop"]) == ("model", 0)
    assert script.folders == ["base", "checkpoint", "checkpoint"]

    script.folders.clear()  # a step that has marked the other checkpoint lends its marks
    other = GRADE | {"seed": 1}
    project.write(other | {"id": "before"}, rounded, other | {"against": "before"})
    assert project.run_here()["grade"]["metrics"]["previous_score"] == 0.9
    assert script.folders == ["base", "checkpoint"]


def test_the_defaults_are_a_gate_and_a_step_without_one_says_so(project):
    data = project.folder / "rows.jsonl"
    checked = lambda **options: check_step("grade", project.folder / "base", data=data, **options)  # noqa: E731
    assert "10 rows by exact, min_score 0.8, vLLM" in checked().summary
    assert "min_score 0.8, max_drop 0.02" in checked(against="model").summary
    assert not checked().warnings
    assert "cannot fail" in checked(require={"min_score": None}).warnings[0]
    models.write_rows(data, [row("a", "x*")])
    assert "nearly any reply" in checked(match="regex").warnings[0]


@pytest.mark.parametrize(
    ("bad", "options", "cause"),
    [
        ({"text": "Hello"}, {}, "not a chat"),
        ({"messages": models.chat("a", "b")[:1]}, {}, "does not end with the assistant's turn"),
        ({"messages": models.chat("a", "b")[1:]}, {}, "no user's turn"),
        (row("a", " "), {"match": "contains"}, "expected reply is empty"),
        (row("a", "<think>Hm.</think>"), {}, "expected reply is empty"),
        (row("a", "(b"), {"match": "regex"}, "not a regular expression"),
        (row("a", "{'b': 1}"), {"match": "json"}, "not JSON"),
        (calling({}), {"match": "exact"}, "expects a tool call"),
        (calling({}, tools=None), {}, "offers no tools"),
        (calling({}, name="lose"), {}, "a tool that it lacks"),
        (calling('{"a": '), {}, "not a JSON object"),
        (calling({}, tools="find"), {}, "has no name"),
        (row("a", "<tool_call>{</tool_call>", tools=TOOLS), {}, "<tool_call> is not JSON"),
    ],
)
def test_plan_refuses_a_row_that_cannot_be_marked_at_its_line(project, bad, options, cause):
    models.write_rows(project.folder / "rows.jsonl", [row("a", "1"), bad])
    (line,) = [
        x for x in refusals(project, GRADE | options, target=HERMES).split("\n") if cause in x
    ]
    assert "rows.jsonl:2: " in line


def test_plan_refuses_tools_that_the_server_could_not_use(project):
    models.write_rows(project.folder / "rows.jsonl", [calling({})])
    assert "Add `tool_call_parser` under `target.serve`" in refusals(project, GRADE)
    (project.folder / "base" / "chat_template.jinja").write_text(models.TEMPLATE)
    assert "the chat template ignores them" in refusals(project, GRADE, target=HERMES)
    (project.folder / "base" / "chat_template.jinja").unlink()
    assert "has no chat template" in refusals(project, GRADE, target=HERMES)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": None}, "nothing to ask"),
        ({"tasks": "gsm8k"}, "cannot share one score"),
        ({"metric": "acc"}, "`metric` applies only to `tasks`"),
        ({"data": None, "tasks": "gsm8k", "schema": {}}, "`schema` applies only to `data`"),
        ({"data": None, "tasks": "gsm8k,piqa"}, "as a list"),
        ({"data": None, "tasks": "lost.yaml"}, "lost.yaml does not exist"),
        ({"match": "tool_call"}, "tool-call"),
        ({"match": "exact", "schema": {"type": "object"}}, "takes no `schema`"),
        ({"schema": {"type": "text"}}, "not a valid JSON Schema"),
        ({"schema": "lost.json"}, "lost.json does not exist"),
        ({"schema": "rows.jsonl"}, "rows.jsonl:2: not valid JSON"),
        ({"against": "model", "previous": "exports"}, "both name what to compare with"),
        ({"previous": "base"}, "names a version or a model"),
        ({"against": "model"}, "nothing to compare"),
        ({"require": {"max_drop": 0.1}}, "a step or `model` with `against`"),
        ({"require": {"max_drop": 2}}, "less than 1"),
        ({"require": {"min_score": 90}}, "less than or equal to 1"),
    ],
)
def test_plan_refuses_options_that_do_not_fit(project, options, cause):
    message = refusals(project, GRADE | options)
    assert cause in message
    assert "spec.yaml:" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TASK, "its data, data/*.jsonl, does not exist"),
        ("task: t\ndataset_path: json", "names no `data_files`"),
        ("task: t", "no `dataset_path`"),
        ("group: g\ntask: [a, b]", "group of tasks"),
        ("task: t\n\tname: [", "task.yaml:2: not valid YAML"),
        ("include: task.yaml", "includes itself"),
        ("include: lost.yaml", "lost.yaml: cannot be read"),
        ("task: t\nunsafe_code: true", "runs code that the model writes"),
    ],
)
def test_plan_refuses_a_task_file_that_cannot_run(project, text, cause):
    (project.folder / "task.yaml").write_text(text)
    assert cause in refusals(project, {"uses": "grade", "tasks": "task.yaml"})


def test_the_key_has_all_that_a_task_reads_and_no_path(project, tmp_path_factory):
    files = {
        "tasks/task.yaml": "include: common.yaml\ndoc_to_text: !function utils.ask\n",
        "tasks/common.yaml": TASK,
        "tasks/utils.py": "from wording import ask\n",
        "tasks/wording.py": "ask = str\n",
        "data/rows.jsonl": "{}\n",  # from the spec's folder
        "data/more.jsonl": "{}\n",
    }
    for name, text in files.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(text)
    step = {"uses": "grade", "tasks": ["tasks/task.yaml", "piqa"]}
    project.write(step)
    keys = [key_of(project)]
    moved = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
    assert key_of(Project(moved)) == keys[0]
    for name, text in files.items():
        (project.folder / name).write_text(text + "\n")
        keys.append(key_of(project))
    for change in ({"tasks": "tasks/task.yaml"}, {"chat_template": False}, {"metric": "acc"}):
        project.write(step | change)
        keys.append(key_of(project))
    assert len(set(keys)) == len(keys)


def test_the_key_has_the_rows_the_schema_and_the_limits_but_not_the_concurrency(project):
    (schema := project.folder / "schema.json").write_text('{"type": "object"}')
    keys = []
    for change in (
        {},
        {"require": {"min_score": None}},
        {"previous": "exports", "require": {"min_score": 0.8}},
        {"schema": {"const": 1}},
        {"schema": {"const": True}},
        {"schema": "schema.json"},
    ):
        project.write(GRADE | change)
        keys.append(key_of(project))
    project.write(GRADE | change | {"concurrency": 1})
    assert key_of(project) == keys[-1]
    for file in (schema, project.folder / "rows.jsonl"):
        file.write_text(file.read_text() + "\n")
        keys.append(key_of(project))
    assert len(set(keys)) == len(keys)


@pytest.fixture
def harness(project, script):
    """Runs the real lm-evaluation-harness on three rows, whose replies are scripted."""
    replies = {
        "a": "One.\n\nTwo.</think>\nParis\n\nIt is.",
        "b": "Paris?</think>Rome",
        "c": "Paris",
    }
    script.answer = lambda body: {"choices": [{"index": 0, "text": replies[asked(body)]}]}
    template = "{{ messages[0].content }}{{ '<think>' if thinking }}"
    (project.folder / "base" / "chat_template.jinja").write_text(template)
    tokenizer = AutoTokenizer.from_pretrained(project.folder / "base")
    asked = lambda body: tokenizer.decode(body["prompt"][0])[0]  # noqa: E731
    (project.folder / "data").mkdir()
    models.write_rows(project.folder / "data" / "rows.jsonl", [{"q": q} for q in replies])

    def run(settings="", **options):
        usual = "test_split: test\ndoc_to_text: q\ndoc_to_target: Paris\n"
        (task := project.folder / "task.yaml").write_text(TASK + usual + settings)
        target = {"serve": {"chat_template_kwargs": {"thinking": True}}}
        options = {"tasks": task, "require": {"min_score": 0.3}} | options
        return run_step("grade", project.folder / "base", project.folder, target, **options)

    return run


@pytest.mark.slow
def test_a_task_marks_the_answer_and_not_the_reasoning(harness):
    ran = harness()
    rows = [(row["reply"], row["passed"], row["cut_off"]) for row in ran.metrics["graded_rows"]]
    assert rows == [("Paris", True, ""), ("Rome", False, ""), ("", False, "thinking")]
    assert "1 while still thinking" in ran.notes


@pytest.mark.slow
def test_what_the_harness_cannot_run_is_said_without_a_traceback(harness):
    with pytest.raises(RefusedError, match=r"no task `gsm8`\n  Did you mean `gsm8k`"):
        harness(tasks="gsm8")
    with pytest.raises(RefusedError, match=r"no metric `f1`.*\n  Choose from: exact_match"):
        harness(metric="f1")
    with pytest.raises(FailedError, match="failed with UndefinedError") as caught:
        harness("description: '{{ lost }}'")
    assert "'lost' is undefined" in caught.value.problems[0].quote
