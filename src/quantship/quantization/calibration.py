"""The walk through the blocks that every calibrated method shares.

`fast` follows one stream of activations, through the quantized weights. `best` also follows the
exact one, and aims each layer at undoing the error so far, the residual stream's included.
"""

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.errors import is_out_of_memory
from quantship.model.batches import TokenRow, make_batches
from quantship.model.streamed import StreamedModel
from quantship.quantization.block import BlockSolver
from quantship.quantization.journal import Journal, Position
from quantship.quantization.layer import Method
from quantship.quantization.overflow import watching_peak
from quantship.quantization.solved import FinishedBlock
from quantship.quantization.stream import Stream


def solve_blocks(
    model: StreamedModel,
    rows: Sequence[TokenRow],
    method: Method,
    planned: ModelInfo,
    journal: Journal,
) -> Iterator[FinishedBlock]:
    """Every block in order, from the journal as far as it goes."""
    yield from journal.finished_blocks()
    halvings, device = journal.position().halvings, model.workspace.device
    while True:
        try:
            yield from _walk(model, rows, method, planned, journal, halvings)
            return
        except (MemoryError, RuntimeError) as error:
            smallest = len(make_batches(rows, device, halvings)) == len(rows)
            if smallest or not is_out_of_memory(error):
                raise
        halvings += 1
        gc.collect()
        torch.cuda.empty_cache()


def _walk(
    model: StreamedModel,
    rows: Sequence[TokenRow],
    method: Method,
    planned: ModelInfo,
    journal: Journal,
    halvings: int,
) -> Iterator[FinishedBlock]:
    workspace, position = model.workspace, journal.position()
    batches = make_batches(rows, workspace.device, halvings)
    embedded, calls = model.embed(batches)
    hidden = [
        journal.activations(stream, batches, workspace) if position.blocks else list(embedded)
        for stream in range(2 if method.best else 1)
    ]
    del embedded
    for index in range(position.blocks, model.depth):
        blocks = [model.block(index)]
        blocks += [copy.deepcopy(blocks[0]) for _ in hidden[1:]]
        streams = [
            Stream(b, h, calls[index], workspace) for b, h in zip(blocks, hidden, strict=True)
        ]
        with watching_peak(blocks[0], method.grid.dtype) as peak, _tensor_cores(workspace.device):
            solved = BlockSolver(model, index, streams, batches, method, planned.packed).solve()
        if halvings > position.halvings:
            recovery = f"memory ran out, so batches were cut to 1/{2**halvings} from here on"
            solved.recoveries[f"{model.family.blocks}.{index}"] = recovery
        finished = solved.finished(planned, peak())
        position = Position(index + 1, halvings)
        del blocks, streams, solved
        journal.record(finished, hidden, position)
        yield finished


@contextmanager
def _tensor_cores(device: torch.device) -> Iterator[None]:
    """TF32 has float32's range and float16's precision, and the damping is far coarser."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
