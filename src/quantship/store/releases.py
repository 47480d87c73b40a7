"""Published versions: TO/v0001, TO/v0002, and the link TO/latest."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantship.checkpoint.folder import MANIFEST
from quantship.errors import RefusedError, refusal
from quantship.files import check_writable, read_json, write_json
from quantship.progress import Progress
from quantship.store.digests import CHUNK_BYTES, Digests, Listing

FORMAT = 1
LATEST = "latest"
_STAGING = ".staging-"


def check_destination(to: Path) -> None:
    check_writable(to, "Choose another folder for `to`.")
    if (to / LATEST).exists() and not (to / LATEST).is_symlink():
        cause = "quantship keeps a link here, and will not replace what it did not write"
        raise refusal(cause, to / LATEST, "Move it away, or choose another folder for `to`.")


def latest_manifest(to: Path) -> Mapping[str, Any] | None:
    try:
        return read_json(to / LATEST / MANIFEST)
    except RefusedError:
        return None


def publish(
    to: Path,
    files: Mapping[str, Path],
    describe: Callable[[Path, Listing], Mapping[str, Any]],
    keep: int | None,
    digests: Digests,
    progress: Progress,
) -> Mapping[str, Any]:
    """Copy the files into a new version, then point `latest` at it. Returns its manifest."""
    check_destination(to)
    to.mkdir(parents=True, exist_ok=True)
    progress("waiting for another run to finish publishing")
    with FileLock(to / ".lock"):
        _sweep(to)
        staged = to / f"{_STAGING}{secrets.token_hex(4)}"
        version = to / f"v{max(_versions(to), default=0) + 1:04}"
        try:
            listing = {name: _copy(file, staged / name, progress) for name, file in files.items()}
            manifest = {"format": FORMAT, **describe(version, listing)}
            write_json(staged / MANIFEST, manifest)
            for path in (staged / MANIFEST, staged):
                _flush(path)
            staged.rename(version)
            staged.symlink_to(version.name)  # relative, so that the folder can be mounted anywhere
            staged.replace(to / LATEST)
            _flush(to)
            _prune(to, keep)
        finally:
            _sweep(to)
    for name, entry in listing.items():
        digests.remember(version / name, str(entry["sha256"]))
    return manifest


def _versions(to: Path) -> dict[int, Path]:
    return {int(p.name[1:]): p for p in to.iterdir() if re.fullmatch(r"v[0-9]{4,}", p.name)}


def _prune(to: Path, keep: int | None) -> None:
    ours = [path for _, path in sorted(_versions(to).items()) if (path / MANIFEST).exists()]
    for version in ours[:-keep] if keep else ():
        version.rename(to / f"{_STAGING}{version.name}")  # so that none is ever half deleted


def _sweep(to: Path) -> None:
    for leftover in to.glob(f"{_STAGING}*"):
        if leftover.is_symlink():
            leftover.unlink()
        else:
            shutil.rmtree(leftover)


def _copy(source: Path, target: Path, progress: Progress) -> dict[str, object]:
    """A copy and not a link, so that the store can be deleted, and edits cannot reach it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    digest, size = hashlib.sha256(), source.stat().st_size
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(CHUNK_BYTES):
            writer.write(chunk)
            digest.update(chunk)
            progress(f"copying {source.name}", reader.tell(), size)
    _flush(target)
    return {"size": size, "sha256": digest.hexdigest()}


def _flush(path: Path) -> None:
    """`latest` must not point at data that a power cut could still lose."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
