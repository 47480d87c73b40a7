"""Damage to a file that its size and times do not show, as a failing disk does it."""

from pathlib import Path

from quantship.storage.store import Store


def flip(file, at=-2):
    """Change a byte. The default is the low one of a float16 checkpoint's last number."""
    with Path(file).open("r+b") as stream:
        stream.seek(at, 2)
        byte = stream.read(1)[0]
        stream.seek(at, 2)
        stream.write(bytes([(byte + 1) % 256]))


def rot(store, file):
    """No call sets a file's change time back, so the store's memo is moved forward instead."""
    digests, file = Store(store).digests, Path(file)
    before = digests.of(file)
    flip(file)
    digests.remember(file, before)
