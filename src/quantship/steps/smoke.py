"""smoke: serve the checkpoint with real vLLM, and question it."""

import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)

from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Row, check_tokenizable, require_tokenizer
from quantship.errors import FailedError, Problem, refusal, refuse_any
from quantship.evaluation.kinds import IN_PROSE, Output, labels_of, output_of
from quantship.evaluation.pooling import read_pooling
from quantship.model.catalog import structure_of
from quantship.serving import VLLM
from quantship.serving.advice import problems_at
from quantship.serving.cpu_plugin import VLLM_VERSION
from quantship.serving.placement import cpu_memory, size_to_serve, unsupported_on_cpu
from quantship.serving.rules import ShardChecker
from quantship.steps.common.contract import CheckResult, Gpus, Job, Outcome, Step
from quantship.steps.common.gates import failed_gates
from quantship.steps.common.locations import InputFile, beside_spec, spec_context
from quantship.steps.common.options import OneOrMore, Options, Target, invalid
from quantship.steps.common.resources import INTERPRETER_BYTES
from quantship.system.machine import gpu_count, require_driver
from quantship.system.text import listed

CPU_NOTE = (
    "No GPU: vLLM ran on quantship's CPU reference kernels. Loading, sharding and the API were "
    "vLLM's own, but its CUDA kernels were not tested."
)
_MISREAD = "vLLM reads these files differently. Check its version, and the quantization config."
_MISPOOLED = f"{_MISREAD} It pools only by the first token, the last or the mean."
_ONLY_FOR_TEXT = ("max_tokens", "stop", "no_loops", "max_logprob_gap")


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _runnable(words: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    if spec_context(info).deploying:
        return words
    program = str(beside_spec(Path(words[0]), info)) if "/" in words[0] else words[0]
    if not shutil.which(program):
        remedy = "Install it, or leave `command` out to use quantship's own vLLM."
        raise invalid(f"there is no program `{program}`", remedy)
    return (program, *(words[1:] or (["serve"] if Path(program).name == "vllm" else [])))


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]


class Prompt(Options):
    ask: Annotated[str, Field(min_length=1)]
    expect: Annotated[str, Field(min_length=1)] | None = None
    image: InputFile | None = None

    shorthand = "ask"


class Require(Options):
    stop: bool = True
    no_loops: bool = True
    max_logprob_gap: PositiveFloat = 0.15
    max_output_gap: PositiveFloat = 0.15  # in its place, for scores and embeddings


class Smoke(Options):
    """Serve the checkpoint with real vLLM, and question it."""

    prompts: Annotated[tuple[Prompt, ...], OneOrMore] = ()
    system: str | None = None
    command: Annotated[Words, Field(min_length=1), AfterValidator(_runnable)] | None = None
    args: Words = ()
    tensor_parallel: PositiveInt | None = None
    max_tokens: PositiveInt = 256
    require: Require = Require()


def check(options: Smoke, model: ModelInfo, target: Target) -> CheckResult:
    if not options.command and not target.is_release(VLLM_VERSION):
        cause = f"the target is vLLM {target.vllm}, and quantship installs only {VLLM_VERSION}"
        raise refusal(cause, remedy=f"Give this step a `command` that runs vLLM {target.vllm}.")
    structure_of(model)  # vLLM's numbers are compared with those of our own run
    refuse_any(_inapplicable(options, model, output := output_of(model)))
    if output == "embedding":
        read_pooling(model)
    require_tokenizer(model)
    images = {f"image {n}": p.image for n, p in enumerate(options.prompts, 1) if p.image}
    check_tokenizable([Row(name, images=(image,)) for name, image in images.items()], model)
    if output != "tokens" and (options.system or images):  # these are sent as chats
        check_tokenizable([Row("prompts", messages=({"role": "user"},))], model)
    gpus = gpu_count()
    if gpus and not options.command:  # the locked vLLM is built for CUDA 13, whatever our torch is
        require_driver(13, f"vLLM {VLLM_VERSION}", "Or give this step a `command` for your vLLM.")
    if not gpus and not options.command and (lacking := unsupported_on_cpu(model)):
        cause = f"there is no GPU, and quantship's CPU kernels have no {lacking}"
        raise refusal(cause, remedy="Run this step on a machine with a GPU.")
    checker = ShardChecker(model, target.rules)
    ranks = options.tensor_parallel or size_to_serve(checker, target.tensor_parallel, gpus)
    if gpus and ranks > gpus:
        cause = f"`tensor_parallel: {ranks}` needs {ranks} GPUs, and this machine shows {gpus}"
        raise refusal(cause, remedy="Leave it out, to serve at the largest size that fits.")
    if ranks not in target.tensor_parallel:  # the planner judges those
        refuse_any(problems_at(checker, [ranks]))
    return CheckResult(
        model,
        options.model_copy(update={"tensor_parallel": ranks}),
        f"vLLM on {'GPU' if gpus else 'CPU'} at tensor parallel {ranks}",
        inputs=images,
        facts={"gpu": bool(gpus), **target.model_dump(mode="json")},
        memory=INTERPRETER_BYTES * 4 * ranks if gpus else cpu_memory(model, ranks),
        disk_elsewhere={} if options.command else VLLM.disk_needed,
        gpus=Gpus(ranks if gpus else 0),
    )


