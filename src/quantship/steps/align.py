"""align: make a checkpoint loadable on the target, without changing what it computes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import REWRITABLE, family_of
from quantship.checkpoint.old_tokenizers import planned_side_files, write_side_files
from quantship.checkpoint.rewrites import rewrite
from quantship.errors import FailedError, refusal, refuse_any
from quantship.sharding.advice import priced, problems_at
from quantship.sharding.aligned import aligned_layout
from quantship.sharding.repairs import Repair, Strategy, repairs
from quantship.sharding.rules import Judge
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.needs import tensor_memory
from quantship.steps.quantize import Quantize
from quantship.steps.values import Choice, Options, Target


class Align(Options):
    """Make the checkpoint loadable on the target, without changing what it computes."""

    group_size: Annotated[Literal["auto", 128, 64, 32, -1], Choice] = "auto"
    strategy: Annotated[Strategy, Choice] = "auto"


def foresee(options: Align, model: ModelInfo, followers: Sequence[Options]) -> Align:
    """A dense model is padded for the group size that a later `quantize` asks for."""
    asked = [f.group_size for f in followers if isinstance(f, Quantize) and f.group_size != "auto"]
    if options.group_size != "auto" or model.packed or not asked:
        return options
    return options.model_copy(update={"group_size": max(asked)})


def _choose(options: Align, model: ModelInfo, target: Target) -> tuple[Judge, Repair]:
    family_of(rewrite(model).model)
    judge, sizes = Judge(model, target.rules), target.tensor_parallel
    group_size = 0 if options.group_size == "auto" else options.group_size
    if found := repairs(judge, sizes, options.strategy, group_size):
        return judge, found[0]
    if others := repairs(judge, sizes, group_size=0):
        cause = (
            f"no repair fits `strategy: {options.strategy}` and `group_size: {options.group_size}`"
        )
        raise refusal(cause, remedy=f"Leave them out. `align` will then {priced(others[0])}.")
    refuse_any(problems_at(judge, sizes))
    cause = "it serves as it is, but its grouped `desc_act` layers cannot be rewritten"
    raise refusal(cause, model.label, "Remove this step.")


def check(options: Align, model: ModelInfo, target: Target) -> Forecast:
    judge, repair = _choose(options, model, target)
    aligned = aligned_layout(judge, repair)
    if judge.model_type in REWRITABLE:
        aligned = replace(aligned, side_files=planned_side_files(model))
    return Forecast(
        aligned,
        options,
        priced(repair) if repair.changes else str(repair),
        facts=target.model_dump(mode="json"),
        warnings=rewrite(model).limits,
        memory=tensor_memory(model),
        disk=aligned.size,
    )


def run(options: Align, job: Job) -> Outcome:
    from quantship.checkpoint.reader import Checkpoint
    from quantship.checkpoint.writer import rewrite_checkpoint
    from quantship.sharding.aligning import aligned_tensors, differences

    source = job.given.open(job.progress)
    judge, repair = _choose(options, source.info, job.target)
    aligned, rewritten = aligned_layout(judge, repair), rewrite(source.info)
    produce = aligned_tensors(source, rewritten, aligned) if repair.changes else source.read
    if judge.model_type in REWRITABLE:
        aligned = replace(aligned, side_files=write_side_files(source.info, job.scratch))
    digests = rewrite_checkpoint(job.output, aligned, produce, job.progress)

    written = Checkpoint(job.output)
    problems = problems_at(Judge(written.info, job.target.rules), job.target.tensor_parallel)
    if problems := problems or list(differences(source, written, job.progress)):
        raise FailedError(*problems[:8])
    metrics = {
        "changes": list(repair.changes),
        "added_bytes": written.info.size - source.info.size,
        "group_size": repair.group_size,
        "tensors_verified": len(written.info.tensors),
    }
    return Outcome(str(repair), metrics, [*source.notes, *rewritten.limits], digests)


STEP = Step("align", 1, "transform", Align, check, run, foresee=foresee)
