"""Published versions, in a folder, a bucket or a hub repository."""

from pathlib import Path

from quantship.storage.destinations.base import Destination
from quantship.storage.destinations.bucket import Bucket
from quantship.storage.destinations.folder import LocalFolder
from quantship.storage.digests import Digests
from quantship.storage.remote import HUB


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
