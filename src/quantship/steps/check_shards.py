"""check-shards: prove that the files split across the target's tensor-parallel ranks."""

from quantship.checkpoint.description import ModelInfo
from quantship.errors import FailedError, Problem, refuse_any
from quantship.sharding.rules import RULES_VERSION, shard_problems
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.needs import tensor_memory
from quantship.steps.values import Options, Target
from quantship.text import listed


class CheckShards(Options):
    pass


def _problems(model: ModelInfo, target: Target) -> list[Problem]:
    return [problem for size in target.tensor_parallel for problem in shard_problems(model, size)]


def _sizes(target: Target) -> str:
    return f"tensor parallel {listed(target.tensor_parallel, most=8)}"


def check(options: CheckShards, model: ModelInfo, target: Target) -> Forecast:
    refuse_any(_problems(model, target))
    other_rules = f"vLLM {target.vllm} is judged by the rules of vLLM {RULES_VERSION}"
    return Forecast(
        model,
        options,
        _sizes(target),
        facts=target.model_dump(mode="json"),
        warnings=[] if target.is_release(RULES_VERSION) else [other_rules],
        memory=tensor_memory(model),
    )


def run(options: CheckShards, job: Job) -> Outcome:
    from quantship.sharding.cutting import cut_problems

    checkpoint, sizes = job.given.open(job.progress), job.target.tensor_parallel
    if problems := _problems(checkpoint.info, job.target) or cut_problems(
        checkpoint, sizes, job.progress
    ):
        raise FailedError(*problems[:8], metrics={"problems": len(problems)})
    metrics = {
        "tensor_parallel": {str(size): {"ok": True, "problems": []} for size in sizes},
        "rules": RULES_VERSION,
        "layers_cut": len(checkpoint.info.packed),
    }
    return Outcome(f"splits at {_sizes(job.target)}", metrics, checkpoint.notes)


STEP = Step("check-shards", 1, "check", CheckShards, check, run)
