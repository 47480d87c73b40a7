"""Whether each checkpoint that a spec ends with will serve on its target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem, RefusedError
from quantship.sharding.advice import priced, problems_at
from quantship.sharding.repairs import repairs
from quantship.sharding.rules import Judge
from quantship.spec.graph import MODEL
from quantship.spec.loading import Spec, StepSpec

_FOR_SERVING = ("quantize", "align", "check-shards", "smoke", "publish")


def judge_ends(
    spec: Spec, models: Mapping[str, ModelInfo], makers: Mapping[str, Sequence[str]]
) -> tuple[list[Problem], list[str]]:
    """Problems and warnings. A spec that only converts, and names no target, gets only warnings."""
    by_id = {step.id: step for step in spec.steps}
    problems: list[Problem] = []
    warnings: list[str] = []
    for maker, users in _ends(spec, makers).items():
        if maker not in models:
            continue
        try:
            judge = Judge(models[maker], spec.target.rules)
        except RefusedError:
            continue  # an unknown layout: the steps that need to know it have said so
        step = by_id.get(maker) or users[0]
        found = [p.within(f"{step.place}: {step.id}") for p in _problems(spec, judge, step, maker)]
        warnings += judge.warnings if judge.is_known else ()
        if spec.names_target or any(user.step.name in _FOR_SERVING for user in users):
            problems += found
        else:
            warnings += [f"{maker}: it will not serve: {problem.message}" for problem in found]
    return problems, warnings


def _ends(spec: Spec, makers: Mapping[str, Sequence[str]]) -> dict[str, list[StepSpec]]:
    """By the step that made each checkpoint: those that serve it, or that leave it as a result."""
    taken = {step.node.source for step in spec.steps}
    ends: dict[str, list[StepSpec]] = {}
    for step in spec.steps:
        serves = step.step.kind != "transform" and step.step.name in _FOR_SERVING
        if serves or step.id not in taken:
            made_by = [s for s in spec.steps if s.id in makers[step.id]]
            ends.setdefault(made_by[-1].id if made_by else MODEL, []).extend([step, *made_by])
    return ends


def _problems(spec: Spec, judge: Judge, step: StepSpec, maker: str) -> Iterator[Problem]:
    sizes = spec.target.tensor_parallel
    problems = problems_at(judge, sizes)
    if problems and (ways := repairs(judge, sizes)):
        # Padding before quantizing lets the solver see the final groups.
        is_first = maker == MODEL or (step.step.name == "quantize" and bool(ways[0].widths))
        where = f"{'above' if is_first else 'below'} `{step.id}`"
        remedy = f"Add this line {where}, to {priced(ways[0])}:\n    - uses: align"
        if step.step.name == "quantize" and not ways[0].widths:
            remedy = f"Set `group_size: {ways[0].group_size}`, which is more accurate. Or: {remedy}"
        problems = [replace(problem, remedy="") for problem in problems]
        problems[-1] = replace(problems[-1], remedy=remedy)
    yield from problems
