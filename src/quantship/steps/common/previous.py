"""The published version that a gate compares with. Every such gate names its place `previous`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.errors import refusal
from quantship.steps.common.contract import Job
from quantship.steps.common.options import Options
from quantship.storage import releases
from quantship.storage.destinations import open_destination, place_identity

NOTHING_PUBLISHED = "Nothing is published yet to compare it with."


@dataclass(frozen=True)
class Previous:
    """The latest published version. If there is none, it has only its metrics."""

    metrics: Mapping[str, Any]  # for the gate to report, since `publish` goes by them
    folder: Path | None = None
    manifest: Mapping[str, Any] | None = None


def default_previous(followers: Sequence[Options], limit: str) -> Path | str:
    """Return the destination of the one `publish` among the steps that follow a gate."""
    found: list[Path | str] = [to for step in followers if (to := getattr(step, "to", None))]
    places = {place_identity(to): to for to in found}
    if len(places) != 1:
        cause = f"`{limit}` needs one published version, and {len(places)} `publish` follow"
        raise refusal(cause, remedy="Name its destination, with `previous`.")
    return places.popitem()[1]


def still_holds(place: Path | str, metrics: Mapping[str, Any], checkpoint: str) -> bool:
    """Whether a stored verdict was against what is now the latest version, or is about it.

    The previous version is not in the key, or publishing a checkpoint would spoil its own verdict.
    """
    to = open_destination(place)
    latest = releases.manifest_of(to, version := to.latest())
    if not latest:
        return not version and "previous_checkpoint" in metrics
    return latest["checkpoint"] in (metrics.get("previous_checkpoint"), checkpoint)


@contextmanager
def published_version(place: Path | str, job: Job) -> Iterator[Previous]:
    """Fetch and verify the latest version, for the length of the block."""
    to = open_destination(place, job.digests)
    found = {"previous": (version := to.latest()), "previous_in": str(place)}
    if not version:
        yield Previous(found | {"previous_checkpoint": None})
        return
    manifest = releases.manifest_of(to, version)
    if not manifest or to.damage(version, manifest["files"], job.progress):
        remedy = "Roll back to a whole version, or leave the comparison out for one run."
        raise refusal("the version to compare with is damaged", to.location(version), remedy)
    (folder := job.scratch / "previous").mkdir()
    folder = to.fetch(version, manifest["files"], folder, job.progress)
    yield Previous(found | {"previous_checkpoint": manifest["checkpoint"]}, folder, manifest)
