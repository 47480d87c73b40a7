"""Specs as Prefect deployments. What is registered always ends up as the specs say."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_API_URL
from prefect.utilities.callables import parameter_schema

from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.flows.export import export
from quantship.flows.server import require_server
from quantship.spec.loading import Spec, load_spec
from quantship.steps.common.locations import SpecContext
from quantship.storage.git import check_url, path_in_repository

TAG = "quantship"
_ANNOUNCED = "{{ event.payload.get('adapter') or '' }}"


@dataclass(frozen=True)
class Deployed:
    names: Sequence[str]
    pruned: Sequence[str]


def deploy(
    paths: Sequence[Path], pool: str, store: Path | None, git: str | None, branch: str, prune: bool
) -> Deployed:
    """Register a deployment for each spec. Nothing is registered unless every spec is sound."""
    check_url(git or "")
    specs = _load_all(paths, from_git=bool(git))
    common = {"store": str(store.absolute())} if store else {}
    common |= {"git": git, "branch": branch} if git else {}
    places = [path_in_repository(spec.path) if git else str(spec.path) for spec in specs]
    if not PREFECT_API_URL.value():
        raise refusal("a deployment needs a Prefect server", "PREFECT_API_URL", "Set it.")
    require_server()
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            remedy = f"Create it: prefect work-pool create {pool} --type process"
            raise refusal(f"there is no work pool `{pool}`", "--pool", remedy) from None
        for spec, place in zip(specs, places, strict=True):
            _register(client, spec, pool, {"spec": place, **common})
        names = [spec.name for spec in specs]
        pruned = _prune(client, names, pool, common) if prune else []
    return Deployed(*([f"{export.name}/{name}" for name in group] for group in (names, pruned)))


def _load_all(paths: Sequence[Path], from_git: bool) -> list[Spec]:
    specs: dict[str, Spec] = {}
    problems: list[Problem] = []
    for path in paths:
        try:
            spec = load_spec(path, context=SpecContext(deploying=True))
        except RefusedError as error:
            problems += error.problems
            continue
        if (twin := specs.setdefault(spec.name, spec)).path != spec.path:
            cause = f"the name `{spec.name}` is also that of {twin.path}"
            problems.append(Problem(cause, str(path), "Give each spec its own `name`."))
        for step in spec.steps:
            to = getattr(step.options, "to", None)
            if from_git and isinstance(to, Path) and not str(to).startswith(("/", "~", "${")):
                cause = f"`to: {to}` would be inside a temporary checkout"
                problems.append(Problem(cause, step.place, "Give an absolute folder or a URL."))
    refuse_any(problems)
    return list(specs.values())


def _register(client: SyncPrefectClient, spec: Spec, pool: str, parameters: dict[str, str]) -> None:
    schedules = []
    if spec.schedule:
        cron = CronSchedule(cron=spec.schedule.cron, timezone=spec.schedule.timezone)
        schedules.append(
            DeploymentScheduleCreate(schedule=cron, active=not _is_paused(client, spec))
        )
    id = client.create_deployment(
        client.create_flow_from_name(export.name),
        spec.name,
        schedules=schedules,
        parameters=parameters,
        description=", ".join(step.id for step in spec.steps),
        work_pool_name=pool,
        tags=[TAG],
        entrypoint=f"{export.fn.__module__}.{export.fn.__name__}",
        parameter_openapi_schema=parameter_schema(export.fn).model_dump_for_openapi(),
        enforce_parameter_schema=True,
        pull_steps=[],
    )
    client.delete_resource_owned_automations(f"prefect.deployment.{id}")
    if spec.trigger:
        trigger = DeploymentEventTrigger(
            name=f"{spec.name} on {spec.trigger.event}",
            expect={spec.trigger.event},
            match={"prefect.resource.id": spec.trigger.resource or spec.name},
            parameters={"adapter": {"__prefect_kind": "jinja", "template": _ANNOUNCED}},
        )
        trigger.set_deployment_id(id)
        client.create_automation(trigger.as_automation())


def _is_paused(client: SyncPrefectClient, spec: Spec) -> bool:
    """Whether somebody paused the deployment, which deploying it again must not undo."""
    try:
        deployment = client.read_deployment_by_name(f"{export.name}/{spec.name}")
    except ObjectNotFound:
        return False
    return deployment.paused or any(not schedule.active for schedule in deployment.schedules)


def _prune(
    client: SyncPrefectClient, kept: Sequence[str], pool: str, common: dict[str, str]
) -> list[str]:
    """Delete our other deployments in this pool that come from this repository and branch."""
    ours, found = DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG])), []  # type: ignore[var-annotated]
    while page := client.read_deployments(deployment_filter=ours, offset=len(found)):
        found += page
    removed = [
        deployment
        for deployment in found
        if deployment.name not in kept
        and deployment.work_pool_name == pool
        and all(deployment.parameters.get(key) == common.get(key) for key in ("git", "branch"))
    ]
    for deployment in removed:
        client.delete_resource_owned_automations(f"prefect.deployment.{deployment.id}")
        client.delete_deployment(deployment.id)
    return [deployment.name for deployment in removed]
