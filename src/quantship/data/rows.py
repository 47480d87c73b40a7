"""Rows of a JSON Lines file, each checked and labelled with its line."""

import itertools
import json
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.errors import refusal
from quantship.files import refuse_lfs_pointer

ROWS_CHECKED_IN_PLAN = 1000
_SHAPES = 'Write one JSON object a line, with "messages", "text" or "input_ids".'


@dataclass(frozen=True)
class Row:
    """Exactly one of a chat, plain text or token ids."""

    place: str
    messages: tuple[Mapping[str, Any], ...] = ()
    text: str = ""
    input_ids: tuple[int, ...] = ()
    tools: Any = None
    images: tuple[Path, ...] = ()  # one for each image part in the messages


def read_rows(path: Path) -> Iterator[Row]:
    empty = True
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if line.strip():
                empty = False
                refuse_lfs_pointer(line, path)
                yield _parse(line, f"{path}:{number}", path.parent)
    if empty:
        raise refusal("the file has no rows", path, _SHAPES)


def first_rows(path: Path) -> list[Row]:
    return list(itertools.islice(read_rows(path), ROWS_CHECKED_IN_PLAN))


def sample_rows(path: Path, count: int, seed: int) -> list[Row]:
    """A uniform sample in file order, from one pass that holds only `count` rows."""
    rng = random.Random(seed)
    kept: list[tuple[int, Row]] = []
    for index, row in enumerate(read_rows(path)):
        if index < count:
            kept.append((index, row))
        elif (slot := rng.randrange(index + 1)) < count:
            kept[slot] = (index, row)
    return [row for _, row in sorted(kept, key=lambda entry: entry[0])]


def _parse(line: bytes, place: str, folder: Path) -> Row:
    try:
        fields = json.loads(line)
    except ValueError as error:
        raise refusal(f"not valid JSON: {getattr(error, 'msg', error)}", place, _SHAPES) from None
    match fields:
        case {"messages": [_, *_] as messages}:
            return _chat(messages, fields, place, folder)
        case {"input_ids": [_, *_] as ids} if all(type(i) is int and i >= 0 for i in ids):
            return Row(place, input_ids=tuple(ids))
        case {"text": str(text)} if text.strip():
            return Row(place, text=text)
    raise refusal("the row holds no chat, text or token ids", place, _SHAPES)


def _chat(messages: list[Any], fields: Mapping[str, Any], place: str, folder: Path) -> Row:
    """Images are named in the parts, or listed in `images` and placed by parts or <image> tags."""
    listed = fields.get("images") or []
    waiting = list(listed) if isinstance(listed, list) else [listed]
    chat, images = [], []
    for number, message in enumerate(messages, 1):
        if not (parts := _parts(message, has_tags=bool(listed))) and not _is_tool_call(message):
            remedy = 'Write each as {"role": "user", "content": "..."}.'
            raise refusal(f"message {number} lacks a role or content", place, remedy)
        for part in parts:
            if part["type"] == "image":
                images.append(part.get("path") or (waiting.pop(0) if waiting else None))
        bare = [{"type": "image"} if part["type"] == "image" else part for part in parts]
        chat.append({**message, "content": bare or None})
    if waiting or not all(isinstance(image, str) for image in images):
        remedy = "Give one path for each <image> tag or image part."
        raise refusal("the images do not match their places in the chat", place, remedy)
    paths = tuple(folder / str(image).removeprefix("file://") for image in images)
    return Row(place, messages=tuple(chat), tools=fields.get("tools"), images=paths)


def _is_tool_call(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and bool(message.get("tool_calls"))


def _parts(message: object, has_tags: bool) -> list[dict[str, Any]]:
    """Empty if the message is not a valid one."""
    match message:
        case {"role": str(), "content": str(text)}:
            if not has_tags or "<image>" not in text:
                return [{"type": "text", "text": text}]
            pieces = filter(None, re.split("(<image>)", text))
            return [
                {"type": "image"} if p == "<image>" else {"type": "text", "text": p} for p in pieces
            ]
        case {"role": str(), "content": list(content)}:
            parts = [part for part in map(_part, content) if part]
            return parts if len(parts) == len(content) else []
    return []


def _part(part: object) -> dict[str, Any] | None:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": path} | path}:
            return {"type": "image", "path": path}
        case {"type": "image", **named}:
            return {
                "type": "image",
                "path": named.get("image") or named.get("path") or named.get("url"),
            }
    return None
