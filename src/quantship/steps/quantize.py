"""quantize: calibrate, solve and pack."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from quantship.checkpoint.description import ModelInfo, as_dense, with_method
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.data.rows import Sample
from quantship.errors import FailedError, Problem, refuse_any
from quantship.model.catalog import structure_of
from quantship.quantization.engines import ENGINES
from quantship.quantization.layout import quantized_layout
from quantship.quantization.memory import (
    CPU_STACK_BYTES,
    embedding_memory,
    footprint,
    guidance_memory,
    written_tokens,
)
from quantship.serving.architectures import ARCHITECTURES
from quantship.serving.layers import Layer
from quantship.serving.rules import ShardChecker, repacked
from quantship.serving.versions import GROUP_SIZES
from quantship.steps.check_shards import CheckShards
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Choice, Device, OneOrMore, Options, Target, invalid
from quantship.steps.common.resources import INTERPRETER_BYTES, block_memory, gpus_for
from quantship.steps.common.sampling import (
    Sampling,
    check_rows,
    encode_rows,
    sampled,
    sampling_facts,
)
from quantship.steps.common.served import served_part
from quantship.steps.publish import Publish
from quantship.system.files import stamp
from quantship.system.machine import gpu_count, total_memory
from quantship.system.text import size_text

MOST_WORKERS = 64


class Quantize(Options):
    """Quantize the language model's linear layers with GPTQ, AWQ or plain rounding."""

    method: Annotated[Literal["gptq", "awq", "rtn"] | None, Choice] = None
    effort: Annotated[Literal["fast", "best", "max"], Choice] = "best"
    format: Annotated[Literal["gptq", "awq", "compressed-tensors"] | None, Choice] = None
    bits: Annotated[Literal[4, 8], Choice] = 4
    group_size: Annotated[Literal["auto", 128, 64, 32, -1], Choice] = "auto"
    symmetric: bool | None = None
    calibration: Sampling | None = None
    skip: Annotated[tuple[str, ...], OneOrMore] = ()
    engine: Annotated[Literal["quantship", "autoawq", "auto-gptq"], Choice] = "quantship"
    trust_remote_code: bool = False
    device: Device = "auto"
    workers: Annotated[int, Field(ge=1, le=MOST_WORKERS)] | None = None

    unkeyed = frozenset({"device", "trust_remote_code", "workers"})

    @model_validator(mode="after")
    def _is_calibrated(self) -> Self:
        if self.method != "rtn" and not self.calibration:
            remedy = "Add `calibration: {data: FILE}`, with rows like the fine-tune's own."
            raise invalid("every method but `rtn` needs calibration data", remedy)
        return self


def resolve_options(options: Quantize, model: ModelInfo, followers: Sequence[Options]) -> Quantize:
    """Skip experts that vLLM cannot load packed, if the spec goes on to serve them."""
    is_served = any(isinstance(f, CheckShards | Publish) or served_part(f) for f in followers)
    if is_served and _has_unloadable_experts(model) and "experts" not in options.skip:
        return options.model_copy(update={"skip": (*options.skip, "experts")})
    return options


def _has_unloadable_experts(model: ModelInfo) -> bool:
    architecture = ARCHITECTURES.get(str(model.config.get("model_type")))
    return bool(architecture and architecture.packed_experts == "none")


def _scheme(options: Quantize) -> Scheme:
    return Scheme(options.bits, int(options.group_size), bool(options.symmetric))


def _layout(options: Quantize, model: ModelInfo) -> ModelInfo:
    scheme = _scheme(options)
    layout = quantized_layout(model, WRITABLE[str(options.format)], scheme, options.skip)
    return with_method(layout, str(options.method))


def _with_defaults(options: Quantize) -> Quantize:
    engine = ENGINES.get(options.engine)
    method = options.method or (engine.method if engine else "gptq")
    format = options.format or ("awq" if method == "awq" and options.bits == 4 else "gptq")
    symmetric = options.symmetric
    if symmetric is None:
        symmetric = engine.symmetric if engine else format == "gptq" or options.bits == 8
    calibration = None if method == "rtn" else options.calibration
    update = {
        "method": method,
        "format": format,
        "symmetric": symmetric,
        "calibration": calibration,
    }
    return options.model_copy(update=update)


def _is_solved_here(options: Quantize) -> bool:
    return options.method != "rtn" and options.engine not in ENGINES


def _workers(options: Quantize) -> int | None:
    """None is one for each GPU that no other step holds."""
    return options.workers if _is_solved_here(options) else 1


