"""The base that an adapter was trained on: finding it, and telling it from the spec's model."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quantship.checkpoint.conventions import canonical_name
from quantship.checkpoint.description import RESCALING, UNKNOWN, ModelInfo, describe
from quantship.checkpoint.folder import CONFIG, local_folder, locate_tensors
from quantship.errors import RefusedError, refusal
from quantship.lora.adapter import adapter_tensors, read_record, read_settings
from quantship.lora.folders import run_folders
from quantship.system.files import absolute_path

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")
_MODELSCOPE_CACHE = re.compile(r"modelscope/(?:hub/)?(?:models/)?([\w.-]+)/([\w.-]+)$")
_QUANTIZED_NAME = re.compile(r"gptq|bnb|int[48]|[48]-?bit|fp[48]|w[48]a(4|8|16)", re.IGNORECASE)


def find_base(adapter: Path, spec_folder: Path) -> str:
    """Find the adapter's base, as an absolute folder or a hub name.

    The recorded path is often one on another machine, so nearby folders are tried too.
    """
    names, nearby = _recorded_names(adapter), list(_nearby(adapter, spec_folder))
    as_written = [folder / name for name in names for folder in nearby]
    if found := next(filter(_is_model, as_written), None):
        return str(absolute_path(found))
    if name := next(filter(None, map(_on_hub, names)), None):
        revision = read_settings(adapter).revision or read_record(adapter).revision
        return f"{name}@{revision}" if revision and "@" not in name else name
    same_name = [folder / name.rpartition("/")[2] for name in names for folder in nearby]
    if found := next(filter(_is_model, same_name), None):
        return str(found)
    cause = f"its base, {names[0]}, is not on this machine" if names else "it names no base"
    raise refusal(
        f"`model` is missing, and {cause}", adapter, "Add `model:` with a folder or a hub name."
    )


def lies_in_its_base(adapter: Path) -> bool:
    """Whether the model in an adapter's own folder is known to be its base, and not its merge."""
    try:
        base = find_base(adapter, adapter)
        if not Path(base).is_dir():
            return _short_name(base) == adapter.name.lower()
        modules = [
            key.partition(".lora_B")[0] for key in adapter_tensors(adapter) if "lora_B" in key
        ]
        own, others = (_start_of(folder, modules[0]) for folder in (adapter, Path(base)))
    except (RefusedError, IndexError):
        return False
    return bool(own) and own == others


def _start_of(model: Path, module: str) -> bytes:
    """The first bytes of a module's weight, if the model stores one."""
    folder, wanted = local_folder(model), canonical_name(f"{module}.weight")
    for name, tensor in locate_tensors(folder).items():
        if canonical_name(name) == wanted:
            with folder.open(tensor.file) as stream:
                stream.seek(tensor.offset)
                return stream.read(min(tensor.span, 2**16))
    return b""


def base_warnings(adapter: Path, model: ModelInfo) -> Sequence[str]:
    """Warn if the adapter may have been trained on another base than `model`.

    A mix of a rescaled model, such as AWQ's, and its original is refused, since the shapes match
    and the result is wrong.
    """
    names = _recorded_names(adapter)
    if not names:
        return []
    name, given = names[0], _short_name(model.label)
    was = next((method for method in RESCALING if method in _short_name(name)), None)
    was_quantized = bool(_QUANTIZED_NAME.search(_short_name(name)))
    now = was if was and was in given and not model.packed else model.rescaled_by
    certain = bool(was or _HUB_NAME.fullmatch(name)) or given.startswith(_short_name(name))
    seen = None
    if Path(name).is_absolute() and _is_model(Path(name)):
        with suppress(RefusedError):
            seen = describe(local_folder(Path(name)))
    if seen:
        was, was_quantized, certain = seen.rescaled_by, bool(seen.packed), True
    elif _short_name(name) == given:
        return []
    elif was == "awq" != now and model.has_awq_format:  # the name may mean only the format
        return [
            f"the adapter was trained on {name}. {model.label} has AWQ's format without its "
            "method: if that base had the method too, the result will be wrong"
        ]

    if was != now and certain and (method := RESCALING.get(was or "") or RESCALING.get(now or "")):
        made, other = (name, model.label) if was in RESCALING else (model.label, name)
        raise refusal(
            f"it was trained on {name}. {made} was made with {method}, and nothing shows that "
            f"{other} was. {method} rescales channels, so the shapes would match and the result "
            "would be wrong",
            adapter,
            "Set `model` to the base it was trained on. If this is it, set `check_base: false`.",
        )
    if was != now and UNKNOWN in (was, now):
        silent = name if was == UNKNOWN else model.label
        return [
            f"the adapter was trained on {name}, whose weights may differ from {model.label}'s. "
            f"{silent} does not record its method: if that was AWQ, the result will be wrong"
        ]
    if was != now or (not now and was_quantized != bool(model.packed)):
        return [f"the adapter was trained on {name}, whose weights may differ from {model.label}'s"]
    return []


def _recorded_names(adapter: Path) -> list[str]:
    names = [read_settings(adapter).base, *read_record(adapter).bases]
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


def _short_name(name: str) -> str:
    return (_on_hub(name) or name).partition("@")[0].rpartition("/")[2].lower()
