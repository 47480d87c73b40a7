"""Planning `average_bits`: the schemes that each unit can take on the target, and their sizes."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.formats import storage
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme, preset
from quantship.errors import OptionProblem, RefusedError
from quantship.model.catalog import structure_of
from quantship.quantization.budget import (
    FORMAT,
    MARLIN_BITS,
    Budget,
    Candidate,
    Unit,
    stored_size,
    unit_linears,
)
from quantship.serving.config_rules import unsupported_reason
from quantship.serving.gpus import served_inputs, support
from quantship.serving.layers import Layer, every_layer
from quantship.serving.rules import ShardChecker, repacked
from quantship.serving.versions import GROUP_SIZES
from quantship.steps.common.options import Target
from quantship.system.text import listed

EVERY_WIDTH = range(2, 9)
Shapes = tuple[tuple[tuple[int, ...], int], ...]  # of a unit's linears, and how many have each


def plan_budget(
    model: ModelInfo,
    layout: ModelInfo,
    target: Target,
    average_bits: float,
    scheme: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    fixed: Collection[str] = (),
) -> Budget:
    """Offer a choice to all that `layout` packs, but for the `fixed` modules, which stay as there.

    `scheme` is a preset's name, and chooses the family. A `group_size` holds for every integer
    scheme, and those may have zero points unless they must be `symmetric`.
    """
    dense, checker = as_dense(model, layout.dtype), ShardChecker(layout, target.rules)
    family = _family(scheme, layout.dtype, target, group_size, symmetric)
    layers = {} if checker.uncovered else _layers(checker)
    experts = {mixture.name for mixture in structure_of(dense).mixtures}
    offered: dict[object, tuple[Candidate, ...]] = {}  # blocks repeat
    units = []
    for name, linears in unit_linears(dense, layout.packed):
        shapes = tuple(Counter(layout.packed[linear].shape for linear in linears).items())
        own = tuple(dict.fromkeys(layers[linear] for linear in linears[:4] if linear in layers))
        given = layout.packed[linears[0]].scheme if linears[0] in fixed else None
        if (kind := (shapes, own, given, name in experts)) not in offered:
            loading = _loading(family, name, shapes, own, checker, target, name in experts)
            schemes = [given] if given else list(loading)
            offered[kind] = _candidates(schemes, shapes, target, name in experts)
        weights = sum(count * math.prod(shape) for shape, count in shapes)
        units.append(Unit(name, tuple(linears), weights, offered[kind]))
    budget = Budget(average_bits, dense, tuple(units), layout.kv_cache)
    narrowing = {"`scheme`": scheme, "`group_size`": group_size, "`overrides`": fixed}
    _require_within_reach(budget, [option for option, value in narrowing.items() if value])
    return budget


def _family(
    name: str | None, dtype: str, target: Target, group_size: int | None, symmetric: bool
) -> list[Scheme]:
    """The named scheme with those of another width that suit it, or else weight-only ones."""

    def integers(widths: Collection[int]) -> list[Scheme]:
        sizes = (*GROUP_SIZES, PER_CHANNEL) if group_size is None else (group_size,)
        return [
            Scheme(bits, size, is_symmetric).with_scales_in(dtype)
            for bits in widths
            for size in sizes
            # At 8 bits zero points gain nothing, and Marlin does not take them.
            for is_symmetric in ((True,) if symmetric or bits == 8 else (True, False))
        ]

    if not name and target.rules.predates_current:  # the rules cannot vouch for the others
        return integers(MARLIN_BITS)
    if not name:  # at 4.5 bits, NVFP4's small groups often beat any integers
        return [*integers(EVERY_WIDTH), *[preset("NVFP4A16", dtype)] * (group_size is None)]
    named = preset(name, dtype)
    if named.type == "int" and not named.inputs:
        return integers(MARLIN_BITS)
    if named.bits == 8:
        return [*integers([4]), named]
    return [named, *([preset("FP8_DYNAMIC", dtype)] if named.inputs else integers([8]))]


def _layers(checker: ShardChecker) -> Mapping[str, Layer]:
    return {layer.module: layer for layer in every_layer(checker.model, checker.structure)}


def _loading(
    family: Sequence[Scheme],
    unit: str,
    shapes: Shapes,
    layers: Sequence[Layer],
    checker: ShardChecker,
    target: Target,
    is_experts: bool,
) -> Iterator[Scheme]:
    """Yield the schemes that a unit can be served in, and refuse it if there is none."""

    def faults(scheme: Scheme, may_part_experts: bool) -> Iterator[str]:
        packing = Packing(storage(FORMAT, scheme).name, shapes[0][0], scheme, ())
        if reason := unsupported_reason(packing, target.rules):
            yield f"vLLM {target.vllm} {reason}"
        if (gpu := target.card) and (runs := support(scheme, gpu, is_experts)).level == "none":
            yield runs.reason
        own = [repacked(layer, FORMAT, scheme) for layer in layers]
        found = checker.layer_problems(own, target.tensor_parallel, may_part_experts)
        # Experts that vLLM cannot load packed are skipped, unless they are only to be measured.
        yield from (problem.message for problem in found if problem.code != "packed-experts")
        yield from _misfits(shapes, scheme)

    # Experts that each rank must hold whole would make all of them need expert parallelism.
    for may_part_experts in (False, True):
        if loading := [each for each in family if not any(faults(each, may_part_experts))]:
            yield from loading
            return
    nearest = min(family, key=lambda scheme: scheme.group_size % 2**16)
    cause = f"no scheme serves it. For {nearest.label}, {next(faults(nearest, True))}"
    remedy = "Put `- uses: align` above this step, to pad it. Or add it to `skip`."
    raise RefusedError(OptionProblem(cause, unit, remedy, option=("average_bits",)))


def _misfits(shapes: Shapes, scheme: Scheme) -> Iterator[str]:
    """Yield the reasons that whole layers cannot be packed, in a model of any type."""
    for (outputs, inputs), _ in shapes:
        if scheme.group_size != PER_CHANNEL and inputs % scheme.group_size:
            yield f"{inputs} inputs are not a multiple of the group size {scheme.group_size}"
        packed = {"inputs": inputs} | ({} if scheme.symmetric else {"outputs": outputs})
        for what, size in packed.items():
            if scheme.type == "int" and size * scheme.bits % 32:
                yield f"{size} {what} do not fill 32-bit words"


def _candidates(
    schemes: Sequence[Scheme], shapes: Shapes, target: Target, is_experts: bool
) -> tuple[Candidate, ...]:
    found = (
        Candidate(
            scheme,
            sum(count * stored_size(shape, scheme) for shape, count in shapes),
            served_inputs(scheme, target.card, is_experts),
        )
        for scheme in schemes
    )
    return tuple(sorted(found, key=lambda candidate: candidate.size))


def _require_within_reach(budget: Budget, narrowed_by: Sequence[str]) -> None:
    ends = ([unit.candidates[end] for unit in budget.units] for end in (0, -1))
    least, most = (budget.average(mix) for mix in ends)
    least, most = math.ceil(least * 1000) / 1000, math.ceil(most * 1000) / 1000
    if budget.room >= sum(unit.candidates[0].size for unit in budget.units) and budget.bits <= most:
        return
    side = "above the largest" if budget.bits > most else "below the smallest"
    cause = f"`average_bits: {budget.bits:g}` is {side} mix that the target can serve"
    remedy = f"Choose from {least:g} to {most:g}." if least < most else f"Only {least:g} works."
    if narrowed_by:
        remedy += f" Without {listed(narrowed_by)} the range may be wider."
    raise RefusedError(OptionProblem(cause, "", remedy, option=("average_bits",)))
