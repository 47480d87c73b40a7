"""Which tokens of a sample's rows are scored, and what must be said about those that are not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantship.data.rows import Row
from quantship.errors import refusal
from quantship.system.text import listed

if TYPE_CHECKING:
    from quantship.model.batches import TokenRow

_SCORE_ALL = "`score: all` scores the prompts too."
_ANSWERS = "Add replies, or name their column with `columns: {completion: NAME}`."


@dataclass(frozen=True)
class ScoredRow:
    """A row as it was read, and its tokens with those that count."""

    row: Row
    tokens: TokenRow


def cut_off(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The chats that lose some or all of a reply to `max_length`."""
    return [row for row in rows if _length_needed(row) > len(row.ids)]


def cut_before_reply(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The chats of which `max_length` leaves only the prompt."""
    return [row for row in cut_off(rows) if not kept_replies(row)]


def cut_off_note(rows: Sequence[TokenRow]) -> Iterator[str]:
    """Yield a note if `max_length` cuts off replies."""
    if not (cut := cut_off(rows)):
        return
    limit, entirely = len(cut[0].ids), len(cut_before_reply(rows))
    how = f", and all of it in {entirely}" if entirely else ""
    yield (
        f"`max_length: {limit}` cuts off the reply in {len(cut)} of its {len(rows)} rows{how} "
        f"({_places(cut)}). {length_remedy(rows)}"
    )


def calibration_notes(rows: Sequence[TokenRow]) -> Iterator[str]:
    yield from dropped_notes(rows)
    if len(cut_before_reply(rows)) < len(rows):
        yield from cut_off_note(rows)
    elif rows:
        yield (
            f"It was calibrated on prompts alone: `max_length: {len(rows[0].ids)}` cuts off the "
            f"whole reply in all {len(rows)} rows, so nothing protected what the model says. "
            f"{length_remedy(rows)}"
        )


def dropped_notes(rows: Sequence[TokenRow]) -> Iterator[str]:
    """Yield a note for each part of a reply that the model is not given."""
    for part in ("tool calls", "reasoning"):
        if lacking := _lacking(rows, part):
            yield (
                f"The chat template drops or changes a reply's {part} in {len(lacking)} of its "
                f"{len(rows)} rows ({_places(lacking)})."
            )


def length_remedy(rows: Sequence[TokenRow]) -> str:
    """Say which `max_length` would do. Of a very long row, that is known only roughly."""
    vast = [row for row in rows if any(reply.is_estimated for reply in row.replies)]
    counted = [row for row in cut_off(rows) if not any(r.is_estimated for r in row.replies)]
    enough = f"`max_length: {max(map(_length_needed, counted), default=0)}` keeps every"
    if not vast:
        return f"{enough} reply whole."
    about = float(f"{max(map(_length_needed, vast)):.2g}")
    others = f" {enough} other reply whole." if counted else ""
    return f"{_places(vast)} would need up to about {about:,.0f} tokens.{others}"


def replies_of(rows: Sequence[ScoredRow], data: Path) -> tuple[list[ScoredRow], list[str]]:
    """Narrow each chat to its replies. Return the rows that have something to score, and notes."""
    chats = [each for each in rows if each.row.messages]
    answered = [each.tokens for each in chats if each.row.reply_turns]
    silent = [each for each in chats if not each.row.reply_turns]
    has_turns = any(m["role"] == "assistant" for each in silent for m in each.row.messages)
    lack = "no reply to score" if has_turns else "no assistant's turn"
    if not answered:
        unanswered = f"Its chats have {lack}, so their prompts were scored. {_ANSWERS}"
        return list(rows), [unanswered] if chats else []
    if not any(map(kept_replies, answered)):
        if cut := cut_off(answered):
            cause = f"`max_length: {len(cut[0].ids)}` cuts off every reply, so none can be scored"
            raise refusal(cause, data, f"Raise it: {length_remedy(cut)}")
        cause = "the model's chat template writes none of these rows' replies"
        raise refusal(cause, data, f"Use the template that it was trained with. {_SCORE_ALL}")
    notes = list(_missing_notes(answered))
    if silent:
        notes.append(
            f"{len(silent)} of its {len(rows)} rows have {lack}, and were left out "
            f"({_places([each.tokens for each in silent])})."
        )
    narrowed = (
        replace(each, tokens=replace(each.tokens, scored=kept_replies(each.tokens)))
        if each.row.messages
        else each
        for each in rows
    )
    return [each for each in narrowed if each.tokens.scored != ()], notes


def _missing_notes(rows: Sequence[TokenRow]) -> Iterator[str]:
    """Yield a note for each part of a message that the tokens found for it do not decode to."""
    for part in ("answer", "tool calls", "reasoning"):
        if lacking := _lacking(rows, part):
            yield (
                f"In {len(lacking)} of its rows, a reply's tokens do not decode to its {part} "
                f"({_places(lacking)}). The chat template or the tokenizer drops or changes that, "
                "and only what is left was scored."
            )


def _lacking(rows: Sequence[TokenRow], part: str) -> list[TokenRow]:
    return [row for row in rows if any(part in reply.missing for reply in row.replies)]


def kept_replies(row: TokenRow) -> tuple[range, ...]:
    """The positions of a row's replies, as far as `max_length` leaves them."""
    spans = (range(r.tokens.start, min(r.tokens.stop, len(row.ids))) for r in row.replies)
    return tuple(filter(None, spans))


def _length_needed(row: TokenRow) -> int:
    return max((reply.tokens.stop for reply in row.replies), default=0)


def _places(rows: Sequence[TokenRow]) -> str:
    """The first few rows' places, without their folder, since notes are published."""
    return listed((Path(row.place).name for row in rows), most=3)
