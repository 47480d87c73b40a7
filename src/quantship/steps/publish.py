"""publish: write TO/<version>/ and point TO/latest at it."""

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import local_folder, used_files
from quantship.machine import package_versions
from quantship.progress import Progress
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.values import Options, OutputFolder, Target
from quantship.store import releases
from quantship.store.digests import Digests, Listing


class Publish(Options):
    to: OutputFolder
    keep: PositiveInt | None = None

    unkeyed = frozenset({"keep"})


def check(options: Publish, model: ModelInfo, target: Target) -> Forecast:
    releases.check_destination(options.to)
    facts = target.model_dump(mode="json")
    return Forecast(model, options, f"to {options.to}", facts=facts, disk=model.size)


def _serve_line(folder: Path, name: str, target: Mapping[str, Any]) -> str:
    size = str(target["tensor_parallel"][0])
    options = ["--served-model-name", name, "--tensor-parallel-size", size]
    return shlex.join(["vllm", "serve", str(folder), *options])


def _outcome(to: Path, manifest: Mapping[str, Any]) -> Outcome:
    version = manifest["version"]
    serve = _serve_line(to / releases.LATEST, manifest["name"], manifest["target"])
    metrics = {"version": version, "folder": str(to / version), "serve": serve}
    return Outcome(f"{version} is {releases.LATEST}", metrics)


def recall(
    options: Publish, key: str, digests: Digests, progress: Progress | None
) -> Outcome | None:
    """The destination is the truth here: if it was deleted or changed, we publish again."""
    manifest = releases.latest_manifest(options.to)
    if not manifest or manifest.get("key") != key:
        return None
    damaged = digests.damage(options.to / manifest["version"], manifest["files"], progress)
    return None if damaged else _outcome(options.to, manifest)


def run(options: Publish, job: Job) -> Outcome:
    target = job.target.model_dump(mode="json")

    def describe(version: Path, listing: Listing) -> dict[str, Any]:
        return {
            "name": job.name,
            "version": version.name,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "key": job.key,
            "serve": _serve_line(version, job.name, target),
            "model": job.model,
            "target": target,
            "versions": package_versions(),
            "steps": {ancestor.id: ancestor.record for ancestor in job.ancestors},
            "files": listing,
        }

    source = job.given.fetch(job.progress)
    files = {name: source / name for name in used_files(local_folder(source))}
    manifest = releases.publish(
        options.to, files, describe, options.keep, job.digests, job.progress
    )
    return _outcome(options.to, manifest)


STEP = Step("publish", 1, "publish", Publish, check, run, reads_ancestors=True, recall=recall)
