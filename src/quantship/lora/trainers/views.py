"""Views of a stored tensor, which give another trainer's layout PEFT's shape without reading it."""

import math
from dataclasses import replace

from quantship.checkpoint.headers import DTYPES, StoredTensor


def permuted(tensor: StoredTensor, *axes: int) -> StoredTensor:
    shape, strides = tensor.info.shape, _strides(tensor)
    return _view(tensor, tuple(shape[a] for a in axes), tuple(strides[a] for a in axes))


def unflattened(tensor: StoredTensor, count: int) -> StoredTensor:
    """Split the last axis into `count` equal runs."""
    (*shape, length), (*strides, step) = tensor.info.shape, _strides(tensor)
    run = length // count
    return _view(tensor, (*shape, count, run), (*strides, run * step, step))


def unbound(tensor: StoredTensor) -> list[StoredTensor]:
    """The slices along the first axis, such as each expert of a stack."""
    (count, *shape), (step, *strides) = tensor.info.shape, _strides(tensor)
    first = _view(tensor, tuple(shape), tuple(strides))
    size = step * DTYPES[tensor.info.dtype][1]
    # An empty tensor may claim any number of slices.
    numbers = range(count if tensor.info.count else 0)
    return [replace(first, offset=tensor.offset + number * size) for number in numbers]


def _strides(tensor: StoredTensor) -> tuple[int, ...]:
    shape = tensor.info.shape
    return tensor.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _view(tensor: StoredTensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> StoredTensor:
    return replace(tensor, info=replace(tensor.info, shape=shape), strides=strides)
