"""Match each of an adapter's tensors to the base tensor that it edits, from headers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from quantship.checkpoint.conventions import canonical_name, is_conv1d, leaf, tower
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.lora.adapter import CONFIG, WEIGHTS, LoraSettings, adapter_tensors, read_settings
from quantship.lora.conversions import compound_tables, stored_pieces
from quantship.lora.edits import IN_ORDER, Edit, LowRank, NewRows, Offset, Replacement
from quantship.lora.experts import edits_in_stack, expert_edits, wrapped_parameter
from quantship.lora.fit import shape_mismatches
from quantship.lora.names import BaseTensors
from quantship.lora.side_weights import SideWeights, side_weights
from quantship.lora.unknown_keys import check_unknown_keys
from quantship.system.text import listed, natural_order

# A raw state dict still has the adapter's name, such as `default`, after each role.
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?P<role>A|B|embedding_[AB]|magnitude_vector)"
    r"(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_WRAPPER = re.compile(
    r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)"
)

_Edits = Iterator[tuple[str, Edit]]


@dataclass(frozen=True)
class MatchedAdapter:
    folder: Path
    settings: LoraSettings
    edits: Mapping[str, Sequence[Edit]]  # by base tensor, in the order that they apply
    towers: Mapping[str, int]  # how many of the adapter's tensors landed in each
    beside: SideWeights  # the other weights files of its save
    notes: Sequence[str]

    @property
    def is_regrouped(self) -> bool:
        """Whether the factors of its stacked experts are read in another order than PEFT's."""
        edits = (edit for found in self.edits.values() for edit in found)
        return any(isinstance(e, LowRank) and e.experts and len(e.up.info.shape) > 2 for e in edits)


