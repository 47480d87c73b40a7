"""Finding where an AWQ scale can be folded without changing what a block computes.

That a norm feeds some linears does not make a fold exact: it may feed a router too. So each fold is
tried, with powers of two, which floating point multiplies exactly.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantship.model.experts import Experts
from quantship.model.structure import Block, Mixture, Stage
from quantship.quantization import awq

LARGEST_POWER = 6  # large enough to run into any clamp on the way
TOLERANCE = 1e-5

Changes = dict[nn.Parameter, torch.Tensor]


@dataclass(frozen=True)
class Fold:
    """The norm or linear that is divided by a stage's scaling."""

    name: str  # for experts, the linear's own name within each
    path: str
    offset: float = 0.0  # a norm multiplies by this plus its weight
    heads: tuple[int, int] | None = None  # for a linear: the heads that read it, and its own


def exact_folds(
    layout: Block,
    block: nn.Module,
    run: Callable[[], torch.Tensor],
    targets: Collection[str],
    heads: tuple[int, int],
) -> dict[str, Fold]:
    """A fold for each stage that has one, by its first linear or a mixture's name.

    `run` gives the block's output on a few tokens.
    """
    folds = {}
    for stage in layout.stages:
        if isinstance(stage, Mixture):
            if _is_linear_in_up(Experts(block.get_submodule(stage.path), stage)):
                folds[stage.name] = Fold(stage.inputs[-1], stage.path, heads=(1, 1))
            continue
        paths = stage.paths if all(name in targets for name in stage.linears) else ()
        if not stage.converted:
            paths = tuple(
                p for n, p in zip(stage.linears, stage.paths, strict=True) if n in targets
            )
        readers = [block.get_submodule(path) for path in paths]
        for fold in _candidates(stage, targets, heads) if readers else ():
            if _is_exact(fold, block.get_submodule(fold.path), readers, run):
                folds[stage.linears[0]] = fold
                break
    return folds


def _candidates(stage: Stage, targets: Collection[str], heads: tuple[int, int]) -> Iterator[Fold]:
    if stage.norm:
        yield from (Fold(*stage.norm, offset) for offset in (0.0, 1.0))
    for name, path in stage.feeders:
        if name in targets:
            yield from (Fold(name, path, heads=each) for each in dict.fromkeys([(1, 1), heads]))


def _is_exact(
    fold: Fold, source: nn.Module, readers: Collection[nn.Module], run: Callable[[], torch.Tensor]
) -> bool:
    weight = source.get_parameter("weight")
    scaling = _powers_of_two(_rows_first(next(iter(readers))).shape[1], weight.device)
    plain: Changes = {}
    if fold.heads is None:
        divisors, plain = scaling[0], {weight: torch.full_like(weight, 1 - fold.offset)}
        folded = {weight: 1 / divisors - fold.offset}
    else:
        (queries, shared), rows, width = fold.heads, len(_rows_first(source)), scaling.shape[1]
        if queries % shared or width % queries or width // queries * shared > rows:
            return False
        by_head = scaling.view(shared, queries // shared, -1)
        scaling = by_head[:, :1].expand_as(by_head).reshape(1, -1)
        divisors = awq.row_divisors(scaling, rows, fold.heads)[0]
        folded = {weight: weight / (divisors if isinstance(source, Conv1D) else divisors[:, None])}
    if (bias := getattr(source, "bias", None)) is not None:
        folded[bias] = bias / divisors
    for reader in readers:
        own = reader.get_parameter("weight")
        folded[own] = own * (scaling.T if isinstance(reader, Conv1D) else scaling)
    with _changed(plain):
        expected = run()
    with _changed(folded):
        return _agree(run(), expected)


def _is_linear_in_up(experts: Experts) -> bool:
    """Whether scaling the up projection's rows scales the down projection's inputs alike."""
    name, stack = experts.stacks[0]
    if len(stack.linears) == 1 or getattr(experts.module, f"{name}_bias", None) is not None:
        return False
    weights = getattr(experts.module, name)
    width = weights.shape[2 if stack.transposed else 1] // 2
    scaling = _powers_of_two(width, weights.device)
    gate = up = torch.linspace(-3, 3, width, device=weights.device)[None]

    def activated(up: torch.Tensor) -> torch.Tensor:
        joined = torch.stack([gate, up], 2 if stack.interleaved else 1)
        return experts.activate(joined.flatten(1))

    return _agree(activated(up / scaling) * scaling, activated(up))


def _rows_first(linear: nn.Module) -> torch.Tensor:
    weight = linear.get_parameter("weight")
    return weight.T if isinstance(linear, Conv1D) else weight


def _powers_of_two(count: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    powers = torch.randint(-LARGEST_POWER, LARGEST_POWER + 1, (1, count), generator=generator)
    return torch.exp2(powers.float()).to(device)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found.float() - expected.float()).norm() <= TOLERANCE * expected.float().norm())


@contextmanager
def _changed(changes: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    before = {parameter: parameter.data for parameter in changes}
    try:
        for parameter, values in changes.items():
            parameter.data = values.to(parameter.dtype)
        yield
    finally:
        for parameter, values in before.items():
            parameter.data = values
