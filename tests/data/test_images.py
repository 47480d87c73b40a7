"""Chats and images must reach a vision-language model's template in the form that it takes."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers

from quantship.checkpoint.reader import Checkpoint
from quantship.data.images import open_images
from quantship.data.rows import Row, read_rows
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError

from support import architectures, models, vision

PARTS = vision.TEMPLATE.replace("<|vision|><|image|>", "[IMG]")
JOINS = models.TEMPLATE.replace("{{ m.content }}", "{{ m.content + '' }}")  # raises on a list


@pytest.fixture
def rows(tmp_path):
    return list(read_rows(vision.image_rows(tmp_path / "data", count=1)))


@pytest.fixture
def base(tmp_path):
    return vision.seeing_model("mistral3", tmp_path / "base")


@pytest.mark.parametrize(
    ("template", "gap"), [(PARTS, ""), (models.TEMPLATE, "\n"), (JOINS, "\n")], ids=range(3)
)
def test_a_template_gets_parts_or_text_as_it_needs(base, rows, template, gap):
    (base / "chat_template.jinja").write_text(template)
    encoder = Encoder(Checkpoint(base))
    text, seen = (encoder.tokenizer.decode(encoder.encode(row).ids) for row in rows)
    assert text.startswith("<|start|>user\nIs the kite red?<|end|>")
    # 56 x 84 pixels shrink to 38 x 56, which is two lines of two patches of 28.
    assert seen.startswith(f"<|start|>user\n[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]{gap}Is the")


@pytest.mark.parametrize("model_type", ["idefics3", "llava"])
def test_inputs_are_those_of_a_processor_that_transformers_saved(tmp_path, rows, model_type):
    tokenizer, side = models.make_tokenizer(), {"longest_edge": 64}
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    template = PARTS.replace("[IMG]", "<image>")
    if model_type == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(size=side, max_image_size=side)
        theirs = transformers.Idefics3Processor(pixels, tokenizer, 4, chat_template=template)
    else:
        pixels = transformers.CLIPImageProcessorPil()
        theirs = transformers.LlavaProcessor(pixels, tokenizer, 56, chat_template=template)
    model = architectures.tiny_model(model_type)
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    for saved in (model, theirs):
        saved.save_pretrained(tmp_path / "base")

    encoder = Encoder(Checkpoint(tmp_path / "base"))
    row = encoder.encode(rows[1])
    expected = theirs(
        text=encoder.render(rows[1]), images=open_images(rows[1]), return_tensors="pt"
    )
    del expected["attention_mask"]
    torch.testing.assert_close(row.image_inputs(torch.tensor([row.ids])), dict(expected))


def test_a_text_model_whose_template_reads_only_parts_gets_parts(tmp_path, rows):
    base = models.save_model(models.make_model(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(PARTS)
    assert Encoder(Checkpoint(base)).render(rows[0]).startswith("<|start|>user\nIs the kite red?")


def test_an_image_is_not_cut_whichever_way_the_config_spells_its_token(base, rows):
    assert "image_token_id" not in json.loads((base / "config.json").read_text())
    encoder = Encoder(Checkpoint(base))
    with pytest.raises(RefusedError, match="would cut an image in two"):
        encoder.encode(rows[1], max_length=5)
    row = encoder.encode(rows[1], max_length=12)
    assert row.image_inputs(torch.tensor([row.ids]))["input_ids"].shape == (1, 12)


def test_faults_of_the_template_and_the_processor_are_named(base, rows):
    (base / "chat_template.jinja").write_text(PARTS.replace("[IMG]", ""))
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: .* one placeholder for each image"):
        Encoder(Checkpoint(base)).encode(rows[1])
    models.edit_json(base / "processor_config.json", processor_class="NoSuchProcessor")
    with pytest.raises(RefusedError, match=r"processor does not load: .*NoSuchProcessor"):
        Encoder(Checkpoint(base)).encode(rows[1])


def test_without_a_vocabulary_in_the_config_the_embedding_gives_it(tmp_path):
    base = models.save_model(models.make_model(vocab_size=32000), tmp_path / "base")  # the default
    config = json.loads((base / "config.json").read_text())
    del config["vocab_size"]
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(RefusedError, match="token 32000 is outside the model's 32000"):
        Encoder(Checkpoint(base)).encode(Row("row", input_ids=(3, 32000)))


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
def test_llama_4_takes_text_and_says_what_its_images_need(tmp_path, rows):
    encoder = Encoder(Checkpoint(vision.seeing_model("llama4", tmp_path / "base")))
    assert "Is the kite red?" in encoder.tokenizer.decode(encoder.encode(rows[0]).ids)
    with pytest.raises(RefusedError, match=r"rows.jsonl:2: .* needs torchvision"):
        encoder.encode(rows[1])
