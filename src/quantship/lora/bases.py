"""Which base an adapter was trained on: finding it, and noticing when it is given another."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import CONFIG, local_folder
from quantship.errors import RefusedError, refusal
from quantship.lora.discovery import run_folders
from quantship.lora.settings import read_settings
from quantship.lora.training import read_record

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")
_MODELSCOPE_CACHE = re.compile(r"modelscope/(?:hub/)?(?:models/)?([\w.-]+)/([\w.-]+)$")
_QUANTIZED_NAME = re.compile(r"gptq|bnb|int[48]|[48]-?bit|fp8|w[48]a(8|16)", re.IGNORECASE)


def _recorded_names(adapter: Path) -> list[str]:
    names = [read_settings(adapter).base, *read_record(adapter).base_names]
    return [name.replace("\\", "/").rstrip("/") for name in names if name]


def _is_model(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG)  # noqa: PTH113 - never raises


def _on_hub(name: str) -> str | None:
    if found := _HUB_CACHE.search(name):
        return f"{found[1]}/{found[2]}@{found[3]}"
    if found := _MODELSCOPE_CACHE.search(name):
        return f"{found[1]}/{found[2].replace('___', '.')}"
    return name if _HUB_NAME.fullmatch(name) or re.fullmatch(r"\w[\w.-]*", name) else None


def _nearby(adapter: Path, spec_folder: Path) -> Iterator[Path]:
    yield spec_folder
    yield from list(list(run_folders(adapter))[-1].parents)[:2]


def find_base(adapter: Path, spec_folder: Path) -> str:
    """An absolute folder or a hub name. The recorded path is often one on another machine."""
    names, nearby = _recorded_names(adapter), list(_nearby(adapter, spec_folder))
    as_written = [folder / name for name in names for folder in nearby]
    if found := next(filter(_is_model, as_written), None):
        return os.path.normpath(found)
    if name := next(filter(None, map(_on_hub, names)), None):
        revision = read_settings(adapter).revision
        return f"{name}@{revision}" if revision and "@" not in name else name
    same_name = [folder / name.rpartition("/")[2] for name in names for folder in nearby]
    if found := next(filter(_is_model, same_name), None):
        return str(found)
    cause = f"its base, {names[0]}, is not on this machine" if names else "it names no base"
    raise refusal(
        f"`model` is missing, and {cause}", adapter, "Add `model:` with a folder or a hub name."
    )


def _title(name: str) -> str:
    return (_on_hub(name) or name).partition("@")[0].rpartition("/")[2].lower()


def base_warnings(adapter: Path, model: ModelInfo) -> Sequence[str]:
    """Refuses a mix of AWQ and its original, where shapes match and the result is wrong."""
    names = _recorded_names(adapter)
    if not names:
        return []
    name, given = names[0], _title(model.label)
    was_awq, was_quantized = "awq" in _title(name), bool(_QUANTIZED_NAME.search(_title(name)))
    is_awq = model.is_awq or (not model.packed and "awq" in given and was_awq)
    certain = was_awq or bool(_HUB_NAME.fullmatch(name)) or given.startswith(_title(name))
    seen = None
    if Path(name).is_absolute() and _is_model(Path(name)):
        with suppress(RefusedError):
            seen = describe(local_folder(Path(name)))
    if seen:
        was_awq, was_quantized, certain = seen.is_awq, bool(seen.packed), True
    elif _title(name) == given:
        return []

    if was_awq != is_awq and certain:
        kinds = ("an AWQ model", "is not") if was_awq else ("which is not AWQ", "is")
        raise refusal(
            f"it was trained on {name}, {kinds[0]}, and {model.label} {kinds[1]}. AWQ rescales "
            "channels, so the shapes would match and the result would be wrong",
            adapter,
            "Set `model` to the base it was trained on. If this is it, set `check_base: false`.",
        )
    if was_awq != is_awq or (not is_awq and was_quantized != bool(model.packed)):
        return [f"the adapter was trained on {name}, whose weights may differ from {model.label}'s"]
    return []
