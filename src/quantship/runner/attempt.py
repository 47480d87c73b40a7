"""One attempt at one step, with its back-off. It can be made on any machine that sees the store."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from quantship.errors import Problem, QuantshipError, RefusedError, TransientError, expected
from quantship.planner.plan import Plan
from quantship.results import Finished, Listener, Retrying, Started, StepResult, Working
from quantship.runner.execution import Passed, execute
from quantship.store.entries import LOG
from quantship.store.history import RunFolder

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 300.0


class StoppedError(QuantshipError):
    """The run was interrupted or cancelled."""


def stopped() -> StoppedError:
    return StoppedError(
        Problem("the run was interrupted", remedy="The next run goes on from here.")
    )


def attempt(
    plan: Plan,
    folder: RunFolder,
    id: str,
    passed: Mapping[str, Passed],
    before: StepResult,
    listener: Listener,
    is_stopped: Callable[[], bool],
) -> Passed:
    """`before` is the result so far. After a TransientError, the caller may try again."""
    step, log = plan.steps[id], folder.log(id)

    def progress(activity: str, done: int = 0, total: int = 0, /) -> None:
        if is_stopped():
            raise stopped()
        listener(Working(id, activity, done, total))

    # We wait here and not in Prefect's retry delay, which nothing can interrupt.
    resume = time.time() + (_pause(before.attempts) if before.attempts else 0)
    while time.time() < resume and not is_stopped():
        time.sleep(0.1)
    if is_stopped() and not before.attempts:
        raise stopped()
    now, attempts = time.time(), before.attempts + 1

    def stamped(result: StepResult) -> StepResult:
        seconds = round(before.seconds + time.time() - now, 3)
        result = replace(result, attempts=attempts, started=before.started or now, seconds=seconds)
        return replace(result, log=log) if log.exists() else result

    listener(Started(id, stamped(StepResult("running"))))
    try:
        progress("checking the store")
        done = execute(plan, step, passed, folder, progress)
    except KeyboardInterrupt:
        listener(Finished(id, stamped(failure(stopped()))))
        raise
    except Exception as raised:
        if not (error := expected(raised)):
            raise
        result = stamped(failure(error))
        if isinstance(error, TransientError) and attempts <= step.spec.retries:
            listener(Retrying(id, replace(result, status="running"), _pause(attempts)))
        else:
            listener(Finished(id, result))
        raise error from None
    listener(Finished(id, stamped(_success(plan, done))))
    return done


def _pause(attempts: int) -> float:
    return min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** (attempts - 1))


def _success(plan: Plan, passed: Passed) -> StepResult:
    entry, kept_log = passed.entry, plan.store.folder(passed.entry.key) / LOG
    published = Path(entry.metrics.get("location", ""))
    return StepResult(
        status="cached" if passed.cached else "done",
        summary=entry.summary,
        checkpoint=published if published.is_absolute() else passed.yielded.path,
        metrics=entry.metrics,
        notes=entry.notes,
        log=kept_log if kept_log.exists() else None,
        key=entry.key,
        inputs=entry.ingredients["inputs"],
    )


def failure(error: QuantshipError) -> StepResult:
    return StepResult(
        status="failed",
        summary=error.problems[0].message,
        metrics=getattr(error, "metrics", {}),
        problems=error.problems,
        refused=isinstance(error, RefusedError),
    )
