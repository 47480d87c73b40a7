"""Rows as the model will see them when it is served."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Row
from quantship.data.templates import check_tokenizable
from quantship.errors import refusal
from quantship.files import read_json

Tokenizer = Any  # transformers' tokenizer classes share no useful type


@dataclass(frozen=True)
class TokenRow:
    ids: tuple[int, ...]
    place: str
    truncated: bool = False


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = f"the tokenizer does not load: {str(error).splitlines()[0]}"
        remedy = "Save it again with `tokenizer.save_pretrained`, so that it has a tokenizer.json."
        raise refusal(cause, folder, remedy) from error
    if not tokenizer.chat_template and (processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(processor).get("chat_template")
    return tokenizer


def tokenize(
    rows: Sequence[Row], model: ModelInfo, folder: Path, max_length: int
) -> list[TokenRow]:
    """Chats go through the chat template. A long row is cut, never dropped."""
    check_tokenizable(rows, model)
    tokenizer = None if all(row.input_ids for row in rows) else load_tokenizer(folder)
    encoded = [tuple(row.input_ids or _encode(row, tokenizer)) for row in rows]
    pairs = list(zip(encoded, rows, strict=True))
    check_tokenizable([Row(row.place, input_ids=ids) for ids, row in pairs], model)
    return [TokenRow(ids[:max_length], row.place, len(ids) > max_length) for ids, row in pairs]


def _encode(row: Row, tokenizer: Tokenizer) -> list[int]:
    if not row.messages:
        return list(tokenizer.encode(row.text))
    try:
        return list(tokenizer.apply_chat_template(list(row.messages), row.tools, return_dict=False))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        cause = f"the model's chat template rejects this row: {error}"
        raise refusal(cause, row.place, "Give it the roles and order used in training.") from None


def token_counts(rows: Sequence[TokenRow]) -> dict[str, int]:
    return {
        "rows": len(rows),
        "tokens": sum(len(row.ids) for row in rows),
        "rows_truncated": sum(row.truncated for row in rows),
    }
