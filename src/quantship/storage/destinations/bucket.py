"""Versions in object storage. There are no links there, so `latest` holds a version's name."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path, PurePosixPath

from quantship.checkpoint.folder import MANIFEST
from quantship.errors import refusal
from quantship.progress import Progress, tracked
from quantship.storage.destinations.base import LATEST, WITHDRAWN, in_order, miscopied, next_version
from quantship.storage.digests import CHUNK_BYTES, Listing
from quantship.storage.remote import file_system, remote_errors

ABANDONED_SECONDS = 2 * 86400
_CLAIM = ".claim"  # holds the time at which the upload began


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._system, self._root = file_system(url)

    def check(self) -> None:
        with remote_errors(self.url):
            self._system.ls(self._root.partition("/")[0] or "/")
        if (latest := self.latest()) and not in_order([latest]):
            cause = "quantship keeps a version's name here, and will not replace anything else"
            raise refusal(cause, self.location(LATEST), "Move it away, or choose another `to`.")

    def exclusive(self) -> AbstractContextManager[object]:
        return nullcontext()

    def latest(self) -> str | None:
        return (self.read(None, LATEST) or b"").decode(errors="replace").strip() or None

    def versions(self) -> list[str]:
        return self._holding(MANIFEST)

    def read(self, version: str | None, name: str) -> bytes | None:
        with remote_errors(self.url), suppress(FileNotFoundError):
            return bytes(self._system.cat_file(self._path(version, name)))
        return None

    def damage(self, version: str, listing: Listing, progress: Progress | None) -> str | None:
        with remote_errors(self.url):
            found = self._system.find(self._path(version), detail=True)
        sizes = {name: found.get(self._path(version, name), {}).get("size") for name in listing}
        return next((name for name in listing if sizes[name] != listing[name]["size"]), None)

    def reserve(self) -> str:
        self._remove_abandoned()
        taken = [*self._holding(_CLAIM), *self.versions()]
        with remote_errors(self.url):
            while True:
                taken.append(version := next_version(taken))
                with suppress(FileExistsError):  # a conditional write, which only one can win
                    began = str(time.time()).encode()
                    self._system.pipe_file(self._path(version, _CLAIM), began, mode="create")
                    return version

    def add(
        self, version: str, files: Mapping[str, Path], listing: Listing, progress: Progress
    ) -> None:
        try:
            for name, file in files.items():
                with remote_errors(self.url):
                    self._upload(file, self._path(version, name), progress)
                    stored = self._read_back(self._path(version, name), file, progress)
                if stored != listing[name]["sha256"]:
                    raise miscopied(f"{self.location(version)}/{name}")
        except BaseException:
            with suppress(Exception):
                self.remove(version)
            raise

    def point(self, version: str, withdrawn: bytes | None) -> None:
        with remote_errors(self.url):
            if withdrawn:
                self._system.pipe_file(self._path(None, WITHDRAWN), withdrawn)
            self._system.pipe_file(self._path(None, LATEST), f"{version}\n".encode())

    def remove(self, version: str) -> None:
        """Delete a version, manifest first and claim last, so that a remainder looks abandoned."""
        with remote_errors(self.url):
            names = self._system.find(self._path(version))
            for name in sorted(names, key=lambda n: n.endswith(_CLAIM) - n.endswith(MANIFEST)):
                self._system.rm_file(name)

    def fetch(self, version: str, listing: Listing, scratch: Path, progress: Progress) -> Path:
        for name in tracked([n for n in listing if "/" not in n], f"fetching {version}", progress):
            with remote_errors(self.url):
                self._system.get_file(self._path(version, name), str(scratch / name))
        return scratch

    def location(self, version: str) -> str:
        return f"{self.url}/{version}"

    def serving(self, version: str, as_latest: bool) -> list[str]:
        return [self.location(version), "--load-format", "runai_streamer"]

    def _path(self, version: str | None, name: str = "") -> str:
        return "/".join(filter(None, (self._root, version, name)))

    def _holding(self, name: str) -> list[str]:
        with remote_errors(self.url):
            paths = map(PurePosixPath, self._system.find(self._root))
        own = (
            path for path in paths if path.name == name and str(path.parent.parent) == self._root
        )
        return in_order(path.parent.name for path in own)

    def _remove_abandoned(self) -> None:
        for version in set(self._holding(_CLAIM)) - set(self.versions()):
            if time.time() - float(self.read(version, _CLAIM) or "inf") > ABANDONED_SECONDS:
                self.remove(version)

    def _upload(self, file: Path, path: str, progress: Progress) -> None:
        with file.open("rb") as reader, self._system.open(path, "wb") as writer:
            while chunk := reader.read(CHUNK_BYTES):
                writer.write(chunk)
                progress(f"uploading {file.name}", reader.tell(), file.stat().st_size)

    def _read_back(self, path: str, file: Path, progress: Progress) -> str:
        """Download and hash an object. An ETag is no digest of a multipart or encrypted one."""
        digest = hashlib.sha256()
        with self._system.open(path, "rb") as reader:
            while chunk := reader.read(CHUNK_BYTES):
                digest.update(chunk)
                progress(f"verifying {file.name}", reader.tell(), file.stat().st_size)
        return digest.hexdigest()
