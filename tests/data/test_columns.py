"""`columns` maps a file's own layout, and whatever holds text and is not used is named."""

import json

import pandas
import pytest

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.data.notes import sample_notes
from quantship.data.rows import Sample, parse_row, read_rows
from quantship.errors import RefusedError
from quantship.grading.cases import cases_of
from quantship.planner.keys import key_ingredients
from quantship.planner.plan import make_plan
from quantship.steps import STEPS
from quantship.steps.common import sampling

from support import models, shapes
from support.shapes import ASK, REPLY, A, Q, said, text
from support.steps import check_step, run_step

ARTICLE = {"article": "Kites are red.", "question": Q, "answer": A, "year": 2020}
WITH_THE_ARTICLE = [said("user", f"Kites are red.\n{Q}"), REPLY]
OWN_TURNS = [{"Who": "customer", "Says": Q}, {"Who": "agent", "Says": A}]
OWN_KEYS = {"role": ["who"], "content": ["says"], "user": ["customer"], "assistant": ["agent"]}


def row_of(record, folder, columns=None):
    return parse_row(record, f"{folder}/rows.jsonl:1", folder, columns)


@pytest.mark.parametrize(
    ("record", "columns", "twin", "unused"),
    [
        (ARTICLE, {"prompt": ["article", "question"]}, WITH_THE_ARTICLE, ()),
        (ARTICLE, {"ignore": ["article"]}, [ASK, REPLY], ()),
        (
            {"Source Text": Q, "gold": A, "text": "other", "output": "draft"},
            {"prompt": ["source text"], "completion": ["Gold"]},
            [ASK, REPLY],
            ("text", "output"),
        ),
        (
            {"input": A, "output": Q},
            {"prompt": ["output"], "completion": ["input"]},
            [ASK, REPLY],
            (),
        ),
        (
            {"prompt": [ASK], "reward_model": {"truths": [A, "No"]}},
            {"completion": ["reward_model.truths.0"]},
            [ASK, REPLY],
            (),
        ),
        ({"log": OWN_TURNS}, {"messages": ["log"], **OWN_KEYS}, [ASK, REPLY], ()),
        (
            {"q": Q, "a": A, "rules": "Be brief.", "why": shapes.WHY, "ok": 0},
            {"prompt": ["q"], "completion": ["a"], "system": ["rules"]}
            | {"reasoning": ["why"], "label": ["ok"]},
            [shapes.SYSTEM, ASK, REPLY | {"reasoning_content": shapes.WHY, "weight": 0}],
            (),
        ),
    ],
    ids=["joined", "ignored", "displaced", "swapped", "nested", "turns", "every part"],
)
def test_a_mapped_row_is_its_twin(tmp_path, record, columns, twin, unused):
    pandas.DataFrame([record]).to_parquet(tmp_path / "rows.parquet")
    cells = {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
    pandas.DataFrame([cells]).to_csv(tmp_path / "rows.csv", index=False)
    models.write_rows(tmp_path / "rows.jsonl", [record])
    for name in ("rows.jsonl", "rows.parquet", "rows.csv"):
        (row,) = read_rows(tmp_path / name, columns)
        expected = row_of({"messages": twin}, tmp_path).messages
        assert (row.messages, row.unused) == (expected, unused), name


def test_text_and_images_can_be_mapped_and_a_missing_column_is_named(tmp_path):
    assert row_of(ARTICLE, tmp_path, {"text": ["article"]}).text == "Kites are red."
    sides = ARTICLE | {"front": "a.png", "back": "b.png"}
    images = row_of(sides, tmp_path, {"images": ["front", "back"]}).images
    assert images == (tmp_path / "a.png", tmp_path / "b.png")
    assert row_of({"text": A, "audio": "a.wav"}, tmp_path, {"ignore": ["audio"]}).text == A
    with pytest.raises(RefusedError, match=r"(?s)`prompt` from artical, .* It has article, quest"):
        row_of(ARTICLE, tmp_path, {"prompt": ["artical"]})


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (ARTICLE, "not used: `article` (first in rows.jsonl:1). `columns` can map"),
        ({"instruction": Q, "context": "a", "input": "b", "output": A}, "not used: `input`"),
        ({"messages": [shapes.SYSTEM, ASK, REPLY], "system": "Other."}, "not used: `system`"),
        ({"prompt": "Other", "chosen": [ASK, REPLY]}, "not used: `prompt`"),
        ({"question": Q, "answers": [A, "Red"]}, "not used: `answers[1:]`"),
        ({"text": A, "image": {"bytes": b"1"}}, "not used: `image`"),
        ({"text": A, f"{Q} {Q} {Q}": "x"}, "not used: another ("),
        (shapes.A_PROMPT["verl"], "`data_source`, `reward_model`, `extra_info`"),
        (shapes.ONE_TURN["ultrafeedback"], "not used: `rejected` (first in rows.jsonl:1). Only"),
        ({"messages": [ASK | {"attachment": "a"}, REPLY]}, "does not read `attachment`"),
        ({"conversation": [{"human": Q, "assistant": A, "note": "a"}]}, "does not read `note`"),
        (shapes.REASONED["thinking"], "does not read `reasoning_content`"),
        (shapes.ONE_CALL["openai"], "does not read `tools`, `tool_calls`, so"),
        (shapes.A_BAD_ANSWER["trl"], "marks the answer as bad in 1 of 1 rows"),
        (
            {"messages": [ASK, said("assistant", [text("a", train=False), text("b")])]},
            "Training left out part of a reply",
        ),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, "Training left out part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_model_is_not_given_is_named(inputs, tmp_path, record, words):
    model = describe(local_folder(inputs / "base"))
    (note,) = sample_notes(Sample([row_of(record, tmp_path)], 1), model)
    assert words in note
    assert not any(private in note for private in (Q, A, str(tmp_path)))


def test_nothing_is_said_of_numbers_repeats_or_what_the_template_reads(project):
    (project.folder / "base" / "chat_template.jinja").write_text(shapes.TEMPLATE)
    quiet = {"messages": [ASK, REPLY], "prompt": Q, "id": "7", "ok": "True", "tags": [], "n": 1.5}
    records = (quiet, shapes.ONE_CALL["openai"], shapes.REASONED["thinking"])
    rows = [row_of(record, project.folder) for record in records]
    assert sample_notes(Sample(rows, 3), describe(local_folder(project.folder / "base"))) == []


def with_data(uses, data, **options):
    given = {"data": data, **options}
    return {"calibration": given} if uses == "quantize" else given


@pytest.mark.parametrize("uses", ["quantize", "evaluate", "grade", "smoke"])
def test_each_step_names_a_column_until_it_is_mapped_and_only_then_keys_it(inputs, tmp_path, uses):
    data = models.write_rows(tmp_path / "rows.jsonl", [ARTICLE])

    def checked(**options):
        result = check_step(uses, inputs / "base", **with_data(uses, data, **options))
        keyed = key_ingredients(STEPS[uses], result, "", {}, [])["options"]
        return "`article`" in " ".join(result.warnings), "columns" in str(keyed)

    assert checked() == (True, False)
    assert checked(columns={"prompt": ["article", "question"]}) == (False, True)


def test_the_result_names_the_column_and_counts_it_once_mapped(inputs, tmp_path):
    data = models.write_rows(tmp_path / "rows.jsonl", [ARTICLE])
    twin = models.write_rows(tmp_path / "twin.jsonl", [{"messages": WITH_THE_ARTICLE}])
    plain, mapped, clean = (
        run_step("evaluate", inputs / "base", tmp_path, **options)
        for options in (
            {"data": data},
            {"data": data, "columns": {"prompt": ["article", "question"]}},
            {"data": twin},
        )
    )
    assert ("`article`" in plain.notes, "`article`" in mapped.notes) == (True, False)
    assert plain.metrics["perplexity"] != mapped.metrics["perplexity"]
    assert mapped.metrics["perplexity"] == clean.metrics["perplexity"]


@pytest.mark.parametrize("uses", ["quantize", "evaluate", "grade"])
def test_only_rows_that_are_converted_add_to_the_key(inputs, tmp_path, uses):
    def facts(*rows):
        data = models.write_rows(tmp_path / "rows.jsonl", rows)
        return check_step(uses, inputs / "base", **with_data(uses, data, samples=2000)).facts

    plain = {"messages": [ASK, REPLY]}
    assert "row_conversion" not in facts(plain, ARTICLE, {"prompt": [ASK], "completion": [REPLY]})
    for row in (
        shapes.ONE_TURN["sharegpt preference"],
        shapes.ONE_TURN["turns that the completion repeats"],
        shapes.A_BAD_ANSWER["trl"],
        shapes.LAST_REPLY_ONLY["train"],
        shapes.REASONED["thinking"],
    ):
        assert "row_conversion" in facts(plain, row)
    assert "row_conversion" in facts(*[plain] * 1000, row)


def test_a_file_too_large_to_sample_in_a_plan_may_hold_such_rows(inputs, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_IN_PLAN", 10)
    checked = check_step("evaluate", inputs / "base", data=inputs / "heldout.jsonl")
    assert "row_conversion" in checked.facts


def test_grade_expects_neither_a_bad_answer_nor_one_that_is_not_there(tmp_path):
    good, bad = (
        row_of({"prompt": Q, "completion": x, "label": x == A}, tmp_path) for x in (A, "b")
    )
    assert [case.expected.content for case in cases_of([bad, good], None)] == [A]
    with pytest.raises(RefusedError, match="marks every answer as bad"):
        cases_of([bad], None)
    for prompt in ([ASK], [ASK, said("assistant", "Well,")]):
        with pytest.raises(RefusedError, match="A prompt alone can be marked only by a `schema`"):
            cases_of([row_of({"prompt": prompt}, tmp_path)], None)
    assert len(cases_of([bad, row_of({"prompt": Q}, tmp_path)], None, has_schema=True)) == 2


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"columns": {"promt": "a"}}, "Did you mean `prompt`"),
        ({"columns": {"article": "prompt"}}, "Our name comes first"),
        ({"columns": ["a"]}, "must be a mapping"),
        ({"columns": {"text": "a", "prompt": "b"}}, "cannot have both `prompt` and `text`"),
        ({"uses": "grade", "data": None, "tasks": "piqa", "columns": {"prompt": "a"}}, "only to"),
        ({"uses": "smoke", "data": [], "columns": {"prompt": "a"}}, "only to `data`"),
    ],
)
def test_a_mapping_that_makes_no_sense_is_refused(project, step, words):
    spec = project.write({"uses": "evaluate", "data": "heldout.jsonl"} | step)
    with pytest.raises(RefusedError, match=words):
        make_plan(spec, project.store)
