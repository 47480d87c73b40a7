"""The rows on which a checkpoint does worst."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from quantship.data.scoring import ScoredRow
from quantship.data.tokens import Encoder
from quantship.evaluation.comparison import Comparison
from quantship.system.text import shortened

ROWS_LISTED = 5
CHARACTERS_SHOWN = 500
# For a limit that was missed, the figure of a row that shows its part in that.
_BLAME = {"base_ratio": "loss_over_base", "regression": "loss_over_previous"}


def worst_rows(
    rows: Sequence[ScoredRow],
    comparison: Comparison,
    missed: Collection[str],
    is_alone: bool,
    encoder: Encoder,
) -> dict[str, Any]:
    """The metrics `worst_by` and `worst_rows`. A model that `is_alone` has no KL to rank by."""
    known = {name for figures in comparison.rows for name in figures}
    choices = [_BLAME[metric] for metric in _BLAME if metric in missed]
    by = next(name for name in (*choices, "error", "loss" if is_alone else "kl") if name in known)

    def badness(pair: tuple[ScoredRow, Mapping[str, float]]) -> float:
        value = pair[1].get(by, -math.inf)
        return math.inf if math.isnan(value) else value

    ranked = sorted(zip(rows, comparison.rows, strict=True), key=badness, reverse=True)
    listed = [
        {"place": row.row.place, "reply": shortened(_scored_text(row, encoder), CHARACTERS_SHOWN)}
        | {name: value if math.isfinite(value) else None for name, value in figures.items()}
        for row, figures in ranked[:ROWS_LISTED]
    ]
    return {"worst_by": by, "worst_rows": listed}


def _scored_text(row: ScoredRow, encoder: Encoder) -> str:
    """Rows of token ids need no tokenizer, so they are shown as they are."""
    ids, spans = row.tokens.ids, row.tokens.scored
    if row.row.input_ids:
        return " ".join(map(str, ids))
    return "\n".join(encoder.decode(ids[s.start : s.stop]) for s in spans or [range(len(ids))])
