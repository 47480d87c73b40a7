"""Paths and URLs in a spec, as places on this machine."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationInfo

from quantship.errors import RefusedError, with_retries
from quantship.steps.common.options import invalid
from quantship.storage.remote import HUB, is_url, mirror, mirror_dataset
from quantship.system.machine import store_at
from quantship.system.text import suggestion

_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|md|gz)$", re.IGNORECASE)


@dataclass(frozen=True)
class SpecContext:
    """pydantic's context while a spec is read."""

    folder: Path = field(default_factory=Path.cwd)  # the spec's
    mirrors: Path = field(default_factory=lambda: store_at() / "mirrors")
    elsewhere: bool = False  # it will run on another machine, so paths stay as written


def spec_context(info: ValidationInfo) -> SpecContext:
    return info.context or SpecContext()


def beside_spec(path: Path, info: ValidationInfo) -> Path:
    if spec_context(info).elsewhere:
        return path
    if "\0" in str(path):
        raise invalid("a path cannot hold a null character", "Put it in single quotes.")
    return Path(os.path.normpath(spec_context(info).folder / os.path.expanduser(path)))  # noqa: PTH111 - never raises


def _existing(path: Path, info: ValidationInfo, kind: str) -> Path:
    full = beside_spec(path, info)
    if spec_context(info).elsewhere or (os.path.isfile if kind == "file" else os.path.isdir)(full):
        return full
    if os.path.exists(full):  # noqa: PTH110 - never raises
        remedy = "Name the file itself." if kind == "file" else "Name the folder that holds it."
        raise invalid(f"{full} is not a {kind}", remedy)
    remedy = "Relative paths start at the spec's folder."
    if "\\" in str(path):
        remedy = "Separate folders with `/`."
    elif os.path.exists(path):  # noqa: PTH110
        remedy += f" Did you mean {path.absolute()}?"
    elif os.path.isdir(full.parent):  # noqa: PTH112
        hint = suggestion(full.name, sorted(sibling.name for sibling in full.parent.iterdir()))
        remedy = hint if hint.startswith("Did you") else remedy
    raise invalid(f"{full} does not exist", remedy)


def is_hub_name(name: str, folder: Path) -> bool:
    """Whether it could be one, and does not start with a folder that exists."""
    is_valid = re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?(@\S+)?", name, re.ASCII)
    return bool(is_valid) and not os.path.isdir(folder / name.partition("/")[0])  # noqa: PTH112


def model_location(name: str, info: ValidationInfo) -> str:
    """An absolute folder, or a hub name."""
    if name.startswith(HUB) or is_hub_name(name, spec_context(info).folder):
        return name.removeprefix(HUB)
    if is_url(name):
        raise invalid("`model` cannot be a URL", "Give a folder, or a hub `owner/name`.")
    return str(_existing(Path(name), info, "folder"))


def _fetched(fetch: Callable[[], Path]) -> Path:
    try:
        return with_retries(fetch)
    except RefusedError as error:
        problem = error.problems[0]
        raise invalid(f"{problem.place}: {problem.message}", problem.remedy) from None


def _mirrored(value: Any, info: ValidationInfo) -> Any:
    around = spec_context(info)
    if around.elsewhere or not is_url(value):
        return value
    return _fetched(lambda: mirror(value, around.mirrors))


def _mirrored_dataset(value: Any, info: ValidationInfo) -> Any:
    """Its options `subset` and `split` must come before it."""
    around, name = spec_context(info), str(value).removeprefix(f"{HUB}datasets/")
    is_named = "/" in name and is_hub_name(
        name, around.folder if name == value else Path(os.devnull)
    )
    if around.elsewhere or not isinstance(value, str) or not is_named or _DATA_SUFFIX.search(name):
        return value
    subset, split = info.data.get("subset"), info.data.get("split", "train")
    return _fetched(lambda: mirror_dataset(name, subset, split, around.mirrors))


def _location(value: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise invalid("this should be a folder or a URL", "Write it like exports/NAME.")
    value = str(value).removeprefix("file://")
    return value.rstrip("/") if is_url(value) else beside_spec(Path(value), info)


InputFile = Annotated[
    Path, BeforeValidator(_mirrored), AfterValidator(lambda v, info: _existing(v, info, "file"))
]
InputFolder = Annotated[
    Path, BeforeValidator(_mirrored), AfterValidator(lambda v, info: _existing(v, info, "folder"))
]
DataFile = Annotated[InputFile, BeforeValidator(_mirrored_dataset)]
Location = Annotated[Any, PlainValidator(_location, json_schema_input_type=str)]  # a Path or a URL
