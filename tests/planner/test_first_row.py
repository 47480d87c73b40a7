"""`plan` shows each step's first row as the model will see it."""

import json
import subprocess

import pytest
from tokenizers import normalizers

import quantship
from quantship.cli import terminal
from quantship.cli.row_lines import row_lines
from quantship.data.shown import ShownRow
from quantship.data.text_encoder import TextEncoder
from quantship.evaluation import fidelity

from support import hub as stand_in
from support import models, old_models, templates, vision
from support.project import MERGE

EVALUATE = {"uses": "evaluate", "data": "rows.jsonl"}
QUANTIZE = {"uses": "quantize", "calibration": "rows.jsonl"}
TWO_TURNS = [*models.chat("Is the kite red?", "Yes 🪁"), *models.chat("风筝?", "It is red.")]


def write(project, row, *steps, **top):
    models.write_rows(project.folder / "rows.jsonl", [row])
    project.write(*steps or [EVALUATE], **top)


def planned(project):
    return quantship.plan(project.spec, store=project.store)


def shown(project, row, *steps, **top):
    write(project, row, *steps, **top)
    return list(planned(project).steps.values())[-1].first_row


def scored(row):
    return [row.text[start:stop] for start, stop in row.scored]


def printed(preview):
    with terminal.console.capture() as captured:
        terminal.show_preview(preview)
    return captured.get()


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": TWO_TURNS}, {"system": "Be brief"}),
        ({"messages": models.chat("Hi", "red " * 99)}, {"max_length": 30}),
        ({"messages": TWO_TURNS}, {"score": "all"}),
        ({"text": "Is the kite red?"}, {}),
        ({"input_ids": [5, 50, 60, 70]}, {}),
    ],
)
def test_it_marks_what_evaluate_scores(project, monkeypatch, row, options):
    tokenizer = models.make_tokenizer()
    tokenizer.chat_template = templates.FORGETS
    tokenizer.save_pretrained(project.folder / "adapter")
    limits = dict.fromkeys(("max_base_ratio", "min_retention"))
    first = shown(project, row, MERGE, EVALUATE | options | {"require": limits})

    compared, real = [], fidelity.compare_quickly

    def watched(candidate, references, rows, *others):
        compared.append((rows[0].ids, real(candidate, references, rows, *others)))
        return compared[-1][1]

    monkeypatch.setattr(fidelity, "compare_quickly", watched)
    project.run_here()
    ((ids, scores),) = compared
    assert (first.text, first.tokens) == (tokenizer.decode(ids), len(ids))
    assert "".join(scored(first)) == tokenizer.decode([ids[at] for at in scores.positions])
    assert first.truncated == ("max_length" in options)
    assert ("<think>" in first.text) == ("messages" in row)


def test_the_command_shows_it_without_colour_and_gives_it_as_json(project):
    row = {"messages": models.chat("[red]Hi[/red]\x1b[2J\n> fake", "Yes\nNo")}
    write(project, row, QUANTIZE, EVALUATE, EVALUATE | {"id": "again"})
    done = project.cli("plan", "--json")
    steps = json.loads(done.stdout)["steps"]
    first = steps["evaluate"]["first_row"]
    assert [first["text"][start:stop] for start, stop in first["scored"]] == ["Yes\nNo<|end|>"]
    assert steps["again"]["first_row"] == first
    assert steps["quantize"]["first_row"] == first | {"scored": []}
    assert (
        f"evaluate, again: rows.jsonl:1 as the model will see it, in {first['tokens']} tokens. "
        "`>` marks what is scored\n"
        "  | <|start|>user\\n\n"
        "  | [red]Hi[/red]\\x1b[2J\\n\n"
        "  | > fake<|end|>\\n\n"
        "  | <|start|>assistant\\n\n"
        "  > Yes\\n\n"
        "  > No<|end|>\n"
        "  | \\n\n"
    ) in done.stderr


def test_what_merge_takes_is_printed_and_in_the_json(project):
    (project.folder / "adapter" / "args.json").write_text('{"new_special_tokens": ["<kite>"]}')
    write(project, {"text": "A <kite> flies."}, MERGE, EVALUATE)
    preview, line = planned(project), "applied: added_tokens (<kite>) in args.json"
    assert line in printed(preview)
    assert line in " ".join(preview.to_json()["steps"]["merge"]["details"])


def test_it_has_the_tools_and_the_targets_template_variables(project):
    template = "{{ mood }} " + templates.LISTS_TOOLS
    (project.folder / "base" / "chat_template.jinja").write_text(template)
    row = {"messages": TWO_TURNS, "tools": [{"name": "fly"}]}
    target = {"serve": {"default_chat_template_kwargs": {"mood": "calm"}}}
    assert shown(project, row, target=target).text.startswith("calm fly\n<|start|>user")


