"""Published versions, in a folder, a bucket or a hub repository."""

from pathlib import Path

from quantship.publishing.bucket import Bucket
from quantship.publishing.destination import Destination
from quantship.publishing.folder import LocalFolder
from quantship.remote.urls import HUB
from quantship.store.digests import Digests


def open_destination(
    to: Path | str, digests: Digests | None = None, private: bool = True
) -> Destination:
    """Text is a URL."""
    if isinstance(to, Path):
        return LocalFolder(to, digests or Digests(None))
    if to.startswith(HUB):
        from quantship.publishing.hub import HubRepository  # costs as much as a local plan

        return HubRepository(to, private)
    return Bucket(to)
