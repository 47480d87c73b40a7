"""Any JSON value gives a row or a refusal, and so does all that is then done with the row."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantship.checkpoint.reader import Checkpoint
from quantship.data.columns import COLUMNS, MAPPABLE
from quantship.data.notes import sample_notes
from quantship.data.prompts import parse_question, without_last_reply
from quantship.data.rows import Sample, parse_row
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError
from quantship.grading.cases import cases_of
from quantship.serving.chat import chat_request, malformed_tools

from support import kites, models, shapes
from support.fuzzing import edited, seeded

SOUND = [row for rows, _, _ in shapes.KINDS.values() for row in rows.values()] + [
    {"messages": [shapes.said("user", "<image>a"), shapes.REPLY], "images": [{"path": "a.png"}]},
    {"query": "a", "response": "b", "history": [["c", "d"]], "system": "e"},
    {"conversation": [{"human": "a", "assistant": "b"}], "chat_template_kwargs": {"a": 1}},
    {"input_ids": [1, 2], "attention_mask": [1, 0], "labels": [-100, 2]},
    {"segments": [{"label": True, "text": "a"}]},
]
WORDS = """
    role content from value type text image image_url tool_calls function name arguments id
    thinking weight label user assistant tool tool_call tool_result tool_use system video audio
    <image> [] {} [{}] null data:;base64, <tool_call>1</tool_call> </think> \ud800 \0
""".split()
NAMES = st.sampled_from([*sorted(COLUMNS), *WORDS, "", "a.0"])
VALUES = st.recursive(
    NAMES | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)
RECORDS = st.sampled_from(SOUND).flatmap(lambda row: edited(row, VALUES, NAMES))
MAPPINGS = st.dictionaries(
    st.sampled_from(MAPPABLE), st.lists(NAMES, min_size=1, max_size=2), max_size=2
)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    models.make_model().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    kites.byte_tokenizer(shapes.TEMPLATE).save_pretrained(folder)
    return Encoder(Checkpoint(folder))


def use(record, columns, encoder):
    with suppress(RefusedError):
        chat = parse_question(record, "row", Path(), columns).chat
        if chat and not (list(malformed_tools(chat)) or chat.images):
            assert chat_request(without_last_reply(chat), 8)["messages"]
    with suppress(RefusedError):
        row = parse_row(record, "row", Path(), columns)
        sample_notes(Sample([row], 1), encoder.checkpoint.info)
        with suppress(RefusedError):
            cases_of([row], None)
        tokens = encoder.encode(row, 256, turns=row.reply_turns)
        assert 0 < len(tokens.ids) <= 256


@seeded(400)
@given(record=RECORDS, columns=st.just({}) | MAPPINGS)
def test_a_trainers_row_that_was_edited(encoder, record, columns):
    use(record, columns, encoder)


@seeded(200)
@given(record=VALUES | st.dictionaries(NAMES, VALUES, max_size=4), columns=st.just({}) | MAPPINGS)
def test_any_value(encoder, record, columns):
    use(record, columns, encoder)


@pytest.mark.parametrize("column", ["messages", "tools", "images", "other"])
def test_a_row_that_nests_too_deep(encoder, column):
    deep = "a"
    for _ in range(900):
        deep = {"function": deep, "image": None}
    use({"prompt": "a", column: [deep]}, {}, encoder)