def test_it_shows_what_the_tokenizer_does_to_the_text(project):
    tokenizer = models.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(project.folder / "base")
    assert scored(shown(project, {"messages": models.chat("Hi", "YES")})) == ["yes<|end|>"]


def test_a_prompt_has_nothing_to_score(project):
    first = shown(project, {"prompt": [{"role": "user", "content": "Hi"}]})
    assert (first.text[-19:], first.scored) == ("<|start|>assistant\n", ())
    assert "no reply to score" in first.note


@pytest.mark.parametrize("uses", ["grade", "smoke"])
def test_a_served_check_shows_what_it_will_ask(project, uses):
    step = {"uses": uses, "data": "rows.jsonl", "system": "Be brief"}
    first = shown(project, {"messages": models.chat("Hi", "Yes")}, step)
    asked = "<|start|>system\nBe brief<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    assert (first.text, first.scored) == (asked, ())
    assert first.place.endswith("rows.jsonl:1")


def test_an_image_has_its_place(project):
    vision.seeing_model("qwen2_5_vl", project.folder / "seeing")
    vision.image_rows(project.folder, count=2)
    row = {"messages": models.chat("<image>Red?", "Yes"), "images": ["images/1.png"]}
    first = shown(project, row, model="seeing")
    assert f"{vision.PROCESSING['qwen2_5_vl'].marker}Red?" in first.text
    assert (scored(first), first.tokens) == (["Yes<|end|>"], None)


def test_it_has_the_tokenizer_and_template_that_align_will_write(project):
    old_models.save("qwen", project.folder / "old")
    row = {"messages": models.chat("Hi", "Yes")}
    first = shown(project, row, {"uses": "align"}, EVALUATE, model="old")
    assert first.text.startswith("<|im_start|>system\nYou are a helpful assistant.")
    assert scored(first) == ["Yes<|im_end|>"]


def test_a_long_row_loses_its_middle_and_keeps_its_marks():
    prompt, reply = "start" + "a" * 5000 + "end\n", "".join(f"line {n}\n" for n in range(100))
    lines = row_lines(ShownRow("row", prompt + reply, ((len(prompt), len(prompt + reply)),)))
    assert lines[0] == (False, f"start{'a' * 95} [... 4,809 more characters] {'a' * 96}end\n")
    said = [*range(4), None, *range(96, 100)]
    assert lines[1:] == [(True, "[... more lines]" if n is None else f"line {n}\n") for n in said]
    turns = row_lines(ShownRow("row", "qa" * 500, tuple((n, n + 1) for n in range(1, 1000, 2))))
    assert (len(turns), turns[-2:]) == (25, [(False, "q"), (True, "a")])


def test_a_first_row_that_the_template_rejects_is_refused(project):
    template = "{{ raise_exception('No: ' + messages[0].content) }}"
    (project.folder / "base" / "chat_template.jinja").write_text(template)
    write(project, {"messages": models.chat("secret", "Yes")})
    done = project.cli("plan", "--json")
    (problem,) = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["quote"]) == (2, "No: secret")
    assert "rejects this row" in problem["message"]
    assert "spec.yaml:4: evaluate: " in problem["place"]
    assert problem["place"].endswith("rows.jsonl:1")


def test_a_tokenizer_that_does_not_load_is_named(project):
    (project.folder / "base" / "tokenizer.json").write_text("{}")
    write(project, {"text": "Hi"})
    assert "rows.jsonl:1 is not shown, since the tokenizer does not" in printed(planned(project))


def test_a_run_neither_shows_it_nor_records_it(project, monkeypatch):
    write(project, {"messages": models.chat("a secret", "Yes")}, QUANTIZE)
    assert "a secret" not in repr(planned(project))
    decoded = []
    monkeypatch.setattr(TextEncoder, "decode", lambda self, ids: decoded.append(ids))
    project.run_here()
    assert not decoded
    assert not [f for f in project.store.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]


def test_a_hub_models_row_is_shown_without_its_vocabulary(project, tmp_path, monkeypatch):
    local = shown(project, {"messages": TWO_TURNS}, MERGE, EVALUATE)
    with stand_in.running(tmp_path / "hf") as hub:
        for name, value in hub.variables.items():
            monkeypatch.setenv(name, value)
        hub.put("acme/base", project.folder / "base")
        project.write(MERGE, EVALUATE, model="acme/base")
        said = subprocess.check_output(project.command("plan", "--json"))
    first = json.loads(said)["steps"]["evaluate"]["first_row"]
    assert (first["text"], first["scored"]) == (local.text, list(map(list, local.scored)))
    assert first["tokens"] is None
    assert not list((tmp_path / "hf").rglob("tokenizer.json"))
