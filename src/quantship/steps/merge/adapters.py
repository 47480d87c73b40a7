"""Settle which saves a `merge` takes, and which of them lie on top of others."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from quantship.checkpoint.description import ModelInfo
from quantship.errors import refusal
from quantship.lora.adapter import find_adapter
from quantship.lora.stacking import Earlier, depths, earlier_adapters, missing_adapters
from quantship.steps.merge.options import Adapter, Merge


class Stacked(Adapter):
    """An adapter with its place among the others, which only `check` can see."""

    depth: int = 0  # how many merges come before its own
    is_under: bool = False  # then the settings of the one on top of it are the model's
    earlier: tuple[Earlier, ...] = ()


def stacked(options: Merge) -> list[Stacked]:
    """The adapters of options that `check` has settled."""
    return cast(list[Stacked], list(options.adapter))


def on_top(options: Merge) -> list[Stacked]:
    return [adapter for adapter in stacked(options) if not adapter.is_under]


def settle_adapters(options: Merge, model: ModelInfo) -> tuple[tuple[Stacked, ...], list[str]]:
    """Find each adapter's newest save, and any that it was trained on. Also returns warnings."""
    found = [(find_adapter(adapter.path), adapter.weight) for adapter in options.adapter]
    listed, before = [save.folder for save, _ in found], model.merged_adapters
    given = [*before, *listed]
    earlier = [e for a in dict.fromkeys(given) for e in earlier_adapters(a, given, options.ignore)]
    _check_merged_once(earlier, listed, before)
    lower = {each.folder for each in earlier if each.under in listed}
    earlier = [each for each in earlier if each.under in listed]
    missing = missing_adapters([each for each in earlier if each.under not in lower], model)
    depth = depths([*missing, *listed], earlier)
    weighted = [*((folder, 1.0) for folder in missing), *((s.folder, w) for s, w in found)]
    adapters = tuple(
        Stacked.model_construct(
            path=folder,
            weight=weight,
            depth=depth[folder],
            is_under=folder in lower,
            earlier=tuple(each for each in earlier if each.under == folder and folder not in lower),
        )
        for folder, weight in sorted(weighted, key=lambda each: depth[each[0]])
    )
    warnings = [
        *(
            f"passed over an incomplete checkpoint: {why}"
            for s, _ in found
            for why in s.passed_over
        ),
        *(
            f"{each.under.name} was trained on top of {each.name}, which is not on this machine. "
            f"{each.folder} is taken to be that adapter"
            for each in earlier
            if each.is_assumed
        ),
    ]
    return adapters, warnings


def _check_merged_once(
    earlier: Sequence[Earlier], listed: Sequence[Path], before: Sequence[Path]
) -> None:
    for each in earlier:
        if each.folder in listed and each.folder in before:
            cause = f"{each.under} was trained on top of it, and an earlier step has merged it"
            raise refusal(cause, each.folder, "Take it out of this step, to merge it only once.")
