"""Tokenize rows as the model will see them when it is served."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import Row, check_tokenizable
from quantship.errors import refusal
from quantship.model.batches import TokenRow
from quantship.model.families import family_of
from quantship.system.files import read_json

Tokenizer = Any  # transformers' tokenizer classes share no useful type

_MINICPM_IMAGE = "(<image>./</image>)"
_PER_TOKEN = ("mm_token_type_ids", "inputs_embeds")


class Encoder:
    """Turns rows into tokens. It loads the tokenizer and image processor only when needed."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool = False) -> None:
        self._checkpoint, self._trusted = checkpoint, trust_remote_code
        self._family = family_of(checkpoint.info)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        folder = self._checkpoint.path
        # A remote tokenizer class adds only helpers to what tokenizer.json says.
        kind: Any = PreTrainedTokenizerFast if self._family.text_type else AutoTokenizer
        try:
            tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = f"the tokenizer does not load: {str(error).splitlines()[0]}"
            remedy = "Save it again with `save_pretrained`, so that it has a tokenizer.json."
            raise refusal(cause, folder, remedy) from error
        if (of_processor := folder / "chat_template.json").exists() and (
            self._family.towers or not tokenizer.chat_template
        ):
            tokenizer.chat_template = read_json(of_processor).get("chat_template")
        return tokenizer

    @cached_property
    def _processor(self) -> Any:
        from quantship.data.images import load_processor, minicpm_processor

        if self._family.text_type:
            return minicpm_processor(self._checkpoint)
        return load_processor(self._checkpoint.info, self._checkpoint.path, self.tokenizer)

    def encode(self, row: Row, max_length: int | None = None, prompt: bool = False) -> TokenRow:
        """Tokenize a row, with the chat template for a chat. A long row is cut, not dropped."""
        check_tokenizable([row], self._checkpoint.info, self._trusted)
        ids, image_inputs = row.input_ids, None
        try:
            if row.images:
                ids, image_inputs = self._with_images(row, self.render(row, prompt), max_length)
            elif row.messages:
                ids = self.tokenizer.encode(self.render(row, prompt), add_special_tokens=False)
            elif row.text:
                ids = self.tokenizer.encode(row.text)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            cause = f"the model's chat template or processor rejects this row: {error}"
            raise refusal(
                cause, row.place, "Give it the roles and order used in training."
            ) from None
        if not ids:
            raise refusal("the row gives no tokens", row.place, "Check the model's chat template.")
        check_tokenizable([Row(row.place, input_ids=tuple(ids))], self._checkpoint.info)
        kept = tuple(ids[:max_length])
        return TokenRow(kept, row.place, len(kept) < len(ids), image_inputs)

    def render(self, row: Row, prompt: bool = False) -> str:
        chat = [
            {**message, "content": self._content(message.get("content"))}
            for message in row.messages
        ]
        options = {"tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, row.tools, **options))

    def _content(self, content: Any) -> Any:
        """Give a message's content as a list of parts for a vision template, and else as text."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts is None or (self._family.towers and not self._family.text_type):
            return parts
        return "\n".join(part.get("text", _MINICPM_IMAGE) for part in parts)

    def _with_images(self, row: Row, text: str, max_length: int | None) -> tuple[Any, Any]:
        from quantship.data.images import open_images

        def image_inputs(kept: torch.Tensor) -> Mapping[str, torch.Tensor]:
            inputs = {**self._processor(text, open_images(row)), "input_ids": kept}
            if "inputs_embeds" in inputs:
                del inputs["input_ids"]
            return {n: t[:, : kept.shape[1]] if n in _PER_TOKEN else t for n, t in inputs.items()}

        ids = self._processor(text, open_images(row))["input_ids"][0].tolist()
        if max_length and self._checkpoint.info.config.get("image_token_id") in ids[max_length:]:
            remedy = f"Raise `max_length`. The whole row has {len(ids)} tokens."
            raise refusal(
                f"`max_length: {max_length}` would cut an image in two", row.place, remedy
            )
        return ids, image_inputs


def token_counts(rows: Sequence[TokenRow]) -> dict[str, int]:
    return {
        "rows": len(rows),
        "tokens": sum(len(row.ids) for row in rows),
        "rows_truncated": sum(row.truncated for row in rows),
        "rows_with_images": sum(bool(row.image_inputs) for row in rows),
    }
