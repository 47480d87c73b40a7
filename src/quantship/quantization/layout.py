"""The checkpoint that quantizing will write, worked out from headers alone."""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import translate

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.packed import WritableFormat
from quantship.checkpoint.schemes import Scheme
from quantship.errors import Problem, refusal, refuse_any
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused, plain_linears
from quantship.model.layout import is_thin, packed_layout
from quantship.model.sizes import linear_shape
from quantship.model.structure import Structure
from quantship.system.text import listed, suggestion


def quantized_layout(
    model: ModelInfo, format: WritableFormat, scheme: Scheme, skip: Sequence[str] = ()
) -> ModelInfo:
    # Quantized kernels compute in 16 bits, and only bfloat16 has float32's range.
    dense = as_dense(model, "float16" if model.dtype == "float16" else "bfloat16")
    structure = structure_of(dense)
    linears, thin = structure.linears, set(_thin_linears(dense, structure))
    skipped = {name for pattern in skip for name in _matching(linears, pattern)}
    refuse_any(_skip_problems(dense, structure, skip, skipped | thin))
    if not (chosen := [name for name in linears if name not in skipped and name not in thin]):
        if skipped:
            raise refusal("`skip` leaves nothing to quantize", remedy="Narrow its patterns.")
        raise refusal("no linear layer is wide enough to pack", model.label, "Remove this step.")
    return packed_layout(dense, format, scheme, chosen)


def _thin_linears(model: ModelInfo, structure: Structure) -> Iterator[str]:
    """Yield the linears that are too thin to pack, and those that vLLM fuses with one."""
    for block in structure.blocks:
        for linears in fused(plain_linears(block)).values():
            if any(is_thin(name, *linear_shape(model, name)) for name in linears):
                yield from linears


def _matching(modules: Collection[str], pattern: str) -> Iterator[str]:
    """A pattern stands for whole parts of a name, anywhere in it."""
    matches = re.compile(translate(f"*.{pattern}.*")).match
    return (module for module in modules if matches(f".{module}."))


def _skip_problems(
    model: ModelInfo, structure: Structure, patterns: Sequence[str], left_dense: set[str]
) -> Iterator[Problem]:
    if not patterns:
        return
    modules = [structure.head, *structure.linears, *(n.rpartition(".")[0] for n in model.tensors)]
    for pattern in patterns:
        if not any(_matching(modules, pattern)):
            names = sorted(set(map(leaf, structure.linears)))
            yield Problem(f"`skip: {pattern}` matches no module", remedy=suggestion(pattern, names))
    groups = [g for block in structure.blocks for g in fused(plain_linears(block)).values()]
    for group in (*groups, *(mixture.linears for mixture in structure.mixtures)):
        if (left := [name for name in group if name not in left_dense]) and len(left) < len(group):
            cause = f"vLLM fuses {listed(group, 3)}, so they are all quantized or none"
            yield Problem(cause, remedy=f"Add {listed(map(leaf, left), 3)} to `skip`.")
            return
