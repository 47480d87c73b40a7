"""A run in progress: attempts, back-off, results, and the report that it always leaves."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantship.errors import Problem, QuantshipError, RefusedError, TransientError, expected
from quantship.planner.plan import Plan
from quantship.report import REPORT, write_report
from quantship.results import Finished, Listener, Retrying, RunResult, StepResult, Working
from quantship.runner.execution import Passed, execute
from quantship.store.entries import LOG

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 300.0


class StoppedError(QuantshipError):
    """The run was interrupted or cancelled."""


class Run:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan, self.listener = plan, listener
        self.stop = threading.Event()  # set from any thread, it ends the steps under way
        self.results = {id: StepResult("skipped") for id in plan.steps}
        self._passed: dict[str, Passed] = {}
        self._attempts: Counter[str] = Counter()
        self._started = time.monotonic()
        plan.store.prepare()
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.folder = plan.store.root / "runs" / f"{stamp}-{plan.spec.name}-{secrets.token_hex(3)}"
        (self.folder / "logs").mkdir(parents=True)

    def is_ready(self, id: str) -> bool:
        return all(name in self._passed for name in self.plan.steps[id].ancestors)

    def attempt(self, id: str) -> StepResult:
        """Try a step once. After a TransientError, the caller may try again."""
        step, log = self.plan.steps[id], self.folder / "logs" / f"{id}.log"

        def progress(activity: str, done: int = 0, total: int = 0, /) -> None:
            if self.stop.is_set():
                raise StoppedError(Problem("the run was interrupted"))
            self.listener(Working(id, activity, done, total))

        # We wait here and not in Prefect's retry delay, which nothing can interrupt.
        if self._attempts[id]:
            self.stop.wait(self._pause(id))
        progress("checking the store")
        self._attempts[id] += 1
        started = time.monotonic()

        def record(result: StepResult) -> StepResult:
            seconds = round(self.results[id].seconds + time.monotonic() - started, 3)
            result = replace(result, attempts=self._attempts[id], seconds=seconds)
            self.results[id] = replace(result, log=log) if log.exists() else result
            return self.results[id]

        try:
            self._passed[id] = execute(self.plan, step, self._passed, log, progress)
        except KeyboardInterrupt:
            record(_failed(StoppedError(Problem("the run was interrupted"))))
            raise
        except Exception as raised:
            if not (error := expected(raised)):
                raise
            result = record(_failed(error))
            if isinstance(error, TransientError) and self._attempts[id] <= step.spec.retries:
                self.listener(Retrying(id, result.summary, self._pause(id)))
            else:
                self.listener(Finished(id, result))
            raise error from None
        result = record(self._success(id))
        self.listener(Finished(id, result))
        return result

    def carry_out(self, drive: Callable[["Run"], None]) -> RunResult:
        """Let `drive` attempt the steps. The report is written however that ends."""
        try:
            drive(self)
        finally:
            seconds = time.monotonic() - self._started
            result = RunResult(
                self.plan.spec.name, self.folder / REPORT, dict(self.results), seconds
            )
            write_report(self.plan, result)
        return result

    def _pause(self, id: str) -> float:
        return min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** (self._attempts[id] - 1))

    def _success(self, id: str) -> StepResult:
        passed = self._passed[id]
        entry, published = passed.entry, self.plan.steps[id].spec.step.kind == "publish"
        kept_log = self.plan.store.folder(entry.key) / LOG
        return StepResult(
            status="cached" if passed.cached else "done",
            summary=entry.summary,
            checkpoint=Path(entry.metrics["folder"]) if published else passed.yielded.path,
            metrics=entry.metrics,
            notes=entry.notes,
            log=kept_log if kept_log.exists() else None,
        )


def _failed(error: QuantshipError) -> StepResult:
    return StepResult(
        status="failed",
        summary=error.problems[0].message,
        metrics=getattr(error, "metrics", {}),
        problems=error.problems,
        refused=isinstance(error, RefusedError),
    )


def drive_directly(run: Run) -> None:
    """Each step in order, with the retries that Prefect would give it."""
    for id, step in run.plan.steps.items():
        if run.is_ready(id):
            with suppress(QuantshipError):  # recorded in the run; other branches go on
                for _ in range(step.spec.retries + 1):
                    with suppress(TransientError):
                        run.attempt(id)
                        break
