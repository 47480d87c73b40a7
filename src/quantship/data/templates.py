"""Whether a model can turn rows into tokens, judged from its side files alone."""

import os
from collections.abc import Sequence

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Row
from quantship.errors import refusal
from quantship.model.families import family_of
from quantship.system.files import read_json

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def has_chat_template(model: ModelInfo) -> bool:
    if {"chat_template.jinja", "chat_template.json"} & model.side_files.keys():
        return True
    settings = model.side_files.get("tokenizer_config.json")
    return bool(settings and read_json(settings).get("chat_template"))


def require_tokenizer(model: ModelInfo) -> None:
    if model.side_files.keys().isdisjoint(_VOCABULARIES):
        remedy = "Save the tokenizer into that folder, with `tokenizer.save_pretrained`."
        raise refusal("the model has no tokenizer files", model.label, remedy)


def check_tokenizable(rows: Sequence[Row], model: ModelInfo, trusted: bool = False) -> None:
    if not all(row.input_ids for row in rows):
        require_tokenizer(model)
    if (chat := next((row for row in rows if row.messages), None)) and not has_chat_template(model):
        remedy = 'Add chat_template.jinja to the model, or give rows as {"text": "..."}.'
        raise refusal(f"this is a chat, but {model.label} has no chat template", chat.place, remedy)
    vocabulary = text_config(model.config)["vocab_size"]
    for row in rows:
        if row.images:
            _check_images(row, model, trusted)
        if row.input_ids and max(row.input_ids) >= vocabulary:
            cause = f"token {max(row.input_ids)} is outside the model's {vocabulary}"
            raise refusal(cause, row.place, "Tokenize with this model, or give the rows as text.")


def _check_images(row: Row, model: ModelInfo, trusted: bool) -> None:
    family = family_of(model)
    if not family.towers:
        raise refusal(f"{model.label} cannot see images", row.place, "Use rows of text alone.")
    if family.text_type and not trusted:
        remedy = "Set `trust_remote_code: true` if you trust that code, or use rows of text alone."
        raise refusal("images need this model's own Python code to be run", row.place, remedy)
    if model.side_files.keys().isdisjoint(("preprocessor_config.json", "processor_config.json")):
        remedy = "Save the processor into that folder, with `processor.save_pretrained`."
        raise refusal("the model has no image processor", model.label, remedy)
    for image in row.images:
        if not os.path.isfile(image):  # noqa: PTH113 - never raises
            remedy = "Images are files, and their paths start at the data file's folder."
            raise refusal(f"there is no image at {str(image)[:200]}", row.place, remedy)
