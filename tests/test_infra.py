"""The recipes in infra/, each by its own checker."""

import asyncio
import json
import os
import subprocess
from uuid import uuid4

import kubernetes_validate
import pytest
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import FlowRun
from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

from support.installing import ROOT, conda_program

pytestmark = pytest.mark.slow

INFRA = ROOT / "infra"


def test_compose_needs_its_secrets_and_opens_only_loopback():
    compose = conda_program("docker-compose", "docker-compose")
    command = [compose, "-f", INFRA / "compose.yaml", "config", "--format", "json"]
    secrets = {"POSTGRES_PASSWORD": "one", "PREFECT_API_AUTH_STRING": "admin:two"}
    for name, value in secrets.items():
        assert subprocess.run(command, env={name: value}).returncode
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))["services"]
    ports = [port["host_ip"] for service in services.values() for port in service.get("ports", ())]
    assert ports == ["127.0.0.1"]
    assert services["server"]["environment"]["PREFECT_SERVER_API_AUTH_STRING"] == "admin:two"


def test_the_workflow():
    assert (
        subprocess.run([conda_program("actionlint", "actionlint"), INFRA / "deploy.yml"]).returncode
        == 0
    )


def test_the_work_pool_gives_a_valid_job_with_gpus():
    template = json.loads((INFRA / "kubernetes-work-pool.json").read_text())
    WorkPoolCreate(name="gpu", type="kubernetes", base_job_template=template)
    made = KubernetesWorkerJobConfiguration.from_template_and_values(
        template, {"gpus": 2}, client=object()
    )
    job = asyncio.run(made)
    job.prepare_for_flow_run(FlowRun(name="export", flow_id=uuid4()))
    for key in ("parallelism", "completions"):  # Prefect insists on these here
        del job.job_manifest["spec"]["template"]["spec"][key]
    job.job_manifest["metadata"]["name"] = "export"
    kubernetes_validate.validate(job.job_manifest, "1.35", strict=True)
    (container,) = job.job_manifest["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
