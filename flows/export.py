"""The one flow. It is at module level because Prefect must be able to import it by name."""

from contextvars import ContextVar
from pathlib import Path

from prefect import flow
from prefect.futures import PrefectFuture, wait
from prefect.task_runners import ThreadPoolTaskRunner

from quantship.errors import FailedError
from quantship.machine import default_store
from quantship.planner.plan import make_plan
from quantship.runner.run import Run
from quantship.tasks.step import task_for

# Set by a caller in this process that has planned already, and is watching the run.
current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


# One step at a time, since each may use all of the machine's cores, memory and GPU.
@flow(name="export", task_runner=ThreadPoolTaskRunner(max_workers=1), persist_result=False)
def export(
    spec: str,
    overrides: list[str] | None = None,
    store: str | None = None,
    force: list[str] | None = None,
) -> None:
    """Run a quantship spec."""
    if run := current_run.get():
        _submit_steps(run)
    else:
        root = Path(store or default_store()).absolute()
        plan = make_plan(Path(spec), root, overrides or (), force or ())
        Run(plan, lambda event: None).carry_out(_submit_steps)


def _submit_steps(run: Run) -> None:
    futures: dict[str, PrefectFuture[str]] = {}
    try:
        for id, step in run.plan.steps.items():
            upstream = [futures[name] for name in step.spec.node.upstream]
            futures[id] = task_for(step).submit(run, id, wait_for=upstream)
        wait(list(futures.values()))
    except BaseException:
        run.stop.set()  # neither Ctrl-C nor a cancel reaches the task's thread
        raise
    # Left alone, a flow whose tasks failed would end as Completed.
    for id, result in run.results.items():
        if result.status == "failed":
            raise FailedError(*(problem.within(id) for problem in result.problems))
        if run.is_ready(id):
            futures[id].result()  # raises if a bug of ours ended the task
