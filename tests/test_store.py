import hashlib
import os

import pytest

from quantship.progress import silent
from quantship.store import digests, releases


@pytest.fixture
def large(tmp_path):
    path = tmp_path / "in" / "weights"
    path.parent.mkdir()
    path.write_bytes(bytes(digests.LARGE_BYTES))
    return path


def test_a_large_file_is_hashed_once_until_it_changes(large, tmp_path):
    reads = []
    memo = digests.Digests(tmp_path / "memo")
    digest = lambda path: memo.of(path, lambda *report: reads.append(report))  # noqa: E731
    assert memo.known(large) is None
    assert digest(large) == hashlib.sha256(large.read_bytes()).hexdigest()
    assert reads

    reads.clear()
    moved = large.parent.rename(tmp_path / "renamed") / large.name
    assert digest(moved) == memo.known(moved)
    assert not reads

    before = moved.stat()
    with moved.open("r+b") as file:
        file.write(b"!")
    os.utime(moved, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(moved) == hashlib.sha256(moved.read_bytes()).hexdigest()


def publish(source, to, keep=None, progress=silent):
    describe = lambda version, files: {"version": version.name, "files": files}  # noqa: E731
    memo = digests.Digests(to.parent / "memo")
    return releases.publish(to, {"weights": source}, describe, keep, memo, progress)["version"]


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def test_keep_removes_only_our_oldest_versions(large, tmp_path):
    to = tmp_path / "out"
    (to / "v0001").mkdir(parents=True)
    (to / "notes.txt").touch()
    assert [publish(large, to, keep=2) for _ in range(3)] == ["v0002", "v0003", "v0004"]
    assert visible(to) == ["latest", "notes.txt", "v0001", "v0003", "v0004"]
    assert str((to / "latest").readlink()) == "v0004"


def test_an_interrupted_publish_leaves_latest_as_it_was(large, tmp_path):
    def interrupt(activity, done=0, total=0):
        if done:
            raise KeyboardInterrupt

    to = tmp_path / "out"
    publish(large, to)
    with pytest.raises(KeyboardInterrupt):
        publish(large, to, progress=interrupt)
    assert visible(to) == ["latest", "v0001"]
    assert releases.latest_manifest(to)["version"] == "v0001"
