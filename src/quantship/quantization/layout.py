"""The checkpoint that quantizing will write, worked out from headers alone."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import translate

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.schemes import Scheme
from quantship.errors import OptionProblem, Problem, RefusedError, refusal, refuse_any
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused, plain_linears
from quantship.model.layout import attention_modules, is_thin, packed_layout
from quantship.model.sizes import linear_shape
from quantship.model.structure import Structure
from quantship.system.text import listed, suggestion

Patterns = str | Sequence[str]
Override = tuple[Patterns, Scheme]


def quantized_layout(
    model: ModelInfo,
    format: str,
    scheme: Scheme,
    skip: Sequence[str] = (),
    overrides: Sequence[Override] = (),
    kv_cache: bool = False,
) -> ModelInfo:
    """Describe the result. A later override wins over an earlier one, and `skip` over both."""
    dense = as_dense(model, written_dtype(model, [scheme, *(own for _, own in overrides)]))
    structure = structure_of(dense)
    linears, thin = structure.linears, set(thin_linears(dense))
    skipped = set(matching(linears, skip))
    refuse_any(_skip_problems(dense, structure, skip, skipped | thin))
    if not (chosen := [name for name in linears if name not in skipped and name not in thin]):
        if skipped:
            cause = "`skip` leaves nothing to quantize"
            raise RefusedError(OptionProblem(cause, "", "Narrow its patterns.", option=("skip",)))
        raise refusal("no linear layer is wide enough to pack", model.label, "Remove this step.")
    winners = overridden(chosen, [patterns for patterns, _ in overrides])
    schemes = dict.fromkeys(chosen, scheme) | {n: overrides[i][1] for n, i in winners.items()}
    refuse_any(_idle_overrides(dense, structure, overrides, chosen, winners))
    refuse_any(_parted_units(structure, schemes, winners))
    if kv_cache and not attention_modules(dense):
        cause = "this model has no attention whose keys and values quantship can scale"
        raise RefusedError(OptionProblem(cause, "", "Leave `kv_cache` out.", option=("kv_cache",)))
    return packed_layout(dense, format, schemes, kv_cache)


def transformers_limits(model: ModelInfo) -> Iterator[str]:
    """Yield a note for each way in which transformers would misload what vLLM loads."""
    if model.declared.get("quant_method") != "compressed-tensors":
        return
    schemes = {packing.scheme for packing in model.packings}
    firsts = (name for name in model.packed if ".experts.0." in name)
    experts = {model.packed[name].scheme for name in firsts}
    if any(scheme.has_global_scale for scheme in experts):
        fault = "drops the global scales of NVFP4 experts, and so computes with wrong weights"
    elif len(experts) > 1:
        fault = "does not load experts whose schemes differ from block to block"
    elif unread := [s for s in experts if s.preset in ("W8A8", "FP8_BLOCK") or not s.symmetric]:
        fault = f"does not load experts in {unread[0].label}"
    elif len(schemes) > 1 and not all(scheme.symmetric for scheme in schemes):
        fault = "does not load a mix that has zero points"
    else:
        return
    yield f"transformers {fault}, though vLLM has no such limit. Run `dequantize` to use it there."


def written_dtype(model: ModelInfo, schemes: Iterable[Scheme]) -> str:
    """Quantized kernels compute in 16 bits. Only bfloat16 has float32's range, and suits W4AFP8."""
    is_half = model.dtype == "float16" and all(scheme.preset != "W4AFP8" for scheme in schemes)
    return "float16" if is_half else "bfloat16"


def thin_linears(model: ModelInfo) -> Iterator[str]:
    """Yield the linears that are too thin to pack, and those that vLLM fuses with one."""
    for block in structure_of(model).blocks:
        for linears in fused(plain_linears(block)).values():
            if any(is_thin(name, *linear_shape(model, name)) for name in linears):
                yield from linears


def matching(modules: Collection[str], patterns: Patterns) -> Iterator[str]:
    """A pattern stands for whole parts of a name, anywhere in it."""
    for pattern in _listed(patterns):
        matches = re.compile(translate(f"*.{pattern}.*")).match
        yield from (module for module in modules if matches(f".{module}."))


