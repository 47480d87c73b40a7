"""Check that an adapter's tensors have the shapes and types that their targets need."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import FLOATS, StoredTensor
from quantship.lora.edits import Edit, LowRank, NewRows, Offset, Replacement


def shape_mismatches(
    name: str, edits: Sequence[Edit], base: ModelInfo, resizable: bool
) -> Iterator[str]:
    shape = base.tensors[name].shape
    slots = Counter(
        (edit.target_rows, edit.in_stack) if isinstance(edit, LowRank) else type(edit)
        for edit in edits
    )
    if max(slots.values()) > 1:
        yield f"two of its tensors land on {name}"
    for edit in edits:
        if isinstance(edit, Replacement) and resizable:
            shape = (*edit.value.info.shape[:1], *shape[1:])
        for tensor, wanted in _wanted_shapes(edit, shape):
            found = tensor.info.shape
            is_factor = (
                isinstance(edit, LowRank) and len(found) > 2
            )  # of a convolution, or by expert
            if ((found[0], math.prod(found[1:])) if is_factor else found) != wanted:
                yield f"{name} {list(shape)} needs {list(wanted)}, not {list(found)}"
            elif (tensor.info.dtype in FLOATS) != (base.tensors[name].dtype in FLOATS):
                yield f"{name} cannot take {tensor.info.dtype} values"
        if isinstance(edit, NewRows) and not all(0 <= row < shape[0] for row in edit.rows):
            yield f"{name} has {shape[0]} rows, so no token {max(edit.rows)}"


def _wanted_shapes(
    edit: Edit, shape: tuple[int, ...]
) -> Iterator[tuple[StoredTensor, tuple[int, ...]]]:
    if isinstance(edit, Replacement | Offset):
        yield edit.value, shape
    elif isinstance(edit, NewRows):
        yield edit.values, (len(edit.rows), *shape[1:])
    else:
        matrix = shape[1:] if edit.experts and edit.experts.index is None else shape
        if edit.in_stack:
            matrix = shape[:0:-1] if edit.in_stack.transposed else shape[1:]
        outputs, inputs = matrix[0], math.prod(matrix[1:])
        if edit.target_rows:
            outputs = len(edit.target_rows)
        if edit.source_rows:
            outputs = edit.source_rows[2]
        if edit.transposed:
            outputs, inputs = inputs, outputs
        rank = edit.down.info.shape[0] if edit.down.info.shape else 0
        rank = edit.experts.count * edit.experts.rank if edit.experts else rank
        yield edit.down, (rank, inputs)
        yield edit.up, (outputs, rank)
        if edit.magnitude:
            yield (
                edit.magnitude,
                (outputs,) if len(edit.magnitude.info.shape) == 1 else (1, outputs),
            )
