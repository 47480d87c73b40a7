"""Tokenize rows as the model will see them when it is served."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import Row, check_tokenizable, image_token
from quantship.errors import refusal
from quantship.model.batches import TokenRow
from quantship.model.catalog import structure_of
from quantship.model.kinds import text_type
from quantship.system.files import read_json

Tokenizer = Any  # transformers' tokenizer classes share no useful type

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 0 for text


class Encoder:
    """Turns rows into tokens. It loads the tokenizer and image processor only when needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trust_remote_code: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._checkpoint, self._trusted = checkpoint, trust_remote_code
        self._template_kwargs = template_kwargs or {}
        self._has_tower = bool(structure_of(checkpoint.info).towers)
        self._is_remote = bool(text_type(checkpoint.info.config))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        folder = self._checkpoint.path
        # A remote tokenizer class adds only helpers to what tokenizer.json says.
        kind: Any = PreTrainedTokenizerFast if self._is_remote else AutoTokenizer
        try:
            tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = f"the tokenizer does not load: {str(error).splitlines()[0]}"
            remedy = "Save it again with `save_pretrained`, so that it has a tokenizer.json."
            raise refusal(cause, folder, remedy) from error
        if (of_processor := folder / "chat_template.json").exists() and (
            self._has_tower or not tokenizer.chat_template
        ):
            tokenizer.chat_template = read_json(of_processor).get("chat_template")
        return tokenizer

    @cached_property
    def _processor(self) -> Any:
        from quantship.data.images import load_processor, minicpm_processor

        if self._is_remote:
            return minicpm_processor(self._checkpoint)
        return load_processor(self._checkpoint, self.tokenizer)

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the chat template is given content as a list of parts, and not as text."""
        if not self._has_tower and self._renders("Hello"):
            return False
        return self._renders([{"type": "text", "text": "Hello"}])

    def _renders(self, content: object) -> bool:
        """Whether the template writes out this greeting, and not the list that holds it."""
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            chat = [{"role": "user", "content": content}]
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
            return "Hello" in text and "'Hello'}" not in text
        return False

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
        # Features take a placeholder's place, so it may lie outside the vocabulary.
        placeholder = image_token(self._checkpoint.info.config) if row.images else None
        embedded = tuple(token for token in ids if token != placeholder)
        check_tokenizable([Row(row.place, input_ids=embedded)], self._checkpoint.info)
        kept = tuple(ids[:max_length])
        return TokenRow(kept, row.place, len(kept) < len(ids), image_inputs)

    def render(self, row: Row, prompt: bool = False) -> str:
        chat = [
            {**message, "content": self._content(message.get("content"))}
            for message in row.messages
        ]
        options = {**self._template_kwargs, **row.template_kwargs}
        options |= {"tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, row.tools, **options))

    def _content(self, content: Any) -> Any:
        """Give a message's content in the form that the template takes."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts is None or self._takes_parts:
            return parts
        return "\n".join(
            self._processor.marker if p["type"] == "image" else p["text"] for p in parts
        )

    def _with_images(self, row: Row, text: str, max_length: int | None) -> tuple[Any, Any]:
        from quantship.data.images import open_images

        def image_inputs(ids: torch.Tensor) -> Mapping[str, torch.Tensor]:
            return _fitted(self._processor.process(text, open_images(row)), ids)

        ids = self._processor.process(text, open_images(row))["input_ids"][0].tolist()
        placeholder = image_token(self._checkpoint.info.config)
        if placeholder is not None and placeholder not in ids:
            raise ValueError("it gives the images no place among the tokens")
        if max_length and placeholder in ids[max_length:]:
            remedy = f"Raise `max_length`. The whole row has {len(ids)} tokens."
            raise refusal(
                f"`max_length: {max_length}` would cut an image in two", row.place, remedy
            )
        return ids, image_inputs


def _fitted(inputs: Mapping[str, torch.Tensor], ids: torch.Tensor) -> Mapping[str, torch.Tensor]:
    """A processor's output for a row that has since been cut short, or continued by a reply."""
    fitted, length = {**inputs, "input_ids": ids}, ids.shape[1]
    for name in fitted.keys() & _TOKEN_TYPES:
        fitted[name] = torch.nn.functional.pad(fitted[name], (0, length))[:, :length]
    if "inputs_embeds" in fitted:
        fitted["inputs_embeds"] = fitted["inputs_embeds"][:, :length]
        del fitted["input_ids"]
    return fitted


def token_counts(rows: Sequence[TokenRow]) -> dict[str, int]:
    return {
        "rows": len(rows),
        "tokens": sum(len(row.ids) for row in rows),
        "rows_truncated": sum(row.truncated for row in rows),
        "rows_with_images": sum(bool(row.image_inputs) for row in rows),
    }
