import hashlib
import os

import pytest

from quantship.storage import digests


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
