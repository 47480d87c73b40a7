"""Published versions, in a folder, a bucket or a hub repository."""

import os
import posixpath
from pathlib import Path

from quantship.storage.destinations.base import Destination
from quantship.storage.destinations.bucket import Bucket
from quantship.storage.destinations.folder import LocalFolder
from quantship.storage.digests import Digests
from quantship.storage.remote import HUB

_SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}


def open_destination(
    to: Path | str, digests: Digests | None = None, private: bool = True
) -> Destination:
    """Open a folder, given a Path, or a hub repository or a bucket, given a URL."""
    if isinstance(to, Path):
        return LocalFolder(to, digests or Digests(None))
    if to.startswith(HUB):
        # Importing the hub's client costs as much as a whole local plan.
        from quantship.storage.destinations.hub import HubRepository

        return HubRepository(to, private)
    return Bucket(to)


def place_identity(to: Path | str) -> str:
    """Name a destination in the same way however it is written, without using the network."""
    if isinstance(to, Path):
        return os.path.realpath(to)
    scheme, _, path = (to.lower() if to.startswith(HUB) else to).partition("://")
    return f"{_SCHEME_ALIASES.get(scheme, scheme)}://{posixpath.normpath(path.strip('/'))}"
