"""All that is known of each trainer. To add one, write its `Trainer` and list it here."""

from collections.abc import Iterable
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from typing import Any

from quantship.lora.trainers import (
    axolotl,
    llama_factory,
    mlx,
    peft,
    script,
    swift,
    tinker,
    trl,
    unsloth,
    verl,
)
from quantship.lora.trainers.entry import Run, Trainer, TrainerRecord

# Where two have something to say, the first is believed. The last are those that others build on.
TRAINERS: tuple[Trainer, ...] = tuple(
    module.TRAINER
    for module in (swift, llama_factory, axolotl, unsloth, verl, tinker, mlx, trl, peft, script)
)
_GATHERED = ("bases", "notes")


def record_of(run: Run) -> TrainerRecord:
    """Join every trainer's reading of a run, since one trainer often runs inside another."""
    records = [replace(found, trainer=t.name) for t in TRAINERS if (found := t.read(run))]
    joined: dict[str, Any] = {"sources": {}}
    for name in (field.name for field in fields(TrainerRecord) if field.name != "sources"):
        if having := [record for record in records if getattr(record, name)]:
            joined[name] = getattr(having[0], name)
            if file := having[0].sources.get(name, having[0].file):
                joined["sources"][name] = file
    for name in _GATHERED:
        joined[name] = tuple(dict.fromkeys(item for r in records for item in getattr(r, name)))
    joined["unrepeatable"] = {k: v for r in records for k, v in r.unrepeatable.items()}
    return TrainerRecord(**joined)


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
