"""From marks to figures: a score, its drop from another version's, and how sure each is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import NormalDist
from typing import Any

from quantship.evaluation.intervals import CONFIDENCE, share_interval
from quantship.grading.marking import Mark

# Marks that were stored stand in for new ones only if these metrics are the same.
_CONDITIONS = ("vllm", "cpu_reference_kernels", "task_rows")


@dataclass(frozen=True)
class Grades:
    """One checkpoint's marks, and metrics that say what served it and what it was asked."""

    marks: Sequence[Mark]
    conditions: Mapping[str, Any]

    @classmethod
    def recorded_in(cls, metrics: Mapping[str, Any]) -> "Grades | None":
        """Read back what `figures` gave. Metrics whose rows are lost give nothing."""
        try:
            rows, names = metrics["graded_rows"], [field.name for field in fields(Mark)]
            marks = [Mark(**{name: row[name] for name in names}) for row in rows]
            whole = math.isclose(_total(marks) / len(marks), metrics["score"])
        except (KeyError, TypeError, ZeroDivisionError):
            return None
        return cls(marks, metrics) if whole else None

    def is_comparable(self, other: "Grades") -> bool:
        return len(self.marks) == len(other.marks) and all(
            self.conditions.get(name) == other.conditions.get(name) for name in _CONDITIONS
        )


def figures(ours: Grades, theirs: Grades | None) -> dict[str, Any]:
    """The step's metrics. `theirs` is another version's marks for the same rows."""
    marks, count = ours.marks, len(ours.marks)
    alone = {"previous_reply": None, "previous_passed": None}
    rows = [{**asdict(mark), "passed": mark.passed, **alone} for mark in marks]
    intervals = {"score": share_interval(round(_total(marks)), count)}
    metrics = {
        "score": _total(marks) / count,
        "rows": count,
        "rows_passed": sum(mark.passed for mark in marks),
        "rows_cut_off": sum(bool(mark.cut_off) for mark in marks),
        "rows_cut_off_thinking": sum(mark.cut_off == "thinking" for mark in marks),
    }
    if theirs:
        losses = [old.score - new.score for old, new in zip(theirs.marks, marks, strict=True)]
        intervals["drop"] = drop_interval(losses)
        metrics |= {
            "previous_score": _total(theirs.marks) / count,
            "drop": math.fsum(losses) / count,
            "rows_lost": sum(loss > 0 for loss in losses),
            "rows_gained": sum(loss < 0 for loss in losses),
        }
        for row, old in zip(rows, theirs.marks, strict=True):
            row |= {"previous_reply": old.reply, "previous_passed": old.passed}
    return {**metrics, **ours.conditions, "intervals": intervals, "graded_rows": rows}


def drop_interval(losses: Sequence[float]) -> list[float]:
    """Agresti and Min's interval for paired scores, which adds half a row of each outcome.

    The bootstrap's would have no width where a few rows happen to agree.
    """
    rows = len(losses) + 2
    mean = math.fsum(losses) / rows
    variance = (math.fsum(loss**2 for loss in losses) + 1) / rows - mean**2
    reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(variance / rows)
    return [max(mean - reach, -1.0), min(mean + reach, 1.0)]


def _total(marks: Sequence[Mark]) -> float:
    return math.fsum(mark.score for mark in marks)
