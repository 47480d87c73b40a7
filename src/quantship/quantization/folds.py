"""Finding where a scaling can be folded without changing what a block computes, and folding it.

That a norm feeds some linears does not make a fold exact: it may feed a router too. So each fold is
tried, with powers of two, which floating point multiplies exactly.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.numbers import power_of_two_below
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.schemes import E4M3, E8M0
from quantship.model.catalog import structure_of
from quantship.model.experts import Experts
from quantship.model.layout import attention_modules
from quantship.model.structure import Block, Mixture, Stage
from quantship.quantization import awq
from quantship.quantization.grid import Grid, power_of_two_above
from quantship.quantization.rescaling import is_rescaled

LARGEST_POWER = 6  # large enough to run into any clamp on the way
TOLERANCE = 1e-5

Changes = dict[nn.Parameter, torch.Tensor]
Columns = tuple[nn.Parameter, int]  # a weight, and the axis of its inputs


@dataclass(frozen=True)
class Fold:
    """The norm or linear that is divided by a stage's scaling."""

    name: str  # for experts, the linear's own name within each
    path: str
    offset: float = 0.0  # a norm multiplies by this plus its weight
    heads: tuple[int, int] | None = None  # for a linear: the heads that read it, and its own
    # For a mixture's norm, which all that read it scale alike: the stored name and the path of each
    # weight that stays in 16 bits, such as the router's.
    unquantized: tuple[tuple[str, str], ...] | None = None

    @property
    def is_shared(self) -> bool:
        return self.unquantized is not None


def wanted_folds(
    folds: Mapping[str, Fold], source: ModelInfo, planned: ModelInfo, method: str
) -> dict[str, Fold]:
    """Those of the exact folds that the method asks for, and that the checkpoint can hold."""
    has_latents = planned.kv_cache and text_config(planned.config).get("kv_lora_rank")
    latent = set(attention_modules(source).values()) if has_latents else set()
    wanted = {key: fold for key, fold in folds.items() if fold.is_shared}
    for stage in (stage for block in structure_of(source).blocks for stage in block.stages):
        key = stage.name if isinstance(stage, Mixture) else stage.linears[0]
        if not (fold := folds.get(key)):
            continue
        linears = stage.expert(0) if isinstance(stage, Mixture) else stage.linears
        feeder = f"{stage.name}.0.{fold.name}" if isinstance(stage, Mixture) else fold.name
        if fold.heads and planned.packed[feeder].scheme.rows != 1:
            continue  # a scale that rows share can undo nothing
        if fold.path.rpartition(".")[0] in latent:
            continue  # it might change what is cached
        schemes = (planned.packed[name].scheme for name in linears if name in planned.packed)
        if any(is_rescaled(method, scheme) for scheme in schemes):
            wanted[key] = fold
    return wanted


