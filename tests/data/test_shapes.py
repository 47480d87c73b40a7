"""A row in any trainer's shape gives the tokens, and the scored part, of its `messages` twin."""

import base64
import io
import json

import datasets
import pandas
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from quantship.checkpoint.reader import Checkpoint
from quantship.data.prompts import parse_question, without_last_reply
from quantship.data.rows import parse_row, read_rows, with_system
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError
from quantship.grading.cases import cases_of
from quantship.serving.chat import chat_request

from support import kites, models, shapes, vision
from support.shapes import ASK, REPLY, A, Q, said, text

EVERY = [(kind, name) for kind, (rows, _, _) in shapes.KINDS.items() for name in rows]


def encoder_with(template, folder):
    models.make_model().save_pretrained(folder)
    kites.byte_tokenizer(template).save_pretrained(folder)
    return Encoder(Checkpoint(folder))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoder_with(shapes.TEMPLATE, tmp_path_factory.mktemp("base"))


def as_seen(encoder, row):
    """A row's tokens, and the text of each part that is scored."""
    tokens = encoder.encode(row, turns=row.reply_turns)
    spans = (tokens.ids[reply.tokens.start : reply.tokens.stop] for reply in tokens.replies)
    return list(tokens.ids), list(map(encoder.decode, spans))


def by_transformers(encoder, twin):
    is_open = twin["messages"][-1]["role"] == "user"
    options = {"tools": twin.get("tools"), **twin.get("chat_template_kwargs", {})}
    chat = encoder.tokenizer.apply_chat_template
    return chat(twin["messages"], add_generation_prompt=is_open, **options)["input_ids"]


def in_every_file(folder, rows):
    yield models.write_rows(folder / "rows.jsonl", rows)
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(folder / "rows.parquet")
    yield folder / "rows.parquet"


@pytest.mark.parametrize(("kind", "name"), EVERY)
def test_a_shape_is_its_twin(encoder, tmp_path, kind, name):
    rows, twin, scored = shapes.KINDS[kind]
    expected = (by_transformers(encoder, twin), scored)
    assert as_seen(encoder, parse_row(twin, "twin", tmp_path)) == expected
    for file in in_every_file(tmp_path, [rows[name]]):
        (row,) = read_rows(file)
        assert as_seen(encoder, row) == expected, file.name


@pytest.mark.parametrize("kind", ["one turn", "last reply only", "system", "reasoning"])
def test_grade_and_smoke_ask_every_shape_alike(tmp_path, kind):
    rows, twin, _ = shapes.KINDS[kind]
    asked = [{key: m[key] for key in ("role", "content")} for m in twin["messages"][:-1]]
    for name, record in rows.items():
        (case,) = cases_of([parse_row(record, "row", tmp_path)], "exact")
        question = parse_question(record, "row", tmp_path)
        assert case.expected.content == A, name
        for prompt in (case.prompt, without_last_reply(question.chat)):
            sent = chat_request(prompt, 8)["messages"]
            assert [{key: m[key] for key in ("role", "content")} for m in sent] == asked, name


def test_preference_rows_in_a_csv(encoder, tmp_path):
    expected = by_transformers(encoder, {"messages": [ASK, REPLY]})
    for name in ("sharegpt preference", "a prompt that chosen repeats", "implicit prompt"):
        pandas.DataFrame([shapes.ONE_TURN[name]]).to_csv(tmp_path / "rows.csv")
        assert as_seen(encoder, next(read_rows(tmp_path / "rows.csv")))[0] == expected, name


def test_the_nulls_that_arrow_pads_structs_with_are_no_part_of_a_row(encoder, tmp_path):
    twin = shapes.KINDS["parallel calls"][1]
    parquet.write_table(table := pyarrow.Table.from_pylist([twin]), tmp_path / "rows.parquet")
    models.write_rows(tmp_path / "rows.jsonl", table.to_pylist())
    assert '"days": null' in (tmp_path / "rows.jsonl").read_text()
    for name in ("rows.parquet", "rows.jsonl"):
        (row,) = read_rows(tmp_path / name)
        assert as_seen(encoder, row)[0] == by_transformers(encoder, twin), name


def test_a_null_that_was_meant_is_kept(encoder, tmp_path):
    tools = json.loads(json.dumps(shapes.TOOLS).replace('"string"', '"string", "default": null'))
    call = shapes.calls({"name": "fly", "arguments": {"to": None}})
    twin = shapes.with_tools(said("assistant", "", tool_calls=call), tools=tools)
    assert as_seen(encoder, parse_row(twin, "row", tmp_path))[0] == by_transformers(encoder, twin)


