"""A grading's metrics in words. Rows' own text goes only into a problem's quote."""

from collections.abc import Iterator, Mapping
from typing import Any

from quantship.errors import Problem
from quantship.evaluation.intervals import is_within_noise
from quantship.system.text import shortened

ROWS_QUOTED = 3

Metrics = Mapping[str, Any]


def summary(metrics: Metrics) -> str:
    text = "score {score:.1%}, {rows_passed} of {rows} rows passed".format_map(metrics)
    if "drop" in metrics:
        text += f" ({_rival(metrics)} {metrics['previous_score']:.1%})"
    return text


def remedy_for(metric: str, metrics: Metrics) -> str:
    """What to do about a gate that failed."""
    if metric == "score":
        advice = (
            "Read the failed rows in the report. Check the training run, `match` and the limit."
        )
        return " ".join([advice, *cut_off(metrics)])
    lost = f"It lost {metrics['rows_lost']} rows that {_rival(metrics)} had"
    return " ".join([f"{lost}, and gained {metrics['rows_gained']}.", *_noise(metrics)])


def failed_rows(metrics: Metrics) -> Iterator[Problem]:
    """Quote the first rows that failed, beginning with those that the other version passed."""
    failed = (row for row in metrics["graded_rows"] if not row["passed"])
    for row in sorted(failed, key=lambda row: not row.get("previous_passed"))[:ROWS_QUOTED]:
        parts = {"expected": row["expected"], "reply": row["reply"], "fault": row["why"]}
        quote = "\n".join(f"{name}: {shortened(text, 200)}" for name, text in parts.items())
        cause = {
            "thinking": "the reply was cut off while still thinking",
            "answering": "the reply was cut off at the token limit",
        }.get(row["cut_off"], "the reply is wrong")
        yield Problem(cause, row["place"], quote=quote)


def doubts(max_drop: float, metrics: Metrics) -> Iterator[str]:
    """Say why a drop that passed proves little."""
    if metrics["previous_score"] <= max_drop:
        yield f"No score could have failed `max_drop`, since that of {_rival(metrics)} is so low."
    elif is_within_noise(max_drop, metrics["intervals"]["drop"]):
        yield from _noise(metrics) if metrics["rows_to_settle"] else ["The drop is at its limit."]


def cut_off(metrics: Metrics) -> Iterator[str]:
    if count := metrics["rows_cut_off"]:
        text = f"{count} of {metrics['rows']} replies were cut off at the token limit"
        if thinking := metrics["rows_cut_off_thinking"]:
            yield (
                f"{text}, {thinking} while still thinking. Raise `max_tokens`, or turn thinking "
                "off with `chat_template_kwargs`."
            )
        else:
            yield f"{text}. If they need more, raise `max_tokens`."


def _noise(metrics: Metrics) -> Iterator[str]:
    if rows := metrics["rows_to_settle"]:
        low, high = metrics["intervals"]["drop"]
        yield (
            f"The verdict is within the noise: the drop may be from {low:.1%} to {high:.1%}. "
            f"About {rows} rows would settle it."
        )


def _rival(metrics: Metrics) -> str:
    return str(metrics.get("previous") or f"`{metrics['against']}`")
