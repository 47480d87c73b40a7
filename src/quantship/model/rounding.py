"""Rounding a running model's activations and KV cache, as a server does."""

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.numbers import FP8, MINIFLOATS, power_of_two_below
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.reader import Checkpoint, DenseModel, Rounding
from quantship.checkpoint.schemes import E4M3, E8M0, FP8_TENSOR, PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.model.catalog import structure_of
from quantship.model.experts import Experts, Round, as_result, unrounded
from quantship.model.fusion import fused
from quantship.model.layout import attention_modules
from quantship.model.rewrites import rewrite, rewritten_weights
from quantship.model.structure import Mixture

Pair = tuple[torch.Tensor, torch.Tensor]
SMALLEST_SCALE = 2.0**-126  # float32's smallest normal number, so that zeros divide safely
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")
_ROUNDED_QUERIES = "quantship_rounded_queries"  # our entry among transformers' attention functions


def round_inputs(
    values: torch.Tensor,
    scheme: Scheme,
    stored_scale: torch.Tensor | None = None,
    zero_point: int = 0,
) -> torch.Tensor:
    """Inputs of ... x features as a kernel sees them, given the file's scale if there is one."""
    features = values.shape[-1]
    size = features if scheme.group_size == PER_CHANNEL else scheme.group_size
    groups = values.float()
    if features % size:
        groups = nn.functional.pad(groups, (0, -features % size))
    groups = torch.unflatten(groups, -1, (-1, size))
    if scheme.dynamic and not scheme.symmetric:
        rounded = _round_with_zero_points(groups, scheme.bits)
    else:
        scales = _dynamic_scales(groups, scheme, stored_scale) if scheme.dynamic else stored_scale
        assert scales is not None
        rounded = _round_(groups / scales.clamp(min=SMALLEST_SCALE), scheme, zero_point).mul_(
            scales
        )
    return rounded.flatten(-2)[..., :features].to(values.dtype)


def _round_(steps: torch.Tensor, scheme: Scheme, zero_point: int) -> torch.Tensor:
    if scheme.type == "float":
        return MINIFLOATS[scheme.bits].round_(steps)
    return steps.round_().clamp_(-_largest(scheme) - 1 - zero_point, _largest(scheme) - zero_point)


def _largest(scheme: Scheme) -> float:
    is_float = scheme.type == "float"
    return MINIFLOATS[scheme.bits].largest if is_float else (1 << (scheme.bits - 1)) - 1


def _dynamic_scales(
    groups: torch.Tensor, scheme: Scheme, global_scale: torch.Tensor | None
) -> torch.Tensor:
    peaks = groups.abs().amax(-1, keepdim=True)
    scales = peaks.div_(_largest(scheme))
    if scheme.scale_dtype == E8M0:  # the kernels round up, so that nothing is clipped
        below = power_of_two_below(scales)
        return below.where(below == scales, 2 * below)
    if scheme.scale_dtype == E4M3:
        assert global_scale is not None
        return FP8.round_(scales.mul_(global_scale)).div_(global_scale)
    return scales


def _round_with_zero_points(groups: torch.Tensor, bits: int) -> torch.Tensor:
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    top = (1 << bits) - 1
    scales = ((high - low) / top).clamp_(min=SMALLEST_SCALE)
    zeros = (-low / scales).round_()
    return (groups / scales).round_().add_(zeros).clamp_(0, top).sub_(zeros).mul_(scales)


def round_cache(keys: torch.Tensor, values: torch.Tensor, scales: Pair) -> Pair:
    """Keys and values as an FP8 cache gives them back."""
    # Both are rows x heads x positions x features, and a scale is for all heads or for each.
    key_scale, value_scale = (s.to(keys.device, torch.float32).view(-1, 1, 1, 1) for s in scales)
    return round_inputs(keys, FP8_TENSOR, key_scale), round_inputs(values, FP8_TENSOR, value_scale)


def intercept_inputs(linear: nn.Module, change: Round) -> RemovableHandle:
    """Pass a linear's inputs through `change`."""
    return linear.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))


