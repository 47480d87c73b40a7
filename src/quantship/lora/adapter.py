"""A PEFT adapter on disk: finding it in a trainer's output, and reading its config and header.

The config is read strictly: an option that we do not understand is refused. PEFT's own config class
is not used, because importing it loads torch, and it drops unknown keys.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.checkpoint.folder import local_folder, tensors_in
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.system.files import read_json
from quantship.system.text import natural_order

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TRAINER_STATE = "trainer_state.json"  # transformers' Trainer writes it after the weights
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SWIFT_RUN = re.compile(r"v\d+-\d{8}-\d{6}")
_INNER = ("default", "pissa_converted")

_READ_KEYS = """peft_type peft_version r lora_alpha use_rslora use_dora rank_pattern alpha_pattern
base_model_name_or_path revision init_lora_weights modules_to_save trainable_token_indices
target_parameters ensure_weight_tying task_type auto_mapping""".split()
# These steer training, or say which tensors were saved, which the tensors themselves tell us.
_IGNORED_KEYS = """inference_mode lora_dropout target_modules exclude_modules
layers_to_transform layers_pattern fan_in_fan_out megatron_core qalora_group_size runtime_config
bias lora_bias eva_config loftq_config corda_config astra_config lora_ga_config
lora_dtype lorap_lr_ratio lorap_emb_lr swift_type model_key_mapping lr_ratio
unsloth_fixed""".split()
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASK_TYPES = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "FEATURE_EXTRACTION")
_BY_HAND = "Merge this adapter with PEFT, and give quantship the merged model."
_CONVERT = (
    "Save it with PEFT's `path_initial_model_for_weight_conversion`. Or set `model` to the changed "
    "base that it was trained on, and `init_lora_weights` to true."
)


@dataclass(frozen=True)
class FoundAdapter:
    folder: Path
    passed_over: tuple[str, ...]  # newer checkpoints, and why each was not taken


def find_adapter(path: Path) -> FoundAdapter:
    """Find the adapter: the folder itself if it is one, or else its newest complete checkpoint."""
    if (path / "pissa_init").is_dir() and not (path / "pissa_converted").is_dir():
        cause = "this PiSSA run has no pissa_converted, so its adapter does not fit the plain base"
        raise refusal(cause, path, "Train with `pissa_convert: true`, and let the run finish.")
    candidates = list(_newest_first(path))
    if not candidates:
        remedy = "Point `adapter` at a PEFT adapter, or at a trainer's output folder."
        raise refusal(f"there is no {CONFIG} here, and no checkpoint-N", path, remedy)
    has_states = any(
        (c / _TRAINER_STATE).exists() for c in candidates if _CHECKPOINT.fullmatch(c.name)
    )
    faults: list[RefusedError] = []
    for candidate in candidates:
        folder = next((candidate / n for n in _INNER if (candidate / n).is_dir()), candidate)
        try:
            read_json(folder / CONFIG)
            adapter_tensors(folder)
            if has_states and candidate != path and _CHECKPOINT.fullmatch(candidate.name):
                read_json(candidate / _TRAINER_STATE)
        except RefusedError as fault:
            faults.append(fault)
        else:
            skipped = (fault.problems[0] for fault in faults)
            return FoundAdapter(
                folder, tuple(f"{problem.place} ({problem.message})" for problem in skipped)
            )
    raise faults[0]


def _newest_first(folder: Path, depth: int = 2) -> Iterator[Path]:
    children = [child for child in folder.iterdir() if child.is_dir()]
    children.sort(key=lambda child: natural_order(child.name), reverse=True)
    steps = {c: int(found[1]) for c in children if (found := _CHECKPOINT.fullmatch(c.name))}
    if any(
        (folder / name).exists() for name in (CONFIG, *WEIGHTS, *(f"{n}/{CONFIG}" for n in _INNER))
    ):
        # The final save is the trainer's own choice, unless training has since been resumed.
        final = _final_step(folder)
        yield from (child for child, step in steps.items() if final is not None and step > final)
        yield folder
    elif steps:
        yield from steps
    elif depth:
        runs = [child for child in children if _SWIFT_RUN.fullmatch(child.name)]
        others = [c for c in children if not c.name.startswith(".")]
        for run in runs or (others if len(others) == 1 else ()):  # ms-swift 2 adds the model's name
            yield from _newest_first(run, depth - 1)


def _final_step(folder: Path) -> int | None:
    step = (
        read_json(folder / _TRAINER_STATE).get("global_step")
        if (folder / _TRAINER_STATE).exists()
        else None
    )
    return step if isinstance(step, int) else None


def run_folders(adapter: Path) -> Iterator[Path]:
    """Yield the adapter's folder, then those above it that belong to the same training run."""
    yield adapter
    while adapter.name in _INNER or _CHECKPOINT.fullmatch(adapter.name):
        yield (adapter := adapter.parent)


def adapter_tensors(folder: Path) -> Mapping[str, StoredTensor]:
    files = local_folder(folder)
    if file := next((name for name in WEIGHTS if name in files.names), None):
        return tensors_in(files, file)
    remedy = "Copy the whole folder, or let training finish saving it."
    raise refusal(f"there is no {WEIGHTS[0]} beside {CONFIG}", folder, remedy)


