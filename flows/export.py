"""The one flow. Registered deployments import it as `quantship.flows.export.export`."""

import logging
from contextvars import ContextVar
from pathlib import Path

from prefect import State, flow
from prefect.runtime import deployment, flow_run
from prefect.states import Failed

from quantship.errors import FailedError, QuantshipError
from quantship.flows.graph import submit_steps
from quantship.planner.plan import Plan, make_plan
from quantship.planner.preview import preview
from quantship.runner.run import Run
from quantship.spec.document import adapter_override
from quantship.storage.git import check_out
from quantship.storage.store import Store
from quantship.system.machine import store_at
from quantship.tasks.display import log, show_results
from quantship.tasks.errors import public_errors

# Set by a caller in this process that has planned already, and is watching the run.
current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


def _watched_run() -> Run | None:
    """Read `current_run`, which the flow must not name itself.

    Ray pickles the flow with the globals that it names, and a ContextVar cannot be pickled.
    """
    return current_run.get()


def _run_name() -> str:
    if run := _watched_run():
        return run.plan.spec.name
    return "-".join(filter(None, (deployment.name, flow_run.name)))


@flow(name="export", flow_run_name=_run_name, persist_result=False)
def export(
    spec: str,
    adapter: str | None = None,
    overrides: list[str] | None = None,
    force: list[str] | None = None,
    store: str | None = None,
    git: str | None = None,
    branch: str = "main",
) -> State[QuantshipError] | None:
    """Run a quantship spec.

    Args:
        spec: The YAML file, on the worker or within the Git repository.
        adapter: A folder or URL to merge in place of the spec's adapter.
        overrides: KEY=VALUE lines, such as quantize.bits=8.
        force: Steps to run even if they are cached.
        store: The store's folder. The default is the worker's.
        git: The repository to read the spec from.
        branch: Its branch.
    """
    try:
        with public_errors():
            if run := _watched_run():
                _drive(run)
            else:
                plan = _plan(
                    spec, adapter, overrides or [], force or [], store_at(store), git, branch
                )
                Run(plan, lambda event: None).execute(_drive)
    except QuantshipError as error:
        # Not raised, or Prefect would save it in a file, and keep that file's path.
        return Failed(message=str(error), data=error)
    return None


def _plan(
    spec: str,
    adapter: str | None,
    overrides: list[str],
    force: list[str],
    store: Path,
    git: str | None,
    branch: str,
) -> Plan:
    path, source = (
        check_out(git, branch, spec, Store(store).checkouts) if git else (Path(spec), None)
    )
    if source:
        log(logging.INFO, f"read {spec} at {source.commit}")
    overrides = [*overrides, adapter_override(path, adapter)] if adapter else overrides
    plan = make_plan(path, store, overrides, force, source)
    for warning in preview(plan).warnings:
        log(logging.WARNING, warning)
    return plan


def _drive(run: Run) -> None:
    report = run.folder.report.relative_to(run.plan.store.root)
    log(logging.INFO, f"report: {report}, in the store. `quantship runs` gives its whole path.")
    submit_steps(run)
    show_results(run.plan.spec.name, run.results)
    # Left alone, a flow whose tasks failed would end as Completed.
    if problems := [p.within(id) for id, result in run.results.items() for p in result.problems]:
        raise FailedError(*problems)
