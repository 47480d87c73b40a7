"""The interface of a place that holds versions. releases.py decides the order of its calls."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from quantship.errors import Problem, TransientError, refusal
from quantship.progress import Progress
from quantship.storage.digests import Listing

FORMAT = 1
LATEST = "latest"
WITHDRAWN = "withdrawn.json"


class Destination(Protocol):
    def check(self) -> None:
        """Refuse a place that cannot be written, or that holds something else. Writes nothing."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Return the lock that is held around every change, where the place has locks."""

    def latest(self) -> str | None: ...

    def versions(self) -> list[str]:
        """List the complete versions, oldest first."""

    def read(self, version: str | None, name: str) -> bytes | None:
        """Read a small file of a version, or of the destination itself. Return None if absent."""

    def damage(self, version: str, listing: Listing, progress: Progress | None) -> str | None:
        """Name the first listed file that has changed, as far as can be told without a download."""

    def reserve(self) -> str:
        """Reserve the next version's name, which nobody else will get."""

    def add(
        self, version: str, files: Mapping[str, Path], listing: Listing, progress: Progress
    ) -> None:
        """Write and verify the files, in order. The version exists once the last one does."""

    def point(self, version: str, withdrawn: bytes | None) -> None:
        """Make it the latest in one step, and replace WITHDRAWN if that is given."""

    def remove(self, version: str) -> None: ...

    def fetch(self, version: str, listing: Listing, scratch: Path, progress: Progress) -> Path: ...

    def location(self, version: str) -> str: ...

    def serving(self, version: str, as_latest: bool) -> list[str]:
        """Return the arguments that tell `vllm serve` where the version is."""


def in_order(names: Iterable[str]) -> list[str]:
    """Return the names that are versions, oldest first."""
    versions = (name for name in names if re.fullmatch(r"v[0-9]{4,}", name))
    return sorted(versions, key=lambda name: int(name[1:]))


def next_version(names: Iterable[str]) -> str:
    return f"v{int(['v0', *in_order(names)][-1][1:]) + 1:04}"


def parse_record(content: bytes, place: str) -> dict[str, Any] | None:
    """Parse a manifest or WITHDRAWN. Return None if it is damaged, or is not ours."""
    try:
        record = json.loads(content)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        return None
    if record["format"] > FORMAT:
        cause = f"it has format {record['format']}, and this quantship reads format {FORMAT}"
        raise refusal(cause, place, "Upgrade quantship.")
    return record


def miscopied(place: str) -> TransientError:
    remedy = f"`{LATEST}` was not moved. Check the disk and the network."
    return TransientError(Problem("the copy differs from the original", place, remedy))
