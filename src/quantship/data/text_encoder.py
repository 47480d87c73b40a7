"""Tokenize a row's text, and find its replies among the tokens. This needs no torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from quantship.data.cutting import Tokenized, tokenized
from quantship.data.doubled import lacking, without_ends, without_start
from quantship.data.rendering import REJECTIONS, ChatTemplate, Rendered
from quantship.data.replies import missing_parts, parts_of, reply_finder
from quantship.data.rows import ImagePlaceError, Row, image_token
from quantship.data.tokenizer import Tokenizer, added_around, end_token_ids, load_tokenizer
from quantship.errors import Problem, RefusedError, refusal
from quantship.model.batches import Reply, TokenRow

_COUNTED_PAST_CONTEXT = 2**15  # tokens, so that a refusal can say how long a prompt is


@dataclass(frozen=True)
class Placed:
    """A row's tokens, with whatever a tokenizer or a processor adds to those of its text."""

    ids: Sequence[int]
    position: Callable[[int], int | None]  # of each of the text's tokens, unless it was replaced
    image_inputs: Any = None


class TextEncoder:
    """Turns rows into tokens, with each image as the one place that the template gives it."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        has_tower: bool,
        generates: bool,
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self._folder, self._config, self._template_kwargs = folder, config, template_kwargs
        self._has_tower, self._generates = has_tower, generates

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._folder, self._config, self._has_tower)

    @cached_property
    def end_tokens(self) -> set[str]:
        """The special tokens at which the served model stops."""
        ids = {self.tokenizer.eos_token_id, *end_token_ids(self._folder, self._config)}
        added = self.tokenizer.added_tokens_decoder
        return {added[id].content for id in ids if id in added}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._template_kwargs, self._has_tower, self._marker)

    @cached_property
    def _closing(self) -> str | None:
        return self._template.closing(self.end_tokens)

    def encode(
        self, row: Row, max_length: int | None = None, turns: Sequence[int] = ()
    ) -> TokenRow:
        """Tokenize a row of data, with the chat template for a chat. A long row is cut.

        It finds the replies in these `turns`, or in all if something of them may be lost.
        """
        return self._encode(row, max_length, row.is_prompt and self._generates, turns)

    def encode_request(self, row: Row, context: int, prompt: bool = True) -> TokenRow:
        """Tokenize a row as vLLM does a request. It is cut only far beyond the `context`."""
        return self._encode(row, context + _COUNTED_PAST_CONTEXT, prompt, None)

    def render(self, row: Row, prompt: bool = False) -> str:
        return self._template.render(row, prompt).text

    def decode(self, ids: Sequence[int], special_tokens: bool = True) -> str:
        how = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(list(ids), **how))

    def _encode(
        self, row: Row, max_length: int | None, prompt: bool, turns: Sequence[int] | None
    ) -> TokenRow:
        """`turns` is None for a request, which has no replies to find and is taken as it is."""
        if row.input_ids:
            kept = row.input_ids[:max_length]
            return TokenRow(kept, row.place, len(kept) < len(row.input_ids))
        is_data = turns is not None
        try:
            rendered = self._rendered(row, prompt, is_data)
            plain = tokenized(self.tokenizer, rendered.text, max_length)
            placed = self._placed(row, rendered.text, plain, max_length, is_data)
        except REJECTIONS as error:
            raise self._rejection(row, error) from None
        if not (kept := tuple(placed.ids[:max_length])):
            raise refusal("the row gives no tokens", row.place, "Check the model's chat template.")
        tokens = TokenRow(kept, row.place, len(kept) < len(placed.ids), placed.image_inputs)
        if not (is_data and self._generates):
            return tokens
        if not turns and (tokens.truncated or any(parts_of(m) - {"answer"} for m in row.messages)):
            turns = row.reply_turns
        replies = self._replies(row, rendered, turns, plain, placed, len(kept)) if turns else ()
        return replace(tokens, replies=tuple(replies))

    def _is_templated(self, row: Row) -> bool:
        return bool(row.messages and (self.tokenizer.chat_template or not row.pair))

    def _rendered(self, row: Row, prompt: bool, is_data: bool) -> Rendered:
        if not self._is_templated(row):
            return Rendered("".join(row.pair) if row.pair else row.text, row.messages)
        if is_data and self._closing:
            row = without_ends(row, self._closing)
        rendered, start = self._template.render(row, prompt), self.tokenizer.bos_token
        if is_data and start and rendered.text.startswith(start * 2):
            return self._template.render(without_start(row, start), prompt)
        return rendered

    def _placed(
        self, row: Row, text: str, plain: Tokenized, max_length: int | None, is_data: bool
    ) -> Placed:
        """Put a start or end token around plain text. A template writes its own."""
        before, after = ((), ()) if self._is_templated(row) else added_around(self.tokenizer)
        if is_data:
            before, after = lacking(plain.ids, before, after)
        return Placed([*before, *plain.ids, *after], len(before).__add__)

    def _marker(self) -> str:
        """What stands for an image in a message's text."""
        token = image_token(self._config)
        return "<image>" if token is None else self.decode([token])

    def _rejection(self, row: Row, error: Exception) -> RefusedError:
        """The reason may hold the row's own text, unless it is ours or the template's fixed one."""
        cause, reason = "the model's chat template or processor rejects this row", str(error)
        remedy = "Give it the roles and order used in training."
        if isinstance(error, ImagePlaceError) or reason in str(self.tokenizer.chat_template):
            return refusal(f"{cause}: {reason}", row.place, remedy)
        return RefusedError(Problem(cause, row.place, remedy, quote=reason))

    def _replies(
        self,
        row: Row,
        rendered: Rendered,
        turns: Sequence[int],
        plain: Tokenized,
        placed: Placed,
        cut: int,
    ) -> Iterator[Reply]:
        """Yield the replies among a row's uncut tokens. One that the template drops has none.

        Beyond the `cut` only the last is looked for, which tells the length that would do.
        """
        text, span_of, done = rendered.text, self._span_finder(row, rendered), 0
        for turn in turns:
            if done >= cut and turn != turns[-1]:
                continue
            span, message = span_of(turn), rendered.messages[turn]
            is_estimated = bool(span) and span.stop > plain.characters
            tokens = _tokens_of(span, plain, placed)
            tokens, done = range(max(tokens.start, done), tokens.stop), max(tokens.stop, done)
            ids = placed.ids[tokens.start : tokens.stop]
            written = text[span.start : span.stop] if is_estimated else self.decode(ids)
            missing = missing_parts(message, written)
            is_dropped = "tool calls" in missing and missing == parts_of(message)
            yield Reply(turn, range(0) if is_dropped else tokens, missing, is_estimated)

    def _span_finder(self, row: Row, rendered: Rendered) -> Callable[[int], range]:
        if row.pair and not self._is_templated(row):
            completion = range(len(row.pair[0]), len(rendered.text))
            return lambda turn: completion
        template = self._template.for_row(row)
        return reply_finder(rendered.messages, rendered.text, template, self.end_tokens)


def _tokens_of(span: range, plain: Tokenized, placed: Placed) -> range:
    """Where some characters are among a row's tokens. Past those tokenized, it is an estimate."""
    known = range(span.start, min(span.stop, plain.characters))
    positions = map(placed.position, plain.tokens_of(known) if known else ())
    found = [position for position in positions if position is not None]
    if not span or span.stop <= plain.characters:
        return range(found[0], found[-1] + 1) if found else range(0)
    start, stop = (
        len(placed.ids) + plain.estimated_tokens(max(0, at - plain.characters))
        for at in (span.start, span.stop)
    )
    return range(found[0] if found else start, stop + 1)
