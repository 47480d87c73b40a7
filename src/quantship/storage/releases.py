"""Adding a version and going back to an earlier one, the same way at any destination."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantship.checkpoint.folder import MANIFEST
from quantship.errors import refusal
from quantship.progress import Progress, silent
from quantship.storage.destinations.base import FORMAT, WITHDRAWN, Destination, parse_record
from quantship.storage.digests import Listing
from quantship.system.text import suggestion

Manifest = Mapping[str, Any]


def manifest_of(to: Destination, version: str | None) -> Manifest | None:
    content = to.read(version, MANIFEST) if version else None
    return parse_record(content, to.location(version)) if version and content else None


def withdrawn(to: Destination) -> dict[str, str]:
    """Return the versions that were rolled back, each with its checkpoint's digest."""
    if not (content := to.read(None, WITHDRAWN)):
        return {}
    if not (record := parse_record(content, to.location(WITHDRAWN))):
        raise refusal("the file is damaged", to.location(WITHDRAWN), "Repair or delete it.")
    return dict(record["versions"])


def publish(
    to: Destination,
    contents: Callable[[str], tuple[Mapping[str, Path], Listing]],
    keep: int | None,
    progress: Progress,
) -> str:
    """Add a version, make it the latest, and remove those beyond `keep`.

    `contents` gives the files for a version's name, with the manifest last.
    """
    to.check()
    progress("reserving a version")
    with to.exclusive():
        version = to.reserve()
        to.add(version, *contents(version), progress)
        progress("moving latest")
        to.point(version, None)
        if keep:
            versions, unwanted = to.versions(), withdrawn(to)
            oldest_kept = [v for v in versions if v not in unwanted or v == version][-keep:][0]
            for old in versions[: min(versions.index(oldest_kept), versions.index(version))]:
                to.remove(old)
    return version


def roll_back(to: Destination, wanted: str | None = None) -> tuple[str, Manifest]:
    """Move `latest`. Return the version that it named before, and the new one's manifest."""
    if not to.latest():
        remedy = "Give the `to` of a `publish` step."
        raise refusal("nothing has been published here", to.location("").rstrip("/@"), remedy)
    with to.exclusive():
        current, unwanted = str(to.latest()), withdrawn(to)
        manifests = {v: found for v in to.versions() if (found := manifest_of(to, v))}
        version = wanted or _last_good(to, current, manifests, unwanted)
        if version not in manifests:
            raise refusal("there is no such version", version, suggestion(version, manifests))
        manifest = manifests[version]
        if damaged := to.damage(version, manifest["files"], silent):
            remedy = "Choose another version, with `--to`."
            raise refusal(f"its {damaged} is damaged", to.location(version), remedy)
        unwanted |= {
            name: newer["checkpoint"]
            for name, newer in manifests.items()
            if int(name[1:]) > int(version[1:])
        }
        unwanted = {v: digest for v, digest in unwanted.items() if digest != manifest["checkpoint"]}
        to.point(version, json.dumps({"format": FORMAT, "versions": unwanted}, indent=2).encode())
    return current, manifest


def _last_good(
    to: Destination, current: str, manifests: Mapping[str, Manifest], unwanted: Mapping[str, str]
) -> str:
    bad = {*unwanted.values(), manifests.get(current, {}).get("checkpoint")}
    for version in reversed(list(manifests)):
        if int(version[1:]) < int(current[1:]) and manifests[version]["checkpoint"] not in bad:
            return version
    cause = "no earlier version holds another checkpoint that was not rolled back itself"
    raise refusal(cause, to.location(current), "Name a version with `--to`.")
