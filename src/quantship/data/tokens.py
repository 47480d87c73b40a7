"""Tokenize rows as the model will see them when it is served, images included."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.data.cutting import Tokenized
from quantship.data.replies import agreeing
from quantship.data.rows import ImagePlaceError, Row, check_tokenizable, image_token
from quantship.data.scoring import cut_before_reply, cut_off
from quantship.data.text_encoder import Placed, TextEncoder
from quantship.data.tokenizer import Tokenizer
from quantship.errors import RefusedError, refusal
from quantship.model.batches import TokenRow
from quantship.model.catalog import structure_of
from quantship.model.kinds import task_of, text_type

__all__ = ["Encoder", "Tokenizer", "token_counts"]

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 0 for text


class Encoder(TextEncoder):
    """Turns rows into a checkpoint's inputs. It loads the image processor only when needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trust_remote_code: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.checkpoint, self._trusted, info = checkpoint, trust_remote_code, checkpoint.info
        has_tower, generates = bool(structure_of(info).towers), task_of(info) == "generate"
        super().__init__(checkpoint.path, info.config, has_tower, generates, template_kwargs or {})

    @cached_property
    def _processor(self) -> Any:
        from quantship.data.images import load_processor, minicpm_processor

        if text_type(self._config):
            return minicpm_processor(self.checkpoint)
        return load_processor(self.checkpoint, self.tokenizer)

    def _marker(self) -> str:
        return str(self._processor.marker)

    def _encode(
        self, row: Row, max_length: int | None, prompt: bool, turns: Sequence[int] | None
    ) -> TokenRow:
        check_tokenizable([row], self.checkpoint.info, self._trusted)
        tokens = super()._encode(row, max_length, prompt, turns)
        # Features take a placeholder's place, so it may lie outside the vocabulary.
        placeholder = image_token(self._config) if row.images else None
        embedded = tuple(token for token in tokens.ids if token != placeholder)
        check_tokenizable([Row(row.place, input_ids=embedded)], self.checkpoint.info)
        return tokens

    def _placed(
        self, row: Row, text: str, plain: Tokenized, max_length: int | None, is_data: bool
    ) -> Placed:
        """Have the processor make room for the row's images."""
        if not row.images:
            return super()._placed(row, text, plain, max_length, is_data)
        from quantship.data.images import open_images

        if text.find(self._marker(), plain.characters) >= 0:
            raise _image_cut(row, max_length)
        start = plain.text

        def image_inputs(ids: torch.Tensor) -> Mapping[str, torch.Tensor]:
            return _fitted(self._processor.process(start, open_images(row)), ids)

        ids = self._processor.process(start, open_images(row))["input_ids"][0].tolist()
        placeholder = image_token(self._config)
        if placeholder is not None and placeholder not in ids:
            raise ImagePlaceError("it gives the images no place among the tokens")
        if max_length and placeholder in ids[max_length:]:
            raise _image_cut(row, max_length, len(ids) if plain.is_whole else None)
        whole = self.tokenizer.encode(start, add_special_tokens=False, verbose=False)
        unsettled = len(whole) - len(plain.ids)
        return Placed(ids[: len(ids) - unsettled], _moved(whole, ids).get, image_inputs)


def _image_cut(row: Row, max_length: int | None, length: int | None = None) -> RefusedError:
    remedy = f"The whole row has {length} tokens." if length else "Or shorten the row."
    cause = f"`max_length: {max_length}` would cut an image in two"
    return refusal(cause, row.place, f"Raise `max_length`. {remedy}")


def _moved(plain: Sequence[int], ids: Sequence[int]) -> Mapping[int, int]:
    """Where each of a text's tokens stands once a processor has made room for images."""
    same = agreeing(plain[::-1], ids[::-1])  # matching is quadratic, so it ends at the last image
    old, new = len(plain) - same, len(ids) - same
    blocks = SequenceMatcher(None, plain[:old], ids[:new], autojunk=False).get_matching_blocks()
    runs = [*blocks, (old, new, same)]
    return {was + step: now + step for was, now, size in runs for step in range(size)}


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
        "replies_cut_off": len(cut_off(rows)),
        "rows_cut_before_reply": len(cut_before_reply(rows)),
        "rows_with_images": sum(bool(row.image_inputs) for row in rows),
    }
