"""The walk through the blocks that every calibrated method shares.

`fast` follows one stream of activations, through the quantized weights. `best` also follows the
exact one, and aims each layer at undoing the error so far, the residual stream's included.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from quantship.checkpoint.families import Sublayer
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.writer import is_finite
from quantship.data.tokens import TokenRow
from quantship.errors import FailedError, Problem, refusal
from quantship.quantization import gptq
from quantship.quantization.grid import Grid
from quantship.quantization.hessian import add_gram, factor, mirrored
from quantship.quantization.stream import Stream
from quantship.streaming.batches import Batch, make_batches
from quantship.streaming.model import StreamedModel

CORRECTION = 0.5  # of the error so far; undoing all of it overfits the calibration rows
ROWS_SCORED = 32  # of each layer, for its reported error


@dataclass(frozen=True)
class Solved:
    module: str
    weight: PackedWeight
    error: float  # relative, in the layer's output on the calibration tokens
    recovery: str = ""


@dataclass(frozen=True)
class _Stage:
    """Linears that share an input, and so share a Hessian and are solved as one matrix."""

    block: str
    sublayer: Sublayer
    paths: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.block}.{self.paths[0]}"

    @property
    def feeds_residual(self) -> bool:
        return self.sublayer.adds_to_residual and self.paths == (self.sublayer.output_path,)


def solve_blocks(
    model: StreamedModel, rows: Sequence[TokenRow], grid: Grid, best: bool
) -> Iterator[Solved]:
    """Every linear in the blocks, in order."""
    workspace = model.workspace
    batches = make_batches([row.ids for row in rows], workspace.tokens_per_batch)
    hidden, calls = model.embed(batches)
    exact_hidden = list(hidden) if best else []
    for index in range(model.depth):
        block = model.block(index)
        streams = [Stream(block, hidden, calls[index], workspace)]
        if best:
            streams.append(Stream(copy.deepcopy(block), exact_hidden, calls[index], workspace))
        for sublayer in model.family.sublayers:
            for paths in (sublayer.input_paths, (sublayer.output_path,)):
                stage = _Stage(f"{model.family.blocks}.{index}", sublayer, paths)
                yield from _solve_stage(stage, streams, batches, rows, grid)
            for stream in streams:
                stream.finish(sublayer)
        for stream in streams:
            stream.advance()


def _solve_stage(
    stage: _Stage,
    streams: Sequence[Stream],
    batches: Sequence[Batch],
    rows: Sequence[TokenRow],
    grid: Grid,
) -> Iterator[Solved]:
    linears = [cast(nn.Linear, streams[0].block.get_submodule(path)) for path in stage.paths]
    for path, linear in zip(stage.paths, linears, strict=True):
        require_finite(linear.weight, f"{stage.block}.{path}")
    weight = torch.cat([linear.weight for linear in linears])
    hessian, pull = _gather(stage, streams, batches, rows, weight)
    factored = factor(hessian, stage.name)
    target = weight if pull is None else weight + CORRECTION * factored.solve(pull).T
    packed = gptq.solve(target, factored, grid, sweeps=len(streams) - 1)
    start = 0
    for path, linear in zip(stage.paths, linears, strict=True):
        part = packed.rows(start, start + linear.out_features)
        start += linear.out_features
        quantized = part.dequantize()
        error = _relative_error(linear.weight, quantized, hessian)
        linear.weight.copy_(quantized)
        yield Solved(f"{stage.block}.{path}", part, error, factored.recovery)


def _gather(
    stage: _Stage,
    streams: Sequence[Stream],
    batches: Sequence[Batch],
    rows: Sequence[TokenRow],
    weight: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """X'X, and with an exact stream X' miss, where miss is the error already in the output."""
    outputs, inputs = weight.shape
    hessian = weight.new_zeros(inputs, inputs)
    # X' (D W') and (X' D) W' are equal, and the second is cheaper unless the layer narrows.
    weight_last = not stage.feeds_residual and inputs <= 2 * outputs
    pull = weight.new_zeros(inputs, inputs if weight_last else outputs) if streams[1:] else None
    arrivals = [stream.arrivals(stage.sublayer, stage.paths[0]) for stream in streams]
    for batch, arrival, *exact in zip(batches, *arrivals, strict=True):
        seen = batch.tokens(arrival.inputs)
        add_gram(hessian, seen)
        if pull is not None:
            miss = batch.tokens(exact[0].inputs) - seen
            if not weight_last:
                miss = miss @ weight.T
            if stage.feeds_residual:
                miss += batch.tokens(exact[0].residual - arrival.residual)
            pull.addmm_(seen.T, miss)
        if not is_finite(hessian.diagonal()) or (pull is not None and not is_finite(pull[0])):
            raise _non_finite(stage, arrival.inputs, batch, rows)
    if pull is not None and weight_last:
        pull = pull @ weight.T
    return mirrored(hessian), pull


def _non_finite(
    stage: _Stage, inputs: torch.Tensor, batch: Batch, rows: Sequence[TokenRow]
) -> FailedError:
    sizes = inputs.abs().nan_to_num(torch.inf, torch.inf).amax(-1).cpu() * batch.real
    row = rows[batch.rows[int(sizes.nan_to_num(0, torch.inf).amax(-1).argmax())]]
    return FailedError(
        Problem(
            f"its input overflows or is NaN on the calibration row at {row.place}",
            stage.name,
            "More rows will not help. Check the weights before this layer, and the adapter.",
        )
    )


def require_finite(weight: torch.Tensor, module: str) -> None:
    if not is_finite(weight):
        remedy = "The model is damaged, or its training diverged. Use an earlier one."
        raise refusal("its weight holds NaN or infinity", module, remedy)


def _relative_error(weight: torch.Tensor, quantized: torch.Tensor, hessian: torch.Tensor) -> float:
    every = max(1, len(weight) // ROWS_SCORED)
    signal, noise = weight[::every], weight[::every] - quantized[::every]
    energy = ((signal @ hessian) * signal).sum().item()
    return (
        float(max(0.0, ((noise @ hessian) * noise).sum().item() / energy) ** 0.5)
        if energy > 0
        else 0.0
    )
