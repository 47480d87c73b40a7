"""A data file reads as the library that wrote it reads it. A damaged one is read or refused."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from quantship.data import records
from quantship.data.rows import read_rows
from quantship.errors import RefusedError

from support.fuzzing import damaged, seeded

ENCODINGS = st.sampled_from(
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
# It opens and ends with a letter, so that it is not layout, a total or a list.
TEXT = st.text(" ,;|\t\"'\\\n[]{}:a0é风😀\u2028", max_size=8).map("a{}z".format)
PAIRS = st.lists(
    st.fixed_dictionaries({"prompt": TEXT, "completion": TEXT}), min_size=1, max_size=4
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
PIECES = [b'"', b",", b";", b"\n", b"\r", b"[", b"]", b"{", b"}", b"\\", b"\\ud800", b"\x1a"]
PIECES += [b"\xef\xbb\xbf", b"[" * 3000, b"9" * 5000, b"\nTotal", b"b'a'", b"{1}", b"1j", b"..."]
CHAT = [{"role": "user", "content": "风筝?"}, {"role": "assistant", "content": 'A "kite".\nYes'}]
CHATS = [{"messages": CHAT, "id": number} for number in range(2)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")

    def write(name, content):
        (folder / name).write_bytes(content)
        return folder / name

    return write


def values_in(file):
    return [record for _, record in records.read_records(file)]


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


@seeded(100)
@given(
    PAIRS, ENCODINGS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
)
def test_what_csv_writes(written, rows, encoding, delimiter, quoting):
    content = table(rows, delimiter=delimiter, quoting=quoting).encode(encoding)
    assert values_in(written("a.csv", content)) == rows
    assert values_in(written("a.csv.gz", gzip.compress(content))) == rows


@seeded(100)
@given(
    st.lists(st.dictionaries(TEXT, VALUES, min_size=1, max_size=2), min_size=1, max_size=3),
    ENCODINGS,
    st.sampled_from([None, 2]),
    st.integers(1, 20),
)
def test_what_json_writes_wherever_a_read_ends(written, rows, encoding, indent, chunk):
    one_by_one = "\n".join(json.dumps(row, indent=indent, ensure_ascii=False) for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK", chunk)
        for text in (one_by_one, json.dumps(rows, indent=indent)):
            assert values_in(written("a.json", text.encode(encoding))) == rows


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CHATS)
FILES = {
    "a.jsonl": LINES.encode(),
    "wide.jsonl": LINES.encode("utf-16"),
    "a.json": json.dumps(CHATS, indent=1).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "a.csv": f"Chats\n{table(CHATS)}Total,2\n".encode(),
    "a.txt": "One\n风筝\n".encode("utf-32"),
    "a.parquet": as_parquet(CHATS),
}


@pytest.mark.parametrize("name", FILES)
@seeded(80)
@given(st.data())
def test_a_damaged_file_gives_rows_or_a_refusal_with_its_place(written, name, data):
    assert len(list(read_rows(written(name, FILES[name])))) == 2
    try:
        assert list(read_rows(written(name, data.draw(damaged(FILES[name], PIECES)))))
    except RefusedError as error:
        assert all(name in problem.place for problem in error.problems)
