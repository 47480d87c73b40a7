"""publish: write TO/<version>/ and point TO/latest at it."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import MANIFEST, REPORT, TRAINERS_OWN, local_folder
from quantship.errors import FailedError, Problem, RefusedError, refusal
from quantship.progress import Progress
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Job, Outcome, OvertakenError, Step
from quantship.steps.common.locations import Location
from quantship.steps.common.options import Options, Target
from quantship.steps.common.previous import overtaken_gates
from quantship.steps.common.privacy import private_file_notes, public_flags, public_manifest
from quantship.steps.common.report import published_report
from quantship.steps.common.served import served_part
from quantship.storage import releases
from quantship.storage.card import BASE_CARD, CARD, model_card
from quantship.storage.destinations import open_destination
from quantship.storage.destinations.base import LATEST, WITHDRAWN, Destination, MiscopiedError
from quantship.storage.destinations.bucket import Bucket
from quantship.storage.digests import Listing, weights_digest
from quantship.storage.records import FORMAT, Manifest, is_version
from quantship.storage.store import Store
from quantship.system.files import write_json
from quantship.system.machine import package_versions

WITHHELD = "This serve line lacks the private parts of its flags. Take them from the spec."
_STREAMED = "To serve from a bucket, vLLM must be installed as `vllm[runai]`."
_RANKS = "--tensor-parallel-size"
# A published input's own files describe that version, and a trainer's hold paths and prompts.
_LEFT_OUT = (MANIFEST, REPORT, WITHDRAWN, *TRAINERS_OWN)
_OUR_CARD = b"\nMade by quantship from "


class Publish(Options):
    """Add a version to a folder, a bucket or the hub, and make it the latest."""

    to: Location
    keep: PositiveInt | None = None
    private: bool = True

    unkeyed = frozenset({"to", "keep", "private"})


def check(options: Publish, model: ModelInfo, target: Target) -> CheckResult:
    (to := open_destination(options.to, private=options.private)).check()
    written = {options.to: model.size} if isinstance(options.to, Path) else {}
    return CheckResult(
        model,
        options,
        f"to {options.to}",
        facts=target.facts,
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


def serve_line(to: Destination, manifest: Manifest, as_latest: bool = True) -> str:
    place = to.serving(manifest["version"], as_latest)
    return shlex.join(["vllm", "serve", *place, *manifest["serve_flags"]])


def is_proved(manifest: Manifest) -> bool:
    """Whether a check served the version with the flags of its serve line."""
    return manifest.get("serve_proved") is True


def recall(
    options: Publish, key: str, checkpoint: str, store: Store, progress: Progress | None
) -> Outcome | None:
    """Return the outcome of an earlier publish, if the destination still holds it.

    The destination is the truth here: if it was deleted or changed, we publish again.
    """
    to = open_destination(options.to, store.digests, options.private)
    found = _as_before(to, store, key, checkpoint, None, progress)
    return None if found and WITHHELD in found.notes else found  # `run` knows the whole flags


def _as_before(
    to: Destination,
    store: Store,
    key: str,
    checkpoint: str,
    weights: str | None,
    progress: Progress | None,
) -> Outcome | None:
    """Return the outcome if `latest` is to stay: it is this version, or a rollback holds."""
    latest = releases.manifest_of(to, version := to.latest())
    if version and latest and latest["key"] == key:
        is_damaged = to.damage(version, latest["files"], progress)
        return None if is_damaged else _outcome(to, latest, store)
    if not (held := releases.withdrawn_as(to, checkpoint, weights, store.weights_of)):
        return None
    cause = f"These are the weights of {held}, which was rolled back"
    if not latest:
        cause = f"{cause.lower()}, and `{LATEST}` is missing or damaged"
        remedy = "Put a whole version back with `quantship rollback --to`, or use `--force`."
        raise refusal(cause, to.location(version or LATEST), remedy)
    kept = _outcome(to, latest, store)
    return Outcome(
        f"held back by the rollback of {held}: {kept.summary}, as before",
        {**kept.metrics, "held_back_by": held},
        [f"{cause}, so nothing was published. `--force` publishes them again.", *kept.notes],
    )


def _outcome(to: Destination, manifest: Manifest, store: Store) -> Outcome:
    version, notes = manifest["version"], [_STREAMED] if isinstance(to, Bucket) else []
    if manifest.get("serve_withheld"):
        flags = store.serve_flags(manifest["key"])
        manifest = {**manifest, "serve_flags": flags or manifest["serve_flags"]}
        notes += [] if flags else [WITHHELD]
    metrics: dict[str, Any] = {"version": version, "location": to.location(version)}
    metrics |= {"serve": serve_line(to, manifest), "serve_proved": is_proved(manifest)}
    return Outcome(f"{version} is {LATEST}", metrics, notes)


def _proved_flags(job: Job) -> list[str] | None:
    """The flags with which a check served these very bytes, at the largest size."""
    trials = [
        flags
        for gate in job.ancestors
        if served_part(gate.options)
        and gate.given.digest == job.given.digest
        and (flags := gate.record["metrics"].get("serve_flags"))
    ]
    return max(trials, key=lambda flags: int(flags[flags.index(_RANKS) + 1]), default=None)


def _rule_flags(job: Job, source: Path) -> list[str]:
    """The flags that the rules call for at the smallest target size, and the target's own."""
    ranks = job.target.tensor_parallel[0]
    try:
        needed = ShardChecker(describe(local_folder(source)), job.target.rules).flags(ranks)
    except RefusedError:  # tensors are missing, which this step does not judge
        needed = []
    return [_RANKS, str(ranks), *needed, *job.target.serve_flags]


