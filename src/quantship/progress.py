"""How long-running code tells whoever is watching how far it has come."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    def __call__(self, activity: str, done: int = 0, total: int = 0, /) -> None:
        """Report `done` of `total` units. A total of 0 means that it is not known."""


def silent(activity: str, done: int = 0, total: int = 0, /) -> None:
    """Discard a progress report."""


def tracked(items: Sequence[T], activity: str, progress: Progress) -> Iterator[T]:
    """Yield the items, reporting progress before each one and at the end."""
    for done, item in enumerate(items):
        progress(activity, done, len(items))
        yield item
    progress(activity, len(items), len(items))
