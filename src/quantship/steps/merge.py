"""merge: fold a LoRA adapter into its base."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.lora.matching import WEIGHTS, match_adapter
from quantship.lora.settings import CONFIG, read_settings
from quantship.steps.contract import Forecast, Job, Outcome, Step
from quantship.steps.needs import tensor_memory
from quantship.steps.values import Choice, InputFolder, Options, Target

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel


class Merge(Options):
    adapter: InputFolder
    dtype: Annotated[Literal["auto", "float16", "bfloat16", "float32"], Choice] = "auto"


def check(options: Merge, model: ModelInfo, target: Target) -> Forecast:
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    merged = as_dense(model, dtype)
    updates = match_adapter(options.adapter, merged)
    return Forecast(
        merged,
        options.model_copy(update={"dtype": dtype}),
        f"{len(updates)} tensors, into {dtype}",
        inputs={f"adapter/{name}": options.adapter / name for name in (CONFIG, WEIGHTS)},
        memory=tensor_memory(model),
        disk=merged.size,
    )


def fine_tune(options: Merge, base: DenseModel) -> DenseModel:
    """The base with the adapter added in float32, before any rounding."""
    from quantship.lora.merging import merged

    return merged(base, options.adapter, match_adapter(options.adapter, base.info))


def run(options: Merge, job: Job) -> Outcome:
    from quantship.checkpoint.writer import write_checkpoint

    base = job.given.open(job.progress)
    planned = as_dense(base.info, options.dtype)
    changed = len(match_adapter(options.adapter, planned))
    tuned = fine_tune(options, base.dense())
    digests = write_checkpoint(job.output, planned, tuned.load, job.progress)
    metrics = {"tensors_changed": changed, "dtype": options.dtype}
    return Outcome(f"{changed} tensors changed", metrics, base.notes, digests=digests)


STEP = Step(
    "merge", 1, "transform", Merge, check, run, find_model=lambda o: read_settings(o.adapter).base
)
