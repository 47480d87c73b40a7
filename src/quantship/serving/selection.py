"""Whether vLLM, going by the quantization config, expects just the packed modules to be packed."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantship.checkpoint.conventions import canonical_name, leaf
from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused, parts_of, plain_linears, renamed
from quantship.model.layout import is_thin
from quantship.model.sizes import linear_shape
from quantship.model.structure import Structure
from quantship.serving.architectures import ARCHITECTURES, Architecture
from quantship.serving.tensor_parallel import beside_the_blocks
from quantship.serving.versions import Rules
from quantship.system.text import listed

# What vLLM renames to its own name for the decoder, in tensors and in the config's lists alike.
_DECODER = re.compile(
    r"^(model\.language_model|language_model\.model|model\.text_model|llm\.model|model|backbone)"
    r"\.(?=layers\.|per_layer_)"
)
_TOWER_LINEAR = re.compile(r"\.\d+\.|linear_|_projection")
_NEVER_QUANTIZED = "shared_expert_gate"


@dataclass(frozen=True)
class _Module:
    """One of vLLM's modules."""

    name: str
    parts: Sequence[str]  # the linears that it looks up in the config's lists
    stored: Sequence[str]  # the linears that it is loaded from
    is_experts: bool = False


# Whether vLLM expects each of a module's parts to be packed.
Expectation = Callable[[_Module], set[bool]]


def selection_problems(
    model: ModelInfo,
    structure: Structure,
    architecture: Architecture,
    rules: Rules,
    has_headers: bool = True,
) -> Iterator[Problem]:
    """Yield a problem wherever vLLM would expect a packed layer to be dense, or the reverse.

    Without `has_headers`, as when it streams from a bucket, it cannot look at the tensors.
    """
    if not model.packed:
        return
    sees_tensors = has_headers and rules.skips_by_tensors
    expect = _expectation(model, model.packings[0].format, architecture, rules, sees_tensors)
    for module in _modules(model, structure, architecture):
        dense = [name for name in module.stored if name not in model.packed]
        if dense and len(dense) < len(module.stored):
            others = listed(map(leaf, module.stored), 3)
            cause = f"vLLM fuses this with {others}, but it is not quantized"
            yield Problem(cause, dense[0], code="fused")
        elif leaf(module.name) == _NEVER_QUANTIZED:
            if not dense:
                yield Problem("vLLM never quantizes this layer", module.stored[0], code="fused")
        elif model.declared and not model.warnings and expect(module) - {not dense}:
            said, held = ("packed", "is not") if dense else ("in 16 bits", "is packed")
            cause = f"by the config's skip list vLLM {rules.version} expects this {said}"
            yield Problem(f"{cause}, but it {held}", module.stored[0], code="skip-list")


def declared_linears(dense: ModelInfo, rules: Rules) -> list[str]:
    """List the linears that a config says are packed, for a model whose tensors are not at hand."""
    structure, architecture = structure_of(dense), ARCHITECTURES[dense.config["model_type"]]
    method = str(dense.declared.get("quant_method")).lower()
    expect, linears = (
        _expectation(dense, method, architecture, rules, False),
        set(structure.linears),
    )
    found: list[str] = []
    for module in _modules(dense, structure, architecture):
        name, expected = module.stored[0], expect(module)
        if name not in linears or leaf(name) == _NEVER_QUANTIZED or expected == {False}:
            continue
        if module.is_experts or not is_thin(name, *linear_shape(dense, name)):
            found += module.stored
    return found


def _served(name: str, architecture: Architecture, model_type: str = "") -> str:
    """vLLM's name for a stored one. Only with the type are the parts within a block renamed."""
    name, found = _DECODER.subn(f"{architecture.decoder}.", name)
    if not found and architecture.decoder == "language_model.model":
        name = re.sub(r"^model\.(?=\w+\.)", "", name)  # a tower's
    return renamed(name, model_type)


def _modules(
    model: ModelInfo, structure: Structure, architecture: Architecture
) -> Iterator[_Module]:
    """Yield the modules that vLLM quantizes unless the config says otherwise."""

    def named(name: str) -> str:
        name = f"model.{name}" if name.startswith("layers.") else name  # as in a bare model
        return _served(name, architecture, model.config["model_type"])

    linears = [structure.head] if structure.task == "classify" else []
    for block in structure.blocks:
        linears += [*plain_linears(block), *(block.routers * architecture.quantizes_routers)]
        for mixture in block.mixtures:
            first = [named(name) for name in mixture.expert(0)]
            yield _Module(named(mixture.name), first, mixture.linears, is_experts=True)
    for name in (name.removesuffix(".weight") for name in beside_the_blocks(model, structure)):
        is_built_so = architecture.quantizes_towers or not structure.in_a_tower(name)
        linears += [name] if is_built_so and _TOWER_LINEAR.search(name) else []
    for name, stored in fused(linears).items():
        yield _Module(named(name), parts_of(named(name)) if stored[1:] else [named(name)], stored)