@pytest.mark.parametrize(
    "record",
    [
        {"response": A},
        {"output": A, "id": "a1"},
        {"instruction": "", "input": "", "output": A},
        {"content": A},
        {"chosen": A, "rejected": shapes.BAD},
        {"segments": [{"label": False, "text": A[:4]}, {"label": True, "text": A[4:]}]},
        {"problem": Q, "solution": "Yes", "text": A},
    ],
    ids=lambda record: ", ".join(record),
)
def test_a_response_alone_is_text(encoder, tmp_path, record):
    for file in in_every_file(tmp_path, [record]):
        assert as_seen(encoder, next(read_rows(file)))[0] == encoder.tokenizer.encode(A)


def test_with_no_template_a_prompt_and_its_completion_are_joined(tmp_path):
    encoder = encoder_with(None, tmp_path)
    for answer in ("completion", "response", "chosen"):
        row = parse_row({"prompt": "The kite is", answer: " red"}, "row", tmp_path)
        assert as_seen(encoder, row) == (encoder.tokenizer.encode("The kite is red"), [" red"])
    alone = parse_row({"prompt": "The kite is"}, "row", tmp_path)
    assert as_seen(encoder, alone) == (encoder.tokenizer.encode("The kite is"), [])
    more = [{"prompt": Q, "completion": A, "system": "Be brief."}, {"question": Q, "answer": A}]
    for chat in (with_system(row, "Be brief."), *(parse_row(r, "row", tmp_path) for r in more)):
        with pytest.raises(RefusedError, match="has no chat template"):
            encoder.encode(chat)


def png(colour):
    Image.new("RGB", (56, 56), colour).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


