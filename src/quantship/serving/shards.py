"""Cut the stored tensors as each rank would, and check that the ranks add up to the layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantship.checkpoint.description import as_dense
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import Parts
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.writer import is_finite
from quantship.errors import Problem
from quantship.model.rewrites import Rewritten, rewrite
from quantship.progress import Progress, tracked
from quantship.serving.config_rules import reorders_columns
from quantship.serving.kernels import kernels_for
from quantship.serving.layers import INPUTS, OUTPUTS, Layer, every_layer
from quantship.serving.parts import narrowed
from quantship.serving.rules import ShardChecker
from quantship.serving.scales import scale_problems

PROBES = 4
TOLERANCE = 1e-3  # of the output's norm; float32 summed in another order is 1,000 times closer
_MISREAD = (
    "vLLM ignores this layer's g_idx or zero points, which its config hides. If it is asymmetric, "
    "set `sym` to false and run `align`. Otherwise run `dequantize`, then `quantize`."
)


def can_shard(layer: Layer, checker: ShardChecker) -> bool:
    """Whether slicing the layer's stored tensors is worth checking.

    A dense layer that divides evenly cannot be cut wrongly, and `desc_act` is not cut by group.
    """
    if layer.packing and not kernels_for(layer.packing.scheme):
        return False  # the rules have not said that its shapes can be cut
    return bool(layer.packing and layer.packing.format in WRITABLE) and not reorders_columns(
        checker.model
    )


def sharding_problems(
    checkpoint: Checkpoint, checker: ShardChecker, sizes: Sequence[int], progress: Progress
) -> list[Problem]:
    """Check the scales, that each matrix is finite, and that a layer is the sum of its shards.

    The checkpoint's shapes must already have passed the rules, where they cover it.
    """
    rewritten = Rewritten(checkpoint.info) if checker.uncovered else rewrite(checkpoint.info)
    load = rewritten.loader(checkpoint.dense().load)
    shardable = {layer for layer in checker.layers if can_shard(layer, checker)}
    every = every_layer(checker.model, checker.structure) if shardable else ()
    layers = {f"{layer.module}.weight": layer for layer in every if layer in shardable}
    dense = as_dense(rewritten.model, rewritten.model.dtype).tensors
    # Old attention masks are saved as a `bias`, and may hold infinity.
    matrices = [n for n, t in dense.items() if len(t.shape) > 1 and not n.endswith(".bias")]
    parted = [ranks for ranks in sizes if checker.parts_experts(checker.layers, ranks)]
    generator, problems = torch.Generator().manual_seed(0), list(scale_problems(checkpoint))
    for name in tracked(matrices, "cutting layers", progress):
        weight, rows = load(name), rewritten.source(name.removesuffix(".weight"))
        if weight.is_floating_point() and not is_finite(weight):
            remedy = "The file is damaged. Copy it again, or redo the step that wrote it."
            problems.append(Problem("it holds NaN or infinity", rows.module, remedy, "non-finite"))
        elif layer := layers.get(name):
            probe = torch.randn(weight.shape[1], PROBES, generator=generator)
            whole = weight.float() @ probe
            stored, parts = checkpoint.info.packed[rows.module], checkpoint.parts(rows.module)
            start, stop = rows.span(stored.shape[0])
            if rows.shares > 1:
                parts = narrowed(parts, stored, OUTPUTS, start, stop - start)
            reads_zeros = bool(checker.rules.formats[stored.format].asymmetric)
            for ranks in sizes:
                pieces = 1 if layer.kind == "experts" and ranks in parted else ranks
                combined = _combined(parts, layer, pieces, probe, reads_zeros)
                if (miss := (combined - whole).norm() / whole.norm()) > TOLERANCE:
                    cause = f"the ranks' results miss the whole layer's by {miss:.1%}"
                    problem = Problem(cause, rows.module, _MISREAD, "cut")
                    problems.append(problem.within(f"at tensor parallel {ranks}"))
    return problems


def _combined(
    parts: Parts, layer: Layer, ranks: int, probe: torch.Tensor, reads_zeros: bool
) -> torch.Tensor:
    assert layer.packing
    results = []
    for segment in layer.segments(ranks):
        size = segment.size // segment.pieces
        for start in range(segment.start, segment.start + segment.size, size):
            shape = (layer.shape[0], size) if layer.axis == INPUTS else (size, layer.shape[1])
            own = narrowed(parts, layer.packing, layer.axis, start, size)
            packing = replace(layer.packing, shape=shape)
            shard = WRITABLE[packing.format].unpack(own, packing, lambda _: None)
            if not reads_zeros and packing.scheme.type == "int":
                shard.zeros.fill_(1 << (packing.scheme.bits - 1))
            inputs = probe.narrow(0, start, size) if layer.axis == INPUTS else probe
            results.append(shard.dequantize() @ inputs)
    return torch.stack(results).sum(0) if layer.axis == INPUTS else torch.cat(results)