def intercept_cache(
    attention: nn.Module, change: Callable[[torch.Tensor, torch.Tensor], Pair]
) -> RemovableHandle:
    """Pass what attention would cache, the keys after RoPE and the values, through `change`."""
    from transformers import DynamicCache

    class Passing(DynamicCache):
        def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Pair:  # type: ignore[override]
            return change(keys, values)

    parameters = list(signature(type(attention).forward).parameters)[1:]
    if not (name := next((name for name in _CACHE_ARGUMENTS if name in parameters), None)):
        cause = f"{type(attention).__name__} takes no cache, so its keys and values cannot be seen"
        raise refusal(cause, remedy="Leave `kv_cache` out.")
    at, cache = parameters.index(name), Passing()

    def supply(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if at < len(args):
            return (*args[:at], cache, *args[at + 1 :]), kwargs
        return args, kwargs | {name: cache}

    return attention.register_forward_pre_hook(supply, with_kwargs=True)


def round_queries(attention: Any) -> None:
    """Make attention round its queries to FP8 too, at a scale of 1."""
    from transformers import AttentionInterface

    AttentionInterface.register(_ROUNDED_QUERIES, _attend_with_rounded_queries)
    own = attention.config._attn_implementation
    eager: Any = getattr(sys.modules[type(attention).__module__], "eager_attention_forward", None)
    attention.attend = AttentionInterface().get_interface(own, eager)
    attention.config = copy.copy(attention.config)  # the block's other modules share it
    attention.config._attn_implementation_internal = _ROUNDED_QUERIES


def _attend_with_rounded_queries(module: Any, queries: Any, *args: Any, **kwargs: Any) -> Any:
    rounded = round_inputs(queries, FP8_TENSOR, queries.new_ones(()))
    return module.attend(module, rounded, *args, **kwargs)


def with_rounding(
    checkpoint: Checkpoint,
    inputs_of: Callable[[str, Packing], Scheme | None] = lambda _, packing: packing.scheme.inputs,
    queries: bool = False,
) -> DenseModel:
    """A checkpoint's plain weights, with what else it declares to be rounded.

    Kernels may round other inputs than those, which `inputs_of` gives for a module, and attention
    on an FP8 cache may round its `queries`.
    """
    info, dense = checkpoint.info, checkpoint.dense()
    weights = rewritten_weights(dense)
    schemes = {name: found for name, p in info.packed.items() if (found := inputs_of(name, p))}
    if not schemes and not info.kv_cache:
        return weights
    source = rewrite(dense.info).source
    structure = structure_of(weights.info)
    stored = {name: source(name).module for name in structure.linears}
    for mixture in structure.mixtures:
        if mixture.name in info.packed:  # its experts are packed in their stacks
            stored |= dict.fromkeys(mixture.linears, mixture.name)
    inputs = {
        name: (schemes[module], _input_scale(checkpoint, module))
        for name, module in stored.items()
        if module in schemes
    }
    cached = attention_modules(weights.info) if info.kv_cache else ()
    cache = {name: checkpoint.cache_scales(name) for name in cached}
    zeros = {name: f"{stored[name]}.input_zero_point" for name in inputs}
    zero_points = {n: int(checkpoint.read(z).max()) for n, z in zeros.items() if z in info.tensors}
    return replace(weights, rounding=Rounding(inputs, cache, queries, zero_points))


def _input_scale(checkpoint: Checkpoint, module: str) -> torch.Tensor | None:
    scale = checkpoint.input_scale(module)
    return None if scale is None else scale.float().amax()


def round_in_block(block: nn.Module, index: int, model: ModelInfo, rounding: Rounding) -> None:
    """Make one of a model's blocks round what its server would."""
    structure, inputs = structure_of(model), rounding.inputs

    def rounder(linears: Sequence[str], shared: Callable[..., torch.Tensor] = torch.amax) -> Round:
        """vLLM rounds the inputs of all that it fuses once, with one of their scales."""
        if not (names := [name for name in linears if name in inputs]):
            return unrounded
        scales = [scale for name in names if (scale := inputs[name][1]) is not None]
        scale = shared(torch.stack(scales)) if scales else None
        scheme, zero_point = inputs[names[0]][0], rounding.zero_points.get(names[0], 0)
        return partial(round_inputs, scheme=scheme, stored_scale=scale, zero_point=zero_point)

    for stage in structure.blocks[index].stages:
        if inputs.keys().isdisjoint(stage.linears):
            continue
        if isinstance(stage, Mixture):
            each = [stage.expert(number) for number in range(stage.count)]
            is_inverse = inputs[stage.linears[0]][0].has_global_scale
            widest = torch.amin if is_inverse else torch.amax
            first = rounder([name for names in each for name in names[:-1]], widest)
            last = rounder([names[-1] for names in each], widest)
            module = block.get_submodule(stage.path)
            module.forward = partial(_run_experts, Experts(module, stage, rounding=(first, last)))
        elif stage.converted:
            for path in stage.paths:
                intercept_inputs(block.get_submodule(path), rounder(stage.linears))
        else:
            paths = dict(zip(stage.linears, stage.paths, strict=True))
            for linears in fused(stage.linears).values():
                for name in linears:
                    intercept_inputs(block.get_submodule(paths[name]), rounder(linears))
    for name, path in attention_modules(model).items() if rounding.cache else ():
        if name in rounding.cache and structure.block_of(name) == index:
            attention = block.get_submodule(path)
            intercept_cache(attention, partial(round_cache, scales=rounding.cache[name]))
            if rounding.queries:
                round_queries(attention)


def _run_experts(experts: Experts, *args: Any, **kwargs: Any) -> torch.Tensor:
    outputs = experts.forward(experts.routing(*args, **kwargs))
    return as_result(outputs, (*args, *kwargs.values())[0])
