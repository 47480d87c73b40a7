"""The `inspect` command: what a checkpoint is and whether it will serve, from headers alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.declaration import read_declaration
from quantship.checkpoint.description import ModelInfo, as_dense, describe
from quantship.checkpoint.folder import CONFIG, Folder, has_weights, local_folder, side_files
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import WritableFormat
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import Problem, RefusedError, refusal, with_retries
from quantship.model.from_config import describe_from_config
from quantship.quantization.layout import quantized_layout
from quantship.serving.advice import Verdict, unknown_verdict, verdict
from quantship.serving.rules import ShardChecker, uncovered_reason
from quantship.serving.selection import declared_linears
from quantship.serving.versions import GROUP_SIZES, REMOVED, Rules
from quantship.steps.common.locations import is_hub_name
from quantship.steps.common.options import Target
from quantship.system.files import read_json
from quantship.system.garbage import collection_paused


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


@collection_paused()
def inspect(name: str, sizes: Sequence[int], rules: Rules, what_if: WhatIf | None) -> Inspection:
    folder, warnings = _folder(name), []
    scheme = what_if and _scheme(what_if)
    if CONFIG in folder.names and not has_weights(folder):
        model = _without_tensors(folder)
        warnings.append("there are no weights here, so only the config's sizes were judged")
    else:
        model = describe(folder)
    model_type, size = str(model.config.get("model_type")), model.size
    try:
        if not model.tensors and not uncovered_reason(model, rules):
            model = describe_from_config(model, partial(declared_linears, rules=rules))
        checker = ShardChecker(model, rules, has_files=bool(size))
        if what_if and scheme:
            checker, size = _quantized(checker, WRITABLE[what_if.format], scheme), 0
    except RefusedError as error:
        verdicts = dict.fromkeys(sizes, _refused(model_type, rules, error))
        size = 0 if what_if else size
    else:
        model, verdicts = checker.model, {ranks: verdict(checker, ranks) for ranks in sizes}
        size = size if checker.uncovered else size or model.size
        warnings += checker.warnings
    config = text_config(model.config)
    keys = "num_hidden_layers hidden_size intermediate_size moe_intermediate_size"
    keys += " num_attention_heads num_key_value_heads vocab_size"
    return Inspection(
        model=folder.label,
        model_type=model_type,
        storage=_storage(model),
        sizes={key: config[key] for key in keys.split() if config.get(key)},
        weight_bytes=size,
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


def _without_tensors(folder: Folder) -> ModelInfo:
    config = read_json(folder.path / CONFIG)
    beside = {name: folder.path / name for name in side_files(folder)}
    return ModelInfo(folder.label, config, {}, beside, declared=read_declaration(folder, config))


def _refused(model_type: str, rules: Rules, error: RefusedError) -> Verdict:
    """The verdict on a model that could not be described."""
    problem = error.problems[0]
    if model_type in REMOVED and rules.is_after(last := REMOVED[model_type]):
        cause = f"vLLM {rules.version} no longer serves `{model_type}` models"
        problem = Problem(cause, "", f"vLLM {last} was the last to serve it.", "architecture")
    elif problem.code != "tensors":
        return unknown_verdict(problem.message)
    return Verdict([replace(problem, place="")], [], [], [], 0)


def _scheme(what_if: WhatIf) -> Scheme:
    format = WRITABLE[what_if.format]
    if what_if.bits not in format.bits:
        raise refusal(f"{format.name} cannot hold {what_if.bits} bits", "--bits", "Use 4.")
    if what_if.group_size not in (*GROUP_SIZES, PER_CHANNEL):
        cause = f"vLLM has no groups of {what_if.group_size}"
        raise refusal(cause, "--group-size", "Choose from: 128, 64, 32, -1.")
    return Scheme(what_if.bits, what_if.group_size, symmetric=format.name != "awq")


def _quantized(checker: ShardChecker, format: WritableFormat, scheme: Scheme) -> ShardChecker:
    """Judge the model as quantized. One that the rules cannot judge even dense stays as it is."""
    dense = checker.model
    if dense.packed or dense.declared:
        dense = as_dense(dense, dense.dtype)
    if uncovered_reason(dense, checker.rules):
        return ShardChecker(dense, checker.rules, checker.has_files)
    if not dense.tensors:  # its declared format was one that the rules do not cover
        dense = describe_from_config(dense)
    return ShardChecker(quantized_layout(dense, format, scheme), checker.rules, checker.has_files)


def _storage(model: ModelInfo) -> list[str]:
    if not model.tensors:
        return []
    kinds = Counter(
        f"{p.scheme.bits}-bit {p.format}, group {p.scheme.group_size}, "
        + ("symmetric" if p.scheme.symmetric else "asymmetric")
        for p in model.packed.values()
    )
    return [f"{count} layers of {kind}" for kind, count in kinds.items()] or [model.dtype]
