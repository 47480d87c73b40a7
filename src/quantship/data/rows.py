"""A data file's rows: parsing and sampling them, and checking that a model can tokenize them."""

import itertools
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.data.chats import (
    chat_of,
    completion_turns,
    normalized_fields,
    template_kwargs_of,
    tools_of,
)
from quantship.data.records import read_records
from quantship.data.template_text import chat_template
from quantship.errors import Problem, RefusedError, refusal
from quantship.model.catalog import structure_of
from quantship.model.kinds import text_type
from quantship.model.sizes import table_shape
from quantship.system.text import listed

ROWS_CHECKED_IN_PLAN = 1000
_SHAPES = "Give each row `messages`, `text`, `input_ids`, or a pair such as `prompt`, `completion`."
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_NEED_TORCHVISION = ("llama4",)  # transformers has no other image processor for them


@dataclass(frozen=True)
class Row:
    """One row of data, which holds exactly one of a chat, plain text or token ids."""

    place: str
    messages: tuple[Mapping[str, Any], ...] = ()
    text: str = ""
    input_ids: tuple[int, ...] = ()
    tools: Any = None
    images: tuple[Path, ...] = ()  # one for each image part in the messages
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # over the target's
    prompt_turns: int = 0  # the messages of a `prompt` column, which are no replies

    @property
    def reply_turns(self) -> list[int]:
        """The numbers of the assistant's messages, but for those that training leaves out."""
        return [
            number
            for number, message in enumerate(self.messages)
            if message["role"] == "assistant"
            and number >= self.prompt_turns
            and message.get("weight", message.get("loss")) != 0
        ]

    @property
    def identity(self) -> str:
        return repr(
            (
                [m for m in self.messages if m["role"] != "system"],
                self.text,
                self.input_ids,
                self.images,
            )
        )


class ImagePlaceError(ValueError):
    """The chat template gives a row's images no places, or the wrong number of them."""


@dataclass(frozen=True)
class Sample:
    rows: list[Row]
    available: int


def read_rows(path: Path) -> Iterator[Row]:
    empty = True
    for place, record in read_records(path):
        empty = False
        yield parse_row(record, place, path.parent)
    if empty:
        raise refusal("the file has no rows", path, _SHAPES)


def first_rows(path: Path) -> list[Row]:
    """Read the rows that a plan checks: fewer if they are long, so that it stays quick."""
    rows, characters = [], 0
    for row in itertools.islice(read_rows(path), ROWS_CHECKED_IN_PLAN):
        rows.append(row)
        if (characters := characters + len(row.identity)) > 2**24:
            break
    return rows


def sample_rows(path: Path, count: int, seed: int, system: str | None = None) -> Sample:
    """Draw a uniform sample in file order, in one pass that holds only `count` rows."""
    rng = random.Random(seed)
    kept: list[tuple[int, Row]] = []
    for index, row in enumerate(read_rows(path)):
        if index < count:
            kept.append((index, row))
        elif (slot := rng.randrange(index + 1)) < count:
            kept[slot] = (index, row)
    kept.sort(key=lambda entry: entry[0])
    return Sample([with_system(row, system) for _, row in kept], index + 1)


def with_system(row: Row, system: str | None) -> Row:
    if not system or not row.messages or row.messages[0]["role"] == "system":
        return row
    opening = {"role": "system", "content": [{"type": "text", "text": system}]}
    return replace(row, messages=(opening, *row.messages), prompt_turns=row.prompt_turns + 1)


def parse_row(record: Any, place: str, folder: Path) -> Row:
    fields = normalized_fields(record) if isinstance(record, dict) else {"text": record}
    if messages := chat_of(fields, place):
        return _chat(messages, fields, place, folder)
    match fields:
        case {"input_ids": [_, *_] as ids} if all(type(i) is int and i >= 0 for i in ids):
            mask = fields.get("attention_mask")
            unpadded = itertools.compress(ids, mask) if isinstance(mask, list) else ids
            return Row(place, input_ids=tuple(unpadded))
        case {"text": str(text)} if text.strip():
            return Row(place, text=text)
    keys = f": it has {listed(fields, most=8)}" if fields else ""
    raise refusal(f"the row holds no chat, text or token ids{keys}", place, _SHAPES)


