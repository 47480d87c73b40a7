"""Reading and writing small files safely."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from quantship.errors import refusal

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(start: bytes, place: object) -> None:
    if start.startswith(LFS_POINTER):
        raise refusal(
            "this is a Git LFS pointer, not the file itself",
            place,
            "Run `git lfs pull` in that repository.",
        )


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}", path, "Check the path.") from None
    refuse_lfs_pointer(content, path)
    return content


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""
    remedy = "Repair the file, or fetch it again."
    try:
        value = json.loads(read_bytes(path))
    except json.JSONDecodeError as error:
        raise refusal(f"not valid JSON: {error.msg}", f"{path}:{error.lineno}", remedy) from None
    except UnicodeDecodeError:
        raise refusal("not Unicode text", path, remedy) from None
    if not isinstance(value, dict):
        raise refusal("expected a JSON object", path, remedy)
    return value


def write_json(path: Path, value: object) -> None:
    """Replace the file in one move, so that a reader never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        text = json.dumps(value, indent=2, ensure_ascii=False, default=os.fspath)
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def check_writable(folder: Path, remedy: str) -> None:
    """Refuse a folder that could be neither created nor written to."""
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise refusal("this is a file, where a folder is needed", existing, remedy)
    if not os.access(existing, os.W_OK):
        raise refusal("no permission to write here", existing, remedy)
