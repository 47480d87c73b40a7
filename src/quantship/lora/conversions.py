"""Where the rows of transformers' parameters lie in a checkpoint's files.

An adapter names modules as they are in memory, and transformers renames, stacks, splits and
interleaves tensors while it loads them. We run its own conversions on tensors that hold nothing but
row numbers, and see where each number ends up.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantship.checkpoint.description import ModelInfo
from quantship.model.catalog import remembered
from quantship.system.lazy import torch

if TYPE_CHECKING:
    from quantship.model.skeleton import Skeleton
    from quantship.model.sources import Source

_ROWS = 1 << 32  # more than any tensor has, so that one number can name a tensor and its row
_PLAIN = ("weight", "bias")


@dataclass(frozen=True)
class Piece:
    """The place in a stored tensor of a parameter, or of some of its rows."""

    tensor: str
    source_rows: tuple[int, int, int] | None = None  # start to stop, of the parameter's so many
    target_rows: range | None = None  # of the stored tensor
    expert: int | None = None  # of a stack in memory, if the tensor holds just that one


def stored_pieces(model: ModelInfo) -> Mapping[str, Sequence[Piece]]:
    """The pieces of each of transformers' parameters. Refused if it cannot build the model.

    A parameter whose conversion does more than move whole rows is left out.
    """
    found = json.loads(remembered(model, "pieces", lambda: dict(_find(model))))
    return {path: [_piece(*fields) for fields in pieces] for path, pieces in found.items()}


def compound_tables(model: ModelInfo) -> Sequence[str]:
    """The paths of an embedding or a head that goes on to do more, such as to norm its result."""

    def find() -> list[str]:
        from quantship.model.skeleton import build_skeleton

        skeleton = build_skeleton(model, torch.device("meta"), torch.float32)
        tables = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
        return [
            path
            for path, module in skeleton.named_modules()
            if module in tables
            and (list(module.children()) or dict(module.named_parameters()).keys() - _PLAIN)
        ]

    return list(json.loads(remembered(model, "compound tables", find)))


def stored_linears(model: ModelInfo) -> set[str]:
    """The tensors that transformers loads into plain linear layers: no stack, and no MTP tensor."""

    def find() -> list[str]:
        from quantship.model.skeleton import build_skeleton
        from quantship.model.sources import match_tensors

        skeleton = build_skeleton(model, torch.device("meta"), torch.float32)
        linears = {f"{p}.weight" for p, m in skeleton.named_modules() if type(m) is torch.nn.Linear}
        sources = match_tensors(skeleton, model)[0]
        return [name for path in sorted(linears & sources.keys()) for name in sources[path].stored]

    return set(json.loads(remembered(model, "linears", find)))


def _piece(tensor: str, source: Any = None, target: Any = None, expert: int | None = None) -> Piece:
    return Piece(tensor, source and tuple(source), target and range(*target), expert)


def _find(model: ModelInfo) -> Iterator[tuple[str, list[Any]]]:
    from quantship.model.skeleton import build_skeleton, explained
    from quantship.model.sources import match_tensors

    skeleton = build_skeleton(model, torch.device("meta"), torch.float32)
    with explained(model, "to match its tensors"):
        sources, _ = match_tensors(skeleton, model)
    for path, source in sources.items():
        if not source.converter:
            yield path, [source.stored[:1]]
            continue
        for made, numbers in _row_numbers(source, skeleton, model).items():
            yield made, list(_pieces(numbers, source.stored, model))


def _row_numbers(source: Source, skeleton: Skeleton, model: ModelInfo) -> dict[str, torch.Tensor]:
    """For each parameter that a source makes, the number of the stored row behind each row."""
    order = {name: at for at, name in enumerate(source.stored)}
    shapes = [model.tensors[name].shape for name in source.stored]
    if any(len(shape) < 2 or shape[-1] != shapes[0][-1] for shape in shapes):
        return {}

    def numbered(name: str) -> torch.Tensor:
        rows = torch.Size(shapes[order[name]][:-1])
        return torch.arange(rows.numel()).view(*rows, 1) + order[name] * _ROWS

    try:
        made = source.convert(numbered, skeleton)
        wanted = {path: skeleton.get_parameter(path).shape for path in made}
    except Exception:  # it needs the columns, or makes no parameter
        return {}
    return {
        path: numbers[..., 0]
        for path, numbers in made.items()
        if numbers.dtype == torch.int64
        and wanted[path] == (*numbers.shape[:-1], shapes[0][-1])
        and numbers.shape[-1] == 1
    }


def _pieces(numbers: torch.Tensor, stored: Sequence[str], model: ModelInfo) -> Iterator[Any]:
    """The fields of each Piece."""
    shape = model.tensors[stored[0]].shape
    if numbers.ndim == len(shape) - 1 == 1:
        yield from _runs(numbers, stored)
    elif numbers.ndim == len(shape) == 2:  # experts, stored one by one
        for expert, rows in enumerate(numbers):
            yield from ((*run, expert) for run in _runs(rows, stored))
    elif numbers.ndim == len(shape) - 1 == 2 and (numbers.diff(dim=0) == shape[1]).all():
        yield from _runs(numbers[0], stored)  # stacks, in which every expert's rows move alike


def _runs(numbers: torch.Tensor, stored: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Split a parameter's rows into runs that are evenly spaced in one stored tensor."""
    start, count = 0, len(numbers)
    while start < count:
        tensor, first = divmod(int(numbers[start]), _ROWS)
        gaps = numbers[start:].diff()
        step = int(gaps[0]) if len(gaps) and 0 < gaps[0] < _ROWS // 2 else 1
        length = 1 + int((gaps == step).cumprod(0).sum())
        yield stored[tensor], (start, start + length, count), (first, first + length * step, step)
        start += length
