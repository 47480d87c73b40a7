"""A plan's steps as a graph of tasks, in threads here or on a Ray cluster."""

import time
from collections.abc import Callable
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from quantship.errors import Problem, QuantshipError, TransientError
from quantship.planner.plan import PlannedStep
from quantship.runner.run import RELAY_SECONDS, Relay, Run
from quantship.tasks.step import PassedSteps, task_for

Futures = dict[str, PrefectFuture[PassedSteps]]
STOP_SECONDS = 30


def submit_steps(run: Run) -> None:
    """Submit every step, and return when each has passed, failed or been skipped."""
    (_on_ray if run.plan.spec.runner else _in_threads)(run)


def _submit_all(
    run: Run | Relay, submit: Callable[[PlannedStep, dict[str, Any]], PrefectFuture[PassedSteps]]
) -> Futures:
    futures: Futures = {}
    for id, step in run.plan.steps.items():
        upstream = [futures[name] for name in step.spec.node.upstream]
        futures[id] = submit(step, {"run": run, "id": id, "upstream": upstream})
    return futures


def _in_threads(run: Run) -> None:
    """Run each step in its own thread. They take turns at GPUs and memory by themselves."""
    with ThreadPoolTaskRunner[Any](max_workers=len(run.plan.steps)) as threads:
        try:
            futures = _submit_all(run, lambda step, given: threads.submit(task_for(step), given))
            for future in futures.values():
                future.wait()
        except BaseException:
            run.stop.set()  # neither Ctrl-C nor a cancel reaches a task's thread
            raise
    for id in _unaccounted(run):
        futures[id].result()  # raises the bug of ours that ended the task


def _on_ray(run: Run) -> None:
    from quantship.flows.cluster import connected

    relay = Relay(run)
    with connected(run.plan) as submit:
        try:
            futures = _submit_all(relay, submit)
            for future in futures.values():
                while not _has_ended(future):
                    relay.collect(run)
        except BaseException:
            relay.stop()
            deadline = time.monotonic() + STOP_SECONDS
            while time.monotonic() < deadline and any(
                r.status == "running" for r in run.results.values()
            ):
                time.sleep(RELAY_SECONDS)
                relay.collect(run)
            raise
        relay.collect(run)
        for id in _unaccounted(run):
            error = futures[id].result(raise_on_failure=False)
            lost = Problem(f"Ray lost the step ({type(error).__name__})", "", "See Ray's logs.")
            run.fail(id, error if isinstance(error, QuantshipError) else TransientError(lost))


def _has_ended(future: PrefectFuture[PassedSteps]) -> bool:
    try:
        future.result(timeout=RELAY_SECONDS, raise_on_failure=False)
    except TimeoutError:
        return False
    except Exception:  # its node is gone, or it never ran because one before it failed
        future.wait()
    return True


def _unaccounted(run: Run) -> list[str]:
    """List the steps that were free to run, and have no verdict."""
    passed = {id for id, result in run.results.items() if result.status in ("done", "cached")}
    return [
        id
        for id, step in run.plan.steps.items()
        if passed >= set(step.ancestors) and run.results[id].status in ("skipped", "running")
    ]
