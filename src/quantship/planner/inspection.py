"""The `inspect` command: what a checkpoint is and whether it will serve, from headers alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo, describe, read_declaration
from quantship.checkpoint.folder import CONFIG, Folder, has_weights, local_folder, side_files
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PER_CHANNEL, Scheme
from quantship.errors import Problem, RefusedError, refusal, with_retries
from quantship.model.families import FAMILIES
from quantship.model.from_config import describe_from_config
from quantship.quantization.layout import quantized_layout
from quantship.serving.advice import Verdict, verdict
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import GROUP_SIZES, REMOVED, Rules
from quantship.steps.common.locations import is_hub_name
from quantship.steps.common.options import Target
from quantship.system.files import read_json


@dataclass(frozen=True)
class WhatIf:
    """A quantization to judge the model under, from `--format`, `--bits` and `--group-size`."""

    format: str
    bits: int
    group_size: int


@dataclass(frozen=True)
class Inspection:
    model: str
    model_type: str
    storage: Sequence[str]
    sizes: Mapping[str, Any]
    weight_bytes: int
    vllm: str
    rules: str
    warnings: Sequence[str]
    tensor_parallel: Mapping[int, Verdict]

    def to_json(self) -> dict[str, Any]:
        verdicts = {str(size): found.to_json() for size, found in self.tensor_parallel.items()}
        return vars(self) | {"tensor_parallel": verdicts}


def parse_target(vllm: str, sizes: str) -> Target:
    try:
        return Target.model_validate(
            {"vllm": vllm, "tensor_parallel": re.findall(r"[^\s,]+", sizes)}
        )
    except ValidationError:
        cause = f"`--vllm {vllm} --tp {sizes}` is not a version and a list of sizes"
        raise refusal(cause, remedy="Write them like `--vllm 0.35 --tp 1,2,4`.") from None


def inspect(name: str, sizes: Sequence[int], rules: Rules, what_if: WhatIf | None) -> Inspection:
    folder = _folder(name)
    warnings = []
    if CONFIG in folder.names and not has_weights(folder):
        given = _from_config(folder)
        warnings.append("there are no weights here, so only the config's sizes were judged")
    else:
        given = describe(folder)
    model_type = str(given.config.get("model_type"))
    try:
        checker = ShardChecker(given, rules)
    except RefusedError as error:
        fault = _as_problem(model_type, rules, error)
        model, verdicts = given, dict.fromkeys(sizes, Verdict([fault], [], [], [], 0))
    else:
        checker = _quantized(checker, what_if) if what_if else checker
        model, verdicts = checker.model, {size: verdict(checker, size) for size in sizes}
        warnings += checker.warnings
    config = text_config(model.config)
    keys = "num_hidden_layers hidden_size intermediate_size moe_intermediate_size"
    keys += " num_attention_heads num_key_value_heads vocab_size"
    return Inspection(
        model=folder.label,
        model_type=model_type,
        storage=_storage(model),
        sizes={key: config[key] for key in keys.split() if config.get(key)},
        weight_bytes=model.size if what_if else given.size or model.size,
        vllm=rules.version,
        rules=rules.release,
        warnings=warnings,
        tensor_parallel=verdicts,
    )


def _folder(name: str) -> Folder:
    path = Path(name).expanduser()
    if path.is_dir() or (path.name == CONFIG and path.is_file()):
        return local_folder(path if path.is_dir() else path.parent)
    if path.exists() or not is_hub_name(name, Path.cwd()):
        remedy = "Give a model's folder, its config.json, or a hub `owner/name`."
        raise refusal("this is no model folder", path, remedy)
    from quantship.checkpoint import hub

    return with_retries(lambda: hub.remote_folder(hub.resolve(name)))


def _from_config(folder: Folder) -> ModelInfo:
    config = read_json(folder.path / CONFIG)
    beside = {name: folder.path / name for name in side_files(folder)}
    model = ModelInfo(folder.label, config, {}, beside, declared=read_declaration(folder, config))
    return describe_from_config(model) if config.get("model_type") in FAMILIES else model


def _as_problem(model_type: str, rules: Rules, error: RefusedError) -> Problem:
    if model_type in REMOVED and rules.is_after(last := REMOVED[model_type]):
        cause = f"vLLM {rules.version} no longer serves `{model_type}` models"
        return Problem(cause, "", f"vLLM {last} was the last to serve it.", "architecture")
    if "tensors are missing" in error.problems[0].message:
        return replace(error.problems[0], place="", code="tensors")
    raise error


def _quantized(checker: ShardChecker, what_if: WhatIf) -> ShardChecker:
    format = WRITABLE[what_if.format]
    if what_if.bits not in format.bits:
        raise refusal(f"{format.name} cannot hold {what_if.bits} bits", "--bits", "Use 4.")
    if what_if.group_size not in (*GROUP_SIZES, PER_CHANNEL):
        cause = f"vLLM has no groups of {what_if.group_size}"
        raise refusal(cause, "--group-size", "Choose from: 128, 64, 32, -1.")
    scheme = Scheme(what_if.bits, what_if.group_size, symmetric=format.name != "awq")
    return ShardChecker(quantized_layout(checker.model, format, scheme), checker.rules)


def _storage(model: ModelInfo) -> list[str]:
    kinds = Counter(
        f"{p.scheme.bits}-bit {p.format}, group {p.scheme.group_size}, "
        + ("symmetric" if p.scheme.symmetric else "asymmetric")
        for p in model.packed.values()
    )
    return [f"{count} layers of {kind}" for kind, count in kinds.items()] or [model.dtype]
