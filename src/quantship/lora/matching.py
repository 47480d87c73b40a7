"""Where each of an adapter's tensors lands in a base, worked out from headers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantship.checkpoint.conventions import is_conv1d, tower
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import Problem, refuse_any
from quantship.lora.discovery import adapter_tensors
from quantship.lora.edits import IN_ORDER, Edit, LowRank, NewRows, Offset, Replacement
from quantship.lora.experts import expert_updates, wrapped_parameter
from quantship.lora.fitting import misfits_of
from quantship.lora.names import Names
from quantship.lora.settings import LoraSettings, read_settings
from quantship.text import listed, natural_order

# A raw state dict still has the adapter's name, such as `default`, after each role.
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?P<role>A|B|embedding_[AB]|magnitude_vector)"
    r"(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_WRAPPER = re.compile(
    r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)"
)

Landed = Iterator[tuple[str, Edit]]


@dataclass(frozen=True)
class Matched:
    folder: Path
    settings: LoraSettings
    edits: Mapping[str, Sequence[Edit]]  # by base tensor, in the order that they apply
    towers: Mapping[str, int]  # how many of the adapter's tensors landed in each


def match_adapter(folder: Path, base: ModelInfo, tables: Sequence[str]) -> Matched:
    """Every tensor lands exactly once and fits, or we refuse. Only `tables` may change length."""
    settings, names = read_settings(folder), Names(base)
    stored = adapter_tensors(folder)
    edits: dict[str, list[Edit]] = defaultdict(list)
    homes: dict[StoredTensor, str] = {}
    for target, edit in _landings(stored, settings, names, tables):
        edits[target].append(edit)
        homes |= {v: target for v in vars(edit).values() if isinstance(v, StoredTensor)}
    edits = {target: _in_order(found) for target, found in edits.items()}

    lost = sorted((key for key, tensor in stored.items() if tensor not in homes), key=natural_order)
    unplaced = [key for key in lost if not key.endswith("lora_B.bias")]
    misfits = [m for name, e in edits.items() for m in misfits_of(name, e, base, name in tables)]
    check_base = f"Check that it was trained on {base.label}."
    faults = [
        (
            f"{len(unplaced)} of its {len(stored)} tensors have no place in the base, or no pair",
            unplaced,
            check_base,
        ),
        (
            "it has `lora_bias`, and the base has no bias to add to",
            [k for k in lost if k not in unplaced],
            "Train without `lora_bias`, or serve the adapter unmerged.",
        ),
        ("it does not fit the base", misfits, check_base),
        (
            "its tensors disagree with its config",
            list(_against_config(stored, settings, names)),
            "Use the adapter_config.json that was saved with these weights.",
        ),
    ]
    problems = [
        Problem(f"{cause}: {listed(at, 3)}", str(folder), fix) for cause, at, fix in faults if at
    ]
    if not stored:
        problems.append(
            Problem(
                "it holds no tensors",
                str(folder),
                "With DeepSpeed or FSDP, gather the weights before saving.",
            )
        )
    refuse_any(problems)
    return Matched(folder, settings, edits, Counter(tower(homes[t]) for t in stored.values()))


def _in_order(edits: Sequence[Edit]) -> list[Edit]:
    """A trained copy of a tensor supersedes the frozen one that PEFT may save beside it."""
    trained = any(isinstance(edit, Replacement) and not edit.frozen for edit in edits)
    kept = [e for e in edits if not (trained and isinstance(e, Replacement) and e.frozen)]
    return sorted(kept, key=lambda edit: IN_ORDER.index(type(edit)))


def _bare(key: str) -> str:
    """The name as the model knew it, which is what the config's patterns are matched against."""
    return key.removeprefix("base_model.model.")


def _factor_sets(
    stored: Mapping[str, StoredTensor],
) -> dict[tuple[str, int], dict[str, StoredTensor]]:
    sets: dict[tuple[str, int], dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in stored.items():
        if found := _FACTOR.fullmatch(_bare(key)):
            owner = (found["module"], found["nesting"].count("."))
            sets[owner].setdefault(found["role"] + (found["bias"] or ""), tensor)
    return sets


def _landings(
    stored: Mapping[str, StoredTensor], settings: LoraSettings, names: Names, tables: Sequence[str]
) -> Landed:
    for (module, depth), factors in _factor_sets(stored).items():
        yield from _land_factors(module, depth, factors, settings, names)
    for key, tensor in stored.items():
        if found := _TOKENS.fullmatch(_bare(key)):
            rows, target = (
                settings.tokens_of(found["module"]),
                names.find(f"{found['module']}.weight"),
            )
            if rows and target:
                yield target, NewRows(rows, tensor)
        elif not _FACTOR.fullmatch(key) and (target := names.find(_WRAPPER.sub("", _bare(key)))):
            # PEFT may save one table three times: as it was, as trained, and as trained again.
            again = ".modules_to_save." in key and _WRAPPER.sub("", key) in stored
            module = _WRAPPER.sub("", _bare(key)).rpartition(".")[0]
            trained = settings.trains_whole(module) or target not in tables
            yield target, Replacement(tensor, again or ".original_module." in key or not trained)


def _land_factors(
    module: str,
    depth: int,
    factors: Mapping[str, StoredTensor],
    settings: LoraSettings,
    names: Names,
) -> Landed:
    is_embedding = "embedding_A" in factors
    down, up = (factors.get(f"embedding_{role}" if is_embedding else role) for role in "AB")
    parameter = wrapped_parameter(names, settings, module, depth)
    if not down or not up or (depth and not parameter):
        return
    if parameter not in (None, "weight"):
        yield from expert_updates(names, settings, f"{module}.{parameter}", down, up)
        return
    scale = settings.scale_of(f"{module}.weight" if parameter else module)
    landings = names.land(module)
    for at in landings:
        transposed = is_embedding or is_conv1d(
            names.model.config, at.tensor.removesuffix(".weight")
        )
        magnitude = factors.get("magnitude_vector")
        yield (
            at.tensor,
            LowRank(down, up, scale, magnitude, transposed, at.source_rows, at.target_rows),
        )
    if "B.bias" in factors and (bias := names.find(f"{module}.bias")):
        yield bias, Offset(factors["B.bias"], scale)


def _against_config(
    stored: Mapping[str, StoredTensor], settings: LoraSettings, names: Names
) -> Iterator[str]:
    for (module, depth), factors in _factor_sets(stored).items():
        parameter = wrapped_parameter(names, settings, module, depth)
        rank = settings.rank_of(f"{module}.{parameter}" if parameter else module)
        if down := factors.get("A") or factors.get("embedding_A"):
            found = down.info.shape[0] if down.info.shape else 0
            if found != rank and parameter in (
                None,
                "weight",
            ):  # stacked experts are checked by shape
                yield f"{module} has rank {found}, not {rank}"
            if settings.dora != ("magnitude_vector" in factors):
                yield f"{module} has {'no' if settings.dora else 'a'} DoRA magnitude"
