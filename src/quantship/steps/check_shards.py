"""check-shards: prove that the files split across the target's tensor-parallel ranks."""

from quantship.checkpoint.description import ModelInfo
from quantship.errors import FailedError
from quantship.serving.advice import UNKNOWN_REMEDY, problems_at, verdict
from quantship.serving.fit import GpuVerdict, gpu_verdict
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Options, Target
from quantship.steps.common.resources import tensor_memory
from quantship.system.text import listed


class CheckShards(Options):
    """Prove that the files split across the target's tensor-parallel ranks."""


def _sizes(target: Target) -> str:
    return f"tensor parallel {listed(target.tensor_parallel, most=8)}"


def _on_the_gpu(found: GpuVerdict) -> str:
    is_native = all(support.level == "native" for support in found.schemes.values())
    text = f", runs {'natively' if is_native else 'by a fallback'} on the {found.gpu.name}"
    if short := [ranks for ranks, fit in found.fits.items() if fit.fits is False]:
        return f"{text}, but does not fit at {listed(short, most=8)}"
    return f"{text}, and fits" if all(fit.fits for fit in found.fits.values()) else text


def check(options: CheckShards, model: ModelInfo, target: Target) -> CheckResult:
    unknown = ShardChecker(model, target.rules).unknown  # the planner itself applies the rules
    summary = f"{_sizes(target)}, with the verdict unknown" if unknown else _sizes(target)
    facts = target.facts if target.gpu else target.loading_facts  # `serve` decides what fits
    return CheckResult(model, options, summary, facts=facts, memory=tensor_memory(model))


def run(options: CheckShards, job: Job) -> Outcome:
    from quantship.serving.shards import can_shard, sharding_problems

    checkpoint, sizes = job.given.open(job.progress), job.target.tensor_parallel
    checker = ShardChecker(checkpoint.info, job.target.rules)
    verdicts = {str(size): verdict(checker, size) for size in sizes}
    metrics: dict[str, object] = {
        "tensor_parallel": {size: found.to_json() for size, found in verdicts.items()},
        "rules": checker.rules.release,
    }
    problems, on_gpu = problems_at(checker, sizes), None
    if gpu := job.target.card:
        on_gpu = gpu_verdict(checker, gpu, sizes, job.target.serve)
        metrics["gpu"] = on_gpu.to_json()
        problems += on_gpu.problems
    problems = problems or sharding_problems(checkpoint, checker, sizes, job.progress)
    if problems:
        raise FailedError(*problems[:8], metrics=metrics | {"problems": len(problems)})
    notes = [*checkpoint.notes, *checker.rules.caveats]
    notes += [f"at tensor parallel {n}: {v.warnings[0]}" for n, v in verdicts.items() if v.warnings]
    notes += on_gpu.warnings if on_gpu else []
    where = _sizes(job.target) + (_on_the_gpu(on_gpu) if on_gpu else "")
    metrics["layers_cut"] = sum(
        n for layer, n in checker.layers.items() if can_shard(layer, checker)
    )
    if checker.unknown:
        notes.append(f"Whether it serves is unknown, since {checker.unknown}. {UNKNOWN_REMEDY}")
        return Outcome(f"unknown at {where}", metrics, notes)
    return Outcome(f"splits at {where}", metrics, notes)


STEP = Step("check-shards", 2, "check", CheckShards, check, run)
