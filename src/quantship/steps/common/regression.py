"""`evaluate`'s comparison with the version that was published before, on the same replies.

That version reads each row with its own tokenizer and chat template, so the same reply may be
other tokens to it, at other positions. Only what both versions scored is compared.
"""

import filecmp
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from quantship.data.rows import VOCABULARIES, Row, Sample
from quantship.data.scoring import ScoredRow
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError, refusal
from quantship.evaluation.comparison import Comparison
from quantship.evaluation.fidelity import TokenScores, token_log_probabilities
from quantship.evaluation.figures import RowSums
from quantship.evaluation.intervals import is_within_noise, rows_to_settle
from quantship.evaluation.kinds import IN_PROSE, output_of
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress
from quantship.serving.gpus import Gpu
from quantship.serving.reference import served_on
from quantship.steps.common.contract import Source
from quantship.steps.common.previous import NOTHING_PUBLISHED, Previous

_SPARE_TOKENS = 2**15  # for what the published version's template writes and ours does not


def previous_sums(
    rows: Sequence[ScoredRow],
    scores: TokenScores,
    ours: Encoder,
    theirs: Encoder,
    gpu: Gpu | None,
    workspace: Workspace,
    progress: Progress,
) -> RowSums:
    """Each row's loss for both versions, over the replies that they share."""
    if (output := output_of(theirs.checkpoint.info)) != "tokens":
        cause = f"the published version is {IN_PROSE[output]}, which has no perplexity"
        raise refusal(cause, remedy="Publish this model somewhere else.")
    is_shared, their_rows = np.zeros(len(scores.rows), dtype=bool), {}
    for number, row in enumerate(rows):
        try:
            spans, their_row = _same_replies(row, ours, theirs)
        except RefusedError as error:
            raise RefusedError(
                *(p.within("the published version") for p in error.problems)
            ) from None
        (own,) = np.nonzero(scores.rows == number)
        is_shared[own] = [
            any(at in span for span in spans) for at in scores.positions[own].tolist()
        ]
        if spans:
            their_rows[number] = their_row
    if not their_rows:
        cause = "the published version's tokenizer or template gives other text for every reply"
        remedy = "Raise `max_length` if it cuts them off, or leave the comparison out for one run."
        raise refusal(cause, remedy=remedy)
    losses, weights = np.zeros(len(rows)), served_on(theirs.checkpoint, gpu)
    for dtype in dict.fromkeys((scores.dtype, torch.float32)):  # it may overflow where ours did not
        model = StreamedModel(weights, workspace, dtype)
        found = token_log_probabilities(model, list(their_rows.values()), progress)
        losses[list(their_rows)] = [-sum(row.values()) for row in found]
        if math.isfinite(losses.sum()):
            break
    return {
        "previous_tokens": scores.by_row(is_shared.astype(np.float64)),
        "previous_loss": losses,
        "loss_beside_previous": scores.by_row(np.where(is_shared, scores.values["loss"], 0)),
    }


def previous_notes(previous: Previous, sums: RowSums, given: Source) -> Iterator[str]:
    """Yield what limits the comparison."""
    if not previous.manifest:
        yield NOTHING_PUBLISHED
        return
    version = previous.metrics["previous"]
    if previous.manifest["checkpoint"] == given.digest:
        yield f"It is already published as {version}, so its regression compares it with itself."
    if count := np.count_nonzero(sums["previous_tokens"] < sums["tokens"]):
        yield (
            f"{version}'s chat template or tokenizer gives other text for a reply in {count} of "
            "its rows. Those replies were left out of the regression."
        )


def noise_in_verdict(
    limit: float | None, comparison: Comparison, sample: Sample
) -> tuple[int | None, str]:
    """For a verdict that is within the noise, the rows that would settle it, and a note."""
    value, interval = comparison.figures.get("regression"), comparison.intervals.get("regression")
    if limit is None or value is None:
        return None, ""
    if len(comparison.rows) == 1:
        return None, "One row cannot show whether the regression is noise. Give more rows."
    if not interval or not is_within_noise(limit, interval):
        return None, ""
    note = (
        f"The verdict on `max_regression: {limit:g}` is within the noise: other rows could give "
        f"{interval[0]:+.1%} to {interval[1]:+.1%}."
    )
    if not (count := rows_to_settle(value, limit, interval, len(sample.rows))):
        return None, note
    how = "Raise `samples`." if count <= sample.available else f"The file has {sample.available:,}."
    return count, f"{note} About {count:,} rows would settle it. {how}"


def _same_replies(row: ScoredRow, ours: Encoder, theirs: Encoder) -> tuple[list[range], TokenRow]:
    """Our spans that the other version has too, and its row with the same ones to be scored."""
    own = row.tokens
    if row.row.input_ids:
        ids = _translated(own.ids, ours, theirs)
        return [range(len(own.ids))], theirs.encode(Row(own.place, input_ids=ids))
    most = len(ours.decode(own.ids).encode()) + _SPARE_TOKENS  # no token is less than a byte
    other, pairs = theirs.encode(row.row, most, [reply.turn for reply in own.replies]), {}
    for our_span, their_span in _matching_spans(own, other):
        if our_span.stop > len(own.ids):  # cut off, so theirs is cut after the same words
            kept, whole = own.ids[our_span.start :], other.ids[their_span.start : their_span.stop]
            their_span = their_span[: _length_of(kept, whole, ours, theirs)]
        if our_span.start < len(own.ids) and our_span and their_span and their_span.stop <= most:
            pairs[our_span] = their_span
    length = None if other.image_inputs else max((span.stop for span in pairs.values()), default=0)
    return list(pairs), replace(other, ids=other.ids[:length], scored=tuple(pairs.values()))


def _matching_spans(own: TokenRow, other: TokenRow) -> Iterator[tuple[range, range]]:
    if own.scored is None:
        yield range(len(own.ids) + own.truncated), range(len(other.ids))
        return
    by_turn = {reply.turn: reply for reply in other.replies}
    for ours in own.replies:
        # Where other parts are missing, one template drops what the other scores.
        if (theirs := by_turn.get(ours.turn)) and theirs.missing == ours.missing:
            yield ours.tokens, theirs.tokens


def _length_of(kept: Sequence[int], whole: Sequence[int], ours: Encoder, theirs: Encoder) -> int:
    """How many of their tokens say what our `kept` ones do. It is 0 if they say something else."""
    if whole[: len(kept)] == kept:
        return len(kept)

    def words(encoder: Encoder, ids: Sequence[int]) -> str:
        return encoder.decode(ids, special_tokens=False).rstrip("\ufffd")  # half of a character

    if not words(theirs, whole).startswith(text := words(ours, kept)):
        return 0
    return bisect_left(range(len(whole)), len(text), key=lambda n: len(words(theirs, whole[:n])))


def _translated(ids: tuple[int, ...], ours: Encoder, theirs: Encoder) -> tuple[int, ...]:
    """Token ids stand for what our tokenizer makes of them, which theirs may spell otherwise."""
    own, other = (
        [encoder.checkpoint.info.side_files.get(name) for name in VOCABULARIES]
        for encoder in (ours, theirs)
    )
    pairs = zip(own, other, strict=True)
    if not (any(own) and any(other)) or any(a and b and filecmp.cmp(a, b) for a, b in pairs):
        return ids
    if theirs.decode(ids) == (text := ours.decode(ids)):
        return ids
    return tuple(theirs.tokenizer.encode(text, add_special_tokens=False))
