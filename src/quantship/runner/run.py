"""A run in progress: its steps' results, and the report that it always leaves."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from quantship.errors import Problem, QuantshipError, TransientError, expected
from quantship.planner.plan import Plan
from quantship.runner.attempt import Passed, attempt, failure, stopped
from quantship.runner.report import write_report
from quantship.runner.results import Event, Listener, RunResult, StepResult, Working
from quantship.storage.history import new_run


class Run:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan, self.listener = plan, listener
        self.stop = threading.Event()  # set from any thread, it ends the steps under way
        self.results = {id: StepResult("skipped") for id in plan.steps}
        self._started, self._reporting = time.time(), threading.Lock()
        self._problems: tuple[Problem, ...] = ()
        plan.store.prepare()
        self.folder = new_run(plan.store, plan.spec.name)

    def attempt(self, id: str, passed: Mapping[str, Passed], watcher: Listener) -> Passed:
        def hear(event: Event) -> None:
            self.hear(event)
            watcher(event)

        before = self.results[id]
        return attempt(self.plan, self.folder, id, passed, before, hear, self.stop.is_set)

    def hear(self, event: Event) -> None:
        if not isinstance(event, Working):
            self.results[event.step] = event.result
            self._report(is_over=False)  # so that even `kill -9` leaves one
        self.listener(event)

    def carry_out(self, drive: Callable[["Run"], None]) -> RunResult:
        """Let `drive` attempt the steps. The report is written however that ends."""
        with self.folder.active():
            self.folder.hold(self.plan.origin.path)
            self._report(is_over=False)
            try:
                drive(self)
            except Exception as raised:
                if (error := expected(raised)) and not self._has_failures:
                    self._problems = error.problems
                raise
            finally:
                for id, result in self.results.items():
                    if result.status == "running":
                        self.fail(id, stopped())
                ended = self._report(is_over=True)
        return ended

    def fail(self, id: str, error: QuantshipError) -> None:
        """For a step that could not say so itself."""
        kept = {
            name: getattr(self.results[id], name) for name in ("attempts", "started", "seconds")
        }
        self.results[id] = replace(failure(error), **kept)

    @property
    def _has_failures(self) -> bool:
        return any(result.status == "failed" for result in self.results.values())

    def _report(self, is_over: bool) -> RunResult:
        with self._reporting:
            seconds, name = time.time() - self._started, self.plan.spec.name
            result = RunResult(
                name, self.folder.report, dict(self.results), seconds, self._problems
            )
            with suppress(OSError):  # on a full disk, the step's own error matters more
                write_report(self.plan, result, self.folder, self._started, is_over)
        return result


def drive_directly(run: Run) -> None:
    """Each step in order, with the retries that Prefect would give it."""
    passed: dict[str, Passed] = {}
    for id, step in run.plan.steps.items():
        if passed.keys() >= set(step.ancestors):
            with suppress(QuantshipError):  # recorded in the run; other branches go on
                for _ in range(step.spec.retries + 1):
                    with suppress(TransientError):
                        passed[id] = run.attempt(id, passed, lambda event: None)
                        break