RED, BLUE = png("red"), png("blue")
BASE64 = base64.b64encode(RED).decode()
URL = f"data:image/png;base64,{BASE64}"
TAGGED, PLACED = said("user", f"<image>{Q}"), said("user", [{"type": "image"}, text(Q)])
IMAGE_COLUMNS = {
    "no tag": {"messages": [ASK, REPLY], "images": ["red.png"]},
    "one image": {"messages": [PLACED, REPLY], "image": "red.png"},
    "a pair": {"question": Q, "answer": A, "image": "red.png"},
    "a tag in a part": {"messages": [said("user", [text(f"<image>{Q}")]), REPLY], "image": URL},
    "a prompt that is repeated": {"prompt": [PLACED], "chosen": [PLACED, REPLY], "images": [URL]},
    "base64": {"messages": [TAGGED, REPLY], "images": [BASE64]},
    "a struct with a path": {"messages": [TAGGED, REPLY], "images": [{"path": "red.png"}]},
    "verl": {"messages": [TAGGED, REPLY], "images": [{"image": "file://red.png"}]},
    "named in the text": {"messages": [said("user", f"<img>red.png</img>{Q}"), REPLY]},
    "named twice": {
        "messages": [said("user", [{"type": "image", "image": "red.png"}, text(Q)]), REPLY],
        "images": ["red.png"],
    },
}
IMAGE_PARTS = {
    "openai": {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
    "responses": {"type": "input_image", "image_url": URL},
    "anthropic": {"type": "image", "source": {"type": "base64", "data": BASE64}},
    "llama-factory": {"type": "image_url", "value": "red.png"},
    "axolotl": {"type": "image", "base64": BASE64},
    "no type": {"image": "red.png"},
}
IMAGE_ROWS = IMAGE_COLUMNS | {
    name: {"messages": [said("user", [part, text(Q)]), REPLY]} for name, part in IMAGE_PARTS.items()
}


@pytest.fixture(scope="module")
def sees(tmp_path_factory):
    """Gives what a vision model makes of a row, and what it makes of the twin."""
    folder = tmp_path_factory.mktemp("vision")
    encoder = Encoder(Checkpoint(vision.seeing_model("mistral3", folder / "base")))

    def seen(row):
        tokens = encoder.encode(row, turns=row.reply_turns)
        pixels = tokens.image_inputs(torch.tensor([tokens.ids]))["pixel_values"]
        return tokens.ids, tokens.replies, pixels.tolist()

    (folder / "red.png").write_bytes(RED)
    twin = {"messages": [TAGGED, REPLY], "images": ["red.png"]}
    return seen, seen(parse_row(twin, "twin", folder))


@pytest.mark.parametrize("name", IMAGE_ROWS)
def test_an_image_in_any_spelling_is_its_twin(sees, tmp_path, name):
    seen, twin = sees
    (tmp_path / "red.png").write_bytes(RED)
    for file in in_every_file(tmp_path, [IMAGE_ROWS[name]]):
        assert seen(next(read_rows(file))) == twin, file.name


def test_an_image_as_bytes_in_parquet(sees, tmp_path):
    seen, twin = sees
    stored = {"bytes": RED, "path": "long gone.png"}
    in_a_part = [
        said("user", [{"type": "image", "image": stored}, text(Q)]),
        said("gpt", [text(A)]),
    ]
    tables = [
        datasets.Dataset.from_list([{"messages": [TAGGED, REPLY], "images": [stored]}]).cast_column(
            "images", datasets.List(datasets.Image())
        ),
        datasets.Dataset.from_list([{"messages": [ASK, REPLY], "image": RED}]),
        datasets.Dataset.from_list([{"messages": in_a_part}]),
    ]
    for table in tables:
        table.to_parquet(tmp_path / "rows.parquet")
        (row,) = read_rows(tmp_path / "rows.parquet")
        assert (seen(row), row.image_files) == (twin, [])
    assert chat_request(row, 8)["messages"][0]["content"][0]["image_url"] == {"url": URL}


def test_images_with_no_tags_open_the_first_user_turn_in_order(tmp_path):
    record = {"messages": [shapes.SYSTEM, *shapes.HELLO, ASK], "images": [RED, BLUE]}
    row = parse_row(record, "row", tmp_path)
    assert row.images == (RED, BLUE)
    assert row.messages[1]["content"] == [{"type": "image"}, {"type": "image"}, text("Hi")]


def asking(*parts, **columns):
    return {"messages": [said("user", [*parts, text(Q)]), REPLY], **columns}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (asking(text("<video>"), videos=["a.mp4"]), "the column `videos` holds video"),
        (asking(text("<audio>"), audios=["a.wav"]), "the column `audios` holds audio"),
        (asking(text("<video>"), video_path="a.mp4"), "the column `video_path` holds video"),
        ({"prompt": Q, "completion": {"value": 3, "unit": "kg"}}, "the answer lacks"),
        (asking({"text": "a", "image": "a.png"}), "message 1 lacks"),
        (asking(video=[["1.png", "2.png"]]), "the column `video` holds video"),
        ({"text": A, "audio": {"array": [0.0], "sampling_rate": 8}}, "`audio` holds audio"),
        ({"text": A, "audio": {"bytes": b"RIFF"}}, "`audio` holds audio"),
        (asking({"type": "video", "video": "a.mp4"}), "message 1 holds video"),
        (asking({"type": "video_url", "value": "a.mp4"}), "message 1 holds video"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "message 1 holds audio"),
        (asking({"audio": "a.wav"}), "message 1 holds audio"),
        (asking({"type": "document", "source": {}}), "unknown type `document`"),
        (asking(images=["https://example.invalid/a.png"]), "does not fetch"),
        (asking({"type": "image_url", "image_url": "http://example.invalid/a"}), "does not fetch"),
        (asking(images=["data:image/png;base64,A"]), "base64 is damaged"),
        (asking(images=[7]), "neither a file nor its contents"),
        (asking(text("<image><image>"), images=[URL]), "do not match their places"),
        (asking(text("<image>"), images=[URL, URL]), "do not match their places"),
        (asking({"type": "image"}), "do not match their places"),
        (shapes.llama_factory("fly to Oslo"), "message 2 has a malformed tool call"),
        ({"question": Q, "model_answer": A}, "it has question, model_answer"),
        ({"the_question": Q, "answer": A}, "it has the_question, answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, record, words):
    with pytest.raises(RefusedError, match=f"rows:3: .*{words}"):
        parse_row(record, "rows:3", tmp_path)


def test_a_tag_with_no_column_is_words_and_a_link_with_no_tag_is_unused(tmp_path):
    assert parse_row({"text": A, "video_url": "a.mp4"}, "row", tmp_path).unused == ("video_url",)
    row = parse_row(asking(text("What do <video> and <image> do in HTML?")), "row", tmp_path)
    assert row.messages[0]["content"][0] == text("What do <video> and <image> do in HTML?")