def _chat(messages: list[Any], fields: Mapping[str, Any], place: str, folder: Path) -> Row:
    """Build a chat's row, pairing each image with its place in the messages.

    Images are named in the parts, or listed in `images` and placed by parts or <image> tags.
    """
    named = fields.get("images") or fields.get("image") or []
    waiting = [_image_path(image) for image in (named if isinstance(named, list) else [named])]
    chat, images = [], []
    for number, message in enumerate(messages, 1):
        if not (parts := _parts(message, has_tags=bool(named))) and not _is_tool_call(message):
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
    paths = tuple(folder / str(i).removeprefix("file://").replace("\\", "/") for i in images)
    return Row(
        place,
        messages=tuple(chat),
        tools=tools_of(fields),
        images=paths,
        template_kwargs=template_kwargs_of(fields, place),
        prompt_turns=len(chat) - (completion_turns(fields) or len(chat)),
    )


def _image_path(image: object) -> object:
    return image.get("path") if isinstance(image, dict) else image


def _is_tool_call(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and bool(message.get("tool_calls"))


def _parts(message: object, has_tags: bool) -> list[dict[str, Any]]:
    """Return a message's content as parts, or nothing if the message is not valid."""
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
    match normalized_fields(part) if isinstance(part, dict) else part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": path} | path}:
            return {"type": "image", "path": path}
        case {"type": "image", **own}:
            return {"type": "image", "path": own.get("image") or own.get("path") or own.get("url")}
    return None


def check_tokenizable(rows: Sequence[Row], model: ModelInfo, trusted: bool = False) -> None:
    """Refuse rows that the model cannot turn into tokens, judging by its side files alone."""
    if not all(row.input_ids for row in rows):
        require_tokenizer(model)
    if (chat := next((row for row in rows if row.messages), None)) and not chat_template(model):
        remedy = 'Add chat_template.jinja to the model, or give rows as {"text": "..."}.'
        raise refusal(f"this is a chat, but {model.label} has no chat template", chat.place, remedy)
    vocabulary = text_config(model.config).get("vocab_size")
    vocabulary = vocabulary or table_shape(model, structure_of(model))[0]
    for row in rows:
        if row.images:
            _check_images(row, model, trusted)
        if row.input_ids and max(row.input_ids) >= vocabulary:
            cause = f"token {max(row.input_ids)} is outside the model's {vocabulary}"
            raise refusal(cause, row.place, "Tokenize with this model, or give the rows as text.")


def image_token(config: Mapping[str, Any]) -> int | None:
    """The id of the placeholder that stands for an image's features, if the model has one."""
    return _placeholder(config, "image")


def placeholder_tokens(config: Mapping[str, Any]) -> set[int]:
    """The ids that stand for features of any kind. transformers does not read them as text."""
    found = (_placeholder(config, kind) for kind in ("image", "video", "audio"))
    return {token for token in found if token is not None}


def _placeholder(config: Mapping[str, Any], kind: str) -> int | None:
    settings = {**text_config(config), **config}
    found = (settings.get(f"{kind}_token_{word}") for word in ("id", "index"))
    return next((token for token in found if isinstance(token, int)), None)


def require_tokenizer(model: ModelInfo) -> None:
    if model.side_files.keys().isdisjoint(VOCABULARIES):
        remedy = "Save the tokenizer into that folder, with `tokenizer.save_pretrained`."
        raise refusal("the model has no tokenizer files", model.label, remedy)


def _check_images(row: Row, model: ModelInfo, trusted: bool) -> None:
    if not structure_of(model).towers:
        raise refusal(f"{model.label} cannot see images", row.place, "Use rows of text alone.")
    if text_type(model.config) and not trusted:
        remedy = "Set `trust_remote_code: true` if you trust that code, or use rows of text alone."
        raise refusal("images need this model's own Python code to be run", row.place, remedy)
    if model.side_files.keys().isdisjoint(("preprocessor_config.json", "processor_config.json")):
        remedy = "Save the processor into that folder, with `processor.save_pretrained`."
        raise refusal("the model has no image processor", model.label, remedy)
    if model.config.get("model_type") in _NEED_TORCHVISION and not find_spec("torchvision"):
        remedy = "Install torchvision beside quantship, or use rows of text alone."
        raise refusal("this model's image processor needs torchvision", row.place, remedy)
    for image in row.images:
        if not os.path.isfile(image):  # noqa: PTH113 - never raises
            remedy = "Images are files, and their paths start at the data file's folder."
            cause, quote = "there is no image at this path", str(image)[:200]
            raise RefusedError(Problem(cause, row.place, remedy, quote=quote))
