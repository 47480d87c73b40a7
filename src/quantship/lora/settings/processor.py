"""How the fine-tune's images, videos and sounds were prepared.

Each part of a processor has a file of its own, or since transformers 5 a key in
processor_config.json, which outranks the file. A changed part is written to both.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import Config
from quantship.checkpoint.description import ModelInfo
from quantship.lora.folders import run_folders
from quantship.lora.settings.setting import Save, Setting
from quantship.lora.tokenizer import Files
from quantship.lora.trainers.entry import TrainerRecord
from quantship.system.files import read_json
from quantship.system.text import listed, shortened, value_text

_WHOLE, _IMAGES, _VIDEOS = "processor", "image_processor", "video_processor"
_SOUNDS = "feature_extractor"
_FILES = {
    _WHOLE: "processor_config.json",
    _IMAGES: "preprocessor_config.json",
    _VIDEOS: "video_preprocessor_config.json",
    _SOUNDS: "preprocessor_config.json",
}
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen-VL's two spellings
_NAMES = ("_type", "_class", "auto_map", "_version", "name_or_path", "chat_template")


def processor_settings(adapter: Path, record: TrainerRecord, base: ModelInfo) -> Iterator[Setting]:
    """Yield each saved part that differs from the base's, and then the recorded limits."""
    folders = reversed(list(run_folders(adapter)))
    own = {n: f / n for f in folders for n in _FILES.values() if (f / n).is_file()}
    if not own and not record.processor:
        return
    before = {part: settings for part, (settings, _) in _parts(base.side_files).items()}
    after = dict(before)
    for part, (saved, file) in _parts(own).items():
        was, settings = _meaning(before.get(part, {})), _overlaid(before.get(part, {}), saved)
        if new := {k: v for k, v in _meaning(settings).items() if v != was.get(k)}:
            after[part] = settings
            names = sorted(new, key=lambda name: name not in was)  # defaults filled in come last
            remark = listed((f"{n}: {shortened(value_text(new[n]), 40)}" for n in names), 3)
            yield Setting(part, settings, file, "processor", remark=remark)
    for name, value in record.processor.items():
        part, key = _place_of(name)
        setting = Setting(name, value, record.sources.get("processor"), "processor")
        own_value = _meaning(after.get(part, {})).get(key)
        if part not in after or value == own_value:
            continue
        if key not in _EDGES:
            yield setting
        elif not isinstance(own_value, int) or not isinstance(value, int):
            remark = f"training resized to {value} pixels, and the processor has no such limit"
            yield replace(setting, part=None, remark=remark, is_doubtful=True)
        elif (value < own_value) == (key == "max_pixels"):  # the processor's own limit held too
            yield setting


def _overlaid(base: Config, saved: Config) -> dict[str, Any]:
    """The saved settings over the base's, in names and spellings that the base's users can read."""
    settings = {**base, **saved}
    for key, name in base.items():
        if key.endswith("_type") and settings[key] == f"{name}Fast":
            settings[key] = name
    size = saved["size"] if isinstance(saved.get("size"), dict) else {}
    for limit, edge in _EDGES.items():  # a limit outranks `size`, so none may be left stale
        if base.get(limit) and (value := saved.get(limit) or size.get(edge) or size.get(limit)):
            settings[limit] = value
    return settings


def _place_of(name: str) -> tuple[str, str]:
    return _VIDEOS if name.startswith("video_") else _IMAGES, name.removeprefix("video_")


def _parts(files: Files) -> dict[str, tuple[dict[str, Any], Path]]:
    """Each part as transformers would load it, and the file that it is in."""
    parts = {}
    for part in (_IMAGES, _VIDEOS):
        if file := files.get(_FILES[part]):
            settings = read_json(file)
            parts[_SOUNDS if _is_only_for_sounds(settings) else part] = settings, file
    if file := files.get(_FILES[_WHOLE]):
        whole = read_json(file)
        parts |= {p: (whole.pop(p), file) for p in _FILES if isinstance(whole.get(p), dict)}
        parts[_WHOLE] = whole, file
    return parts


def _is_only_for_sounds(settings: Config) -> bool:
    return "sampling_rate" in settings and "image_processor_type" not in settings


def _meaning(settings: Config) -> dict[str, Any]:
    """The settings without names of classes, and with limits on pixels in one spelling."""
    found = {k: v for k, v in settings.items() if v is not None and not k.endswith(_NAMES)}
    if _counts_pixels(settings) and isinstance(size := found.pop("size", {}), dict):
        limits = {limit: size.get(edge, size.get(limit)) for limit, edge in _EDGES.items()}
        return {limit: value for limit, value in limits.items() if value} | found
    return found


def _counts_pixels(settings: Config) -> bool:
    size = settings.get("size")
    has_edges = isinstance(size, dict) and all(size.get(edge) for edge in _EDGES.values())
    is_like_qwens = "merge_size" in settings or "Qwen" in str(settings.get("image_processor_type"))
    return any(map(settings.get, _EDGES)) or (has_edges and is_like_qwens)


def with_processor(model: ModelInfo, changes: Mapping[str, Any], save: Save) -> ModelInfo:
    parts = {part: settings for part, (settings, _) in _parts(model.side_files).items()}
    changed = {part: settings for part, settings in changes.items() if part in _FILES}
    for name in changes.keys() - _FILES.keys():
        part, key = _place_of(name)
        changed[part] = _with_limit(changed.get(part) or parts.get(part, {}), key, changes[name])
    files = dict(model.side_files)
    whole = read_json(files[_FILES[_WHOLE]]) if _FILES[_WHOLE] in files else {}
    after = whole | changed.pop(_WHOLE, {})
    for part, settings in changed.items():
        shares_the_file = part == _SOUNDS and _IMAGES in parts | changed
        if part in whole or shares_the_file:
            after[part] = settings
        if not shares_the_file:
            files[_FILES[part]] = save(_FILES[part], settings)
    if after != whole:
        files[_FILES[_WHOLE]] = save(_FILES[_WHOLE], after)
    return replace(model, side_files=files)


def _with_limit(settings: Config, key: str, value: object) -> dict[str, Any]:
    changed, size = {**settings, key: value}, settings.get("size")
    if key in _EDGES and isinstance(size, dict):
        changed["size"] = size | {name: value for name in (key, _EDGES[key]) if name in size}
    return changed
