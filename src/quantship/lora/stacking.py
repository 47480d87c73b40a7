"""Adapters that were trained on top of others: finding those, and the order of merging.

A trainer merges just the adapters that it is given, so an earlier one's own record is not followed.
"""

import filecmp
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

from quantship.checkpoint.description import ModelInfo
from quantship.errors import RefusedError, refusal
from quantship.lora.adapter import WEIGHTS, find_adapter, read_record, read_settings
from quantship.lora.folders import run_folders, step_of
from quantship.system.files import absolute_path


@dataclass(frozen=True)
class Earlier:
    """An adapter that another was trained on top of."""

    name: str  # its run's, without the folders above
    under: Path
    folder: Path | None
    is_given: bool = False  # the spec has it already
    is_assumed: bool = False  # only because the spec has one that nothing else accounts for
    is_ignored: bool = False


def earlier_adapters(
    adapter: Path, given: Sequence[Path], ignore: Collection[str]
) -> Iterator[Earlier]:
    """Yield those under `adapter` in order, each as one of the `given` folders if it is one."""
    others = [folder for folder in given if folder != adapter]
    paths = [_path(name) for name in read_record(adapter).earlier_adapters]
    found = [_find(path, adapter) for path in paths]
    listed = [_among(others, path, folder) for path, folder in zip(paths, found, strict=True)]
    spare = [folder for folder in others if folder not in listed and not _is_on(folder, adapter)]
    for path, folder, same in zip(paths, found, listed, strict=True):
        name = _run_name(path)
        if same:
            yield Earlier(name, adapter, same, is_given=True)
        elif name in ignore:
            yield Earlier(name, adapter, None, is_ignored=True)
        elif not folder and spare:
            yield Earlier(name, adapter, spare.pop(0), is_given=True, is_assumed=True)
        else:
            yield Earlier(name, adapter, folder)


def _path(recorded: str) -> PurePosixPath:
    return PurePosixPath(recorded.replace("\\", "/"))


def _is_on(upper: Path, lower: Path) -> bool:
    paths = map(_path, read_record(upper).earlier_adapters)
    return any(_among([lower], path, _find(path, upper)) for path in paths)


def _run_name(path: PurePosixPath) -> str:
    return path.parent.name if step_of(Path(path)) is not None else path.name


def _run_of(adapter: Path) -> Path:
    return list(run_folders(adapter))[-1].resolve()


def _find(path: PurePosixPath, adapter: Path) -> Path | None:
    """Try a recorded path from each folder above the run, and then its name beside the run."""
    run = _run_of(adapter)
    tail = path.parts[-2:] if step_of(Path(path)) is not None else path.parts[-1:]
    for place in (*(parent / path for parent in run.parents), run.parent.joinpath(*tail)):
        if os.path.isdir(place):  # noqa: PTH112 - never raises
            with suppress(RefusedError):
                if _run_of(folder := find_adapter(absolute_path(place)).folder) != run:
                    return folder
    return None


def _among(folders: Sequence[Path], path: PurePosixPath, found: Path | None) -> Path | None:
    """The folder that is the recorded adapter: a save of its run, a copy, or one of its name."""
    if found:
        same = (f for f in folders if _run_of(f) == _run_of(found) or _is_copy(f, found))
        if folder := next(same, None):
            return folder
    return next((folder for folder in folders if _run_of(folder).name == _run_name(path)), None)


def _is_copy(one: Path, other: Path) -> bool:
    return bool(filecmp.cmpfiles(one, other, WEIGHTS, shallow=False)[0])


def missing_adapters(earlier: Sequence[Earlier], model: ModelInfo) -> list[Path]:
    """Return those that the spec lacks and must merge too, or refuse if that is in doubt."""
    missing = []
    for each in (each for each in earlier if not each.is_given and not each.is_ignored):
        cause = f"it was trained on top of the adapter {each.name}"
        remedy = (
            f"List {each.name} in `adapter` too. "
            f"If `model` has it merged in already, add `ignore: [{each.name}]`."
        )
        if not each.folder:
            raise refusal(f"{cause}, which is not on this machine", each.under, remedy)
        if model.packed or not _is_its_base(each.under, model):
            doubt = f"{model.label} is not the plain base that it names, so may hold that already"
            raise refusal(f"{cause}. {doubt}", each.under, remedy)
        missing.append(each.folder)
    return list(dict.fromkeys(missing))


def _is_its_base(adapter: Path, model: ModelInfo) -> bool:
    """Whether the model has the name of the adapter's base, or of its folder in a cache."""
    names = filter(None, (read_settings(adapter).base, *read_record(adapter).bases))
    given = PurePosixPath(model.label).name.lower()
    paths = [_path(name.lower()) for name in names]
    return not paths or any(p.name == given or f"--{given}/snapshots/" in str(p) for p in paths)


def depths(adapters: Sequence[Path], earlier: Sequence[Earlier]) -> dict[Path, int]:
    """How many merges must come before each adapter's. Those of one depth are added together."""
    depth = dict.fromkeys(adapters, 0)
    stacks = [
        [*(e.folder for e in earlier if e.under == top and e.folder in depth), top] for top in depth
    ]
    for _ in adapters:
        for lower, upper in (pair for stack in stacks for pair in pairwise(stack)):
            depth[upper] = max(depth[upper], depth[lower] + 1)
    if max(depth.values()) >= len(depth):
        cause = "the adapters' records disagree on which was trained on top of which"
        raise refusal(cause, adapters[-1], "Merge each in a step of its own, in their order.")
    return depth
