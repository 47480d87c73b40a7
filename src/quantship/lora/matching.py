"""Match each of an adapter's tensors to the base tensor that it edits, from headers alone."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantship.checkpoint.conventions import canonical_name, is_conv1d, leaf, text_config, tower
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import FLOATS, StoredTensor
from quantship.errors import Problem, refuse_any
from quantship.lora.adapter import LoraSettings, adapter_tensors, read_settings
from quantship.lora.edits import IN_ORDER, Edit, Experts, LowRank, NewRows, Offset, Replacement
from quantship.system.text import listed, natural_order

_QKV = ("q_proj", "k_proj", "v_proj")
_FUSED = {"qkv_proj": _QKV, "W_pack": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}

# A raw state dict still has the adapter's name, such as `default`, after each role.
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(?P<role>A|B|embedding_[AB]|magnitude_vector)"
    r"(\.default)?(\.weight)?(?P<bias>\.bias)?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_WRAPPER = re.compile(
    r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)"
)

# PEFT wraps a module's targeted parameters in the order that the module declares them.
_DECLARED_ORDER = ("weight", "gate_up_proj", "gate_proj", "up_proj", "down_proj")
_MARKED_TRANSPOSED = ("gpt_oss", "aria", "aria_text", "ergo")  # `is_transposed` in transformers
_TRANSPOSED_ON_LOAD = ("qwen3_vl_moe", "qwen3_vl_moe_text")  # by some releases, and not by others

_Rows = tuple[int, int]
_Edits = Iterator[tuple[str, Edit]]


@dataclass(frozen=True)
class MatchedAdapter:
    folder: Path
    settings: LoraSettings
    edits: Mapping[str, Sequence[Edit]]  # by base tensor, in the order that they apply
    towers: Mapping[str, int]  # how many of the adapter's tensors landed in each


def match_adapter(folder: Path, base: ModelInfo, tables: Sequence[str]) -> MatchedAdapter:
    """Match every tensor exactly once and check that it fits, or refuse the adapter.

    Only the tensors named in `tables` may change their number of rows.
    """
    settings, names = read_settings(folder), _BaseTensors(base)
    stored = adapter_tensors(folder)
    edits: dict[str, list[Edit]] = defaultdict(list)
    target_of: dict[StoredTensor, str] = {}
    for target, edit in _edits(stored, settings, names, tables):
        edits[target].append(edit)
        target_of |= {v: target for v in vars(edit).values() if isinstance(v, StoredTensor)}
    edits = {target: _in_order(found) for target, found in edits.items()}

    unmatched = sorted(
        (key for key, tensor in stored.items() if tensor not in target_of), key=natural_order
    )
    unplaced = [key for key in unmatched if not key.endswith("lora_B.bias")]
    mismatches = [
        m for name, e in edits.items() for m in _shape_mismatches(name, e, base, name in tables)
    ]
    check_base = f"Check that it was trained on {base.label}."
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
    return MatchedAdapter(
        folder, settings, edits, Counter(tower(target_of[t]) for t in stored.values())
    )


def _in_order(edits: Sequence[Edit]) -> list[Edit]:
    """Sort a tensor's edits, dropping PEFT's frozen copy where a trained one supersedes it."""
    trained = any(isinstance(edit, Replacement) and not edit.frozen for edit in edits)
    kept = [e for e in edits if not (trained and isinstance(e, Replacement) and e.frozen)]
    return sorted(kept, key=lambda edit: IN_ORDER.index(type(edit)))


@dataclass(frozen=True)
class _Target:
    """A base tensor that a module maps to, with the rows concerned if either side is fused."""

    tensor: str
    source_rows: tuple[int, int, int] | None = None
    target_rows: _Rows | None = None


class _BaseTensors:
    """Looks up the name that a module had during training in the base's files.

    Wrappers come and go between libraries and releases, as in `model.language_model.layers` for
    `model.layers`, and layers get fused or split. Nothing here is guessed from sizes.
    """

    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self._by_plain: dict[str, list[str]] = defaultdict(list)
        for name in model.tensors:
            self._by_plain[canonical_name(name)].append(name)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, or None unless exactly one can be meant."""
        if name in self.model.tensors:
            return name
        candidates = self._by_plain.get(canonical_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def targets(self, module: str) -> list[_Target]:
        """Locate a linear's outputs: in one tensor, in part of a fused one, or in several."""
        if found := self.find(f"{module}.weight"):
            return [_Target(found)]
        parent, name = module.removesuffix(leaf(module)), leaf(module)
        for fused, members in _FUSED.items():
            if name in members and (found := self.find(f"{parent}{fused}.weight")):
                spans = self._spans(members, self.model.tensors[found].shape[0])
                return [_Target(found, target_rows=spans[members.index(name)])] if spans else []
        parts = [self.find(f"{parent}{member}.weight") for member in _FUSED.get(name, ())]
        rows = {part: self.model.tensors[part].shape[0] for part in parts if part}
        if len(rows) < len(parts):
            return []
        bounds = [0, *itertools.accumulate(rows.values())]
        pieces = zip(rows, bounds, bounds[1:], strict=False)
        return [
            _Target(part, source_rows=(start, stop, bounds[-1])) for part, start, stop in pieces
        ]

    def _spans(self, members: tuple[str, ...], rows: int) -> list[_Rows]:
        shares = [1, 1]
        if members == _QKV:
            config = text_config(self.model.config)
            heads = config.get("num_attention_heads") or 0
            shares = [heads, *[config.get("num_key_value_heads") or heads] * 2]
        if not all(shares) or rows % sum(shares):
            return []
        unit = rows // sum(shares)
        return [(unit * sum(shares[:i]), unit * sum(shares[: i + 1])) for i in range(len(shares))]


def _edits(
    stored: Mapping[str, StoredTensor],
    settings: LoraSettings,
    names: _BaseTensors,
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
            trained = settings.trains_whole(module) or target not in tables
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
    names: _BaseTensors,
) -> _Edits:
    is_embedding = "embedding_A" in factors
    down, up = (factors.get(f"embedding_{role}" if is_embedding else role) for role in "AB")
    parameter = _wrapped_parameter(names, settings, module, depth)
    if not down or not up or (depth and not parameter):
        return
    if parameter not in (None, "weight"):
        yield from _expert_edits(names, settings, f"{module}.{parameter}", down, up)
        return
    scale = settings.scale_of(f"{module}.weight" if parameter else module)
    targets = names.targets(module)
    for at in targets:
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


def _wrapped_parameter(
    names: _BaseTensors, settings: LoraSettings, module: str, depth: int
) -> str | None:
    """Name the targeted parameter whose factors lie under `depth` levels of `base_layer`."""
    found = [
        name
        for name in settings.parameters_of(module)
        if names.find(f"{module}.{name}") or names.targets(f"{module}.0.{name}")
    ]
    if len(found) > 1:
        found = (
            sorted(found, key=_DECLARED_ORDER.index) if set(found) <= set(_DECLARED_ORDER) else []
        )
    return found[-1 - depth] if depth < len(found) else None


def _expert_edits(
    names: _BaseTensors,
    settings: LoraSettings,
    parameter: str,
    down: StoredTensor,
    up: StoredTensor,
) -> Iterator[tuple[str, LowRank]]:
    """Yield the edits for LoRA on stacked MoE experts, made with PEFT's `target_parameters`.

    The parameter is experts x a x b in memory, and which of a and b the factor `down` reads has
    changed twice. Square experts fit either way, so the PEFT version decides, never the sizes.
    """
    model_type = text_config(names.model.config).get("model_type")
    if model_type in _TRANSPOSED_ON_LOAD:
        return
    version, marked = settings.peft_version, model_type in _MARKED_TRANSPOSED
    reads_last_axis = version >= (0, 19) and marked == (version == (0, 19, 0))
    rank, scale = settings.rank_of(parameter), settings.scale_of(parameter)
    transposed = not reads_last_axis

    if stacked := names.find(parameter):
        experts = Experts(names.model.tensors[stacked].shape[0], rank, None)
        yield stacked, LowRank(down, up, scale, transposed=transposed, experts=experts)
        return
    # Files keep one linear for each expert, and transformers stacks them as it loads.
    module, _, name = parameter.rpartition(".")
    each = (names.targets(f"{module}.{index}.{name}") for index in itertools.count())
    targets = list(itertools.takewhile(bool, each))
    for index, of_expert in enumerate(targets):
        experts = Experts(len(targets), rank, index)
        for at in of_expert:
            yield (
                at.tensor,
                LowRank(down, up, scale, None, transposed, at.source_rows, at.target_rows, experts),
            )


def _config_mismatches(
    stored: Mapping[str, StoredTensor], settings: LoraSettings, names: _BaseTensors
) -> Iterator[str]:
    for (module, depth), factors in _factor_sets(stored).items():
        parameter = _wrapped_parameter(names, settings, module, depth)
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


def _shape_mismatches(
    name: str, edits: Sequence[Edit], base: ModelInfo, resizable: bool
) -> Iterator[str]:
    shape = base.tensors[name].shape
    slots = Counter((type(edit), getattr(edit, "target_rows", None)) for edit in edits)
    if max(slots.values()) > 1:
        yield f"two of its tensors land on {name}"
    for edit in edits:
        if isinstance(edit, Replacement) and resizable:
            shape = (*edit.value.info.shape[:1], *shape[1:])
        for tensor, wanted in _wanted_shapes(edit, shape):
            found = tensor.info.shape
            is_factor = isinstance(edit, LowRank) and len(found) > 2  # of a convolution
            if ((found[0], math.prod(found[1:])) if is_factor else found) != wanted:
                yield f"{name} {list(shape)} needs {list(wanted)}, not {list(found)}"
            elif (tensor.info.dtype in FLOATS) != (base.tensors[name].dtype in FLOATS):
                yield f"{name} cannot take {tensor.info.dtype} values"
        if isinstance(edit, NewRows) and not all(0 <= row < shape[0] for row in edit.rows):
            yield f"{name} has {shape[0]} rows, so no token {max(edit.rows)}"


def _wanted_shapes(
    edit: Edit, shape: tuple[int, ...]
) -> Iterator[tuple[StoredTensor, tuple[int, ...]]]:
    if isinstance(edit, Replacement | Offset):
        yield edit.value, shape
    elif isinstance(edit, NewRows):
        yield edit.values, (len(edit.rows), *shape[1:])
    else:
        matrix = shape[1:] if edit.experts and edit.experts.index is None else shape
        outputs, inputs = matrix[0], math.prod(matrix[1:])
        if edit.target_rows:
            outputs = edit.target_rows[1] - edit.target_rows[0]
        if edit.source_rows:
            outputs = edit.source_rows[2]
        if edit.transposed:
            outputs, inputs = inputs, outputs
        rank = edit.down.info.shape[0] if edit.down.info.shape else 0
        rank = edit.experts.count * edit.experts.rank if edit.experts else rank
        yield edit.down, (rank, inputs)
        yield edit.up, (outputs, rank)
        if edit.magnitude:
            yield (
                edit.magnitude,
                (outputs,) if len(edit.magnitude.info.shape) == 1 else (1, outputs),
            )
