"""dequantize: any supported quantized checkpoint as plain weights."""

from collections import Counter
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.model.catalog import mixtures_to_restack
from quantship.model.stacks import restacked, restacked_weights
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Dtype, Options, Target
from quantship.steps.common.resources import tensor_memory


class Dequantize(Options):
    """Write a quantized checkpoint as plain weights."""

    dtype: Dtype = "auto"


def _layers(model: ModelInfo) -> dict[str, int]:
    return dict(Counter(f"{p.scheme.bits}-bit {p.format}" for p in model.packed.values()))


def _describe(model: ModelInfo, dtype: str) -> str:
    layers = " and ".join(f"{count} {kind}" for kind, count in _layers(model).items())
    return f"{layers or 'no quantized'} layers, to {dtype}"


def check(options: Dequantize, model: ModelInfo, target: Target) -> CheckResult:
    dtype = options.dtype
    if dtype == "auto":
        dtype = "float16" if model.dtype == "float16" else "bfloat16"
    dense = restacked(as_dense(model, dtype), mixtures_to_restack(model))
    return CheckResult(
        dense,
        Dequantize(dtype=dtype),
        _describe(model, dtype),
        warnings=[] if model.packed else ["nothing is quantized, so this only makes a copy"],
        memory=tensor_memory(model),
        disk=dense.size,
    )


def run(options: Dequantize, job: Job) -> Outcome:
    from quantship.checkpoint.writer import rewrite_checkpoint

    stored = job.given.open(job.progress)
    weights = replace(stored.dense(), info=as_dense(stored.info, options.dtype))
    dense = restacked_weights(weights, mixtures_to_restack(stored.info))
    digests = rewrite_checkpoint(job.output, dense.info, dense.load, job.progress)
    metrics = {"layers": _layers(stored.info), "dtype": options.dtype}
    return Outcome(_describe(stored.info, options.dtype), metrics, stored.notes, digests=digests)


STEP = Step("dequantize", 1, "transform", Dequantize, check, run)
