"""The public forms of paths, options, metrics and flags, and every byte that is published."""

import json
import shlex

import pytest

from quantship.errors import Problem
from quantship.steps.common.privacy import (
    PRIVATE,
    public_flags,
    public_metrics,
    public_problem,
    public_serve_line,
    without_paths,
)

from support import canaries, pages
from support.canaries import CANARY
from support.project import MERGE, PUBLISH, assert_whole

KWARGS = "--default-chat-template-kwargs"


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("/home/me/my runs/week 1/rows.jsonl:3: no reply", "rows.jsonl:3: no reply"),
        (
            "/a/b/spec.yaml:2: merge: /a/b c/x does not exist",
            "spec.yaml:2: merge: x does not exist",
        ),
        ("from /a/b to /c/d, and `/e/f g/h`.", "from b to d, and `h`."),
        ("/a/x.json: acme/base is not 1/2 of it", "x.json: acme/base is not 1/2 of it"),
        ("['/a/b', '/c/d'] PATH=/e/f:/g/h", "['b', 'd'] PATH=h"),
        ("file:///a/b, ~/c/d, ../e/f, /g, /h/i/", "b, d, f, g, i/"),
        ("read/write /数据/模 型/x", "read/write x"),
        ("s3://b/a-/x hf://a/b acme/***-gptq git@h.test:a/b.git", None),
        ("Separate folders with `/`. Write it like exports/NAME. 3 / 4", None),
    ],
)
def test_a_path_keeps_only_its_last_part(text, public):
    assert without_paths(text) == (public or text)


def test_a_folder_whose_name_reads_as_prose_is_still_cut(tmp_path):
    (folder := tmp_path / "Dr. No, run: 1 " / "`new`").mkdir(parents=True)
    problem = Problem(f"{folder}/a is gone", f"{folder}/b:3", f"See {folder}/c.", quote="said")
    assert public_problem(problem) == Problem("a is gone", "b:3", "See c.")


def test_text_is_private_until_its_name_is_listed():
    new = {"count": 3, "text": CANARY, "ids": [5, 6], "by_prompt": {CANARY: 1.0}, "absent": None}
    row = {"probe": "prompt 1", "stopped": True, "reply": CANARY, "calls": {"order": 7}}
    assert public_metrics("smoke", new | {"vllm": "0.35.0", "replies": [row]}) == {
        **{"count": 3, "text": PRIVATE, "ids": [PRIVATE], "by_prompt": {}, "absent": None},
        "vllm": "0.35.0",
        "replies": [{"probe": "prompt 1", "stopped": True, "reply": PRIVATE, "calls": {}}],
    }


def test_of_a_commands_metrics_only_plain_figures_are_public():
    own = {"method": CANARY, CANARY: 1, "who are you": 1, "/a/b": 1, "intervals": {CANARY: [0, 1]}}
    figures = {"pass_rate": 0.5, "ok": True}
    assert public_metrics("run", own | figures) == figures


@pytest.mark.parametrize(
    ("flags", "public"),
    [
        ("--tool-call-parser hermes --enable-auto-tool-choice -tp 2 --seed -1", None),
        ("""--hf-overrides '{"a":{"rope_type":"yarn"}}' --tokenizer acme/base""", None),
        ("--chat-template '/a/b, c/t.jinja'", "--chat-template t.jinja"),
        ("--chat-template=~/a/t.jinja", "--chat-template=t.jinja"),
        ("--lora-modules a=/b/c d=/e/f", "--lora-modules a=c d=f"),
        ("--chat-template 'You are {{ x }}'", f"--chat-template '{PRIVATE}'"),
        ("--chat-template '/think: be Acme'", f"--chat-template '{PRIVATE}'"),
        ("--api-key one two --seed 1", f"--api-key '{PRIVATE}' '{PRIVATE}' --seed 1"),
        (
            """--speculative-config '{"model": "/a/b"}'""",
            """--speculative-config '{"model": "b"}'""",
        ),
        (f"""{KWARGS} '{{"reasoning_effort":"low","enable_thinking":false}}'""", None),
        (f"""{KWARGS} '{{"a": "Acme"}}'""", f"""{KWARGS} '{{"a": "{PRIVATE}"}}'"""),
        (f"{KWARGS}.a Acme", f"{KWARGS}.a '{PRIVATE}'"),
    ],
)
def test_flags_lose_their_paths_prompts_and_keys(flags, public):
    assert public_flags(shlex.split(flags)) == shlex.split(public or flags)


def test_a_serve_line_names_a_bucket_but_no_folder():
    remote = "vllm serve s3://models/a/v0001 --load-format runai_streamer"
    assert public_serve_line(remote, folder=".") == remote
    assert public_serve_line("vllm serve '/a/b c/v0001' -tp 2", folder=".") == "vllm serve . -tp 2"


def test_no_published_byte_holds_a_prompt_a_reply_or_a_path(project):
    project = canaries.planted(project)
    rows = {"data": canaries.ROWS, "system": CANARY, "samples": 4}
    project.write(
        MERGE,
        {"uses": "quantize", "effort": "fast", "calibration": rows},
        {"uses": "evaluate", **rows, "require": canaries.LENIENT},
        {"uses": "run", "command": canaries.COMMAND},
        PUBLISH,
        target={"serve": {"chat_template_kwargs": {"persona": CANARY}}},
    )
    steps, version = project.run_here(), project.folder / "exports" / "v0001"
    assert not canaries.in_files(version)

    manifest = assert_whole(version)
    merge, evaluate, run = (manifest["steps"][id] for id in ("merge", "evaluate", "run"))
    assert (manifest["model"]["name"], merge["options"]["adapter"][0]["path"]) == (
        "base",
        "adapter",
    )
    assert manifest["serve"].startswith("vllm serve . --served-model-name tiny")
    assert evaluate["metrics"].keys() == steps["evaluate"]["metrics"].keys()
    assert (evaluate["options"]["system"], run["metrics"]["accuracy"]) == (PRIVATE, 0.75)
    page = pages.report(version / "report.html")
    assert f"max_kl 99 {steps['evaluate']['metrics']['kl']:.4g} passed" in page.text
    assert "accuracy 0.75" in page.text
    assert "circle" in page.tags
    assert not {"src", "href"} & page.attributes

    # On this machine, nothing is hidden.
    (local,) = project.store.glob("runs/*/report.html")
    for text in (pages.report(local).text, json.dumps(steps)):
        assert canaries.REPLY in text
        assert str(project.folder) in text
    assert CANARY in steps["publish"]["metrics"]["serve"]
    assert project.run_here()["publish"]["metrics"] == steps["publish"]["metrics"]


def test_a_path_in_a_file_that_no_step_wrote_is_published_with_a_note(project):
    project = canaries.planted(project)
    (project.folder / "base" / "README.md").write_text(f"---\nbase_model: {project.folder}\n---\n")
    project.write(PUBLISH)
    (note,) = project.run_here()["publish"]["notes"]
    leaky = canaries.in_files(project.folder / "exports" / "v0001")
    assert leaky == ["BASE_README.md", "config.json", "tokenizer_config.json"]
    assert all(name in note for name in leaky)
