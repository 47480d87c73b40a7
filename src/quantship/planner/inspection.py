"""The `inspect` command: what a checkpoint is and whether it will serve, from headers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.declaration import read_declaration
from quantship.checkpoint.description import ModelInfo, as_dense, describe, with_method
from quantship.checkpoint.folder import CONFIG, Folder, has_weights, local_folder, side_files
from quantship.checkpoint.formats import holds
from quantship.checkpoint.schemes import PER_CHANNEL, PRESETS, Scheme
from quantship.checkpoint.unfinished import is_sharded
from quantship.errors import Problem, RefusedError, refusal, refuse_any, with_retries
from quantship.model.from_config import describe_from_config
from quantship.planner.saves import find_model_save
from quantship.quantization.layout import quantized_layout, written_dtype
from quantship.serving.advice import Verdict, unknown_verdict, verdict
from quantship.serving.fit import GpuVerdict, gpu_verdict, scheme_name
from quantship.serving.gpus import support
from quantship.serving.options import problems_with
from quantship.serving.rules import ShardChecker, uncovered_reason
from quantship.serving.selection import declared_linears
from quantship.serving.versions import GROUP_SIZES, REMOVED, Rules
from quantship.steps.common.locations import is_hub_name
from quantship.steps.common.options import Target, Unquoted
from quantship.steps.quantize.advice import with_scheme_that_runs
from quantship.steps.quantize.options import COMPRESSED_TENSORS, WEIGHT_ONLY_INTEGERS, Override
from quantship.system.files import read_json
from quantship.system.garbage import collection_paused


@dataclass(frozen=True)
class WhatIf:
    """A quantization to judge the model under."""

    format: str
    bits: int
    group_size: int
    scheme: str | None = None  # a preset, in place of `bits`
    kv_cache: bool = False


@dataclass(frozen=True)
class SchemeUse:
    """The layers of a checkpoint that are stored in one way."""

    scheme: str  # such as W4A16
    description: str  # which also has its groups, where they are not the preset's
    format: str
    layers: int
    roles: Sequence[str]  # the last parts of their names
    bytes: int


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
    schemes: Sequence[SchemeUse] = ()
    kv_cache: str | None = None
    gpu: GpuVerdict | None = None
    presets: Mapping[str, str] = field(default_factory=dict)  # how that GPU runs each

    def to_json(self) -> dict[str, Any]:
        verdicts = {str(size): found.to_json() for size, found in self.tensor_parallel.items()}
        return vars(self) | {
            "tensor_parallel": verdicts,
            "schemes": list(map(asdict, self.schemes)),
            "gpu": self.gpu and self.gpu.to_json(),
        }


def parse_target(
    vllm: str, sizes: str, gpu: str | None = None, max_model_len: str | None = None
) -> Target:
    if max_model_len is not None and gpu is None:
        raise refusal("it says what must fit on a GPU", "--max-model-len", "Add `--gpu NAME`.")
    serve = {} if max_model_len is None else {"max_model_len": Unquoted.if_ambiguous(max_model_len)}
    ranks = re.findall(r"[^\s,]+", sizes)
    try:
        return Target.model_validate(
            {"vllm": vllm, "gpu": gpu, "tensor_parallel": ranks, "serve": serve}
        )
    except ValidationError as error:
        if flag := {"gpu": "--gpu", "serve": "--max-model-len"}.get(
            str(error.errors()[0]["loc"][0])
        ):
            raise _of_flag(error, flag) from None
        cause = f"`--vllm {vllm} --tp {sizes}` is not a version and a list of sizes"
        raise refusal(cause, remedy="Write them like `--vllm 0.35 --tp 1,2,4`.") from None


def parse_what_if(
    format: str | None, bits: int | None, group_size: int | None, scheme: str | None, kv_cache: bool
) -> WhatIf | None:
    """Read the flags that say how the model would be quantized, if there are any."""
    if scheme is None and not kv_cache:
        is_asked = format or bits or group_size
        return WhatIf(format or "gptq", bits or 4, group_size or 128) if is_asked else None
    if format not in (None, COMPRESSED_TENSORS):
        flag = "--kv-cache" if scheme is None else "--scheme"
        cause = f"{flag} needs compressed-tensors, not {format}"
        raise refusal(cause, "--format", "Leave it out.")
    if scheme is None:
        if not (format or bits or group_size):
            remedy = "Add `--scheme NAME`, or `--bits`."
            raise refusal("it is part of a quantization", "--kv-cache", remedy)
        return WhatIf(COMPRESSED_TENSORS, bits or 4, group_size or 128, kv_cache=True)
    try:
        name = Override.model_validate({"match": "*", "scheme": scheme}).scheme
    except ValidationError as error:
        raise _of_flag(error, "--scheme") from None
    if bits and name != f"W{bits}A16":
        raise refusal(
            f"it asks for W{bits}A16, which {name} contradicts", "--bits", "Leave it out."
        )
    if name not in WEIGHT_ONLY_INTEGERS and group_size not in (None, PRESETS[name].group_size):
        raise refusal(f"{name} cannot have groups of {group_size}", "--group-size", "Leave it out.")
    group_size = group_size if group_size and name in WEIGHT_ONLY_INTEGERS else 128
    return WhatIf(COMPRESSED_TENSORS, PRESETS[name].bits, group_size, name, kv_cache)


def _of_flag(error: ValidationError, flag: str) -> RefusedError:
    context = error.errors()[0]["ctx"]
    return refusal(context["cause"], flag, context["remedy"])


@collection_paused()
def inspect(
    name: str,
    sizes: Sequence[int],
    rules: Rules,
    what_if: WhatIf | None,
    target: Target | None = None,
) -> Inspection:
    """Describe and judge a model. With a `target` that names a GPU, judge it on that too."""
    folder, warnings = _folder(name), []
    gpu, scheme = target.card if target else None, _scheme(what_if) if what_if else None
    # All that can be said, if the model itself turns out to be one that cannot be judged.
    asked = {scheme_name(scheme): support(scheme, gpu)} if scheme and gpu else {}
    on_gpu = GpuVerdict(gpu, asked, {}) if gpu else None
    if CONFIG in folder.names and not has_weights(folder) and not is_sharded(folder):
        model = _without_tensors(folder)
        warnings.append("there are no weights here, so only the config's sizes were judged")
    else:
        model = describe(folder)
        warnings += map(str, model.corrections)
    model_type, size = str(model.config.get("model_type")), model.size
    too_long = problems_with(target.serve, model) if target else ()
    refuse_any(replace(p, place="--max-model-len", remedy="Lower it.") for p in too_long)
    try:
        if not model.tensors and not uncovered_reason(model, rules):
            model = describe_from_config(model, partial(declared_linears, rules=rules))
        checker = ShardChecker(model, rules, has_files=bool(size))
        if what_if and scheme:
            checker, size = _quantized(checker, what_if, scheme), 0
    except RefusedError as error:
        verdicts = dict.fromkeys(sizes, _refused(model_type, rules, error))
        size = 0 if what_if else size
    else:
        model, verdicts = checker.model, {ranks: verdict(checker, ranks) for ranks in sizes}
        size = size if checker.uncovered else size or model.size
        warnings += checker.warnings
        if target and gpu and not (what_if and checker.uncovered):  # which was left dense
            on_gpu = gpu_verdict(checker, gpu, sizes, target.serve)
            verdicts = _with_gpu_problems(verdicts, on_gpu, checker, target)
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
        schemes=_schemes(model),
        kv_cache="fp8" if model.kv_cache else None,
        gpu=on_gpu,
        presets={name: support(own, gpu).level for name, own in PRESETS.items()} if gpu else {},
    )


def _folder(name: str) -> Folder:
    path = Path(name).expanduser()
    if path.is_dir() or (path.name == CONFIG and path.is_file()):
        return local_folder(find_model_save(path).folder if path.is_dir() else path.parent)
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
    if what_if.group_size not in (*GROUP_SIZES, PER_CHANNEL):
        cause = f"vLLM has no groups of {what_if.group_size}"
        raise refusal(cause, "--group-size", "Choose from: 128, 64, 32, -1.")
    if what_if.scheme in WEIGHT_ONLY_INTEGERS:
        return replace(PRESETS[what_if.scheme], group_size=what_if.group_size)
    if what_if.scheme:
        return PRESETS[what_if.scheme]
    scheme = Scheme(what_if.bits, what_if.group_size, symmetric=what_if.format != "awq")
    if what_if.bits not in (4, 8) or not holds(what_if.format, scheme):
        raise refusal(f"{what_if.format} cannot hold {what_if.bits} bits", "--bits", "Use 4.")
    return scheme


def _quantized(checker: ShardChecker, what_if: WhatIf, scheme: Scheme) -> ShardChecker:
    """Judge the model as quantized. One that the rules cannot judge even dense stays as it is."""
    dense = checker.model
    if dense.packed or dense.declared:
        dense = as_dense(dense, dense.dtype)
    if uncovered_reason(dense, checker.rules):
        return ShardChecker(dense, checker.rules, checker.has_files)
    if not dense.tensors:  # its declared format was one that the rules do not cover
        dense = describe_from_config(dense)
    if what_if.scheme:
        scheme = scheme.with_scales_in(written_dtype(dense, [scheme]))
    layout = quantized_layout(dense, what_if.format, scheme, kv_cache=what_if.kv_cache)
    return ShardChecker(with_method(layout, "rtn"), checker.rules, checker.has_files)


def _with_gpu_problems(
    verdicts: Mapping[int, Verdict], on_gpu: GpuVerdict, checker: ShardChecker, target: Target
) -> dict[int, Verdict]:
    """What the GPU cannot run serves at no size."""
    if not on_gpu.problems:
        return dict(verdicts)
    how = "Quantize it with `scheme: {}`"
    found = [with_scheme_that_runs(p, checker.given, target, how) for p in on_gpu.problems]
    return {
        ranks: replace(own, problems=[*found, *(own.problems if own.status == "fails" else ())])
        for ranks, own in verdicts.items()
    }


def _schemes(model: ModelInfo) -> list[SchemeUse]:
    """Group the quantized layers by how they are stored."""
    modules: dict[tuple[str, Scheme], list[str]] = defaultdict(list)
    by_object: dict[int, list[str]] = {}  # far quicker to look up, for a large mixture
    for name, packing in model.packed.items():
        if id(packing) not in by_object:
            by_object[id(packing)] = modules[packing.format, packing.scheme]
        by_object[id(packing)].append(name)
    return [_use(model, *stored, names) for stored, names in modules.items()]


def _use(model: ModelInfo, format: str, scheme: Scheme, names: Sequence[str]) -> SchemeUse:
    roles = dict.fromkeys(f"experts.{leaf(n)}" if ".experts." in n else leaf(n) for n in names)
    size = sum(model.tensors[f"{n}.{part}"].size for n in names for part in model.packed[n].parts)
    return SchemeUse(scheme_name(scheme), scheme.label, format, len(names), list(roles), size)


def _storage(model: ModelInfo) -> list[str]:
    if not model.tensors:
        return []
    kinds = Counter(
        f"{p.scheme.bits}-bit {p.format}, group {p.scheme.group_size}, "
        + ("symmetric" if p.scheme.symmetric else "asymmetric")
        for p in model.packed.values()
    )
    return [f"{count} layers of {kind}" for kind, count in kinds.items()] or [model.dtype]
