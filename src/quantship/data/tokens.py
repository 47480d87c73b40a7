"""Tokenize rows as the model will see them when it is served."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jinja2
import torch

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.reader import Checkpoint
from quantship.data.chats import as_served
from quantship.data.replies import Message, agreeing, missing_parts, parts_of, reply_finder
from quantship.data.rows import ImagePlaceError, Row, check_tokenizable, image_token
from quantship.data.scoring import cut_before_reply, cut_off
from quantship.errors import Problem, RefusedError, refusal
from quantship.model.batches import Reply, TokenRow
from quantship.model.catalog import structure_of
from quantship.model.kinds import task_of, text_type
from quantship.system.files import read_json

Tokenizer = Any  # transformers' tokenizer classes share no useful type

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 0 for text
_REJECTIONS = (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError)


class Encoder:
    """Turns rows into tokens. It loads the tokenizer and image processor only when needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        trust_remote_code: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.checkpoint, self._trusted = checkpoint, trust_remote_code
        self._template_kwargs = template_kwargs or {}
        self._has_tower = bool(structure_of(checkpoint.info).towers)
        self._generates = task_of(checkpoint.info) == "generate"
        self._is_remote = bool(text_type(checkpoint.info.config))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        folder = self.checkpoint.path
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
            return minicpm_processor(self.checkpoint)
        return load_processor(self.checkpoint, self.tokenizer)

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

    def encode(
        self,
        row: Row,
        max_length: int | None = None,
        prompt: bool = False,
        turns: Sequence[int] = (),
    ) -> TokenRow:
        """Tokenize a row, with the chat template for a chat. A long row is cut, not dropped.

        It finds the replies in these `turns`, or if the row is cut, in all.
        """
        check_tokenizable([row], self.checkpoint.info, self._trusted)
        ids, image_inputs = row.input_ids, None
        try:
            if row.images:
                ids, image_inputs = self._with_images(row, self.render(row, prompt), max_length)
            elif row.messages:
                ids = self.tokenizer.encode(self.render(row, prompt), add_special_tokens=False)
            elif row.text:
                ids = self.tokenizer.encode(row.text)
        except _REJECTIONS as error:
            raise self._rejection(row, error) from None
        if not ids:
            raise refusal("the row gives no tokens", row.place, "Check the model's chat template.")
        # Features take a placeholder's place, so it may lie outside the vocabulary.
        placeholder = image_token(self.checkpoint.info.config) if row.images else None
        embedded = tuple(token for token in ids if token != placeholder)
        check_tokenizable([Row(row.place, input_ids=embedded)], self.checkpoint.info)
        kept = tuple(ids[:max_length])
        is_cut = len(kept) < len(ids)
        turns = turns or (row.reply_turns if is_cut else ())
        found = (
            tuple(self._replies(row, turns, ids, len(kept))) if turns and self._generates else ()
        )
        return TokenRow(kept, row.place, is_cut, image_inputs, replies=found)

    def decode(self, ids: Sequence[int], special_tokens: bool = True) -> str:
        how = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(list(ids), **how))

    def render(self, row: Row, prompt: bool = False) -> str:
        """The chat's text. Tool calls are taken as written, or else as vLLM would pass them on."""
        try:
            return self._apply(row, row.messages, prompt)
        except _REJECTIONS:
            return self._apply(row, list(map(as_served, row.messages)), prompt)

    def _apply(self, row: Row, messages: Sequence[Message], prompt: bool) -> str:
        chat = [{**m, "content": self._content(m.get("content"))} for m in messages]
        options = {**self._template_kwargs, **row.template_kwargs}
        options |= {"tools": row.tools, "tokenize": False, "add_generation_prompt": prompt}
        return str(self.tokenizer.apply_chat_template(chat, **options))

    def _rejection(self, row: Row, error: Exception) -> RefusedError:
        """The reason may hold the row's own text, unless it is ours or the template's fixed one."""
        cause, reason = "the model's chat template or processor rejects this row", str(error)
        remedy = "Give it the roles and order used in training."
        if isinstance(error, ImagePlaceError) or reason in str(self.tokenizer.chat_template):
            return refusal(f"{cause}: {reason}", row.place, remedy)
        return RefusedError(Problem(cause, row.place, remedy, quote=reason))

    def _replies(
        self, row: Row, turns: Sequence[int], ids: Sequence[int], cut: int
    ) -> Iterator[Reply]:
        """Yield the replies among a row's uncut `ids`. One that the template drops has no tokens.

        Beyond the `cut` only the last is looked for, which tells the length that would do.
        """

        def template(messages: Sequence[Message], prompt: bool) -> str | None:
            with suppress(*_REJECTIONS):
                return self._apply(row, messages, prompt)
            return None

        messages = row.messages
        if (text := template(messages, False)) is None:
            messages, text = tuple(map(as_served, messages)), self.render(row)
        span_of = reply_finder(messages, template, self._end_tokens)
        tokens_of, done = self._token_finder(text, ids), 0
        for turn in turns:
            if done >= cut and turn != turns[-1]:
                continue
            tokens = tokens_of(span_of(turn))
            tokens, done = range(max(tokens.start, done), tokens.stop), max(tokens.stop, done)
            missing = missing_parts(messages[turn], self.decode(ids[tokens.start : tokens.stop]))
            is_dropped = "tool calls" in missing and missing == parts_of(messages[turn])
            yield Reply(turn, range(0) if is_dropped else tokens, missing)

    def _token_finder(self, text: str, ids: Sequence[int]) -> Callable[[range], range]:
        """A function from characters to their tokens, with any that straddles one of the ends."""
        encode = partial(self.tokenizer, add_special_tokens=False)
        is_fast = self.tokenizer.is_fast
        encoded = encode(text, return_offsets_mapping=True) if is_fast else encode(text)
        plain, offsets = encoded["input_ids"], encoded.get("offset_mapping")
        moved = _moved(plain, ids)

        def tokens_of(span: range) -> range:
            if offsets:
                start = bisect_right(offsets, span.start, key=itemgetter(1))
                stop = bisect_left(offsets, span.stop, key=itemgetter(0))
            else:  # a slow tokenizer tells only how the text up to there is tokenized
                before, upto = (encode(text[:at])["input_ids"] for at in (span.start, span.stop))
                start = agreeing(before, plain)
                stop = min(len(upto), agreeing(upto, plain) + 1)
            found = [moved[at] for at in range(start, stop) if span and at in moved]
            return range(found[0], found[-1] + 1) if found else range(0)

        return tokens_of

    @cached_property
    def _end_tokens(self) -> set[str]:
        """The special tokens at which the served model stops."""
        info, added = self.checkpoint.info, self.tokenizer.added_tokens_decoder
        generation = info.side_files.get("generation_config.json")
        settings = (info.config, text_config(info.config), generation and read_json(generation))
        named = [self.tokenizer.eos_token_id, *(s.get("eos_token_id") for s in settings if s)]
        ids = (i for each in named for i in (each if isinstance(each, list) else [each]))
        return {added[i].content for i in ids if isinstance(i, int) and i in added}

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
        placeholder = image_token(self.checkpoint.info.config)
        if placeholder is not None and placeholder not in ids:
            raise ImagePlaceError("it gives the images no place among the tokens")
        if max_length and placeholder in ids[max_length:]:
            remedy = f"Raise `max_length`. The whole row has {len(ids)} tokens."
            raise refusal(
                f"`max_length: {max_length}` would cut an image in two", row.place, remedy
            )
        return ids, image_inputs


def _moved(plain: Sequence[int], ids: Sequence[int]) -> Mapping[int, int]:
    """Where each of a text's tokens stands once a processor has made room for images."""
    if list(plain) == list(ids):
        return {at: at for at in range(len(ids))}
    blocks = SequenceMatcher(None, plain, ids, autojunk=False).get_matching_blocks()
    return {old + step: new + step for old, new, size in blocks for step in range(size)}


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
