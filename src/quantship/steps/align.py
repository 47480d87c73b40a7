"""align: make a checkpoint loadable on the target, without changing what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import MODELOPT_CONFIG
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import FailedError, refusal, refuse_any
from quantship.model.catalog import structure_of
from quantship.model.kinds import REWRITABLE
from quantship.model.old_tokenizers import planned_side_files, write_side_files
from quantship.model.rewrites import PUBLISHED_TOWER, has_flat_tower, rewrite
from quantship.quantization.layout import overridden
from quantship.serving.advice import describe_with_cost, problems_at
from quantship.serving.layers import is_in_an_mlp
from quantship.serving.repaired import Repair, aligned_layout
from quantship.serving.repairs import Strategy, repairs
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Choice, OneOrMore, Options, Target
from quantship.steps.common.resources import tensor_memory
from quantship.steps.quantize.options import WEIGHT_ONLY_INTEGERS, Override, PresetName, Quantize

_AnyCase = BeforeValidator(lambda name: name.upper() if isinstance(name, str) else name)


class Align(Options):
    """Make the checkpoint loadable on the target, without changing what it computes."""

    group_size: Annotated[Literal["auto", 128, 64, 32, -1], Choice] = "auto"
    strategy: Annotated[Strategy, Choice] = "auto"
    # Those that a 16-bit model's MLPs and experts must be able to hold afterwards.
    scheme: Annotated[tuple[Annotated[PresetName, _AnyCase], ...], OneOrMore] = ()


def resolve_options(options: Align, model: ModelInfo, followers: Sequence[Options]) -> Align:
    """Take a dense model's schemes and group size from each later `quantize`, to pad for them."""
    later = [] if model.packed else [f for f in followers if isinstance(f, Quantize)]
    rules: list[Quantize | Override] = [*later, *(o for step in later for o in step.overrides)]
    integers = (rule for rule in rules if rule.scheme in (None, "auto", *WEIGHT_ONLY_INTEGERS))
    asked = [rule.group_size for rule in integers if rule.group_size != "auto"]
    update: dict[str, object] = {}
    if asked and options.group_size == "auto":
        update["group_size"] = max(asked)
    schemes = {name for step in later for name in _schemes_of_mlps(step, model)}
    if not options.scheme and not schemes <= set(WEIGHT_ONLY_INTEGERS):
        update["scheme"] = tuple(sorted(schemes))
    return options.model_copy(update=update)


def _schemes_of_mlps(step: Quantize, model: ModelInfo) -> set[str]:
    """The presets that a step gives MLPs and experts. W4A16 stands for one that is left open."""
    own = step.scheme if step.scheme in PRESETS and not step.average_bits else "W4A16"
    if not step.overrides:
        return {own}
    linears = list(filter(is_in_an_mlp, structure_of(rewrite(model).model).linears))
    winners = overridden(linears, [override.match for override in step.overrides])
    return {step.overrides[winners[name]].scheme if name in winners else own for name in linears}


def _choose(options: Align, model: ModelInfo, target: Target) -> tuple[ShardChecker, Repair]:
    rewritten = rewrite(model).model  # refuses an old model that has no equal
    moves = (f"move the tower below {PUBLISHED_TOWER}",) if has_flat_tower(model) else ()
    checker = ShardChecker(rewritten if moves else model, target.rules)
    sizes = target.tensor_parallel
    if checker.uncovered:
        refuse_any(problems_at(checker, sizes))
        cause = f"`align` cannot tell what to repair, since {checker.uncovered}"
        raise refusal(cause, model.label, "Remove this step. `smoke` shows whether it serves.")
    if options.scheme and model.packed:
        cause = "`scheme` says what to pad a 16-bit model for, and this one is already quantized"
        raise refusal(cause, remedy="Leave `scheme` out. Each layer keeps the one that it has.")
    schemes = [PRESETS[name] for name in options.scheme if name not in WEIGHT_ONLY_INTEGERS]
    cheapest = None if schemes and len(schemes) == len(options.scheme) else 0
    group_size = cheapest if options.group_size == "auto" else options.group_size
    if found := repairs(checker, sizes, options.strategy, group_size, moves, schemes):
        return checker, found[0]
    if others := repairs(checker, sizes, "auto", cheapest, moves, schemes):
        cause = (
            f"no repair fits `strategy: {options.strategy}` and `group_size: {options.group_size}`"
        )
        raise refusal(
            cause, remedy=f"Leave them out. `align` will then {describe_with_cost(others[0])}."
        )
    refuse_any(problems_at(checker, sizes))
    if moves:
        cause = f"`align` must {moves[0]}, and cannot write this format again"
        raise refusal(cause, model.label, "Put `- uses: dequantize` above this step.")
    cause = "it serves as it is, but its layers cannot be rewritten as asked"
    raise refusal(cause, model.label, "Remove this step.")


def check(options: Align, model: ModelInfo, target: Target) -> CheckResult:
    checker, repair = _choose(options, model, target)
    aligned = aligned_layout(checker, repair)
    if checker.model_type in REWRITABLE:
        aligned = replace(aligned, side_files=planned_side_files(model))
    return CheckResult(
        aligned,
        options,
        describe_with_cost(repair) if repair.changes else str(repair),
        facts=target.loading_facts,
        warnings=rewrite(model).limits,
        memory=tensor_memory(model),
        disk=aligned.size,
        changes_nothing=not repair.changes,
    )


def side_files(options: Align, model: ModelInfo, folder: Path) -> Mapping[str, Path]:
    is_rewritten = model.config.get("model_type") in REWRITABLE
    return write_side_files(model, folder) if is_rewritten else model.side_files


def run(options: Align, job: Job) -> Outcome:
    from quantship.checkpoint.reader import Checkpoint
    from quantship.checkpoint.writer import rewrite_checkpoint
    from quantship.serving.align import aligned_tensors, differences
    from quantship.serving.scales import scale_problems

    source = job.given.open(job.progress)
    refuse_any(list(scale_problems(source))[:8])
    checker, repair = _choose(options, source.info, job.target)
    aligned, rewritten = aligned_layout(checker, repair), rewrite(source.info)
    produce = aligned_tensors(source, rewritten, aligned) if repair.changes else source.read
    if checker.model_type in REWRITABLE:
        aligned = replace(aligned, side_files=write_side_files(source.info, job.scratch))
    if any(packing.variant == "modelopt" for packing in aligned.packings):  # its config stays true
        own = {path.name: path for path in source.path.glob(MODELOPT_CONFIG)}
        aligned = replace(aligned, side_files={**aligned.side_files, **own})
    digests = rewrite_checkpoint(job.output, aligned, produce, job.progress)

    written = Checkpoint(job.output)
    problems = problems_at(ShardChecker(written.info, job.target.rules), job.target.tensor_parallel)
    if problems := problems or list(differences(source, written, job.progress)):
        raise FailedError(*problems[:8])
    metrics = {
        "changes": list(repair.changes),
        "added_bytes": written.info.size - source.info.size,
        "group_size": repair.group_size,
        "tensors_verified": len(written.info.tensors),
    }
    return Outcome(str(repair), metrics, [*source.notes, *rewritten.limits], digests)


STEP = Step(
    "align",
    1,
    "transform",
    Align,
    check,
    run,
    resolve_options=resolve_options,
    side_files=side_files,
)
