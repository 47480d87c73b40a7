"""What Prefect's UI shows of a run: logs, progress and tables. No prompt or reply is among it."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from quantship.errors import redact
from quantship.runner.results import Event, Finished, Retrying, StepResult, Working
from quantship.system.text import duration_text, size_text, value_text

UPDATE_SECONDS = 3  # an update takes 70 ms


class StepDisplay:
    def __init__(self, spec_name: str) -> None:
        self._name, self._activity = spec_name, ""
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
                if result.metrics:
                    show_table(list(_metric_rows(result)), self._name, event.step)

    def _show_progress(self, percent: float, description: str) -> None:
        with _best_effort():
            if self._bar:
                update_progress_artifact(self._bar, percent, description)
            else:
                self._bar = UUID(str(create_progress_artifact(percent, description=description)))
        self._updated = time.monotonic()


def show_results(name: str, results: Mapping[str, StepResult]) -> None:
    rows = [
        {"step": id, "status": r.status, "time": duration_text(r.seconds), "result": _brief(r)}
        for id, r in results.items()
    ]
    show_table(rows, name)


def show_table(rows: list[dict[str, str]], *names: str) -> None:
    title = " ".join(names)
    key = re.sub("[^a-z0-9]+", "-", title.lower()).strip("-")
    if not title.isascii():  # a key takes only a-z, 0-9 and hyphens
        key = f"{key}-{hashlib.sha256(title.encode()).hexdigest()[:8]}".strip("-")
    with _best_effort():
        shown = [{column: redact(cell) for column, cell in row.items()} for row in rows]
        create_table_artifact(shown, key or None, title)


def _log(level: int, step: str, text: str) -> None:
    """Log a line to Prefect, with its step's name, since the UI mixes all steps' lines."""
    get_run_logger().log(level, "%s: %s", step, redact(text))


def _brief(result: StepResult) -> str:
    return "see its log" if result.problems and "replies" in result.metrics else result.summary


def _metric_rows(result: StepResult) -> Iterator[dict[str, str]]:
    for name, value in result.metrics.items():
        if name == "tensor_parallel" and isinstance(value, dict):
            for size, verdict in value.items():
                weights = f"splits, {size_text(verdict['weight_bytes_per_gpu'])} on each GPU"
                shown = weights if verdict["ok"] else verdict["problems"][0]["message"]
                yield {"metric": f"tensor parallel {size}", "value": shown}
        elif name not in ("replies", "layer_errors"):
            yield {"metric": name, "value": value_text(value)}


@contextmanager
def _best_effort() -> Iterator[None]:
    """Turn a failure to save an artifact into a warning, so that it cannot end hours of work."""
    try:
        yield
    except Exception as error:
        get_run_logger().warning("an artifact was not saved (%s)", type(error).__name__)
