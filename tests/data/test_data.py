"""Every way of writing the same rows must give the same tokens."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows, sample_rows
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError

from support import models
from support.steps import run_step

SYSTEM, EARLIER = "Be brief; be kind.", ["Hi", "Hello there."]
PAIRS = [('Translate:\n"风筝", please', "kite"), ("What is 6 x 7?\nOnly digits", "42")]


def turns(question, answer, role="role", content="content", names=("user", "assistant")):
    said = zip([*names, *names], [*EARLIER, question, answer], strict=True)
    return [{role: name, content: text} for name, text in said]


def clean(question, answer):
    return {"messages": [{"role": "system", "content": SYSTEM}, *turns(question, answer)]}


BEFORE = {"system": SYSTEM, "history": [EARLIER]}
SHAPES = {
    "messages": clean,
    "parts": lambda q, a: {
        "messages": [
            m | {"content": [{"type": "text", "text": m["content"]}]}
            for m in clean(q, a)["messages"]
        ]
    },
    "conversations": lambda q, a: {
        "system": SYSTEM,
        "conversations": turns(q, a, "from", "value", ("human", "gpt")),
    },
    "conversation": lambda q, a: {
        "system": SYSTEM,
        "conversation": [{"human": h, "assistant": s} for h, s in (EARLIER, (q, a))],
    },
    "instruction": lambda q, a: dict(
        zip(("instruction", "input"), q.split("\n"), strict=True), output=a, **BEFORE
    ),
    "no input": lambda q, a: {
        "instruction": q,
        "input": "",
        "output": a,
        "text": "formatted",
        **BEFORE,
    },
    "query": lambda q, a: {"query": q, "response": a, **BEFORE},
    "prompt": lambda q, a: {"prompt": q, "completion": a, "id": 7, **BEFORE},
    "prompt as turns": lambda q, a: {
        "prompt": clean(q, a)["messages"][:-1],
        "completion": clean(q, a)["messages"][-1:],
    },
    "letter case": lambda q, a: {
        "SYSTEM": SYSTEM,
        "Messages ": turns(q, a, "Role", "CONTENT", ("User", "Assistant")),
    },
}


def table(rows, delimiter=",", lists=json.dumps):
    writer = csv.DictWriter(
        text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {k: lists(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows
    )
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


FILES = {
    "plain.jsonl": lambda rows: lines(rows).encode(),
    "windows.jsonl": lambda rows: lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda rows: lines(rows).encode("utf-16"),
    "unmarked.json": lambda rows: lines(rows).encode("utf-16-be"),
    "misnamed.txt": lambda rows: lines(rows).encode(),
    "packed.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "plain.csv": lambda rows: table(rows).encode(),
    "pandas.csv": lambda rows: table(rows, lists=repr).encode(),
    "excel.CSV": lambda rows: f"Chats;;\n\n{table(rows, ';')};;\n".replace("\n", "\r\n").encode(
        "utf-8-sig"
    ),
    "tabs.tsv": lambda rows: table(rows, "\t").encode("utf-16"),
    "rows.parquet": as_parquet,
}


@pytest.fixture(scope="module")
def tokens(inputs):
    encoder = Encoder(Checkpoint(inputs / "base"))
    return lambda rows: [list(encoder.encode(row).ids) for row in rows]


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_file(tokens, tmp_path, shape):
    chats = [clean(*pair)["messages"] for pair in PAIRS]
    expected = models.make_tokenizer().apply_chat_template(chats)["input_ids"]
    for name, write in FILES.items():
        file = written(tmp_path, name, write([SHAPES[shape](*pair) for pair in PAIRS]))
        assert tokens(read_rows(file)) == expected, name


def test_plain_text_and_token_ids(tokens, tmp_path):
    texts = ["One, two; three.", "[1] 风筝"]
    expected = models.make_tokenizer()(texts)["input_ids"]
    padded = [{"input_ids": [*ids, 0], "attention_mask": [1] * len(ids) + [0]} for ids in expected]
    for rows in ([{"Text": text} for text in texts], padded):
        for name, write in FILES.items():
            assert tokens(read_rows(written(tmp_path, name, write(rows)))) == expected, name
    assert (
        tokens(read_rows(written(tmp_path, "a.txt", "\r\n\r\n".join(texts).encode("utf-16"))))
        == expected
    )


def test_tools_and_the_specs_system_prompt(tmp_path):
    tools = [{"name": "fly"}]
    rows = [{"query": "a", "response": 4, "tools": json.dumps(tools)}, clean("c", "d")]
    first, second = sample_rows(written(tmp_path, "a.jsonl", lines(rows)), 2, 0, "Ours.").rows
    assert first.tools == tools
    assert [m["content"][0]["text"] for m in (*first.messages, second.messages[0])] == [
        "Ours.",
        "a",
        "4",
        SYSTEM,
    ]


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", GOOD + "\n{'text': 1}\n" + GOOD, "a.jsonl:3: not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "cut', "a.jsonl:2: not valid JSON: the file ends early"),
        ("a.json", "[\n" + GOOD + ",", "a.json:3: not valid JSON: the file ends early"),
        (
            "a.jsonl",
            GOOD * 99_999 + '{"txet": "a"}',
            "a.jsonl:100000: the row holds no chat.* txet",
        ),
        ("a.jsonl", (GOOD + '{"text": "风筝"}').encode("gbk"), "a.jsonl:2: this is not UTF-8"),
        ("a.jsonl", '{"messages": [{"role": "bob", "content": "a"}]}', "unknown role `bob`"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "a.jsonl:1: message 1 lacks"),
        ("a.jsonl", '{"instruction": "a", "reply": "b"}', "it has instruction, reply"),
        ("a.jsonl", "\n\n", "the file has no rows"),
        ("a.csv", 'query,response\n"a\nb",c\nd,e,f\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", 'query,response\na,"b\nc,d\n', "a.csv:2: not valid CSV"),
        ("a.csv", "one,two\na,b\n", "found no header"),
        ("a.csv", "text,Text\na,b\n", "`text` is there twice"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.parquet", b"PAR1 and no more", "not valid Parquet"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 9)[:-9], "truncated"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_row_is_named(tmp_path, name, content, words):
    with pytest.raises(RefusedError, match=words):
        list(read_rows(written(tmp_path, name, content)))


@pytest.mark.parametrize("name", ["plain.jsonl", "array.json", "plain.csv"])
def test_sampling_holds_only_the_sample(tmp_path, name):
    file = written(
        tmp_path, name, FILES[name]([{"text": f"{n} " + "a" * 10_000} for n in range(4000)])
    )
    tracemalloc.start()
    sample = sample_rows(file, 16, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(sample.rows), sample.available) == (16, 4000)
    assert int(sample.rows[-1].text.split()[0]) > 2000
    assert peak < file.stat().st_size / 4


def test_what_was_kept_is_reported_and_so_is_evaluating_on_it(inputs, tmp_path):
    calibration = {"data": inputs / "calibration.jsonl", "samples": 10, "max_length": 8}
    ran = run_step("quantize", inputs / "base", tmp_path, calibration=calibration)
    assert "from 10 of 25 rows (80 tokens)" in ran.outcome.summary
    assert (
        "10 of its 25 rows were also"
        in run_step("evaluate", ran, tmp_path, data=calibration["data"]).notes
    )
    other = models.write_rows(tmp_path / "other.jsonl", [{"messages": models.chats()[1]}])
    assert not run_step("evaluate", ran, tmp_path, data=other).notes


@pytest.mark.parametrize(
    ("text", "reply"),
    [('prompt, completion\nHi, "Yes, you"', "Yes, you"), ("prompt,completion\nHi, Yes", " Yes")],
)
def test_a_space_after_a_comma_is_layout_only_if_the_header_has_one(tmp_path, text, reply):
    (file := tmp_path / "rows.csv").write_text(text)
    (row,) = read_rows(file)
    assert row.messages[1]["content"][0]["text"] == reply
