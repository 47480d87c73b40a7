"""adapter_config.json, read strictly: an option that we do not understand is refused."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.errors import Problem, refusal, refuse_any
from quantship.files import read_json

CONFIG = "adapter_config.json"

_READ = """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern base_model_name_or_path
revision init_lora_weights task_type""".split()
# These steer training, or say which tensors were saved. The tensors themselves tell us that.
_HARMLESS = """auto_mapping peft_version inference_mode lora_dropout target_modules exclude_modules
layers_to_transform layers_pattern megatron_core qalora_group_size runtime_config eva_config
bias modules_to_save""".split()
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilized: bool
    base: str | None

    def rank_of(self, module: str) -> int:
        return int(_lookup(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _lookup(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilized else rank)


def read_settings(folder: Path) -> LoraSettings:
    path = folder / CONFIG
    if not path.is_file():
        remedy = "Point `adapter` at a folder that PEFT's `save_pretrained` wrote."
        raise refusal(f"there is no {CONFIG} here", folder, remedy)
    raw = read_json(path)
    refuse_any(problem.within(str(path)) for problem in _problems(raw))
    base, revision = raw.get("base_model_name_or_path"), raw.get("revision")
    return LoraSettings(
        rank=raw["r"],
        alpha=raw["lora_alpha"],
        rank_pattern=raw.get("rank_pattern") or {},
        alpha_pattern=raw.get("alpha_pattern") or {},
        rank_stabilized=bool(raw.get("use_rslora")),
        base=f"{base}@{revision}" if base and revision else base or None,
    )


def _problems(raw: Mapping[str, Any]) -> Iterator[Problem]:
    by_hand = "Merge this adapter with PEFT, and give quantship the merged model."
    if raw.get("peft_type") != "LORA":
        yield Problem(f"`peft_type` is {raw.get('peft_type')}, not LORA", remedy=by_hand)
        return
    for key, value in raw.items():
        if value and key not in _READ and key not in _HARMLESS:
            yield Problem(f"quantship cannot honour `{key}: {value}`", remedy=by_hand)
    if (start := raw.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        yield Problem(f"`init_lora_weights: {start}` changed the base's weights", remedy=by_hand)
    for key in ("r", "lora_alpha"):
        if not isinstance(raw.get(key), int | float) or raw[key] <= 0:
            yield Problem(f"`{key}` must be a positive number", remedy="Use the file PEFT saved.")


def _lookup(patterns: Mapping[str, float], module: str, default: float) -> float:
    """PEFT's rule: the first pattern that matches whole name parts, up to the end."""
    matches = (v for pattern, v in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
    return next(matches, default)
