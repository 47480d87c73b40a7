"""A row gives the same tokens however it is spelled, and whatever form the template takes."""

import pytest
from tokenizers import processors

from quantship.data.doubled import doubling_facts
from quantship.data.rows import Row, parse_row
from quantship.data.scoring import calibration_notes
from quantship.data.text_encoder import TextEncoder
from quantship.errors import RefusedError

from support import kites, models, templates

START, END = 1, 2
TOOL = {"name": "fly", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def encoder_for(tmp_path):
    def make(template=None, around=None, generates=True):
        encoder = TextEncoder(tmp_path, {}, False, generates, {})
        encoder.tokenizer = kites.byte_tokenizer(template)
        encoder.tokenizer.bos_token = "<|start|>"
        if around:
            encoder.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
                single=around, special_tokens=[("<|start|>", START), ("<|end|>", END)]
            )
        return encoder

    return make


def row_of(record):
    return parse_row(record if isinstance(record, dict) else {"messages": record}, "row", None)


def seen(encoder, record):
    row = row_of(record)
    tokens = encoder.encode(row, turns=row.reply_turns)
    replies = (tokens.ids[reply.tokens.start : reply.tokens.stop] for reply in tokens.replies)
    return encoder.decode(tokens.ids), list(map(encoder.decode, replies))


def calling(arguments, content=None):
    call = {"type": "function", "function": {"name": "fly", "arguments": arguments}}
    said = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [{"role": "user", "content": "Go"}, said]


@pytest.mark.parametrize(
    "template", ["TOOLS", "JOINS_ARGUMENTS", "PRINTS_ARGUMENTS", "TAKES_ANY_ARGUMENTS", "NEEDS_IDS"]
)
@pytest.mark.parametrize("arguments", [{"to": "Tromsø"}, '{"to":"Troms\\u00f8"}'])
@pytest.mark.parametrize("content", [None, ""])
def test_a_call_is_written_once_as_json(encoder_for, template, arguments, content):
    call = '<call>fly{"to": "Tromsø"}</call><|end|>'
    expected = (f"<|start|>user\nGo<|end|>\n<|start|>assistant\n{call}\n", [call])
    encoder = encoder_for(getattr(templates, template))
    assert seen(encoder, calling(arguments, content)) == expected
    as_written = Row("row", tuple(calling(arguments, content)))
    assert encoder.render(as_written) == expected[0]


def test_arguments_that_a_prompt_quotes_as_python_are_still_an_object(encoder_for):
    chat = calling({"to": "Oslo"})
    chat[0]["content"] = "Use {'to': 'Oslo'}"
    assert seen(encoder_for(templates.TOOLS), chat)[1] == ['<call>fly{"to": "Oslo"}</call><|end|>']


@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_under_the_key_that_the_template_reads(encoder_for, read, given):
    encoder = encoder_for(templates.FORGETS.replace("reasoning_content", read))
    question, answer = models.chat("Why?", "So")
    assert seen(encoder, [question, answer | {given: "Hm"}])[1] == ["<think>Hm</think>So<|end|>"]


def test_calibration_says_what_the_template_drops(encoder_for):
    question, answer = models.chat("Why?", "So")
    rows = [
        row_of([question, answer | {"reasoning_content": "Hm"}]),
        row_of(calling({})),
    ]

    def notes(template):
        return list(calibration_notes(list(map(encoder_for(template).encode, rows))))

    assert notes(templates.PLAIN) == [
        "The chat template drops or changes a reply's tool calls in 1 of its 2 rows (row).",
        "The chat template drops or changes a reply's reasoning in 1 of its 2 rows (row).",
    ]
    assert not notes(templates.TOOLS.replace("{{ m.content", "{{ m.thinking }}{{ m.content"))


@pytest.mark.parametrize("tool", [TOOL, {"type": "function", "function": TOOL}])
def test_the_template_gets_tools_in_openais_form(encoder_for, tool):
    text, _ = seen(encoder_for(templates.LISTS_TOOLS), {"messages": calling({}), "tools": [tool]})
    assert text.startswith("fly\n<|start|>user")


def test_a_prompt_ends_with_the_generation_prompt_if_the_model_generates(encoder_for):
    record, asked = {"prompt": [{"role": "user", "content": "Hi"}]}, "<|start|>user\nHi<|end|>\n"
    assert seen(encoder_for(templates.PLAIN), record) == (f"{asked}<|start|>assistant\n", [])
    assert seen(encoder_for(templates.PLAIN, generates=False), record) == (asked, [])


@pytest.mark.parametrize("around", [None, "<|start|> $A", "<|start|> $A <|end|>"])
def test_with_no_template_a_pair_is_joined_and_its_completion_is_the_reply(encoder_for, around):
    encoder = encoder_for(around=around)
    text, replies = seen(encoder, {"prompt": "The kite is", "completion": " red"})
    assert text == encoder.decode(encoder.tokenizer.encode("The kite is red"))
    assert replies == [" red"]


@pytest.mark.parametrize("around", ["<|start|> $A", "$A <|end|>", "<|start|> $A <|end|>"])
def test_text_gets_each_start_and_end_token_once(encoder_for, around):
    encoder = encoder_for(around=around)
    clean = encoder.tokenizer.encode("Hi")
    start, end = around.replace(" ", "").split("$A")
    for text in {"Hi", f"{start}Hi", f"Hi{end}", f"{start}Hi{end}"}:
        row = row_of({"text": text})
        assert list(encoder.encode(row).ids) == clean
        assert bool(doubling_facts([row])) == (text != "Hi")


def test_a_start_token_that_the_tokenizer_would_not_add_stays(encoder_for):
    assert seen(encoder_for(), {"text": "<|start|>Hi<|end|>"})[0] == "<|start|>Hi<|end|>"


def test_a_request_is_tokenized_as_the_server_will(encoder_for):
    encoder, row = encoder_for(around="<|start|> $A"), Row("row", text="<|start|>Hi")
    assert list(encoder.encode_request(row, 64).ids) == encoder.tokenizer.encode(row.text)


def test_a_chat_gets_the_templates_start_and_end_tokens_once(encoder_for):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    encoder = encoder_for(template, around="<|start|> $A")
    expected = ("<|start|>Hi<|end|>Yes<|end|>", ["Yes<|end|>"])
    assert seen(encoder, models.chat("Hi", "Yes")) == expected
    assert not doubling_facts([row_of(models.chat("Hi", "Yes"))])
    for chat in (models.chat("<|start|>Hi", "Yes"), models.chat("Hi", "Yes<|end|>\n")):
        assert seen(encoder, chat) == expected
        assert doubling_facts([row_of(chat)])


def test_an_end_token_that_the_template_would_not_write_stays(encoder_for):
    found = seen(encoder_for(templates.PROSE), models.chat("Hi", "Yes<|end|>"))
    assert found[1] == ["Yes<|end|>"]


def test_a_template_that_breaks_is_a_refusal(encoder_for):
    with pytest.raises(RefusedError, match="rejects this row"):
        seen(encoder_for("{{ 1 // 0 }}"), models.chat("Hi", "Yes"))
