"""A row's images: where each comes from, and where it stands in the chat."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantship.data.columns import as_list, decoded, holds_text, normalized_fields
from quantship.errors import Problem, RefusedError, refusal

Image = Path | bytes  # a file, or its contents
Message = Mapping[str, Any]

_TAG = "<image>"
# Qwen-VL's and ms-swift's way to name a file in the text.
_NAMED_IN_TEXT = r"<img>([^<>\n]{1,4096}\.(?i:png|jpe?g|webp|gif|bmp|tiff?))</img>"
_SOURCES = ("bytes", "base64", "data", "image", "image_url", "source", "path", "url", "value")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9+]{1,20}://", re.IGNORECASE)
# The first bytes of PNG, JPEG, GIF, WebP, BMP and TIFF in base64, and then no file's extension.
_BASE64_IMAGE = re.compile(r"(iVBOR|/9j/|R0lG|UklG|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{40,}")


def unsupported(kind: str, where: str, place: str, remedy: str = "") -> RefusedError:
    cause = f"{where} holds {kind}, and quantship runs only text and images"
    return refusal(cause, place, f"Use rows without {kind}.{remedy}")


def refuse_video_and_audio(fields: Mapping[str, Any], place: str) -> None:
    """Refuse a column that trainers take for video or audio, or that a tag in the row points to."""
    for kind in ("video", "audio"):
        for name in (name for name in fields if kind in name):
            is_meant = name in (kind, f"{kind}s") or f"<{kind}>" in repr(fields)
            if is_meant and _is_filled(fields[name]):
                remedy = f" If the text stands without it, add `columns: {{ignore: {name}}}`."
                raise unsupported(kind, f"the column `{name}`", place, remedy)


def _is_filled(value: Any) -> bool:
    """Whether it holds a recording, as a name, bytes or samples. A lone number is no recording."""
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    return holds_text(value) or (isinstance(value, list) and any(v is not None for v in value))


def source_in(holder: Mapping[str, Any]) -> Any:
    """What a part or a struct gives for its image. Its bytes count before the name they had."""
    return next((holder[key] for key in _SOURCES if holder.get(key)), None)


def place_images(
    messages: Sequence[Message], column: Any, folder: Path, place: str
) -> tuple[tuple[Message, ...], tuple[Image, ...]]:
    """Pair each image with its place. Return messages with bare image parts, and the images.

    A part may hold its own image. Those in a column go to the parts that do not, to <image> tags,
    or with neither, to the start of the first user's turn.
    """
    parts = (part for message in messages for part in message["content"] or ())
    if not column and all("text" in part and "<img>" not in part["text"] for part in parts):
        return tuple(messages), ()
    given = decoded(column) if isinstance(column, str) and column.startswith("[") else column
    waiting = [_image(each, folder, place) for each in as_list(given or []) if each is not None]
    has_tags = len(waiting) > _sources(messages).count(None)
    chat = [_with_parts_for_tags(message, has_tags) for message in messages]
    images = [source and _image(source, folder, place) for source in _sources(chat)]
    if waiting and not images:
        chat, images = _opened_by(len(waiting), chat), [None] * len(waiting)
    if waiting and images.count(None) == len(waiting):
        images = [image or waiting.pop(0) for image in images]
    if None in images or waiting not in ([], images):  # a column may only repeat the parts' own
        remedy = "Give one image for each <image> tag or image part."
        raise refusal("the images do not match their places in the chat", place, remedy)
    return tuple(map(_bare, chat)), tuple(images)


def _sources(messages: Sequence[Message]) -> list[Any]:
    parts = (part for message in messages for part in message["content"] or ())
    return [part.get("source") for part in parts if part["type"] == "image"]


def _with_parts_for_tags(message: Message, has_tags: bool) -> Message:
    def split(part: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        if "<im" not in part.get("text", ""):
            yield part
            return
        for number, piece in enumerate(re.split(_NAMED_IN_TEXT, part["text"])):
            if number % 2:
                yield {"type": "image", "source": piece}
                continue
            for text in filter(None, re.split(f"({_TAG})", piece) if has_tags else [piece]):
                is_tag = has_tags and text == _TAG
                yield {"type": "image"} if is_tag else {"type": "text", "text": text}

    parts = [piece for part in message["content"] or () for piece in split(part)]
    return {**message, "content": parts or None}


def _opened_by(count: int, chat: Sequence[Message]) -> list[Message]:
    at = next((at for at, message in enumerate(chat) if message["role"] == "user"), 0)
    content = [*[{"type": "image"}] * count, *(chat[at]["content"] or ())]
    return [*chat[:at], {**chat[at], "content": content}, *chat[at + 1 :]]


def _bare(message: Message) -> Message:
    parts = [{"type": "image"} if p["type"] == "image" else p for p in message["content"] or ()]
    return {**message, "content": parts or None}


def _image(source: Any, folder: Path, place: str) -> Image:
    if isinstance(source, dict):
        return _image(source_in(normalized_fields(source)), folder, place)
    if not source or not isinstance(source, str | bytes):
        remedy = "Give a path, a data URL, base64, or in Parquet the file's bytes."
        raise refusal("an image is neither a file nor its contents", place, remedy)
    if isinstance(source, bytes):
        return source
    if _REMOTE.match(source):
        cause = "an image is given by its URL, and quantship does not fetch those"
        remedy = "Download it, and give its path from the data file's folder."
        raise RefusedError(Problem(cause, place, remedy, quote=source[:200]))
    if not (url := _DATA_URL.match(source)) and not _BASE64_IMAGE.fullmatch(source):
        return folder / source.removeprefix("file://").replace("\\", "/")
    try:
        if contents := base64.b64decode(source[url.end() if url else 0 :]):
            return contents
    except ValueError:
        pass
    raise refusal("an image's base64 is damaged", place, "Encode the file again.")