def match_adapter(
    folder: Path, base: ModelInfo, tables: Sequence[str], ignore: Collection[str] = ()
) -> MatchedAdapter:
    """Match every tensor exactly once and check that it fits, or refuse the adapter.

    Only the tensors named in `tables` may change their number of rows. `ignore` names weights files
    and config keys to leave aside.
    """
    settings, names = read_settings(folder), BaseTensors(base)
    notes = check_unknown_keys(folder, settings, ignore)
    own = adapter_tensors(folder, base.config)
    edits, target_of = _place(own, settings, names, tables)
    renamed = cache(partial(_with_renamings, base))

    def base_name(key: str) -> str | None:
        name = _WRAPPER.sub("", _bare(key))
        return (
            None if _FACTOR.fullmatch(key) else names.find(name) or (renamed() or names).find(name)
        )

    beside = side_weights(folder, base_name, edits.keys(), ignore)
    stored = _joined(folder, own, beside)
    if beside.applied:
        edits, target_of = _place(stored, settings, names, tables)
    check_base = f"Check that it was trained on {base.label}."
    if set(stored.values()) - target_of.keys():  # only then: asking transformers takes seconds
        if not renamed():
            check_base += " transformers cannot build that model, so its renamings were not tried."
        names = renamed() or names
        edits, target_of = _place(stored, settings, names, tables)

    unmatched = sorted(
        (
            key if key in own else f"{key} in {tensor.file}"
            for key, tensor in stored.items()
            if tensor not in target_of
        ),
        key=natural_order,
    )
    unplaced = [key for key in unmatched if not key.endswith("lora_B.bias")]
    mismatches = [
        m for name, e in edits.items() for m in shape_mismatches(name, e, base, name in tables)
    ]
    faults = [
        (
            f"{len(unplaced)} of its {len(stored)} tensors have no place in the base, or no pair",
            unplaced,
            check_base,
        ),
        (
            "it has `lora_bias`, and the base has no bias to add to",
            [k for k in unmatched if k not in unplaced],
            "Train without `lora_bias`, or serve the adapter unmerged.",
        ),
        (
            "PEFT adds its update after a norm or a scale, so that no weight can hold it",
            _unfoldable(stored, base),
            "Train these with `modules_to_save` instead, or serve the adapter unmerged.",
        ),
        ("it does not fit the base", mismatches, check_base),
        (
            "its tensors disagree with its config",
            list(_config_mismatches(stored, settings, names)),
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
    _check_scales(folder, edits)
    towers = Counter(tower(target_of[tensor]) for tensor in stored.values())
    return MatchedAdapter(folder, settings, edits, towers, beside, notes)


def _with_renamings(base: ModelInfo) -> BaseTensors | None:
    with suppress(RefusedError):
        return BaseTensors(base, stored_pieces(base))
    return None


def _joined(
    folder: Path, own: Mapping[str, StoredTensor], beside: SideWeights
) -> dict[str, StoredTensor]:
    """The adapter's tensors with those saved beside it, less the ones that it holds already."""
    stored = dict(own)
    for file, tensors in beside.applied.items():
        for key, tensor in tensors.items():
            if key not in stored:
                stored[key] = tensor
            elif not _same_bytes(folder, stored[key], tensor):
                cause = f"it holds {key}, and so does {stored[key].file}, with other values"
                remedy = f"Add `ignore: [{Path(file).name}]`, or remove the file that is stale."
                raise refusal(cause, folder / file, remedy)
    return stored


def _same_bytes(folder: Path, one: StoredTensor, other: StoredTensor) -> bool:
    def content(tensor: StoredTensor) -> bytes:
        with (folder / tensor.file).open("rb") as stream:
            stream.seek(tensor.offset)
            return stream.read(tensor.span)

    return one.info == other.info and content(one) == content(other)


def _check_scales(folder: Path, edits: Mapping[str, Sequence[Edit]]) -> None:
    scales = [edit.scale for found in edits.values() for edit in found if isinstance(edit, LowRank)]
    if scales and not any(scales):
        raise refusal(
            "`lora_alpha` is 0, so the adapter's updates would come to nothing",
            folder / CONFIG,
            "Write there the alpha that training used.",
        )


def _place(
    stored: Mapping[str, StoredTensor],
    settings: LoraSettings,
    names: BaseTensors,
    tables: Sequence[str],
) -> tuple[dict[str, list[Edit]], dict[StoredTensor, str]]:
    """Each base tensor's edits, and a base tensor for each of the adapter's that has a place."""
    edits: dict[str, list[Edit]] = defaultdict(list)
    target_of: dict[StoredTensor, str] = {}
    for target, edit in _edits(stored, settings, names, tables):
        edits[target].append(edit)
        target_of |= {v: target for v in vars(edit).values() if isinstance(v, StoredTensor)}
    return {target: _in_order(found) for target, found in edits.items()}, target_of


def _unfoldable(stored: Mapping[str, StoredTensor], base: ModelInfo) -> list[str]:
    tables = [
        module
        for (module, _), factors in _factor_sets(stored).items()
        if "embedding_A" in factors or leaf(module) == "lm_head"
    ]
    with suppress(RefusedError):  # of a model that transformers lacks, nothing is known
        compound = set(map(canonical_name, compound_tables(base) if tables else ()))
        return [module for module in tables if canonical_name(module) in compound]
    return []


def _in_order(edits: Sequence[Edit]) -> list[Edit]:
    """Sort a tensor's edits, dropping PEFT's frozen copy where a trained one supersedes it."""
    trained = any(isinstance(edit, Replacement) and not edit.frozen for edit in edits)
    kept = [e for e in edits if not (trained and isinstance(e, Replacement) and e.frozen)]
    return sorted(kept, key=lambda edit: IN_ORDER.index(type(edit)))


def _edits(
    stored: Mapping[str, StoredTensor],
    settings: LoraSettings,
    names: BaseTensors,
    tables: Sequence[str],
) -> _Edits:
    for (module, depth), factors in _factor_sets(stored).items():
        yield from _factor_edits(module, depth, factors, settings, names)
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
            is_beside = tensor.file not in WEIGHTS
            trained = settings.trains_whole(module) or target not in tables or is_beside
            yield target, Replacement(tensor, again or ".original_module." in key or not trained)


def _bare(key: str) -> str:
    """Strip PEFT's prefix, to get the name that the config's patterns are matched against."""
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


def _factor_edits(
    module: str,
    depth: int,
    factors: Mapping[str, StoredTensor],
    settings: LoraSettings,
    names: BaseTensors,
) -> _Edits:
    is_embedding = "embedding_A" in factors
    down, up = (factors.get(f"embedding_{role}" if is_embedding else role) for role in "AB")
    parameter = wrapped_parameter(names, settings, module, depth)
    if not down or not up or (depth and not parameter):
        return
    if parameter not in (None, "weight"):
        yield from expert_edits(names, settings, f"{module}.{parameter}", down, up)
        return
    scale = settings.scale_of(f"{module}.weight" if parameter else module)
    targets, magnitude = names.linear(module), factors.get("magnitude_vector")
    if not targets:
        yield from edits_in_stack(names, module, LowRank(down, up, scale, magnitude))
    for at in targets:
        transposed = is_embedding or is_conv1d(
            names.model.config, at.tensor.removesuffix(".weight")
        )
        yield (
            at.tensor,
            LowRank(down, up, scale, magnitude, transposed, at.source_rows, at.target_rows),
        )
    if "B.bias" in factors and (bias := names.find(f"{module}.bias")):
        yield bias, Offset(factors["B.bias"], scale)


def _config_mismatches(
    stored: Mapping[str, StoredTensor], settings: LoraSettings, names: BaseTensors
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