def _manifest(job: Job, source: Path) -> dict[str, Any]:
    """Describe the version in full. What is published is the public form of this."""
    proved = _proved_flags(job)
    flags = ["--served-model-name", job.name, *(proved or _rule_flags(job, source))]
    return {
        "format": FORMAT,
        "name": job.name,
        "version": "",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "key": job.key,
        "checkpoint": job.given.digest,
        "serve_flags": flags,
        "serve_proved": bool(proved),
        "serve_withheld": public_flags(flags) != flags,
        "model": job.model,
        "git": job.git,
        "target": job.target.facts,
        "versions": package_versions(),
        "steps": {ancestor.id: ancestor.record for ancestor in job.ancestors},
    }


def _published_names(source: Path, files: Listing) -> dict[str, str]:
    """Map each name in the version to the checkpoint's file. The base's card makes way for ours."""
    names = {name: name for name in files if name not in _LEFT_OUT}
    if names.pop(CARD, None) and _OUR_CARD not in (source / CARD).read_bytes():
        aside = BASE_CARD
        while aside in names:
            aside = f"BASE_{aside}"
        names[aside] = CARD
    return names


def _replacement_notes(to: Destination, key: str) -> Iterator[str]:
    """Say so if what is about to stop being the latest is not a version as it was published."""
    if version := to.latest():
        latest = releases.manifest_of(to, version)
        if not is_version(version):
            yield f"`{LATEST}` had been set to {version} by hand."
        elif not latest or latest["key"] == key:
            yield f"{version} was {LATEST}, and is damaged or gone."


def _require_comparisons_hold(options: Publish, job: Job, to: Destination) -> None:
    if gates := overtaken_gates(options.to, job):
        cause = f"{to.latest()} became {LATEST} after `{gates[0]}` had run"
        problem = Problem(cause, str(options.to), "Run again to compare with it.")
        raise OvertakenError(problem, gates=gates)


def _require_unchanged(file: Path, listed: Mapping[str, object], job: Job) -> None:
    """Fail if a copy came out wrong because the original has changed. The next run then knows."""
    if job.digests.afresh(file, job.progress) != listed["sha256"]:
        cause = (
            "this file is damaged, or has changed since it was checked, so nothing was published"
        )
        remedy = "Restore the file if need be, and run again to check it."
        if file.is_relative_to(job.store.root):
            remedy = "Run again, which makes it anew. If this happens again, check the disk."
        raise FailedError(Problem(cause, str(file), remedy))


def run(options: Publish, job: Job) -> Outcome:
    to = open_destination(options.to, job.digests, options.private)
    source = job.given.fetch(job.progress)
    names, manifest = _published_names(source, job.given.files), _manifest(job, source)
    files = {name: source / own for name, own in names.items()}
    listing = {name: job.given.files[own] for name, own in names.items()}
    notes: list[str] = []
    if manifest["serve_withheld"]:
        job.store.record_serve_flags(job.key, manifest["serve_flags"])

    def instead() -> Outcome | None:
        if not job.forced:
            digests = job.given.digest, weights_digest(job.given.files)
            if outcome := _as_before(to, job.store, job.key, *digests, job.progress):
                return outcome
            notes[:] = _replacement_notes(to, job.key)
        _require_comparisons_hold(options, job, to)
        return None

    def contents(version: str) -> tuple[Mapping[str, Path], Listing]:
        manifest["version"] = version
        public = public_manifest(manifest | {"serve": serve_line(to, manifest, as_latest=False)})
        ours = {name: job.scratch / name for name in (CARD, REPORT, MANIFEST)}
        ours[CARD].write_text(model_card(public, files.get(BASE_CARD)), encoding="utf-8")
        ours[REPORT].write_text(published_report(public), encoding="utf-8")
        listed = listing | {name: job.digests.entry(ours[name]) for name in (CARD, REPORT)}
        write_json(ours[MANIFEST], public | {"files": listed})
        return files | ours, listed | {MANIFEST: job.digests.entry(ours[MANIFEST])}

    notes_on_files = private_file_notes(files)
    try:
        done = releases.publish(to, contents, options.keep, job.progress, instead)
    except MiscopiedError as error:
        if error.name in files:
            _require_unchanged(files[error.name], listing[error.name], job)
        raise
    if isinstance(done, Outcome):
        return done
    outcome = _outcome(to, manifest, job.store)
    return replace(outcome, notes=[*outcome.notes, *notes, *notes_on_files])


STEP = Step("publish", 2, "publish", Publish, check, run, reads_ancestors=True, recall=recall)