def _conflicts(options: Quantize, model: ModelInfo) -> Iterator[Problem]:
    if options.bits not in WRITABLE[str(options.format)].bits:
        cause = f"the {options.format} format cannot hold {options.bits} bits"
        yield Problem(cause, remedy="Set `format: gptq` or `format: compressed-tensors`.")
    if options.format == "gptq" and not options.symmetric:
        cause = "vLLM serves the gptq format only if it is symmetric"
        yield Problem(cause, remedy="Set `format: awq` or `format: compressed-tensors`.")
    if (options.workers or 1) > 1 and not _is_solved_here(options):
        cause = "`workers` share calibration, which `method: rtn` and other engines do not split"
        yield Problem(cause, remedy="Leave `workers` out.")
    if not (engine := ENGINES.get(options.engine)):
        return
    has_cuda = options.device != "cpu" and gpu_count() > 0
    needs = {
        f"`method: {engine.method}`": options.method == engine.method,
        f"`symmetric: {str(engine.symmetric).lower()}`": options.symmetric == engine.symmetric,
        f"`bits` of {' or '.join(map(str, engine.bits))}": options.bits in engine.bits,
        "no `skip`": not options.skip,
        f"a model of type {', '.join(engine.families)}": model.config["model_type"]
        in engine.families,
        "a CUDA device": has_cuda or not engine.needs_cuda,
    }
    for need in (need for need, met in needs.items() if not met):
        remedy = "Leave `engine` out, to use quantship's own."
        yield Problem(f"`engine: {engine.name}` needs {need}", remedy=remedy)


def _candidates(asked: Quantize) -> Iterator[Quantize]:
    """Yield each way to settle what the spec leaves open, the usual one first."""
    usual = _with_defaults(asked)
    formats = [usual.format] if asked.format else [usual.format, "compressed-tensors"]
    storages = [(format, usual.symmetric) for format in formats]
    if asked.symmetric is None and asked.engine not in ENGINES:
        storages.append((formats[-1], True))
    for format, symmetric in dict.fromkeys(storages):
        for size in GROUP_SIZES if asked.group_size == "auto" else (asked.group_size,):
            update = {"format": format, "symmetric": symmetric, "group_size": size}
            yield usual.model_copy(update=update)


def _settled(asked: Quantize, model: ModelInfo, target: Target) -> tuple[Quantize, ModelInfo]:
    """Choose the format and group size, and describe the result.

    That is the usual format unless only another serves, and the largest group that serves at every
    target size, on the fast kernels if any does. Failing that it is the largest that fits whole
    layers, and `align` has to pad them.
    """
    usual, *others = _candidates(asked)
    layout = _layout(usual, model)
    checker, sizes = ShardChecker(layout, target.rules), target.tensor_parallel
    shapes = {packing.shape: name for name, packing in reversed(list(layout.packed.items()))}

    def layers(options: Quantize) -> list[Layer]:
        return [repacked(x, str(options.format), _scheme(options)) for x in checker.layers]

    def misfits(options: Quantize) -> list[Problem]:
        """The faults of whole layers, for which the files could not even be written."""
        if not checker.uncovered:
            found = checker.layer_problems(layers(options), [1])
            return [problem for problem in found if problem.code in ("group", "packing")]
        format, scheme = str(options.format), _scheme(options)
        return [p for shape, name in shapes.items() for p in _misfits(name, shape, format, scheme)]

    def faults(options: Quantize) -> tuple[bool, ...]:
        own = layers(options)
        found = {p.place for p in checker.layer_problems(own, sizes) if p.code != "packed-experts"}
        return (
            bool(misfits(options)),
            any(p.code == "format" for p in checker.layer_problems(own, [1])),
            any(x.module in found and x.kind not in checker.architecture.widths for x in own),
            bool(found),
            (options.format, options.symmetric) != (usual.format, usual.symmetric),
            any(checker.parts_experts(own, ranks) for ranks in sizes),
            any("experts" in why for ranks in sizes for why in checker.slow_kernels(ranks, own)),
        )

    best = min([usual, *others], key=faults)
    remedy = "Leave `group_size` out, or put `- uses: align` above this step to pad the MLP."
    if checker.uncovered:
        remedy = "Leave `group_size` out, set it to -1, or add this layer to `skip`."
    refuse_any(replace(problem, remedy=remedy) for problem in misfits(best)[:1])
    return best, layout if best is usual else _layout(best, model)


def _misfits(name: str, shape: tuple[int, ...], format: str, scheme: Scheme) -> Iterator[Problem]:
    """Yield the reasons that a whole layer cannot be packed, in a model of any type."""
    (outputs, inputs), group, per_word = shape, scheme.group_size, 32 // scheme.bits
    if group != PER_CHANNEL and inputs % group:
        yield Problem(f"{inputs} inputs are not a multiple of the group size {group}", name)
    if inputs % per_word:
        yield Problem(f"{inputs} inputs do not fill words of {per_word} values", name)
    if outputs % per_word and not (format == "compressed-tensors" and scheme.symmetric):
        yield Problem(f"{outputs} outputs do not fill words of {per_word} values", name)


