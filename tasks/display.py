"""What Prefect's UI shows of a run: logs, progress and tables, all in their public form."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from quantship.planner.plan import Plan
from quantship.runner.results import Event, Finished, Retrying, StepResult, Working
from quantship.steps.common.privacy import PRIVATE, public_metrics, public_text
from quantship.steps.common.report import is_table
from quantship.system.text import duration_text, markdown_text, printable, size_text, value_text

UPDATE_SECONDS = 3  # an update takes 70 ms


class StepDisplay:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._activity = plan, ""
        self._bar: UUID | None = None
        self._updated = time.monotonic()

    def on_event(self, event: Event) -> None:
        match event:
            case Working(activity=activity, done=done, total=total):
                if activity != self._activity:
                    _log(logging.INFO, event.step, activity)
                self._activity = activity
                if total and time.monotonic() - self._updated > UPDATE_SECONDS:
                    self._show_progress(100 * done / total, f"{event.step}: {activity}")
            case Retrying(result=result, pause=pause):
                wait = duration_text(pause)
                _log(logging.WARNING, event.step, f"retrying in {wait}: {result.summary}")
            case Finished(result=result):
                _log(logging.INFO, event.step, f"{result.status}: {result.summary}")
                for note in result.notes:
                    _log(logging.WARNING, event.step, note)
                if self._bar and result.status == "done":
                    self._show_progress(100, f"{event.step}: done")
                    self._bar = None  # a task on Ray may go on to another step
                uses = self._plan.steps[event.step].spec.step.name
                if rows := list(_metric_rows(public_metrics(uses, result.metrics))):
                    show_table(rows, self._plan.spec.name, event.step)

    def _show_progress(self, percent: float, activity: str) -> None:
        description = _as_markdown(activity)
        with _best_effort():
            if self._bar:
                update_progress_artifact(self._bar, percent, description)
            else:
                self._bar = UUID(str(create_progress_artifact(percent, description=description)))
        self._updated = time.monotonic()


def show_results(name: str, results: Mapping[str, StepResult]) -> None:
    rows = [
        {"step": id, "status": r.status, "time": duration_text(r.seconds), "result": r.summary}
        for id, r in results.items()
    ]
    show_table(rows, name)


def show_table(rows: list[dict[str, str]], *names: str) -> None:
    title = " ".join(names)
    key = re.sub("[^a-z0-9]+", "-", title.lower()).strip("-")
    if not title.isascii():  # a key takes only a-z, 0-9 and hyphens
        key = f"{key}-{hashlib.sha256(title.encode()).hexdigest()[:8]}".strip("-")
    with _best_effort():
        shown = [{column: _as_markdown(cell) for column, cell in row.items()} for row in rows]
        create_table_artifact(shown, key or None, _as_markdown(title))


def log(level: int, text: str) -> None:
    get_run_logger().log(level, "%s", printable(public_text(text)))


def _log(level: int, step: str, text: str) -> None:
    """Log a line with its step's name, since the UI mixes all steps' lines."""
    log(level, f"{step}: {text}")


def _as_markdown(text: str) -> str:
    """Make text public, and escape it: the UI reads descriptions and cells as Markdown."""
    return markdown_text(public_text(text))


def _metric_rows(metrics: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    intervals = metrics["intervals"] if is_table("intervals", metrics.get("intervals")) else {}
    for name, value in metrics.items():
        if name == "tensor_parallel" and isinstance(value, dict):
            for size, verdict in value.items():
                weights = f"splits, {size_text(verdict['weight_bytes_per_gpu'])} on each GPU"
                shown = weights if verdict["ok"] else verdict["problems"][0]["message"]
                yield {"metric": f"tensor parallel {size}", "value": shown}
        elif not is_table(name, value) and value not in (PRIVATE, [PRIVATE]):
            bounds = " to ".join(map(value_text, intervals.get(name) or ()))
            yield {"metric": name, "value": value_text(value) + (bounds and f" ({bounds})")}


@contextmanager
def _best_effort() -> Iterator[None]:
    """Turn a failure to save an artifact into a warning, so that it cannot end hours of work."""
    try:
        yield
    except Exception as error:
        get_run_logger().warning("an artifact was not saved (%s)", type(error).__name__)
