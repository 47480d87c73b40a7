"""The weights files that a trainer saved beside an adapter, and what becomes of each."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantship.checkpoint.folder import local_folder, tensors_in
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import RefusedError, refusal
from quantship.lora.adapter import WEIGHTS
from quantship.lora.folders import run_folders, save_folders, step_of
from quantship.lora.heads import sentence_files
from quantship.lora.trainers import TRAINERS, matches
from quantship.lora.trainers.entry import Tensors
from quantship.system.text import listed

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".npz", ".npy", ".h5", ".gguf")
_WHOLE_MODEL = re.compile(r"(pytorch_)?model(_fsdp.*|-\d+-of-\d+)?\.(safetensors|bin)")
_TRAINED = tuple(glob for trainer in TRAINERS for glob in trainer.trained)
_NOT_THE_MODEL = tuple(glob for trainer in TRAINERS for glob in trainer.not_the_model)


@dataclass(frozen=True)
class SideWeights:
    """Files are named by their path from the adapter's folder, as in each `StoredTensor`."""

    applied: Mapping[str, Tensors] = field(default_factory=dict)
    # Of a whole model that was saved there too. `verify` checks that it holds no other training.
    copies: Tensors = field(default_factory=dict)
    passed_over: tuple[str, ...] = ()

    @property
    def files(self) -> list[str]:
        """All that the result, or its refusal, depends on."""
        return sorted({*self.applied, *(tensor.file for tensor in self.copies.values())})


def side_weights(
    adapter: Path,
    target_of: Callable[[str], str | None],
    edited: Collection[str],
    ignore: Collection[str],
) -> SideWeights:
    """Sort every weights file of the adapter's save, or refuse one whose meaning is in doubt.

    `target_of` gives the base's name for a tensor, and `edited` those that the adapter changes.
    """
    applied, passed_over = {}, []
    copies: dict[str, StoredTensor] = {}
    for name in _weights_files(adapter):
        plain = name.replace("../", "")
        if plain in ignore or Path(name).name in ignore or _is_other_state(plain):
            passed_over.append(plain)
        elif matches(plain, _TRAINED):
            applied[name] = _tensors(adapter, name)
        elif "/" in plain:
            passed_over.append(plain)
            _check_not_the_models(adapter, name, target_of)
        elif _WHOLE_MODEL.fullmatch(plain):
            passed_over.append(plain)
            found = ((target_of(key), tensor) for key, tensor in _tensors(adapter, name).items())
            copies |= {target: t for target, t in found if target and target not in edited}
        else:
            tensors = _tensors(adapter, name)
            if doubtful := [k for k in tensors if not (t := target_of(k)) or t in edited]:
                cause = (
                    f"the base has no place for {listed(doubtful, 3)}, or the adapter has it too"
                )
                raise _in_doubt(adapter, name, cause)
            applied[name] = tensors
    _check_nothing_is_left_above(adapter, {Path(name).name for name in applied}, ignore)
    return SideWeights(applied, copies, tuple(passed_over))


def _is_other_state(name: str) -> bool:
    """Whether a file is an optimizer's state or the like."""
    if matches(name, _TRAINED):
        return False
    return Path(name).name in WEIGHTS or matches(Path(name).name, _NOT_THE_MODEL)


def _check_not_the_models(adapter: Path, name: str, target_of: Callable[[str], str | None]) -> None:
    """Refuse some of the base's tensors in a folder below, unless they are another model's."""
    file = adapter / name
    if _WHOLE_MODEL.fullmatch(file.name) or any(file.parent.glob("*config.json")):
        return
    try:
        tensors = _tensors(adapter, name)
    except RefusedError:  # a sharded optimizer's state, for one
        return
    if tensors and all(map(target_of, tensors)):
        raise _in_doubt(adapter, name, "they fit the base, but lie in a folder of their own")


def _weights_files(adapter: Path) -> Iterator[str]:
    """Yield the weights files in each folder of the save, and in folders just below those."""
    folders = list(save_folders(adapter))
    own = next(name for name in WEIGHTS if (adapter / name).exists())
    known = {own, *sentence_files(adapter)}
    for depth, folder in enumerate(folders):
        inner = (
            c for c in folder.iterdir() if c.is_dir() and c not in folders and step_of(c) is None
        )
        for file in sorted(f for each in (folder, *inner) for f in each.glob("*")):
            name = "../" * depth + file.relative_to(folder).as_posix()
            if name.lower().endswith(_SUFFIXES) and file.name[0] != "." and name not in known:
                yield name


def _tensors(adapter: Path, name: str) -> Tensors:
    file = adapter / name
    try:
        found = tensors_in(local_folder(file.parent), file.name)
    except RefusedError as error:
        raise _in_doubt(adapter, name, error.problems[0].message) from None
    return {key: replace(tensor, file=name) for key, tensor in found.items()}


def _in_doubt(adapter: Path, name: str, cause: str) -> RefusedError:
    return refusal(
        f"these weights were saved with the adapter, and cannot be applied: {cause}",
        adapter / name,
        f"If they are no part of the model, add `ignore: [{Path(name).name}]`. "
        "Otherwise copy the file again, or merge with the trainer's own tool.",
    )


def _check_nothing_is_left_above(
    adapter: Path, applied: Collection[str], ignore: Collection[str]
) -> None:
    """Refuse a checkpoint that lacks what its run saves only at the end."""
    saved = list(save_folders(adapter))
    for folder in (folder for folder in run_folders(adapter) if folder in saved[-1].parents):
        for name in sorted(local_folder(folder).names):
            if matches(name, _TRAINED) and name not in applied and name not in ignore:
                raise refusal(
                    f"training also changed the tensors in {name}, and {saved[-1].name} has no "
                    "such file of its own",
                    folder / name,
                    f"Merge the final save. Or add `ignore: [{name}]`, to go without them.",
                )
