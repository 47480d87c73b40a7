"""Tables: a CSV's header and closing total, and what Parquet and hub data sets keep of a row."""

import base64
import datetime
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

import quantship
from quantship.data.records import read_records
from quantship.errors import RefusedError
from quantship.storage import remote

BODY = "prompt,completion\nHi,Hello\n6 x 7?,42\n"
ROWS = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "6 x 7?", "completion": "42"}]


@pytest.fixture
def read(tmp_path):
    def records_and_notes(text, *extra):
        (file := tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        records = read_records(file, extra, notes := [])
        return [record for _, record in records], notes

    return records_and_notes


TOTALS = [
    *("Total,", "Total", "TOTAL:,2", "Grand total,2 rows", "Sum,42.0", "Sub-total,-", ",Total"),
    *('Totals,"1,234"', "Total: 2,", "Total (2 rows),", "Total rows,2", "**Total**,100%"),
    *("Total,=COUNTA(B2:B3)", "Total,2,2", "Gesamt,2", "合计,2条", "2 rows in total,"),
]


@pytest.mark.parametrize("total", TOTALS)
def test_a_closing_total_is_left_out_with_a_note(read, total):
    note = "line 6 of rows.csv is left out, as a closing total is not data"
    assert read(f"{BODY}\n,\n{total}\n,\n\n") == (ROWS, [note])


@pytest.mark.parametrize(
    "last",
    ["Total,The sum of all", "Total recall,1990", "Sum of 2 and 3,5", "12,sum", "Which row?,Total"],
)
def test_a_last_row_with_a_real_question_or_answer_is_data(read, last):
    assert read(BODY + last) == ([*ROWS, dict(zip(ROWS[0], last.split(","), strict=True))], [])


def test_only_the_totals_that_close_a_table_are_left_out(read):
    rows, (note,) = read(f"{BODY}Sum,5\nHi,Hello\nTotal,4\n{BODY}Subtotal,2\nGrand Total,6\n")
    assert rows == [*ROWS, {"prompt": "Sum", "completion": "5"}, ROWS[0], *ROWS]
    assert note.startswith("line 6 of rows.csv and 2 more are left out")
    rows, (note,) = read(";text;words\n0;A kite;2\n1;Total;2\n")
    assert rows == [{"column_1": "0", "text": "A kite", "words": "2"}]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Kites\n\nid;Prompt\n1;Hi\n", [{"id": "1", "prompt": "Hi"}]),
        ("response\nHello\nquestion\n", [{"response": "Hello"}, {"response": "question"}]),
        (f"Output\n{BODY}", ROWS),
        (
            'prompt\n"Fill in:\n|question|answer|\n"\n',
            [{"prompt": "Fill in:\n|question|answer|\n"}],
        ),
    ],
)
def test_the_header_of_prompts_or_responses_alone(read, text, rows):
    assert read(text) == (rows, [])


def test_markdowns_fence_and_rule_are_not_rows(read):
    assert read(f"```csv\n{BODY}```\n") == (ROWS, [])
    assert read("prompt|completion\n---|:--\nHi|Hello\n-|-\n")[0] == [
        ROWS[0],
        dict.fromkeys(ROWS[0], "-"),
    ]


def test_the_note_of_a_total_reaches_the_plan_and_the_run(project):
    (project.folder / "rows.csv").write_text(f"{BODY}Total,2\n")
    project.write({"uses": "evaluate", "data": "rows.csv"})
    assert "line 4 of rows.csv" in str(quantship.plan(project.spec, store=project.store).warnings)
    ran = project.run_here()["evaluate"]
    assert ran["metrics"]["rows"] == 2
    assert "line 4 of rows.csv" in str(ran["notes"])


def test_other_names_need_a_mapping_and_a_row_is_not_taken_for_their_header(read):
    text = "Frage|Antwort\nThe opposite of ask?|answer\nHi|Hello\n"
    with pytest.raises(RefusedError, match=r"(?s)found no header.*`columns`"):
        read(text)
    assert read(text, "Frage")[0][1] == {"frage": "Hi", "antwort": "Hello"}


def test_a_cell_is_parsed_only_where_it_cannot_be_the_text_itself(read):
    turn = {"role": "user", "content": "Hi"}
    (row,), _ = read(f"verlauf;chosen;prompt;other\n{[turn]};{turn};[1, 2];{turn}", "verlauf")
    assert row == {"verlauf": [turn], "chosen": turn, "prompt": "[1, 2]", "other": str(turn)}


CALL = {"name": "fly", "arguments": {"height": None}}
WRITTEN = [
    {"messages": [{"role": "user", "content": "Hi"}], "call": CALL, "article": "Kites"},
    {"messages": [{"role": "tool", "name": "fly"}], "call": [CALL], "article": None},
]
FEATURES = datasets.Features(
    messages=datasets.List(dict.fromkeys(("role", "content", "name"), datasets.Value("string"))),
    call=datasets.Json(),
    article=datasets.Value("string"),
)


def test_parquet_gives_back_what_was_written(tmp_path):
    table = datasets.Dataset.from_list(WRITTEN, FEATURES).data.table
    more = {
        "photo": pyarrow.array([{"bytes": b"\x89PNG", "path": None}] * 2),
        "tags": pyarrow.array([[("a", "b")]] * 2, pyarrow.map_(*[pyarrow.string()] * 2)),
        "embedding": pyarrow.array([[0.5]] * 2),
        "at": pyarrow.array([datetime.date.max] * 2),
    }
    for name, column in more.items():
        table = table.append_column(name, column)
    parquet.write_table(table, file := tmp_path / "rows.parquet")
    kept = {"photo": {"bytes": b"\x89PNG"}, "tags": {"a": "b"}}
    assert [record for _, record in read_records(file)] == [row | kept for row in WRITTEN]
    assert next(read_records(file, ["Embedding"]))[1]["embedding"] == [0.5]


def test_a_data_sets_copy_has_every_column_and_decodes_no_sound(tmp_path):
    table = datasets.Dataset.from_list(WRITTEN, FEATURES).data.table
    sound = {"bytes": b"RIFF", "path": "a.wav"}
    table = table.append_column("audios", [[[sound], []]]).append_column("photo", [[b"PNG"] * 2])
    types = {"audios": datasets.List(datasets.Audio()), "photo": datasets.Value("binary")}
    (folder := tmp_path / "set").mkdir()
    table = table.cast(datasets.Features(FEATURES | types).arrow_schema)
    parquet.write_table(table, folder / "train.parquet")
    remote._write_rows(str(folder), None, "train", None, file := tmp_path / "copy.jsonl")
    photo = {"photo": base64.b64encode(b"PNG").decode()}
    assert list(map(json.loads, file.read_text().splitlines())) == [
        WRITTEN[0] | photo | {"audios": ["a.wav"]},
        WRITTEN[1] | photo | {"audios": []},
    ]