def _inapplicable(options: Smoke, model: ModelInfo, output: Output) -> Iterator[Problem]:
    """Yield a problem for each option that was given, and means nothing for this kind of model."""
    kind, require = IN_PROSE[output], options.require
    given = options.model_fields_set | {n for n in require.model_fields_set if getattr(require, n)}
    for name in ("max_output_gap",) if output == "tokens" else _ONLY_FOR_TEXT:
        if name in given:
            yield Problem(f"`{name}` does not apply to {kind}", remedy="Remove it.")
    for expect in (prompt.expect for prompt in options.prompts if prompt.expect):
        if output in ("scores", "embedding"):
            yield Problem(f"`expect: {expect}` does not apply to {kind}", remedy="Remove it.")
        elif output != "tokens" and expect not in (labels := labels_of(model)):
            remedy = f"Its labels are {listed(labels, most=12)}. `merge` can name them: `labels`."
            yield Problem(f"`expect: {expect}` is no label of this classifier", remedy=remedy)


def _disagreements(
    require: Require, output: Output, gaps: Mapping[str, float]
) -> Iterator[Problem]:
    """Apply the limit on the gap to each probe, so that a failure names its prompt."""
    for probe, gap in gaps.items():
        if output == "tokens":
            metric, remedy = "logprob_gap", _MISREAD
            cause = f"vLLM's log-probabilities differ from ours by {gap:.3f} a token"
        else:
            metric, remedy = "output_gap", _MISPOOLED if output == "embedding" else _MISREAD
            cause = f"vLLM's result differs from ours by {gap:.3f} of its size"
        for gate in failed_gates(require, {metric: gap}):
            yield Problem(f"{cause}, over {gate.limit}", probe, remedy)


def run(options: Smoke, job: Job) -> Outcome:
    from quantship.serving.pooling import run_pooling_test
    from quantship.serving.probes import Question
    from quantship.serving.server import Server, ServerOptions, running_server
    from quantship.serving.smoke import SmokeTest, run_smoke_test

    checkpoint, ranks = job.given.open(job.progress), options.tensor_parallel or 1

    def start_server(max_length: int) -> AbstractContextManager[Server]:
        chosen = ServerOptions(job.target.rules, max_length, ranks, options.command, options.args)
        return running_server(checkpoint.path, chosen, job.scratch, job.progress)

    questions = [Question(p.ask, p.expect, p.image, options.system) for p in options.prompts]
    require, output = options.require, output_of(checkpoint.info)
    if output == "tokens":
        test = SmokeTest(questions, options.max_tokens, require.stop, require.no_loops)
        found = run_smoke_test(checkpoint, test, start_server, job.scratch, job.progress)
    else:
        found = run_pooling_test(checkpoint, questions, start_server, job.scratch, job.progress)
    untried = [size for size in job.target.tensor_parallel if size != ranks]
    metrics = {**found.metrics, "tensor_parallel": ranks, "not_served_at": untried}
    if problems := [*_disagreements(require, output, found.gaps), *found.problems]:
        raise FailedError(*problems, metrics=metrics)

    version, on_cpu = metrics["vllm"], metrics["cpu_reference_kernels"]
    notes = [CPU_NOTE, *found.notes] if on_cpu else list(found.notes)
    if require.no_loops and output == "tokens":
        notes += [
            f"The {name} prompt got a loop, but its rewording did not."
            for name in metrics["looped"]
        ]
    if larger := [size for size in untried if size > ranks]:
        notes.append(f"It was not served at tensor parallel {listed(larger)}.")
    if not job.target.is_release(version.partition("+")[0]):
        notes.append(f"It was served by vLLM {version}, but the target is {job.target.vllm}.")
    verb = {"tokens": "answered", "embedding": "embedded"}.get(output, "scored")
    summary = f"vLLM {version} {verb} {len(metrics['replies'])} prompts at tensor parallel {ranks}"
    return Outcome(summary, metrics, notes)


STEP = Step("smoke", 1, "check", Smoke, check, run)
