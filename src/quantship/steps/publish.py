"""publish: write TO/<version>/ and point TO/latest at it."""

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import MANIFEST, local_folder, used_files
from quantship.errors import FailedError, Problem, RefusedError
from quantship.progress import Progress
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.locations import Location
from quantship.steps.common.options import Options, Target
from quantship.storage import releases
from quantship.storage.card import BASE_CARD, CARD, model_card
from quantship.storage.destinations import open_destination
from quantship.storage.destinations.base import FORMAT, LATEST, Destination
from quantship.storage.destinations.bucket import Bucket
from quantship.storage.digests import Digests, Listing
from quantship.system.files import write_json
from quantship.system.machine import package_versions

_STREAMED = "To serve from a bucket, vLLM must be installed as `vllm[runai]`."


class Publish(Options):
    """Add a version to a folder, a bucket or the hub, and make it the latest."""

    to: Location
    keep: PositiveInt | None = None
    private: bool = True

    unkeyed = frozenset({"to", "keep", "private"})


def check(options: Publish, model: ModelInfo, target: Target) -> CheckResult:
    (to := open_destination(options.to, private=options.private)).check()
    facts = target.model_dump(mode="json")
    written = {options.to: model.size} if isinstance(options.to, Path) else {}
    return CheckResult(
        model,
        options,
        f"to {options.to}",
        facts=facts,
        warnings=_streaming_warnings(model, target) if isinstance(to, Bucket) else (),
        disk_elsewhere=written,
    )


def _streaming_warnings(model: ModelInfo, target: Target) -> list[str]:
    try:
        problems = ShardChecker(model, target.rules).streaming_problems()
    except RefusedError:  # the tensors do not fit the config, which this step does not judge
        return []
    return [
        f"vLLM reads no headers from a bucket, and so will not load it from there ({problem}). "
        "Serve a downloaded copy, or quantize it again."
        for problem in problems[:1]
    ]


def serve_line(to: Destination, manifest: Mapping[str, Any], as_latest: bool = True) -> str:
    place = to.serving(manifest["version"], as_latest)
    return shlex.join(["vllm", "serve", *place, *manifest["serve_flags"]])


def is_proved(manifest: Mapping[str, Any]) -> bool:
    """Whether `smoke` served the version with the flags of its serve line."""
    return bool(manifest.get("serve_proved"))


def _outcome(to: Destination, manifest: Mapping[str, Any]) -> Outcome:
    version = manifest["version"]
    metrics: dict[str, Any] = {"version": version, "location": to.location(version)}
    metrics |= {"serve": serve_line(to, manifest), "serve_proved": is_proved(manifest)}
    notes = [_STREAMED] if isinstance(to, Bucket) else []
    return Outcome(f"{version} is {LATEST}", metrics, notes)


def recall(
    options: Publish, key: str, checkpoint: str, digests: Digests, progress: Progress | None
) -> Outcome | None:
    """Return the outcome of an earlier publish, if the destination still holds it.

    The destination is the truth here: if it was deleted or changed, we publish again.
    """
    to = open_destination(options.to, digests, options.private)
    manifest = releases.manifest_of(to, to.latest())
    if manifest and manifest["key"] == key:
        damaged = to.damage(manifest["version"], manifest["files"], progress)
        return None if damaged else _outcome(to, manifest)
    for version, digest in releases.withdrawn(to).items():
        if digest == checkpoint and manifest and manifest["checkpoint"] != checkpoint:
            note = f"This is {version}, which was rolled back. `--force` publishes it again."
            kept = _outcome(to, manifest)
            return Outcome(f"{kept.summary}, as before", kept.metrics, [note])
    return None


def _smoke_flags(job: Job) -> list[str] | None:
    """The flags with which a `smoke` step served these very bytes, at the largest size."""
    trials = [
        gate.record["metrics"]
        for gate in job.ancestors
        if gate.record["uses"] == "smoke" and gate.given.digest == job.given.digest
    ]
    trials = [metrics for metrics in trials if "serve_flags" in metrics]
    best = max(trials, key=lambda metrics: metrics["tensor_parallel"], default=None)
    return list(best["serve_flags"]) if best else None


def _rule_flags(job: Job, source: Path) -> list[str]:
    """The flags that the rules call for, at the smallest target size."""
    ranks = job.target.tensor_parallel[0]
    flags = ["--tensor-parallel-size", str(ranks)]
    try:
        return flags + ShardChecker(describe(local_folder(source)), job.target.rules).flags(ranks)
    except RefusedError:  # tensors are missing, which this step does not judge
        return flags


def _require_same_previous(options: Publish, to: Destination, job: Job) -> None:
    """Fail if another version became the latest after a gate compared with the one before."""
    if not (latest := releases.manifest_of(to, to.latest())):
        return
    for gate in job.ancestors:
        metrics = gate.record["metrics"]
        known = (metrics.get("previous_checkpoint"), job.given.digest)
        if metrics.get("previous_in") == str(options.to) and latest["checkpoint"] not in known:
            cause = f"{latest['version']} became {LATEST} after `{gate.id}` had run"
            raise FailedError(Problem(cause, str(options.to), "Run again to compare with it."))


def run(options: Publish, job: Job) -> Outcome:
    to, source = (
        open_destination(options.to, job.digests, options.private),
        job.given.fetch(job.progress),
    )
    files = {BASE_CARD if n == CARD else n: source / n for n in used_files(local_folder(source))}
    if (source / BASE_CARD).exists():  # it was published before, and the other card is ours
        files[BASE_CARD] = source / BASE_CARD
    listing = {name: job.digests.entry(file, job.progress) for name, file in files.items()}
    proved = _smoke_flags(job)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "name": job.name,
        "version": "",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "key": job.key,
        "checkpoint": job.given.digest,
        "serve_flags": ["--served-model-name", job.name, *(proved or _rule_flags(job, source))],
        "serve_proved": bool(proved),
        "model": job.model,
        "git": job.git,
        "target": job.target.model_dump(mode="json"),
        "versions": package_versions(),
        "steps": {ancestor.id: ancestor.record for ancestor in job.ancestors},
    }

    def contents(version: str) -> tuple[Mapping[str, Path], Listing]:
        manifest["version"] = version
        manifest["serve"] = serve_line(to, manifest, as_latest=False)
        card, record = job.scratch / CARD, job.scratch / MANIFEST
        card.write_text(model_card(manifest, files.get(BASE_CARD)), encoding="utf-8")
        manifest["files"] = listing | {CARD: job.digests.entry(card)}
        write_json(record, manifest)
        everything = manifest["files"] | {MANIFEST: job.digests.entry(record)}
        return files | {CARD: card, MANIFEST: record}, everything

    _require_same_previous(options, to, job)
    releases.publish(to, contents, options.keep, job.progress)
    return _outcome(to, manifest)


STEP = Step("publish", 1, "publish", Publish, check, run, reads_ancestors=True, recall=recall)
