"""smoke: serve the checkpoint with real vLLM, and question it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from quantship.checkpoint.description import ModelInfo
from quantship.data.notes import unused_notes
from quantship.data.prompts import Question, parse_question, read_questions, without_last_reply
from quantship.data.records import read_records
from quantship.data.rows import Row, check_tokenizable, with_system
from quantship.data.shown import RowUse
from quantship.data.template_text import chat_template
from quantship.errors import FailedError, Problem, refusal, refuse_any
from quantship.evaluation.kinds import IN_PROSE, Output, labels_of, output_of
from quantship.evaluation.pooling import read_pooling
from quantship.model.catalog import structure_of
from quantship.serving.chat import as_served, malformed_tools
from quantship.serving.gpus import served_inputs
from quantship.serving.options import parses_tools
from quantship.serving.placement import CPU_STANDS_FOR, local_gpu
from quantship.steps.common.columns import ColumnMap
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.gates import failed_gates
from quantship.steps.common.locations import InputFile, spec_context
from quantship.steps.common.options import (
    BesideSpec,
    Json,
    OneOrMore,
    Options,
    Target,
    TemplateKwargs,
    invalid,
    typed,
)
from quantship.steps.common.resources import block_memory
from quantship.steps.common.served import Served, check_served, context_length, serving
from quantship.storage.digests import digest_of
from quantship.system.text import listed

CPU_NOTE = (
    "No GPU: vLLM ran on quantship's CPU reference kernels. Loading, sharding and the API were "
    "vLLM's own, but its CUDA kernels were not tested."
)
_MISREAD = "vLLM reads these files differently. Check its version, and the quantization config."
_MISPOOLED = f"{_MISREAD} It pools only by the first token, the last or the mean."
_ONLY_FOR_TEXT = ("max_tokens", "stop", "no_loops", "max_logprob_gap")
_FILE_NAME = re.compile(r".+\.(jsonl?|ndjson|[ct]sv|parquet|txt)(\.gz)?", re.IGNORECASE)
_BLOCK_COPIES = 3  # the block that runs, the next one, and room to unpack it


class Tool(Options):
    """A tool in OpenAI's form, or a file of them."""

    file: InputFile | None = None
    definition: Json = None

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, value: Any) -> Any:
        return {"file" if isinstance(value, str | Path) else "definition": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": ["object", "string"]}


def _message(written: dict[str, Any]) -> dict[str, Any]:
    """Type a message's values, such as a call's arguments. Its words stay as they were written."""
    words = written.get("content")
    return dict(typed(written)) | ({"content": str(words)} if isinstance(words, str) else {})


Tools = Annotated[tuple[Tool, ...], OneOrMore]
Message = Annotated[dict[str, Any], AfterValidator(_message)]


class Prompt(Options):
    ask: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[tuple[Message, ...], Field(min_length=1)] | None = None
    expect: Annotated[str, Field(min_length=1)] | None = None
    image: InputFile | None = None
    tools: Tools | None = None
    chat_template_kwargs: TemplateKwargs | None = None

    shorthand = "ask"

    @model_validator(mode="after")
    def _asks_once(self) -> Self:
        if (self.ask is None) == (self.messages is None):
            remedy = "Give `ask` for a question, or `messages` for a whole chat."
            raise invalid("a prompt needs exactly one of `ask` and `messages`", remedy)
        return self


class Require(Options):
    stop: bool = True
    no_loops: bool = True
    max_logprob_gap: PositiveFloat = 0.15
    max_output_gap: PositiveFloat = 0.15  # in its place, for scores and embeddings


class Smoke(Served, BesideSpec):
    """Serve the checkpoint with real vLLM, and question it."""

    prompts: Annotated[tuple[Prompt, ...], OneOrMore] = ()
    data: Annotated[tuple[InputFile, ...], OneOrMore] = ()
    columns: ColumnMap = Field(default_factory=dict)
    system: str | None = None
    tools: Tools | None = None
    max_tokens: PositiveInt | None = None
    require: Require = Require()

    unkeyed = frozenset({"data"})  # their contents are keyed instead

    @model_validator(mode="before")
    @classmethod
    def _with_files_as_data(cls, value: Any, info: ValidationInfo) -> Any:
        """Take a file's name among `prompts` for `data`, and not for a question."""
        if not isinstance(value, dict) or "prompts" not in value:
            return value
        prompts, data = (_as_list(value.get(name, [])) for name in ("prompts", "data"))
        if not (files := [p for p in prompts if _names_a_file(p, spec_context(info).folder)]):
            return value
        return value | {"prompts": [p for p in prompts if p not in files], "data": data + files}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _names_a_file(prompt: Any, folder: Path) -> bool:
    if not isinstance(prompt, str | Path) or not _FILE_NAME.fullmatch(name := str(prompt)):
        return False
    return " " not in name or os.path.isfile(folder / name)  # noqa: PTH113 - never raises


def _definitions(tools: Sequence[Tool] | None) -> list[Any]:
    def of(tool: Tool) -> list[Any]:
        return [record for _, record in read_records(tool.file)] if tool.file else [tool.definition]

    return [definition for tool in tools or () for definition in of(tool)]


def _questions(options: Smoke, model: ModelInfo) -> tuple[list[Question], list[str]]:
    """The spec's prompts and its files', with the step's tools and system prompt; and notes."""
    questions = [_question(p, f"prompt {n}", options) for n, p in enumerate(options.prompts, 1)]
    notes: list[str] = []
    for file in options.data:
        questions += (read := read_questions(file, options.columns, notes))
        notes += unused_notes([question.chat for question in read if question.chat], model)
    output = output_of(model)
    tools = _definitions(options.tools)

    def completed(question: Question, number: int) -> Question:
        if not (question.chat or options.system or tools):
            return question
        chat = with_system(question.row(f"prompt {number}"), options.system)
        chat = replace(chat, tools=chat.tools or tools or None)
        return replace(question, chat=without_last_reply(chat) if output == "tokens" else chat)

    return [completed(question, number) for number, question in enumerate(questions, 1)], notes


def _question(prompt: Prompt, place: str, options: Smoke) -> Question:
    record = {
        "ask": prompt.ask,
        "messages": prompt.messages and list(prompt.messages),
        "image": prompt.image and str(prompt.image),
        "tools": _definitions(prompt.tools) or None,
        "chat_template_kwargs": prompt.chat_template_kwargs,
    }
    return replace(parse_question(record, place, options.folder), expect=prompt.expect)


def first_row(options: Smoke, model: ModelInfo, target: Target) -> RowUse | None:
    if not options.data:
        return None
    question, place = _questions(options, model)[0][len(options.prompts)], str(options.data[0])
    is_chat = chat_template(model) and (question.chat or output_of(model) == "tokens")
    row = as_served(question.row(place)) if is_chat else Row(place, text=question.text)
    return RowUse(row, "prompt", None, target.chat_template_kwargs)


def check(options: Smoke, model: ModelInfo, target: Target) -> CheckResult:
    structure_of(model)  # vLLM's numbers are compared with those of our own run
    questions, notes = _questions(options, model)
    output = output_of(model)
    refuse_any(_inapplicable(options, questions, model, output))
    if output == "embedding":
        read_pooling(model)
    served = check_served(options, model, target)
    chats = [question.chat for question in questions if question.chat]
    # A language model with no template is asked the words alone, without the system prompt.
    turns = 2 if output == "tokens" and options.system else 1
    needing = [c for c in chats if c.images or c.tools or len(c.messages) > turns]
    check_tokenizable(needing if output == "tokens" else chats, model)
    refuse_any(problem for chat in chats for problem in malformed_tools(chat))
    arguments = [*target.serve_flags, *options.args, *(options.command or ())]
    if any(chat.tools for chat in chats) and not parses_tools(model, arguments):
        remedy = (
            "Add `tool_call_parser` to `target.serve`. `quantship init` finds the one that fits."
        )
        raise refusal("vLLM refuses a prompt with tools unless it has a parser", remedy=remedy)
    if target.serve.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        cause = "with this `logprobs_mode`, vLLM's numbers cannot be compared with ours"
        raise refusal(cause, "target.serve", "Remove it, and add it to the serve line later.")

    tools = [*(options.tools or ()), *(t for p in options.prompts for t in p.tools or ())]
    files = {
        "data": options.data,
        "tools": [tool.file for tool in tools if tool.file],
        "image": [image for chat in chats for image in chat.image_files],
    }
    # A key ignores the order of a mapping's entries, which a template does not.
    wording = {"chats": digest_of([repr((c.messages, c.tools)) for c in chats])} if chats else {}
    noted = {"data_notes": len(notes)} if notes else {}  # such as a row that is left out
    expecting = sum(bool(question.expect) for question in questions)
    own = f", with {len(questions)} of your prompts ({expecting} with `expect`)"
    return replace(
        served,
        summary=served.summary + (own if options.data else ""),
        inputs={f"{kind} {n}": path for kind in files for n, path in enumerate(files[kind], 1)},
        facts={**served.facts, **wording, **noted, **_rounding_facts(model)},
        warnings=[*served.warnings, *notes],
        memory=max(served.memory, block_memory(model, _BLOCK_COPIES)),
    )


def _rounding_facts(model: ModelInfo) -> dict[str, Any]:
    """What our reading rounds besides the weights depends on the GPU, so the key must too."""
    gpu = local_gpu() or CPU_STANDS_FOR
    is_rounded = any(served_inputs(packing.scheme, gpu) for packing in model.packings)
    return {"rounded_as": gpu.name} if is_rounded or model.kv_cache else {}


def _rounded_otherwise(model: ModelInfo, target: Target) -> list[str]:
    """Note the schemes whose activations the target's GPU treats otherwise than this server."""
    here, there = local_gpu() or CPU_STANDS_FOR, target.card
    schemes = {packing.scheme for packing in model.packings if packing.format != "mxfp4"}
    unlike = sorted(s.label for s in schemes if served_inputs(s, here) != served_inputs(s, there))
    if not there or not unlike:
        return []
    return [f"The {there.name} rounds the activations of {listed(unlike)} otherwise than here."]


def _inapplicable(
    options: Smoke, questions: Sequence[Question], model: ModelInfo, output: Output
) -> Iterator[Problem]:
    """Yield a problem for each option that was given, and means nothing for this kind of model."""
    kind, require = IN_PROSE[output], options.require
    given = options.model_fields_set | {n for n in require.model_fields_set if getattr(require, n)}
    for name in ("max_output_gap",) if output == "tokens" else _ONLY_FOR_TEXT:
        if name in given:
            yield Problem(f"`{name}` does not apply to {kind}", remedy="Remove it.")
    if options.tools and not questions:
        yield Problem("`tools` go only with your own prompts", remedy="Add `prompts` or `data`.")
    if options.columns and not options.data:
        yield Problem("`columns` applies only to `data`", remedy="Remove it.")
    if output == "tokens":
        return
    if any(question.chat and question.chat.tools for question in questions):
        yield Problem(f"`tools` do not apply to {kind}", remedy="Remove them.")
    for expect in (question.expect for question in questions if question.expect):
        if output in ("scores", "embedding"):
            yield Problem(f"`expect` does not apply to {kind}", remedy="Remove it.")
        elif expect not in (labels := labels_of(model)):
            remedy = f"Its labels are {listed(labels, most=12)}. `merge` can name them: `labels`."
            yield Problem("`expect` is no label of this classifier", remedy=remedy, quote=expect)


def _disagreements(
    require: Require, output: Output, gaps: Mapping[str, float], is_rounded: bool
) -> Iterator[Problem]:
    """Apply the limit on the gap to each probe, so that a failure names its prompt."""
    for probe, gap in gaps.items():
        if output == "tokens":
            metric, remedy = "logprob_gap", _MISREAD
            cause = f"vLLM's log-probabilities differ from ours by {gap:.3f} a token"
        else:
            metric, remedy = "output_gap", _MISPOOLED if output == "embedding" else _MISREAD
            cause = f"vLLM's result differs from ours by {gap:.3f} of its size"
        if is_rounded:
            cause += " more than rounded activations explain"
        for gate in failed_gates(require, {metric: gap}):
            yield Problem(f"{cause}, over {gate.limit}", probe, remedy)


def run(options: Smoke, job: Job) -> Outcome:
    from quantship.serving.pooling import run_pooling_test
    from quantship.serving.scales import scale_problems
    from quantship.serving.smoke import SmokeTest, run_smoke_test

    checkpoint, ranks = job.given.open(job.progress), options.tensor_parallel or 1
    if problems := list(scale_problems(checkpoint)):  # a small fault would hide in FP4's noise
        raise FailedError(*problems)
    require, output = options.require, output_of(checkpoint.info)
    questions, data_notes = _questions(options, checkpoint.info)
    test = SmokeTest(
        questions,
        context_length(checkpoint.info, job.target),
        job.target.chat_template_kwargs,
        block_memory(checkpoint.info, _BLOCK_COPIES),
        options.max_tokens,
        require.stop,
        require.no_loops,
    )
    run_test = run_smoke_test if output == "tokens" else run_pooling_test
    found = run_test(checkpoint, test, partial(serving, options, job), job.scratch, job.progress)
    untried = [size for size in job.target.tensor_parallel if size != ranks]
    metrics = {**found.metrics, "tensor_parallel": ranks, "not_served_at": untried}
    disagreements = _disagreements(require, output, found.gaps, "rounding_gap" in metrics)
    if problems := [*disagreements, *found.problems]:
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
    notes += [*data_notes, *_rounded_otherwise(checkpoint.info, job.target)]
    if not job.target.is_release(version.partition("+")[0]):
        notes.append(f"It was served by vLLM {version}, but the target is {job.target.vllm}.")
    verb = {"tokens": "answered", "embedding": "embedded"}.get(output, "scored")
    summary = f"vLLM {version} {verb} {len(metrics['replies'])} prompts at tensor parallel {ranks}"
    return Outcome(summary, metrics, notes)


STEP = Step("smoke", 2, "check", Smoke, check, run, first_row=first_row)
