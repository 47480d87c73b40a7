"""quantize: calibrate, solve and pack."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.families import family_of
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import Scheme
from quantship.data.rows import first_rows, sample_rows
from quantship.data.templates import check_tokenizable
from quantship.errors import refuse_any
from quantship.quantization.layout import quantized_layout
from quantship.sharding.rules import GROUP_SIZES, shard_problems
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.needs import block_memory, check_device
from quantship.steps.values import Choice, Device, InputFile, Options, Target, invalid


class Calibration(Options):
    data: InputFile
    samples: PositiveInt = 128
    max_length: Annotated[int, Field(ge=2)] = 2048
    seed: int = 0


class Quantize(Options):
    method: Annotated[Literal["gptq", "rtn"], Choice] = "gptq"
    effort: Annotated[Literal["fast", "best"], Choice] = "best"
    format: Annotated[Literal["gptq", "awq", "compressed-tensors"], Choice] = "gptq"
    bits: Annotated[Literal[4, 8], Choice] = 4
    group_size: Annotated[Literal["auto", 128, 64, 32, -1], Choice] = "auto"
    symmetric: bool | None = None
    calibration: Annotated[
        Calibration | None, BeforeValidator(lambda v: {"data": v} if isinstance(v, str) else v)
    ] = None
    device: Device = "auto"

    unkeyed = frozenset({"device"})

    @model_validator(mode="after")
    def _is_calibrated(self) -> Self:
        if self.method != "rtn" and not self.calibration:
            remedy = "Add `calibration: {data: FILE}`, with rows like the fine-tune's own."
            raise invalid(f"`method: {self.method}` needs calibration data", remedy)
        return self

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, int(self.group_size), bool(self.symmetric))


def _layout(options: Quantize, model: ModelInfo) -> ModelInfo:
    return quantized_layout(model, family_of(model), WRITABLE[options.format], options.scheme)


def _settle(options: Quantize, model: ModelInfo, target: Target) -> Quantize:
    """Fill in what was left open. `auto` is the largest group that serves at every target size."""
    symmetric = options.format == "gptq" if options.symmetric is None else options.symmetric
    calibration = None if options.method == "rtn" else options.calibration
    for size in GROUP_SIZES if options.group_size == "auto" else (options.group_size,):
        update = {"group_size": size, "symmetric": symmetric, "calibration": calibration}
        settled = options.model_copy(update=update)
        layout = _layout(settled, model)
        problems = [p for ranks in target.tensor_parallel for p in shard_problems(layout, ranks)]
        if not any(problem.code == "group" for problem in problems):
            break
    refuse_any(problems)
    return settled


def check(options: Quantize, model: ModelInfo, target: Target) -> Forecast:
    check_device(options.device)
    unused = options.method == "rtn" and options.calibration
    options = _settle(options, model, target)
    if options.calibration:
        check_tokenizable(first_rows(options.calibration.data), model)
    quantized = _layout(options, model)
    return Forecast(
        quantized,
        options,
        _describe(options),
        inputs={"calibration": options.calibration.data} if options.calibration else {},
        warnings=["`method: rtn` does not use `calibration`"] if unused else [],
        memory=block_memory(model, family_of(model), copies=8),
        disk=quantized.size,
    )


def _describe(options: Quantize) -> str:
    method = "rtn" if options.method == "rtn" else f"{options.method} ({options.effort})"
    return f"{method}, {options.bits} bits, group {options.group_size}"


def run(options: Quantize, job: Job) -> Outcome:
    import torch

    from quantship.quantization.export import export, round_layers
    from quantship.quantization.grid import Grid
    from quantship.streaming.workspace import Workspace, choose_device

    source = job.given.open(job.progress)
    dense, planned = source.dense(), _layout(options, source.info)
    grid = Grid(options.scheme, getattr(torch, planned.dtype))
    workspace = Workspace(choose_device(options.device), job.scratch)
    counts = {}
    if data := options.calibration:
        from quantship.data.tokens import token_counts, tokenize
        from quantship.quantization.calibration import solve_blocks
        from quantship.streaming.model import StreamedModel

        job.progress("tokenizing")
        sampled = sample_rows(data.data, data.samples, data.seed)
        rows = tokenize(sampled, source.info, source.path, data.max_length)
        counts = {f"calibration_{name}": count for name, count in token_counts(rows).items()}
        layers = solve_blocks(StreamedModel(dense, workspace), rows, grid, options.effort == "best")
    else:
        layers = round_layers(dense, list(planned.packed), grid, workspace.device)
    done = export(dense, layers, planned, job.output, job.progress)

    metrics = {
        **options.model_dump(include={"method", "format", "bits", "group_size", "symmetric"}),
        **counts,
        "device": str(workspace.device),
        "layers": len(done.errors),
        "mean_layer_error": sum(done.errors.values()) / len(done.errors),
        "bytes": planned.size,
    }
    notes = [*source.notes, *(f"{layer}: {how}" for layer, how in done.recoveries.items())]
    summary = f"{_describe(options)}, on {workspace.device}"
    return Outcome(summary, metrics, notes, {"layer_errors": done.errors}, done.digests)


STEP = Step("quantize", 1, "transform", Quantize, check, run)
