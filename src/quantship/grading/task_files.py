"""A local lm-evaluation-harness task, and all the files that it reads."""

import glob
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from quantship.errors import refusal
from quantship.storage.remote import is_url
from quantship.system.files import read_bytes

MAX_BYTES = 2**20
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")  # `datasets` reads these from files


@dataclass(frozen=True)
class TaskFile:
    path: Path
    folder: Path  # where the relative paths of its data start
    files: tuple[Path, ...]  # itself, those that it includes, its code and its data
    is_offline: bool  # whether all of its data is among those


def read_task_file(path: Path, spec_folder: Path) -> TaskFile:
    """Refuse a task that the harness could not run, as far as its YAML shows."""
    sources: list[Path] = []
    config = _config(path, sources, ())
    if not isinstance(config.get("task"), str):
        if "group" in config:
            raise refusal("this is a group of tasks", path, "List its tasks under `tasks`.")
        raise refusal("this is not a task: it has no `task`", path, "Add a line `task: NAME`.")
    if config.get("unsafe_code"):
        remedy = "Run it in a sandbox of your own, from a `run` step with `serve: true`."
        raise refusal("this task runs code that the model writes", path, remedy)
    if not config.keys() & {"dataset_path", "custom_dataset", "class"}:
        raise refusal("the task has no `dataset_path`", path, "For a local file, that is `json`.")
    folder, data, is_offline = _data(config, path, spec_folder)
    return TaskFile(path, folder, tuple(dict.fromkeys([*sources, *data])), is_offline)


def _config(path: Path, sources: list[Path], includers: tuple[Path, ...]) -> dict[str, Any]:
    """Read a task's settings, over those of the files that it includes, and list those files."""

    class Loader(yaml.SafeLoader):
        pass

    def function(loader: Any, node: Any) -> str:
        module = path.parent.joinpath(*str(node.value).split(".")[:-1])
        if (code := module.parent / f"{module.name}.py").is_file():
            sources.extend(sorted(code.parent.glob("*.py")))  # it may import any of them
        return str(node.value)

    if path.resolve() in includers:
        raise refusal("the task includes itself", path, "Remove that `include`.")
    if len(content := read_bytes(path, MAX_BYTES + 1)) > MAX_BYTES:
        raise refusal("this is too large for a task", path, "Name the YAML, and not its data.")
    sources.append(path)
    Loader.add_constructor("!function", function)
    try:
        config = yaml.load(content, Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        at = getattr(error, "problem_mark", None)
        cause = f"not valid YAML: {getattr(error, 'problem', None) or error}"
        raise refusal(cause, f"{path}:{at.line + 1}" if at else path, "Correct it.") from None
    if not isinstance(config, dict):
        raise refusal("this is not a task's settings", path, "Begin it with `task: NAME`.")
    included: dict[str, Any] = {}
    for name in _names(config.get("include")):
        included |= _config(path.parent / name, sources, (*includers, path.resolve()))
    return included | config


def _data(
    config: Mapping[str, Any], path: Path, spec_folder: Path
) -> tuple[Path, list[Path], bool]:
    """Find the task's data, from its own folder or else the spec's."""
    given = config.get("dataset_kwargs")
    settings, source = given if isinstance(given, dict) else {}, str(config.get("dataset_path"))
    is_format = source in _FILE_FORMATS
    names = list(_names(settings.get("data_files")))
    if is_format or "dataset_path" not in config:
        inside = settings.get("data_dir") or ""
        names = [os.path.join(inside, name) for name in names] or list(_names(inside or None))  # noqa: PTH118 - keeps URLs whole
    else:
        names = [source]
    local = [name for name in names if not is_url(name)]
    for folder in (path.parent, spec_folder):
        found = [_files(folder, name) for name in local]
        if local and all(found):
            return folder, [file for files in found for file in files], local == names
    if is_format and (local or not names):
        missing = next((name for name in local if not _files(path.parent, name)), None)
        cause = f"its data, {missing}, does not exist" if missing else "it names no `data_files`"
        remedy = "Give `dataset_kwargs.data_files`, from the task's folder or the spec's."
        raise refusal(cause, path, remedy)
    return path.parent, [], False


def _names(value: Any, depth: int = 2) -> Iterator[str]:
    """The strings in a name, a list of names, or a mapping of splits to either."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _names(inner, depth - 1)


def _files(folder: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 - may be absolute
    found = (folder / name for name in names)
    inside = (file for path in found for file in (path, *path.rglob("*")))
    return sorted({file for file in inside if file.is_file()})