def overridden(modules: Collection[str], matches: Sequence[Patterns]) -> dict[str, int]:
    """Map each module that an override matches to the position of the last that does."""
    return {name: at for at, patterns in enumerate(matches) for name in matching(modules, patterns)}


def _listed(patterns: Patterns) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _units(structure: Structure) -> Iterator[Sequence[str]]:
    """Yield the linears that vLLM holds as one module: fused parts, or a block's experts."""
    for block in structure.blocks:
        yield from fused(plain_linears(block)).values()
    yield from (mixture.linears for mixture in structure.mixtures)


def _every_module(model: ModelInfo, structure: Structure) -> list[str]:
    return [structure.head, *structure.linears, *(n.rpartition(".")[0] for n in model.tensors)]


def _likely_meant(pattern: str, structure: Structure) -> str:
    if pattern.startswith("re:"):
        return "Write parts of a name, with `*` for any text, as in `layers.*.mlp`."
    return suggestion(pattern, sorted(set(map(leaf, structure.linears))))


def _skip_problems(
    model: ModelInfo, structure: Structure, patterns: Sequence[str], left_dense: set[str]
) -> Iterator[Problem]:
    if not patterns:
        return
    modules = _every_module(model, structure)
    for at, pattern in enumerate(patterns):
        if not any(matching(modules, pattern)):
            cause, remedy = (
                f"`skip: {pattern}` matches no module",
                _likely_meant(pattern, structure),
            )
            yield OptionProblem(cause, remedy=remedy, option=("skip", at))
    for group in _units(structure):
        if (left := [name for name in group if name not in left_dense]) and len(left) < len(group):
            cause = f"vLLM fuses {listed(group, 3)}, so they are all quantized or none"
            remedy = f"Add {listed(map(leaf, left), 3)} to `skip`."
            yield OptionProblem(cause, remedy=remedy, option=("skip",))
            return


def _idle_overrides(
    model: ModelInfo,
    structure: Structure,
    overrides: Sequence[Override],
    chosen: Collection[str],
    winners: Mapping[str, int],
) -> Iterator[Problem]:
    """Yield a problem for each pattern, or whole override, that would change nothing."""
    winning = set(winners.values())
    for at, (patterns, _) in enumerate(overrides):
        idle = [(n, p) for n, p in enumerate(_listed(patterns)) if not any(matching(chosen, p))]
        for position, pattern in idle:
            cause, remedy = "matches no module", _likely_meant(pattern, structure)
            if any(matching(structure.linears, pattern)):
                cause = "matches only layers that are skipped, or too thin to pack"
                remedy = "Remove it, or take them out of `skip`."
            elif any(matching(_every_module(model, structure), pattern)):
                cause = "matches only modules that are never quantized"
                remedy = "Remove it. Only the linear layers of the language model's blocks are."
            option = ("overrides", at, "match", position)
            yield OptionProblem(f"`match: {pattern}` {cause}", remedy=remedy, option=option)
        if not idle and at not in winning:
            cause = "later overrides take every layer that this one matches"
            remedy = "The last match wins, so move this one below them, or remove it."
            yield OptionProblem(cause, remedy=remedy, option=("overrides", at, "match"))


def _parted_units(
    structure: Structure, schemes: Mapping[str, Scheme], winners: Mapping[str, int]
) -> Iterator[Problem]:
    """Yield a problem for each override that parts what vLLM loads under one scheme."""
    blamed = set()
    for unit in _units(structure) if winners else ():
        if unit[0] not in schemes or all(schemes[name] == schemes[unit[0]] for name in unit):
            continue
        if (at := max(winners.get(name, -1) for name in unit)) in blamed:
            continue
        blamed.add(at)
        if mixture := next((m for m in structure.mixtures if m.linears is unit), None):
            cause = f"vLLM loads all of {mixture.name} under one scheme, and this parts them"
            remedy = (
                f"Match a block's experts whole, as `{leaf(mixture.name)}` or `{mixture.name}`. "
                "To leave them out, name the other layers' parent too, as in `self_attn.o_proj`."
            )
        else:
            cause = f"vLLM fuses {listed(unit, 3)}, so they must share a scheme"
            remedy = f"Match {listed(map(leaf, unit), 3)} together."
        yield OptionProblem(cause, remedy=remedy, option=("overrides", at, "match"))