def check(options: Quantize, model: ModelInfo, target: Target) -> CheckResult:
    structure, warnings = structure_of(model), []
    if options.method == "rtn" and options.calibration:
        warnings.append("`method: rtn` does not use `calibration`")
    refuse_any(_conflicts(_with_defaults(options), model))
    (options, quantized), inputs = _settled(options, model, target), {}
    if _has_unloadable_experts(model) and "experts" in options.skip:
        warnings.append("its experts stay in 16 bits, since vLLM does not load them as integers")
    if options.calibration:
        inputs = check_rows(options.calibration, "calibration", model, options.trust_remote_code)
    gpus = gpus_for(options.device, _workers(options))
    memory, disk, installs = block_memory(model, copies=3), quantized.size, {}
    if options.calibration and _is_solved_here(options):
        dense = as_dense(model, model.dtype)
        tokens = _most_tokens(options.calibration, has_towers=bool(structure.towers))
        memory = _memory(options, dense, tokens, on_gpu=gpus.count > 0)
        disk *= 4 if options.effort == "max" else 2  # each walk's result, and its journal
        if options.effort == "max" and gpus.count:
            size = size_text(guidance_memory(dense, itemsize=2))
            warnings.append(f"`effort: max` holds the whole model, and needs {size} on each GPU")
    if engine := ENGINES.get(options.engine):
        memory += (whole := as_dense(model, model.dtype).size)
        disk += whole
        installs = engine.environment.disk_needed
    return CheckResult(
        replace(quantized, is_quantized_here=True),
        options,
        _describe(options),
        inputs=inputs,
        facts=sampling_facts(options.calibration, target) if options.calibration else {},
        warnings=warnings,
        memory=memory,
        disk=disk,
        disk_elsewhere=installs,
        gpus=gpus,
    )


def _most_tokens(sampling: Sampling, has_towers: bool) -> int:
    """An upper bound that reads no row. Plain text has at least a byte for each token."""
    most, file = sampling.samples * sampling.max_length, sampling.data
    is_plain = file.suffix.lower() in (".jsonl", ".json", ".csv", ".tsv", ".txt")
    return min(most, file.stat().st_size) if is_plain and not has_towers else most


def _memory(options: Quantize, dense: ModelInfo, tokens: int, on_gpu: bool) -> int:
    """Main memory. Activations count until they would go to disk, though a GPU may hold them."""
    streams, itemsize = 1 if options.effort == "fast" else 2, 2 if on_gpu else 4
    block = footprint(dense, streams, itemsize)
    each = block.weights if on_gpu else block.working(block.stack_size(CPU_STACK_BYTES))
    each = max(each, embedding_memory(dense, itemsize))
    if options.effort == "max":
        tokens += written_tokens(tokens)
        each += guidance_memory(dense, itemsize, weights=not on_gpu)
    activations = min(tokens * block.features_per_token * itemsize, total_memory() // 3)
    workers = options.workers or (gpu_count() if on_gpu else 1)
    return workers * (INTERPRETER_BYTES + each) + activations


def _describe(options: Quantize) -> str:
    how = options.engine if options.engine in ENGINES else options.effort
    method = "rtn" if options.method == "rtn" else f"{options.method} ({how})"
    return f"{method}, {options.bits} bits, group {options.group_size}, as {options.format}"


def _stamps(job: Job, sample: Sample) -> dict[Path, object]:
    """Stamp the model's files and the images, and see that the model is still what was hashed."""
    folder, images = job.given.path, (image for row in sample.rows for image in row.images)
    files = (*(folder / name for name in job.given.files), *images)
    stamps: dict[Path, object] = {path: stamp(path) for path in files}
    if name := job.digests.damage(folder, job.given.files, job.progress):
        remedy = "Wait until nothing writes to it, and run again."
        raise FailedError(Problem("this file changed during the run", str(folder / name), remedy))
    return stamps


def run(options: Quantize, job: Job) -> Outcome:
    started = time.time()  # imports are part of the run, of which the journal may take a share
    from quantship.quantization.job import Request, quantize

    source = job.given.open(job.progress)
    sample, rows = None, None
    if sampling := options.calibration:
        sample, trusted = sampled(sampling), options.trust_remote_code
        rows = partial(encode_rows, sample, sampling, trusted=trusted, target=job.target)
    request = Request(
        source=source.path,
        digest=job.given.digest,
        planned=_layout(options, source.info),
        rows=rows,
        method=ENGINES.get(options.engine) or str(options.method),
        effort=options.effort,
        output=job.output,
        scratch=job.scratch,
        journal=job.journal,
        started=started,
        read=_stamps(job, sample) if sample else {},
    )
    done = quantize(request, options.device, _workers(options), job.progress)
    shown = {"method", "format", "bits", "group_size", "symmetric", "engine"}
    metrics = options.model_dump(include=shown) | done.metrics
    summary = f"{_describe(options)}, on {metrics['device']}"
    if sample:
        metrics["calibration_rows_in_file"] = sample.available
        kept = f"{len(sample.rows)} of {sample.available:,} rows"
        summary += f", from {kept} ({metrics['calibration_tokens']:,} tokens)"
    return Outcome(summary, metrics, done.notes, done.digests)


STEP = Step("quantize", 3, "transform", Quantize, check, run, resolve_options=resolve_options)
