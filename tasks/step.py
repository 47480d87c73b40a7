"""One step as a retryable Prefect task."""

from typing import Any

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from quantship.errors import TransientError
from quantship.planner.plan import PlannedStep
from quantship.runner.run import Run


def _is_transient(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


# Our store does the caching. Prefect's could not see a file that changed behind its path.
@task(cache_policy=NO_CACHE, persist_result=False, retry_condition_fn=_is_transient)
def run_step(run: Run, id: str) -> str:
    result = run.attempt(id)
    logger = get_run_logger()
    logger.info("%s: %s", result.status, result.summary)
    for note in result.notes:
        logger.warning("%s", note)
    return result.status


def task_for(step: PlannedStep) -> Task[..., str]:
    """The deadline is the supervisor's, because Prefect's cannot stop a blocked thread."""
    return run_step.with_options(name=step.id, task_run_name=step.id, retries=step.spec.retries)