def undoable(
    scaling: torch.Tensor, feeder: PackedWeight, heads: tuple[int, int], grid: Grid, powers: bool
) -> torch.Tensor:
    """The nearest scaling that the scales of a quantized linear's rows undo exactly.

    A row's only scale can take any value of its type. Its groups' can all move by a power of two,
    while they stay within their type's normal range. `powers` allows only those.
    """
    rows, groups = feeder.scales.shape[1:]
    divisors, scheme = awq.row_divisors(scaling, rows, heads), feeder.scheme
    if groups == 1 and not powers and scheme.scale_dtype not in (E4M3, E8M0):
        divisors = feeder.scales[..., 0] / grid.storable(feeder.scales[..., 0] / divisors)
    else:
        stored, limits = feeder.scales, torch.finfo(torch.float16)
        if feeder.global_scales is not None:
            stored, limits = stored * feeder.global_scales, torch.finfo(torch.float8_e4m3fn)
        least = power_of_two_above(stored.amax(2) / limits.max).clamp(max=1)
        most = power_of_two_below(stored.amin(2) / limits.smallest_normal).clamp(min=1)
        divisors = nearest_powers(divisors).clamp(least, most)
    queries, shared = heads
    last = divisors[:, rows - scaling.shape[1] // queries * shared :]
    own = torch.unflatten(last, 1, (shared, 1, -1))
    return own.expand(-1, -1, queries // shared, -1).flatten(1)


def nearest_powers(scaling: torch.Tensor) -> torch.Tensor:
    return power_of_two_below(scaling * 2**0.5)


def divide_rows(feeder: PackedWeight, divisors: torch.Tensor, grid: Grid) -> PackedWeight:
    """Divide a quantized linear's rows through their scales."""
    scales = feeder.scales / divisors[..., None]
    return replace(
        feeder, scales=scales if feeder.scheme.has_global_scale else grid.storable(scales)
    )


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
        readers = [_columns(block.get_submodule(path)) for path in paths]
        for fold in _candidates(stage, targets, heads) if readers else ():
            if _is_exact(fold, block.get_submodule(fold.path), readers, run):
                folds[stage.linears[0]] = fold
                break
    return folds


def mixture_folds(
    layout: Block,
    mixture: Mixture,
    block: nn.Module,
    run: Callable[[], torch.Tensor],
    targets: Collection[str],
    stored_name: Callable[[str], str | None],
) -> dict[str, Fold]:
    """The fold into the norm before a mixture, if it is exact, for each stage that reads that norm.

    The router reads it too, and any shared expert. `stored_name` is that of a parameter's tensor.
    """
    norm, readers = _norm_and_readers(block, mixture, run)
    quantized = {
        path: stage.linears[0]
        for stage in layout.stages
        if isinstance(stage, Stage)
        for at, path in enumerate(stage.paths)
        if all(n in targets for n in (stage.linears if stage.converted else [stage.linears[at]]))
    }
    paths = [path for path in (norm, *readers) if path not in quantized]
    names = [name for path in paths if (name := stored_name(f"{path}.weight"))]
    if not norm or len(names) < len(paths):
        return {}
    experts = Experts(block.get_submodule(mixture.path), mixture)
    (parameter, stack), modules = experts.stacks[0], [block.get_submodule(p) for p in readers]
    columns = [*map(_columns, modules), (getattr(experts.module, parameter), 2 - stack.transposed)]
    others = tuple(zip(names[1:], paths[1:], strict=True))
    for offset in (0.0, 1.0):
        fold = Fold(names[0].removesuffix(".weight"), norm, offset, unquantized=others)
        if _is_exact(fold, block.get_submodule(norm), columns, run):
            stages = [quantized[path] for path in readers if path in quantized]
            return dict.fromkeys([mixture.linears[0], *stages], fold)
    return {}


def _norm_and_readers(
    block: nn.Module, mixture: Mixture, run: Callable[[], torch.Tensor]
) -> tuple[str, list[str]]:
    """The paths of the norm that feeds a mixture, if any, and of the matrices that it feeds."""
    given: dict[str, torch.Tensor] = {}
    made: dict[str, torch.Tensor] = {}

    def note(path: str, _: nn.Module, args: tuple[Any, ...], output: object) -> None:
        for kept, value in ((given, next(iter(args), None)), (made, output)):
            if isinstance(value, torch.Tensor):
                kept[path] = value

    def sharing(tensors: Mapping[str, torch.Tensor], one: torch.Tensor, axes: int) -> list[str]:
        same = (path for path, tensor in tensors.items() if tensor.data_ptr() == one.data_ptr())
        weights = {path: getattr(block.get_submodule(path), "weight", None) for path in same}
        return [path for path, weight in weights.items() if getattr(weight, "ndim", 0) == axes]

    with ExitStack() as hooks:
        for path, module in block.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, path)))
        run()
    # Llama 4's experts get a copy of what the module around them got.
    for path in (mixture.path, mixture.path.rpartition(".")[0]):
        if path in given and (norms := sharing(made, given[path], axes=1)):
            return norms[0], sharing(given, given[path], axes=2)
    return "", []


def _candidates(stage: Stage, targets: Collection[str], heads: tuple[int, int]) -> Iterator[Fold]:
    if stage.norm:
        yield from (Fold(*stage.norm, offset) for offset in (0.0, 1.0))
    for name, path in stage.feeders:
        if name in targets:
            yield from (Fold(name, path, heads=each) for each in dict.fromkeys([(1, 1), heads]))


def _is_exact(
    fold: Fold, source: nn.Module, readers: Sequence[Columns], run: Callable[[], torch.Tensor]
) -> bool:
    weight = source.get_parameter("weight")
    scaling = _powers_of_two(readers[0][0].shape[readers[0][1]], weight.device)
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
    for own, axis in readers:
        if own.shape[axis] != scaling.shape[1]:
            return False
        folded[own] = (own.movedim(axis, -1) * scaling[0]).movedim(-1, axis)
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


def _columns(linear: nn.Module) -> Columns:
    return linear.get_parameter("weight"), 0 if isinstance(linear, Conv1D) else 1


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
