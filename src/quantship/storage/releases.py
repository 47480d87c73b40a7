"""Adding a version and going back to an earlier one, the same way at any destination."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from quantship.checkpoint.folder import MANIFEST
from quantship.errors import RefusedError, refusal
from quantship.progress import Progress, silent
from quantship.storage.destinations.base import (
    LATEST,
    WITHDRAWN,
    ConflictError,
    Destination,
    number,
)
from quantship.storage.digests import Listing, weights_digest
from quantship.storage.records import FORMAT, Manifest, is_version, parse_manifest, parse_withdrawn
from quantship.system.text import suggestion

T = TypeVar("T")
MOST_CONFLICTS = 10


def manifest_of(to: Destination, version: str | None) -> Manifest | None:
    """Read a version's manifest. Return None if it is absent or damaged."""
    content = to.read(version, MANIFEST) if version else None
    return parse_manifest(content, to.location(version)) if version and content else None


def own_versions(to: Destination) -> dict[str, Manifest]:
    """Return the versions that quantship wrote, oldest first. A copy of one is the user's."""
    found = {}
    for version in to.versions():
        content = to.read(version, MANIFEST) or b""
        with suppress(RefusedError):  # of a later format, or another tool's
            if (manifest := parse_manifest(content, version)) and manifest["version"] == version:
                found[version] = manifest
    return found


def withdrawn(to: Destination) -> dict[str, str]:
    """Return the versions that were rolled back, each with its checkpoint's digest."""
    return _withdrawals(to)["versions"]


def withdrawn_as(
    to: Destination,
    checkpoint: str,
    weights: str | None,
    weights_of: Callable[[str], str | None] = lambda checkpoint: None,
) -> str | None:
    """Name the rolled-back version that a checkpoint would bring back, if there is one.

    `weights_of` is asked about a checkpoint whose weights the destination no longer knows.
    """
    latest, record = manifest_of(to, to.latest()), _withdrawals(to)
    if latest and latest["checkpoint"] == checkpoint:
        return None
    # A later version with these weights was asked for, by `--force` or by `rollback --to`.
    is_served = latest and weights_digest(latest["files"]) == weights
    since = number(latest["version"]) if latest and is_served else 0
    for version, digest in reversed(record["versions"].items()):
        is_same = weights and (record["weights"].get(version) or weights_of(digest)) == weights
        if digest == checkpoint or (is_same and number(version) > since):
            return version
    return None


def _withdrawals(to: Destination) -> dict[str, dict[str, str]]:
    """Read WITHDRAWN. Where it lacks a version's weights, take them from that one's manifest."""
    if (content := to.read(None, WITHDRAWN)) is None:
        return {"versions": {}, "weights": {}}
    record = parse_withdrawn(content, to.location(WITHDRAWN))
    for version in record["versions"].keys() - record["weights"].keys():
        manifest = manifest_of(to, version)
        if manifest and manifest["checkpoint"] == record["versions"][version]:
            record["weights"][version] = weights_digest(manifest["files"])
    return record


def _withdrawn_file(versions: Mapping[str, str], weights: Mapping[str, str]) -> bytes:
    known = {version: weights[version] for version in versions if version in weights}
    return json.dumps({"format": FORMAT, "versions": versions, "weights": known}, indent=2).encode()


def _exclusively(to: Destination, change: Callable[[], T]) -> T:
    """Make a change that rests on what it read, again from the start if another got in first."""
    for _ in range(MOST_CONFLICTS):
        with suppress(ConflictError), to.exclusive():
            return change()
    with to.exclusive():
        return change()


def publish(
    to: Destination,
    contents: Callable[[str], tuple[Mapping[str, Path], Listing]],
    keep: int | None,
    progress: Progress,
    instead: Callable[[], T | None] = lambda: None,
) -> str | T:
    """Add a version, make it the latest, remove those beyond `keep`, and return its name.

    `contents` gives the files for a version's name, with the manifest last. `instead` is asked
    under the lock. If it has an answer, that is returned, and nothing is added.
    """

    def change() -> str | T:
        if (answer := instead()) is not None:
            return answer
        record = _withdrawals(to)
        unwanted = record["versions"]
        version = to.reserve(unwanted)
        to.add(version, *contents(version), progress)
        progress("moving latest")
        try:
            # Written again, with weights that may so far be only in a manifest that `keep` removes.
            to.point(version, _withdrawn_file(unwanted, record["weights"]) if unwanted else None)
        except ConflictError:
            if to.latest() != version:
                to.remove(version)
            raise
        if keep:
            older = [v for v in own_versions(to) if number(v) < number(version)]
            oldest_kept = [*(v for v in older if v not in unwanted), version][-keep:][0]
            for old in older:
                # The hub lets a rollback in as soon as `latest` has moved.
                if number(old) < number(oldest_kept) and old != to.latest():
                    to.remove(old)
        return version

    to.check()
    progress("reserving a version")
    return _exclusively(to, change)


def roll_back(to: Destination, wanted: str | None = None) -> tuple[str, Manifest]:
    """Move `latest`. Return the version that it named before, and the new one's manifest."""

    def change() -> tuple[str, Manifest]:
        current, record, manifests = to.latest() or "missing", _withdrawals(to), own_versions(to)
        version = wanted or _last_good(to, current, manifests, record["versions"])
        manifest = _whole(to, version, manifests)
        for name, newer in manifests.items():
            if number(name) > number(version):
                record["versions"][name] = newer["checkpoint"]
                record["weights"][name] = weights_digest(newer["files"])
        unwanted = {v: d for v, d in record["versions"].items() if d != manifest["checkpoint"]}
        to.point(version, _withdrawn_file(unwanted, record["weights"]))
        return current, manifest

    if not to.latest() and not (wanted and to.versions()):
        place = to.location("").rstrip("/@")
        if own_versions(to):
            raise refusal(f"`{LATEST}` is missing", place, "Name a version with `--to`.")
        raise refusal(
            "nothing has been published here", place, "Give the `to` of a `publish` step."
        )
    return _exclusively(to, change)


def _last_good(
    to: Destination, current: str, manifests: Mapping[str, Manifest], unwanted: Mapping[str, str]
) -> str:
    place, remedy = to.location(current), "Name a version with `--to`."
    if not is_version(current):
        raise refusal(
            f"`{LATEST}` was set to this by hand, so no version is before it", place, remedy
        )
    if not (manifest := manifest_of(to, current)):
        cause = f"its {MANIFEST} is missing or damaged, so later runs could publish it again"
        raise refusal(cause, place, "To go back all the same, name a version with `--to`.")
    bad = {*unwanted.values(), manifest["checkpoint"]}
    for version in reversed(list(manifests)):
        if number(version) < number(current) and manifests[version]["checkpoint"] not in bad:
            return version
    cause = "no earlier version holds another checkpoint that was not rolled back itself"
    raise refusal(cause, place, remedy)


def _whole(to: Destination, version: str, manifests: Mapping[str, Manifest]) -> Manifest:
    """Return the manifest of a version that can be gone back to, or say why it cannot."""
    place, remedy = to.location(version), "Choose another version, with `--to`."
    if version not in to.versions():
        raise refusal("there is no such version", version, suggestion(version, manifests))
    manifest = manifest_of(to, version)
    if not manifest or version not in manifests:
        raise refusal(f"its {MANIFEST} is damaged, or was not written for it", place, remedy)
    if damaged := to.damage(version, manifest["files"], silent):
        raise refusal(f"its {damaged} is damaged", place, remedy)
    return manifest