@dataclass(frozen=True)
class LoraSettings:
    """The options of adapter_config.json that affect a merge."""

    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilized: bool
    dora: bool
    modules_to_save: tuple[str, ...]
    token_indices: Mapping[str, tuple[int, ...]]  # by module; "" stands for the embedding
    target_parameters: tuple[str, ...]
    keeps_tying: bool
    peft_version: tuple[int, ...]  # empty before 0.18, which began to record it
    base: str | None
    revision: str | None
    task_type: str | None
    model_class: str  # that it was trained through. PEFT records it only without a `task_type`.

    def rank_of(self, target: str) -> int:
        return int(_lookup(self.rank_pattern, target, self.rank))

    def scale_of(self, target: str) -> float:
        rank = self.rank_of(target)
        alpha = _lookup(self.alpha_pattern, target, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilized else rank)

    def trains_whole(self, module: str) -> bool:
        return any(module.endswith(name) for name in self.modules_to_save)

    def parameters_of(self, module: str) -> set[str]:
        """Return the names of the module's parameters that are targeted directly."""
        names = {target: target.rpartition(".")[2] for target in self.target_parameters}
        return {name for t, name in names.items() if f".{module}.{name}".endswith(f".{t}")}

    def tokens_of(self, module: str) -> tuple[int, ...] | None:
        return next(
            (ids for name, ids in self.token_indices.items() if module.endswith(name)), None
        )


def read_settings(folder: Path) -> LoraSettings:
    raw = read_json(folder / CONFIG)
    refuse_any(problem.within(str(folder / CONFIG)) for problem in _problems(raw))
    tokens = raw.get("trainable_token_indices") or {}
    return LoraSettings(
        rank=raw["r"],
        alpha=raw["lora_alpha"],
        rank_pattern=raw.get("rank_pattern") or {},
        alpha_pattern=raw.get("alpha_pattern") or {},
        rank_stabilized=bool(raw.get("use_rslora")),
        dora=bool(raw.get("use_dora")),
        modules_to_save=tuple(raw.get("modules_to_save") or ()),
        token_indices={
            name: tuple(ids)
            for name, ids in (tokens if isinstance(tokens, dict) else {"": tokens}).items()
        },
        target_parameters=tuple(raw.get("target_parameters") or ()),
        keeps_tying=bool(raw.get("ensure_weight_tying")),
        peft_version=tuple(map(int, re.findall(r"\d+", str(raw.get("peft_version") or ""))[:3])),
        base=raw.get("base_model_name_or_path") or None,
        revision=raw.get("revision") or None,
        task_type=raw.get("task_type"),
        model_class=str((raw.get("auto_mapping") or {}).get("base_model_class", "")),
    )


def _lookup(patterns: Mapping[str, float], target: str, default: float) -> float:
    """Find a value by PEFT's rule: the first pattern that matches whole name parts to the end."""
    matches = (v for pattern, v in patterns.items() if re.match(rf"(.*\.)?({pattern})$", target))
    return next(matches, default)


def _problems(raw: Mapping[str, Any]) -> Iterator[Problem]:
    if (kind := raw.get("peft_type") or raw.get("swift_type")) != "LORA":
        yield Problem(f"`peft_type` is {kind}, not LORA", remedy=_BY_HAND)
        return
    for key, value in raw.items():
        if value and key not in _READ_KEYS and key not in _IGNORED_KEYS:
            yield Problem(f"quantship cannot honour `{key}: {value}`", remedy=_BY_HAND)
    if raw.get("task_type") not in _TASK_TYPES:
        yield Problem(f"`task_type: {raw['task_type']}` changes the model's head", remedy=_BY_HAND)
    if (start := raw.get("init_lora_weights")) not in _PLAIN_INITS:
        cause = f"`init_lora_weights: {start}` changed the base's weights before training"
        yield Problem(cause, remedy=_CONVERT)
    for key, is_valid in _TYPES.items():
        if not is_valid(raw.get(key)):
            cause = f"`{key}` cannot be {raw.get(key)!r}"
            yield Problem(cause, remedy="Use the file as PEFT saved it.")


def _is_rank(value: object) -> bool:
    return type(value) is int and value > 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_pattern(pattern: str) -> bool:
    try:
        return bool(re.compile(f"({pattern})"))
    except re.error:
        return False


def _is_table(table: object, is_value: Any) -> bool:
    return not table or (
        isinstance(table, dict) and all(_is_pattern(k) and is_value(v) for k, v in table.items())
    )


def _is_list(items: object, kind: type) -> bool:
    return not items or (isinstance(items, list) and all(type(item) is kind for item in items))


_TYPES: Mapping[str, Any] = {
    "r": _is_rank,
    "lora_alpha": _is_number,
    "use_rslora": lambda value: value in (None, True, False),
    "use_dora": lambda value: value in (None, True, False),
    "rank_pattern": lambda table: _is_table(table, _is_rank),
    "alpha_pattern": lambda table: _is_table(table, _is_number),
    "modules_to_save": lambda items: _is_list(items, str),
    "target_parameters": lambda items: _is_list(items, str),
    "trainable_token_indices": lambda v: (
        _is_list(v, int) or _is_table(v, lambda i: _is_list(i, int))
    ),
    "auto_mapping": lambda value: isinstance(value, dict | None),
    "base_model_name_or_path": lambda value: isinstance(value, str | None),
}
