"""A plan's steps as a graph of tasks, in threads here or on a Ray cluster."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from quantship.errors import Problem, QuantshipError, TransientError
from quantship.planner.plan import Plan
from quantship.planner.ties import PlannedStep
from quantship.runner.evidence import PassedSteps
from quantship.runner.run import RELAY_SECONDS, Relay, Run
from quantship.tasks.step import task_for

Futures = dict[str, PrefectFuture[PassedSteps]]
STOP_SECONDS = 30


def submit_steps(run: Run) -> None:
    """Submit every step, and return when each has passed, failed or been skipped."""
    (_on_ray if run.plan.spec.runner else _in_threads)(run)


def _submit_all(
    run: Run | Relay,
    submit: Callable[[PlannedStep, dict[str, Any]], PrefectFuture[PassedSteps]],
    meanwhile: Callable[[], None] = lambda: None,
) -> Futures:
    """Submit the steps, each as a task that depends on its upstream ones.

    Prefect cannot wait for a task that may have been skipped, so a publish is held back here until
    the gates of other branches have ended.
    """
    futures: Futures = {}
    while waiting := [step for id, step in run.plan.steps.items() if id not in futures]:
        for step in waiting:
            if futures.keys() >= set(step.waits_for) and all(
                _has_ended(futures[id]) for id in step.other_gates
            ):
                upstream = [futures[name] for name in step.spec.node.upstream]
                given = [*upstream, *_passed_elsewhere(run.plan, step, futures)]
                futures[step.id] = submit(step, {"run": run, "id": step.id, "upstream": given})
            meanwhile()
    return futures


def _passed_elsewhere(plan: Plan, step: PlannedStep, futures: Futures) -> Iterator[PassedSteps]:
    """Yield what passed of a publish's other gates, and of the steps that they follow from."""
    for id in {id for gate in step.other_gates for id in (gate, *plan.steps[gate].producers)}:
        if _has_ended(futures[id]) and futures[id].state.is_completed():
            yield futures[id].result()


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
            futures = _submit_all(relay, submit, lambda: relay.collect(run))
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