def _expectation(
    model: ModelInfo, format: str, architecture: Architecture, rules: Rules, sees_tensors: bool
) -> Expectation:
    declared = model.declared
    model_type = model.config["model_type"] if architecture.renames_lists else ""
    served = partial(_served, architecture=architecture, model_type=model_type)
    if format in rules.formats and not rules.formats[format].can_skip:
        return lambda module: {True}
    if format == "awq":
        words = declared.get("modules_to_not_convert") or []
        if sees_tensors and not words:  # a tensor such as `linear_attn.A_log` then skips its parent
            modules = {name.rsplit(".", 1)[0] for name in model.tensors} - model.packed.keys()
            words = [name for name in modules if ".experts." not in name]
        return _awq([served(word) for word in words], rules)
    if format == "gptq":
        return _gptq(model, served, sees_tensors)
    if declared.get("quant_method") == "compressed-tensors":
        return _compressed_tensors(declared, served)
    if declared.get("quant_method") == "fp8":
        names = declared.get("ignored_layers") or declared.get("modules_to_not_convert") or []
        return _fp8({served(name) for name in names})
    return lambda module: set()


def _awq(skipped: Sequence[str], rules: Rules) -> Expectation:
    """It matches by substring, so `mlp.gate` also hits `mlp.gate_up_proj`."""

    def expect(module: _Module) -> set[bool]:
        if any(word in module.name for word in skipped):
            return {False}
        if module.is_experts or not rules.skips_by_tensors:
            return {True}
        return {not any(word in part for word in skipped) for part in module.parts}

    return expect


def _gptq(model: ModelInfo, served: Callable[[str], str], sees_tensors: bool) -> Expectation:
    declared = model.declared
    dynamic = [(_matcher(rule), rule.startswith("-:")) for rule in declared.get("dynamic") or {}]
    rows = declared.get("modules_in_block_to_quantize") or []
    words = [word for row in rows for word in (row if isinstance(row, list) else [row])]
    words = words or (list(model.packed) if sees_tensors else [])
    plain = [served(word) for word in words if ".experts." not in word]
    parents = {word.partition(".experts.")[0] for word in words if ".experts." in f"{word}."}
    mixtures = [f".{served(parent.removesuffix('.experts') + '.experts')}" for parent in parents]

    def expect(module: _Module) -> set[bool]:
        if next((excludes for matches, excludes in dynamic if matches(module.name)), False):
            return {False}
        if module.is_experts:  # if none is listed as packed, all are taken to be
            return {not mixtures or f".{module.name}".endswith(tuple(mixtures))}
        return {not words or any(word in part for word in plain) for part in module.parts}

    return expect


def _compressed_tensors(declared: Mapping[str, Any], served: Callable[[str], str]) -> Expectation:
    groups = (declared.get("config_groups") or {}).values()
    targets = [target for group in groups for target in group.get("targets") or []]
    is_ignored, is_target = _lookup(declared.get("ignore") or [], served), _lookup(targets, served)

    def expect(module: _Module) -> set[bool]:
        if not module.is_experts and is_ignored(module.name):
            return {False}
        return {
            not is_ignored(part) and ("Linear" in targets or is_target(part))
            for part in module.parts
        }

    return expect


def _fp8(ignored: set[str]) -> Expectation:
    def expect(module: _Module) -> set[bool]:
        if module.is_experts:
            return {not any(module.name in name for name in ignored)}
        return {module.name not in ignored and part not in ignored for part in module.parts}

    return expect


def _lookup(entries: Sequence[str], served: Callable[[str], str]) -> Callable[[str], bool]:
    """Build a test for whether an entry matches a module. Like vLLM, it ignores wrappers."""
    patterns = [_matcher(entry) for entry in entries if entry.startswith("re:")]
    names = {canonical_name(served(entry)) for entry in entries if not entry.startswith("re:")}
    return lambda module: canonical_name(module) in names or any(m(module) for m in patterns)


def _matcher(rule: str) -> Callable[[str], object]:
    with suppress(re.error):
        return re.compile(re.sub(r"^(re|[+-]):", "", rule)).match
    return lambda module: False
