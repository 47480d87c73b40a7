"""align: make a checkpoint loadable on the target, without changing what it computes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from quantship.checkpoint.description import ModelInfo
from quantship.errors import FailedError, refusal, refuse_any
from quantship.model.kinds import REWRITABLE
from quantship.model.old_tokenizers import planned_side_files, write_side_files
from quantship.model.rewrites import PUBLISHED_TOWER, has_flat_tower, rewrite
from quantship.serving.advice import describe_with_cost, problems_at
from quantship.serving.repairs import Repair, Strategy, aligned_layout, repairs
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Choice, Options, Target
from quantship.steps.common.resources import tensor_memory
from quantship.steps.quantize import Quantize


class Align(Options):
    """Make the checkpoint loadable on the target, without changing what it computes."""

    group_size: Annotated[Literal["auto", 128, 64, 32, -1], Choice] = "auto"
    strategy: Annotated[Strategy, Choice] = "auto"


def resolve_options(options: Align, model: ModelInfo, followers: Sequence[Options]) -> Align:
    """Take a dense model's group size from a later `quantize`, so that it is padded for that."""
    asked = [f.group_size for f in followers if isinstance(f, Quantize) and f.group_size != "auto"]
    if options.group_size != "auto" or model.packed or not asked:
        return options
    return options.model_copy(update={"group_size": max(asked)})


def _choose(options: Align, model: ModelInfo, target: Target) -> tuple[ShardChecker, Repair]:
    rewritten = rewrite(model).model  # refuses an old model that has no equal
    moves = (f"move the tower below {PUBLISHED_TOWER}",) if has_flat_tower(model) else ()
    checker = ShardChecker(rewritten if moves else model, target.rules)
    sizes = target.tensor_parallel
    if checker.uncovered:
        refuse_any(problems_at(checker, sizes))
        cause = f"`align` cannot tell what to repair, since {checker.uncovered}"
        raise refusal(cause, model.label, "Remove this step. `smoke` shows whether it serves.")
    group_size = 0 if options.group_size == "auto" else options.group_size
    if found := repairs(checker, sizes, options.strategy, group_size, moves):
        return checker, found[0]
    if others := repairs(checker, sizes, group_size=0, rewriting=moves):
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


def run(options: Align, job: Job) -> Outcome:
    from quantship.checkpoint.reader import Checkpoint
    from quantship.checkpoint.writer import rewrite_checkpoint
    from quantship.serving.align import aligned_tensors, differences

    source = job.given.open(job.progress)
    checker, repair = _choose(options, source.info, job.target)
    aligned, rewritten = aligned_layout(checker, repair), rewrite(source.info)
    produce = aligned_tensors(source, rewritten, aligned) if repair.changes else source.read
    if checker.model_type in REWRITABLE:
        aligned = replace(aligned, side_files=write_side_files(source.info, job.scratch))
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


STEP = Step("align", 1, "transform", Align, check, run, resolve_options=resolve_options)
