"""Cut the stored tensors as each rank would, and check that the ranks add up to the layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantship.checkpoint.families import family_of
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import Packing, Parts
from quantship.checkpoint.reader import Checkpoint
from quantship.errors import Problem
from quantship.progress import Progress, tracked
from quantship.sharding.splits import INPUTS, Split, splits

PROBES = 4
TOLERANCE = 1e-3  # of the output's norm; float32 summed in another order is 1,000 times closer


def cut_problems(checkpoint: Checkpoint, sizes: Sequence[int], progress: Progress) -> list[Problem]:
    """For a checkpoint whose shapes passed the rules."""
    model, dense = checkpoint.info, checkpoint.dense()
    family = family_of(model)
    layers = list(zip(*(splits(model, family, ranks) for ranks in sizes), strict=True))
    generator = torch.Generator().manual_seed(0)
    problems = []
    for layer in tracked(layers, "cutting layers", progress):
        module = layer[0].module
        weight = dense.load(f"{module}.weight").float()
        probe = torch.randn(weight.shape[1], PROBES, generator=generator)
        whole = weight @ probe
        if not whole.isfinite().all():
            remedy = "The file is damaged. Copy it again, or redo the step that wrote it."
            problems.append(Problem("it holds NaN or infinity", module, remedy, "non-finite"))
            continue
        if not (packing := model.packed.get(module)):
            continue  # a dense layer that divides evenly cannot be cut wrongly
        parts = checkpoint.parts(module)
        for ranks, split in zip(sizes, layer, strict=True):
            miss = (_combined(parts, packing, split, probe) - whole).norm() / whole.norm()
            if miss > TOLERANCE:
                cause = f"the ranks' results miss the whole layer's by {miss:.1%}"
                remedy = "vLLM ignores g_idx. Quantize again from the 16-bit model."
                problem = Problem(cause, module, remedy, "cut")
                problems.append(problem.within(f"at tensor parallel {ranks}"))
    return problems


def _combined(parts: Parts, packing: Packing, split: Split, probe: torch.Tensor) -> torch.Tensor:
    spans = [
        (segment.start + rank * segment.size // segment.pieces, segment.size // segment.pieces)
        for segment in split.segments
        for rank in range(segment.pieces)
    ]
    shards = [_shard(parts, packing, split.axis, *span) for span in spans]
    if split.axis == INPUTS:
        pairs = zip(shards, spans, strict=True)
        return torch.stack([shard @ probe.narrow(0, *span) for shard, span in pairs]).sum(0)
    return torch.cat([shard @ probe for shard in shards])


def _shard(parts: Parts, packing: Packing, axis: int, start: int, size: int) -> torch.Tensor:
    """The weight that one rank computes with. It loads matrices only, so no g_idx."""
    format, whole = WRITABLE[packing.format], packing.shape[axis]
    along = 1 - format.output_axis if axis == INPUTS else format.output_axis

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        length = tensor.shape[along]
        if length == 1:  # with one group per row, every rank gets the same scales
            return tensor
        return tensor.narrow(along, start * length // whole, size * length // whole)

    own = {name: cut(tensor) for name, tensor in parts.items() if tensor.ndim == 2}
    shape = (packing.shape[0], size) if axis == INPUTS else (size, packing.shape[1])
    return format.unpack(own, replace(packing, shape=shape), lambda _: None).dequantize()
