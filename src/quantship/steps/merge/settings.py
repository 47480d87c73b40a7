"""The merged model's config and side files, and the account of all that was taken for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.checkpoint.description import ModelInfo
from quantship.lora import tokenizer
from quantship.lora.adapter import WEIGHTS, read_record
from quantship.lora.folders import run_folders
from quantship.lora.matching import MatchedAdapter
from quantship.lora.settings import Trained, agreed, check_same_ids, read_trained, with_settings
from quantship.lora.settings.setting import Part, Save
from quantship.lora.settings.tokens import Numbering
from quantship.lora.stacking import Earlier
from quantship.lora.trainers.entry import TrainerRecord
from quantship.steps.merge.adapters import Stacked, on_top, stacked
from quantship.steps.merge.options import Merge
from quantship.system.text import listed

MOST_LISTED = 8


@dataclass(frozen=True)
class Settled:
    model: ModelInfo
    trained: Sequence[Trained]
    changes: Mapping[Part, Mapping[str, Any]]
    tokenizer: tokenizer.Files  # an adapter's, if one was taken
    reasons: Sequence[str]  # how that differs from the base's, if it can be told yet


def read_settings_of(options: Merge, model: ModelInfo) -> list[Trained]:
    """Read the adapters on top. One that has no tokenizer goes by that of one under it."""

    def saved(adapter: Stacked) -> tokenizer.Files:
        lower = (each.folder for each in reversed(adapter.earlier) if each.folder)
        return next(filter(None, map(tokenizer.tokenizer_files, (adapter.path, *lower))), {})

    return [read_trained(a.path, saved(a), model, options.ignore) for a in on_top(options)]


def settle(options: Merge, model: ModelInfo, save: Save, numbering: Numbering) -> Settled:
    """Give the merged `model` all that training changed besides the weights."""
    trained = read_settings_of(options, model)
    changes, own = agreed(trained), [each.tokenizer for each in trained if each.tokenizer]
    if tokenizer.is_at_hand(model.side_files):
        taken, reasons = tokenizer.changed_tokenizer(model.side_files, own)
    else:
        taken, reasons = own[-1] if own else {}, []
    check_same_ids(trained, model, taken)
    model = with_settings(model, taken, changes, save, numbering)
    return Settled(model, trained, changes, taken, reasons)


def accounts(
    options: Merge, stored: ModelInfo, matched: Sequence[MatchedAdapter], settled: Settled
) -> list[dict[str, list[str]]]:
    """For each adapter, what was taken from its folder and what was not, under headings."""
    trained = {each.folder: each for each in settled.trained}
    found = []
    for adapter, weights in zip(stacked(options), matched, strict=True):
        record, run = read_record(adapter.path), list(run_folders(adapter.path))[-1]
        own = next(name for name in WEIGHTS if (adapter.path / name).exists())
        left = [name for name in weights.beside.passed_over if name not in options.ignore]
        each = trained.get(adapter.path, Trained(adapter.path, {}, (), ()))
        is_used = options.base_quantization == "auto" and not (adapter.is_under or stored.packed)
        account = {
            "adapter": [adapter.path.relative_to(min(run, adapter.path).parent).as_posix()],
            "trainer": [record.trainer + (f", by {record.file.name}" if record.file else "")],
            "on top of": list(map(_earlier, adapter.earlier)),
            "weights": [own, *(Path(name).name for name in weights.beside.applied)],
            "QLoRA": list(_qlora(record, is_used)),
            "tokenizer": [_tokenizer(settled, each)] if each.tokenizer else [],
            "applied": [str(setting) for setting in each.settings if setting.part],
            "passed over": [str(setting) for setting in each.settings if not setting.part],
            "not the model": [listed(left, MOST_LISTED)] if left else [],
            "ignored": sorted(set(_ignored(options, adapter, weights, each))),
        }
        found.append({heading: items for heading, items in account.items() if items})
    return found


def _earlier(earlier: Earlier) -> str:
    return earlier.name + ("" if earlier.folder else ", which is left out")


def _qlora(record: TrainerRecord, is_used: bool) -> Iterator[str]:
    if record.qlora and (file := record.sources.get("qlora")):
        yield f"{record.qlora} in {file.name}" if is_used else f"in {file.name}, and not used"


def _tokenizer(settled: Settled, trained: Trained) -> str:
    if trained.tokenizer != settled.tokenizer:
        return "the same as another adapter's" if settled.tokenizer else "the same as the base's"
    reasons = " and ".join(settled.reasons)
    return f"its own, for its {reasons}" if reasons else "its own, if that is not the base's"


def _ignored(
    options: Merge, adapter: Stacked, weights: MatchedAdapter, trained: Trained
) -> Iterator[str]:
    """Yield the names in `ignore` that left something of this adapter's out."""
    names = {
        *(Path(file).name for file in weights.beside.passed_over),
        *(setting.file.name for setting in trained.ignored if setting.file),
        *weights.beside.passed_over,
        *weights.settings.unknown,
        *(setting.name for setting in trained.ignored),
        *(each.name for each in adapter.earlier if each.is_ignored),
    }
    return (name for name in options.ignore if name in names)


def detail_lines(taken: Sequence[Mapping[str, Sequence[str]]]) -> list[str]:
    return [
        f"{'' if heading == 'adapter' else '  '}{heading}: {item}"
        for account in taken
        for heading, items in account.items()
        for item in (items if heading in ("applied", "passed over") else [", ".join(items)])
    ]
