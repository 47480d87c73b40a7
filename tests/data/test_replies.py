"""The tokens of a chat that are the assistant's, whatever its template and its tokenizer."""

import pytest
from transformers import ByT5Tokenizer

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import parse_row, read_rows, with_system
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError

from support import kites, models, templates, vision

SYSTEM = {"role": "system", "content": "Say Yes or No"}
TWO_TURNS = [SYSTEM, *models.chat("Yes?", "Yes"), *models.chat("Not Yes", "No")]
CALL = {"type": "function", "function": {"name": "fly", "arguments": {"to": "Oslo"}}}


def with_a_tool(call=CALL):
    return [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Landed"},
        {"role": "assistant", "content": "Landed"},
    ]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return Checkpoint(models.save_model(models.make_model(), tmp_path_factory.mktemp("base")))


@pytest.fixture
def replies(checkpoint, tmp_path):
    """Gives each reply's text, followed by the parts of it that were not found."""

    def find(template, record, tokenizer=None, system=None, **kwargs):
        encoder = Encoder(checkpoint, template_kwargs=kwargs)
        encoder.tokenizer = tokenizer or kites.byte_tokenizer()
        encoder.tokenizer.chat_template = template
        fields = record if isinstance(record, dict) else {"messages": record}
        row = with_replies(encoder, with_system(parse_row(fields, "row", tmp_path), system))
        return texts(encoder, row)

    return find


def with_replies(encoder, row):
    return encoder.encode(row, turns=row.reply_turns)


def texts(encoder, row):
    spans = [(row.ids[r.tokens.start : r.tokens.stop], r.missing) for r in row.replies]
    return [" - ".join([encoder.decode(ids), *sorted(missing)]) for ids, missing in spans]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("PLAIN", ["Yes<|end|>", "No<|end|>"]),
        ("MARKED", ["Yes<|end|>", "No<|end|>"]),
        ("OPENS_A_THOUGHT", ["Yes<|end|>", "No<|end|>"]),
        ("NO_GENERATION_PROMPT", ["Yes<|end|>", "No<|end|>"]),
        ("ENDS_THE_CHAT", ["Yes<|end|>", "No<|end|>"]),
        ("HINTS_AT_THE_LAST_QUESTION", ["Yes<|end|>", "No<|end|>"]),
        ("FORGETS", ["Yes<|end|>", "<think></think>No<|end|>"]),
        ("MOVES_THE_SYSTEM", [" Yes<|end|>", " No<|end|>"]),
        ("TWO_ENDS", ["Yes<eom>", "No<|end|>"]),
        ("STOPS_AT_THE_NEXT_TURN", ["Yes<|end|>", "No"]),
        ("PROSE", ["Yes", "No"]),
        ("SHOUTS", ["YES<|end|> - answer", "NO<|end|> - answer"]),
    ],
)
def test_a_reply_runs_from_the_generation_prompt_to_its_end_token(replies, template, expected):
    assert replies(getattr(templates, template), TWO_TURNS) == expected


def test_a_reply_is_not_mistaken_for_the_same_words_in_a_prompt(checkpoint, tmp_path):
    row = parse_row({"messages": models.chat("Hi<|end|>", "Hi")}, "row", tmp_path)
    tokens = with_replies(Encoder(checkpoint), row)
    assert tokens.replies[0].tokens.stop == len(tokens.ids) - 1


def test_beyond_the_cut_only_the_last_reply_is_looked_for(checkpoint, tmp_path):
    row, encoder = parse_row({"messages": TWO_TURNS[1:] * 9}, "row", tmp_path), Encoder(checkpoint)
    whole = with_replies(encoder, row).replies
    cut = encoder.encode(row, max_length=whole[1].tokens.start + 1)
    assert cut.replies == (*whole[:2], whole[-1])


def test_tool_calls_count_and_their_results_do_not(replies):
    expected = ['<call>fly{"to": "Oslo"}</call><|end|>', "Landed<|end|>"]
    assert replies(templates.TOOLS, with_a_tool()) == expected
    assert replies(templates.OPENS_A_THOUGHT, with_a_tool()) == expected
    assert replies(templates.PLAIN, with_a_tool()) == [" - tool calls", "Landed<|end|>"]


def test_arguments_that_the_template_rejects_as_text_are_decoded_as_in_vllm(replies):
    call = {"function": {"name": "fly", "arguments": '{"to": "Oslo"}'}}
    assert (
        replies(templates.STRICT_TOOLS, with_a_tool(call))[0] == "<call>fly to=Oslo</call><|end|>"
    )


