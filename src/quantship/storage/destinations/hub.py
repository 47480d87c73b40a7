"""Versions on the Hugging Face Hub. Each is a branch, and `main` holds a copy of the latest."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    errors,
    get_session,
    hf_hub_url,
    utils,
)
from huggingface_hub.hf_api import RepoFile

from quantship.checkpoint.folder import MANIFEST
from quantship.errors import refusal
from quantship.progress import Progress, tracked
from quantship.storage.destinations.base import (
    WITHDRAWN,
    in_order,
    miscopied,
    next_version,
    parse_record,
)
from quantship.storage.digests import Listing
from quantship.storage.remote import HUB, remote_errors

_MAIN = "main"
_ATTRIBUTES = ".gitattributes"  # the hub's own


class HubRepository:
    def __init__(self, url: str, private: bool) -> None:
        self.url, self.repo, self.private = url, url.removeprefix(HUB).rstrip("/"), private
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.repo, re.ASCII):
            raise refusal("this is not a hub repository", url, "Write it like hf://owner/name.")
        self._api = HfApi()

    def check(self) -> None:
        with remote_errors(self.url):
            if not utils.get_token():
                raise refusal("publishing to the hub needs a token", self.url, "Set HF_TOKEN.")
            self._api.whoami()
            if not self._api.repo_exists(self.repo):
                return
            is_private = self._api.model_info(self.repo).private
        if self.private and not is_private:
            remedy = "Make it private, or set `private: false` to publish to everyone."
            raise refusal("this repository is public", self.url, remedy)
        if self._files(_MAIN).keys() - {"README.md"} and not self.latest():
            cause = "it holds files that quantship did not publish, and would replace"
            raise refusal(cause, self.url, "Choose a new or an empty repository.")

    def exclusive(self) -> AbstractContextManager[object]:
        return nullcontext()

    def latest(self) -> str | None:
        manifest = parse_record(self.read(None, MANIFEST) or b"", self.url)
        return manifest.get("version") if manifest else None

    def versions(self) -> list[str]:
        """List the branches that hold their own manifest. A new one still has that of `main`."""
        found = {b: parse_record(self.read(b, MANIFEST) or b"", self.url) for b in self._branches()}
        return [name for name, manifest in found.items() if (manifest or {}).get("version") == name]

    def read(self, version: str | None, name: str) -> bytes | None:
        """Read a file past the hub's cache, which would give an old copy during an outage."""
        url = hf_hub_url(self.repo, name, revision=version or _MAIN)
        with remote_errors(self.url):
            answer = get_session().get(url, headers=utils.build_hf_headers(), follow_redirects=True)
            if answer.status_code == 404:
                return None
            utils.hf_raise_for_status(answer)
            return answer.content

    def damage(self, version: str, listing: Listing, progress: Progress | None) -> str | None:
        stored = self._files(version)
        for name, entry in listing.items():
            file = stored.get(name)
            if not file or file.size != entry["size"]:
                return name
            if file.lfs and file.lfs.sha256 != entry["sha256"]:
                return name
        return None

    def reserve(self) -> str:
        with remote_errors(self.url):
            self._api.create_repo(self.repo, private=self.private, exist_ok=True)
            version = next_version(self._branches())
            self._api.create_branch(self.repo, branch=version)  # fails if another run took it
        return version

    def add(
        self, version: str, files: Mapping[str, Path], listing: Listing, progress: Progress
    ) -> None:
        progress("uploading")
        try:
            additions = [CommitOperationAdd(name, file) for name, file in files.items()]
            stale = map(CommitOperationDelete, self._files(version).keys() - files.keys())
            with remote_errors(self.url):
                self._api.create_commit(
                    self.repo, [*additions, *stale], commit_message=version, revision=version
                )
            progress("verifying")
            if name := self.damage(version, listing, progress) or self._misread(version, listing):
                raise miscopied(f"{self.location(version)}/{name}")
        except BaseException:
            with suppress(Exception):
                self.remove(version)
            raise

    def point(self, version: str, withdrawn: bytes | None) -> None:
        names = self._files(version).keys()
        operations = [
            *(CommitOperationCopy(name, name, src_revision=version) for name in names),
            *map(CommitOperationDelete, self._files(_MAIN).keys() - names - {WITHDRAWN}),
            *([CommitOperationAdd(WITHDRAWN, withdrawn)] if withdrawn else []),
        ]
        with remote_errors(self.url):
            self._api.create_commit(self.repo, operations, commit_message=f"Serve {version}")  # type: ignore[arg-type]

    def remove(self, version: str) -> None:
        with remote_errors(self.url):
            self._api.delete_branch(self.repo, branch=version)

    def fetch(self, version: str, listing: Listing, scratch: Path, progress: Progress) -> Path:
        for name in tracked([n for n in listing if "/" not in n], f"fetching {version}", progress):
            with remote_errors(self.url):
                self._api.hf_hub_download(self.repo, name, revision=version, local_dir=scratch)
        return scratch

    def location(self, version: str) -> str:
        return f"{HUB}{self.repo}@{version}"

    def serving(self, version: str, as_latest: bool) -> list[str]:
        return [self.repo] if as_latest else [self.repo, "--revision", version]

    def _branches(self) -> list[str]:
        with remote_errors(self.url), suppress(errors.RepositoryNotFoundError):
            return in_order(branch.name for branch in self._api.list_repo_refs(self.repo).branches)
        return []

    def _files(self, revision: str) -> dict[str, RepoFile]:
        with remote_errors(self.url), suppress(errors.RevisionNotFoundError):
            tree = self._api.list_repo_tree(self.repo, recursive=True, revision=revision)
            return {f.path: f for f in tree if isinstance(f, RepoFile) and f.path != _ATTRIBUTES}
        return {}

    def _misread(self, version: str, listing: Listing) -> str | None:
        """Name the first small file that reads back wrong. The hub gives large files' digests."""
        for name in (name for name, file in self._files(version).items() if not file.lfs):
            if (
                hashlib.sha256(self.read(version, name) or b"").hexdigest()
                != listing[name]["sha256"]
            ):
                return name
        return None
