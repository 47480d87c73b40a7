"""Everything that the command line shows, all of it on standard error."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from quantship.errors import Problem
from quantship.planner.inspection import Inspection
from quantship.planner.preview import Preview
from quantship.results import Event, Finished, Listener, Retrying, RunResult, Working
from quantship.text import duration_text, size_text

FIRST_LINE_SECONDS, LINE_SECONDS = 3, 20  # how often progress is printed into a file or pipe
_STYLES = {"done": "green", "cached": "cyan", "failed": "bold red", "skipped": "dim"}

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def say(*parts: str | tuple[str, str]) -> None:
    """Lines are not wrapped, so that paths and commands can be copied."""
    console.print(Text.assemble(*parts), soft_wrap=True)


def show_problems(problems: Sequence[Problem]) -> None:
    for problem in problems:
        place = f"{problem.place}: " if problem.place else ""
        say(("error: ", "bold red"), (place, "bold"), problem.message)
        if problem.remedy:
            say(f"  {problem.remedy}")


def show_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(("note: ", "yellow"), warning)


def show_preview(preview: Preview) -> None:
    say((preview.name, "bold"), f" from {preview.model}")
    edges = {id: " + ".join([step.source, *step.needs]) for id, step in preview.steps.items()}
    width, edge_width = max(map(len, edges)), max(map(len, edges.values()))
    for id, step in preview.steps.items():
        state = ("cached", "cyan") if step.cached else (f"will run: {step.reason}", "yellow")
        edge = (f" <- {edges[id]:{edge_width}}  ", "dim")
        say(f"  {id:{width}}", edge, f"{step.summary}  [", state, "]")
    show_warnings(preview.warnings)
    if all(step.cached for step in preview.steps.values()):
        say("Nothing to do.")
    else:
        memory, disk = size_text(preview.memory_bytes), size_text(preview.disk_bytes)
        say(f"Needs about {memory} of memory and {disk} of disk. Store: {preview.store}")


def show_inspection(found: Inspection) -> None:
    size = f", {size_text(found.weight_bytes)}" if found.weight_bytes else ""
    say((found.model, "bold"), f": {found.model_type}, {'; '.join(found.storage)}{size}")
    say((", ".join(f"{key} {value}" for key, value in found.sizes.items()), "dim"))
    for ranks, verdict in found.tensor_parallel.items():
        label = f"vLLM {found.vllm} at tensor parallel {ranks}: "
        if not verdict.problems:
            needs = f", with {' '.join(verdict.flags)}" if verdict.flags else ""
            memory = f"{needs}, {size_text(verdict.weight_bytes)} of weights a GPU"
            say(label, ("serves", "green"), memory)
        else:
            say(label, ("will not serve", "bold red"))
        for problem in verdict.problems:
            say(f"  {problem.place}: " if problem.place else "  ", problem.message)
        for remedy in dict.fromkeys(problem.remedy for problem in verdict.problems):
            say((f"  {remedy}", "cyan"))
        for warning in verdict.warnings[:1]:
            say(("  slower: ", "yellow"), warning)
    show_warnings(found.warnings)


def show_summary(result: RunResult) -> None:
    for id, step in result.steps.items():
        show_warnings([f"{id}: {note}" for note in step.notes])
        show_problems([problem.within(id) for problem in step.problems])
        if step.status == "failed" and step.log:
            say(f"  Log: {step.log}")
    if skipped := [id for id, step in result.steps.items() if step.status == "skipped"]:
        say(f"Skipped: {', '.join(skipped)}")
    style = "bold green" if result.status == "passed" else "bold red"
    say((f"{result.name} {result.status}", style), f" in {duration_text(result.seconds)}")
    say(f"Report: {result.report}")
    for step in result.steps.values():
        if "serve" in step.metrics:
            say("Serve:  ", (step.metrics["serve"], "bold"))


@dataclass
class _Activity:
    latest: Working
    began: float
    first_done: int
    next_line: float

    def remaining(self) -> str:
        """From the mean pace since the activity began, which is steady from block to block."""
        done, total = self.latest.done, self.latest.total
        if not total:
            return duration_text(time.monotonic() - self.began)
        if done <= self.first_done:
            return f"{done / total:.0%}"
        pace = (time.monotonic() - self.began) / (done - self.first_done)
        return f"{done / total:.0%}, {duration_text(pace * (total - done))} left"


class _Display:
    def __init__(self, ids: Sequence[str]) -> None:
        self._width = max(map(len, ids))
        self._activities: dict[str, _Activity] = {}
        self._lock = threading.Lock()
        self._spinner = Spinner("dots")

    def __rich__(self) -> Table:
        table = Table.grid(padding=(0, 1))
        with self._lock:
            activities = list(self._activities.values())
        for activity in activities:
            now = activity.latest
            bar = ProgressBar(now.total, now.done, width=20) if now.total else ""
            words = Text(f"{now.step:{self._width}}  {now.activity}")
            table.add_row(self._spinner, words, bar, activity.remaining())
        return table

    def hear(self, event: Event) -> None:
        name = f"  {event.step:{self._width}}  "
        if isinstance(event, Working):
            self._advance(event, name)
            return
        with self._lock:
            self._activities.clear()
        match event:
            case Retrying(cause=cause, pause=pause):
                say(name, ("retrying", "yellow"), f" in {duration_text(pause)}: {cause}")
            case Finished(result=result):
                status = (f"{result.status:6}", _STYLES[result.status])
                seconds = (f" {duration_text(result.seconds):>6}  ", "dim")
                say(name, status, seconds, result.summary)

    def _advance(self, event: Working, name: str) -> None:
        now = time.monotonic()
        with self._lock:
            activity = self._activities.get(event.step)
            if not activity or activity.latest.activity != event.activity:
                activity = _Activity(event, now, event.done, now + FIRST_LINE_SECONDS)
                self._activities = {event.step: activity}
            activity.latest = event
        if not console.is_terminal and now >= activity.next_line:
            activity.next_line = now + LINE_SECONDS
            say(name, f"{event.activity}: {activity.remaining()}")


@contextmanager
def live_progress(ids: Sequence[str]) -> Iterator[Listener]:
    display = _Display(ids)
    if not console.is_terminal:
        yield display.hear
        return
    with Live(display, console=console, transient=True, redirect_stdout=False):
        yield display.hear