def test_reasoning_counts_where_the_template_keeps_it(replies):
    thinking = [
        m | {"reasoning_content": "Hm"} if m["role"] == "assistant" else m for m in TWO_TURNS
    ]
    expected = ["Yes<|end|> - reasoning", "<think>Hm</think>No<|end|>"]
    assert replies(templates.FORGETS, thinking) == expected
    inline = models.chat("Why?", "<think>Hm</think>So")
    assert replies(templates.OPENS_A_THOUGHT, inline) == ["So<|end|> - reasoning"]


def test_a_rows_template_variables_stand_over_the_targets(replies):
    chat = models.chat("Why?", "So")
    own = {"messages": chat, "chat_template_kwargs": {"enable_thinking": True}}
    assert replies(templates.FORGETS, chat, enable_thinking=False) == ["So<|end|>"]
    assert replies(templates.FORGETS, own, enable_thinking=False) == ["<think></think>So<|end|>"]


@pytest.mark.parametrize("cell", ['"{""on"": false}"', "{'on': False}"])
def test_template_variables_in_a_table(tmp_path, cell):
    (file := tmp_path / "rows.csv").write_text(
        f"prompt,completion,chat_template_kwargs\na,b,{cell}"
    )
    assert next(read_rows(file)).template_kwargs == {"on": False}


@pytest.mark.parametrize(
    ("kwargs", "cause"), [("off", "not a mapping"), ({"chat_template": ""}, "cannot set")]
)
def test_what_is_no_template_variable_is_refused(replies, kwargs, cause):
    with pytest.raises(RefusedError, match=f"row: .*{cause}"):
        replies(templates.PLAIN, {"messages": TWO_TURNS, "chat_template_kwargs": kwargs})


def test_odd_turns(replies):
    assert replies(templates.TRIMS, models.chat(" a ", "\n b \n")) == ["b<|end|>"]
    assert replies(templates.PLAIN, models.chat("", "")) == ["<|end|>"]
    says = [{"role": "assistant", "content": text} for text in "abc"]
    assert replies(templates.OPENS_A_THOUGHT, says) == ["a<|end|>", "b<|end|>", "c<|end|>"]
    assert replies(templates.PLAIN, [says[0] | {"weight": 0}, *says[1:]])[0] == "b<|end|>"


def test_a_template_that_reads_the_ends_of_a_message(replies):
    template = templates.FORGETS.replace("{{ m.content }}", "{{ m.content }}{{ m.content[-1] }}")
    expected = ["Yess<|end|>", "<think></think>Noo<|end|>"]
    assert replies(template, TWO_TURNS) == expected


def test_only_the_completion_of_a_prompt_counts(replies):
    assert replies(templates.PLAIN, {"prompt": "a", "completion": "b"}) == ["b<|end|>"]
    pair = {"prompt": TWO_TURNS[1:-1], "completion": TWO_TURNS[-1:]}
    assert replies(templates.PLAIN, pair, system="Be kind") == ["No<|end|>"]


def test_a_token_that_straddles_the_start_counts(replies):
    found = replies(templates.PROSE, models.chat("Hi", "kite"), models.make_tokenizer())
    assert found == [" kite"]


def test_a_slow_tokenizer_and_characters_of_several_tokens(replies):
    chat, slow = (
        [*models.chat("风筝?", "风筝"), *models.chat("é", "🪁")],
        ByT5Tokenizer(extra_ids=0),
    )
    assert not slow.is_fast
    assert replies(templates.PLAIN.replace("<|end|>", "</s>"), chat, slow) == ["风筝</s>", "🪁</s>"]
    assert replies(templates.PLAIN, chat) == ["风筝<|end|>", "🪁<|end|>"]


def test_replies_between_and_after_images(tmp_path):
    base = vision.seeing_model("mistral3", tmp_path / "base")
    template = vision.TEMPLATE.replace("<|vision|><|image|>", "[IMG]")
    (base / "chat_template.jinja").write_text(template)
    vision.image_rows(tmp_path, count=2)
    chat = [*models.chat("<image>Red?", "Yes"), *models.chat("Red?<image>", "Yes")]
    record = {"messages": chat, "images": ["images/0.png", "images/1.png"]}
    encoder = Encoder(Checkpoint(base))
    row = with_replies(encoder, parse_row(record, "row", tmp_path))
    assert texts(encoder, row) == ["Yes<|end|>"] * 2
    assert row.replies[1].tokens.stop == len(row.ids) - 1


def test_a_rows_text_is_quoted_and_stays_out_of_the_message(replies, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text('{"text": "a", secret words}')
    for read in (
        lambda: replies("{{ raise_exception(messages[0].content) }}", models.chat("secret", "b")),
        lambda: replies(templates.PLAIN, {"messages": "secret"}),
        lambda: replies(templates.PLAIN, [{"role": "secret words", "content": "a"}]),
        lambda: list(read_rows(file)),
    ):
        with pytest.raises(RefusedError) as raised:
            read()
        assert "secret" in raised.value.problems[0].quote
        assert "secret" not in str(raised.value)
