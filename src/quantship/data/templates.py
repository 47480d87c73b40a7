"""Whether a model can turn rows into tokens, judged from its side files alone."""

from collections.abc import Sequence

from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Row
from quantship.errors import refusal
from quantship.files import read_json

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


def check_tokenizable(rows: Sequence[Row], model: ModelInfo) -> None:
    if not all(row.input_ids for row in rows):
        require_tokenizer(model)
    if (chat := next((row for row in rows if row.messages), None)) and not has_chat_template(model):
        remedy = 'Add chat_template.jinja to the model, or give rows as {"text": "..."}.'
        raise refusal(f"this is a chat, but {model.label} has no chat template", chat.place, remedy)
    vocabulary = model.config["vocab_size"]
    for row in rows:
        if row.input_ids and max(row.input_ids) >= vocabulary:
            cause = f"token {max(row.input_ids)} is outside the model's {vocabulary}"
            raise refusal(cause, row.place, "Tokenize with this model, or give the rows as text.")
