"""Rounding a running model's activations and KV cache, as a server does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from quantship.checkpoint.numbers import FP8, MINIFLOATS, power_of_two_below
from quantship.checkpoint.reader import Checkpoint, DenseModel, Rounding
from quantship.checkpoint.schemes import E4M3, E8M0, EVERY_ROW, FP8_TENSOR, PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.model import layout
from quantship.model.catalog import structure_of
from quantship.model.experts import Experts, Round, as_result, unrounded
from quantship.model.fusion import fused
from quantship.model.rewrites import rewrite, rewritten_weights
from quantship.model.structure import Mixture

Pair = tuple[torch.Tensor, torch.Tensor]
SMALLEST_SCALE = 2.0**-126  # float32's smallest normal number, so that zeros divide safely
_CACHE_ARGUMENTS = ("past_key_values", "past_key_value", "layer_past", "cache_params")


def round_inputs(
    values: torch.Tensor, scheme: Scheme, stored_scale: torch.Tensor | None = None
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
        rounded = _round_(groups / scales.clamp(min=SMALLEST_SCALE), scheme).mul_(scales)
    return rounded.flatten(-2)[..., :features].to(values.dtype)


def _round_(steps: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if scheme.type == "float":
        return MINIFLOATS[scheme.bits].round_(steps)
    return steps.round_().clamp_(-_largest(scheme) - 1, _largest(scheme))


def _largest(scheme: Scheme) -> float:
    is_float = scheme.type == "float"
    return MINIFLOATS[scheme.bits].largest if is_float else (1 << (scheme.bits - 1)) - 1


def _dynamic_scales(
    groups: torch.Tensor, scheme: Scheme, global_scale: torch.Tensor | None
) -> torch.Tensor:
    peaks = groups.abs().amax(-1, keepdim=True)
    if scheme.rows == EVERY_ROW:
        peaks = peaks.amax()
    if scheme.scale_dtype == E8M0:
        # A peak that would round up to the next power of two takes the next scale.
        bumped = (peaks.view(torch.int32) + (1 << 21)).view(torch.float32)
        return power_of_two_below(bumped).div_(4)
    scales = peaks.div_(_largest(scheme))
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
    return round_inputs(keys, FP8_TENSOR, scales[0]), round_inputs(values, FP8_TENSOR, scales[1])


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


def as_served(
    checkpoint: Checkpoint,
    inputs_of: Callable[[Scheme], Scheme | None] = lambda scheme: scheme.inputs,
) -> DenseModel:
    """A checkpoint's plain weights, with what its server rounds. `inputs_of` says, by scheme."""
    info, weights = checkpoint.info, rewritten_weights(checkpoint.dense())
    schemes = {packing.scheme: inputs_of(packing.scheme) for packing in info.packings}
    if not any(schemes.values()) and not info.kv_cache:
        return weights

    inputs: dict[str, tuple[Scheme, torch.Tensor | None]] = {}
    rewritten = rewrite(checkpoint.dense().info)
    for name in structure_of(weights.info).linears:
        stored = rewritten.source(name).module
        if (packing := info.packed.get(stored)) and (scheme := schemes[packing.scheme]):
            inputs[name] = scheme, _input_scale(checkpoint, stored, scheme)
    cache = {
        name: (_cache_scale(checkpoint, name, "k"), _cache_scale(checkpoint, name, "v"))
        for name in (layout.attention_modules(weights.info) if info.kv_cache else ())
    }
    return replace(weights, rounding=Rounding(inputs, cache))


def _input_scale(checkpoint: Checkpoint, module: str, scheme: Scheme) -> torch.Tensor | None:
    if scheme.dynamic and not scheme.has_global_scale:
        return None
    stored = [name for name in checkpoint.info.packed[module].parts if "input_" in name]
    if stored == ["input_scale"]:  # ModelOpt stores the inverse of NVFP4's global scale
        scale = checkpoint.read(f"{module}.input_scale").float().amax()
        return 1 / scale if scheme.has_global_scale else scale
    if stored == ["input_global_scale"]:
        return checkpoint.read(f"{module}.input_global_scale").float().amax()
    cause = "its inputs are rounded with a zero point" if stored else "its inputs have no scale"
    remedy = "Quantize the model again, from 16 bits or through `dequantize`."
    raise refusal(f"{cause}, which quantship cannot reproduce", module, remedy)


def _cache_scale(checkpoint: Checkpoint, attention: str, kind: str) -> torch.Tensor:
    """The scale that vLLM takes, under any name that it reads, or else 1."""
    names = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
    for name in (f"{attention}.{name}" for name in names):
        if name in checkpoint.info.tensors:
            scales = checkpoint.read(name).float()
            return scales.amax() if scales.numel() == 1 else scales.view(-1, 1, 1, 1)  # by head
    return torch.ones(())


def round_in_block(block: nn.Module, index: int, weights: DenseModel) -> None:
    """Make one of a model's blocks round what `weights.rounding` says."""
    assert weights.rounding
    structure, inputs = structure_of(weights.info), weights.rounding.inputs

    def rounder(linears: Sequence[str], shared: Callable[..., torch.Tensor] = torch.amax) -> Round:
        """vLLM rounds the inputs of all that it fuses once, with one of their scales."""
        if not (found := [inputs[name] for name in linears if name in inputs]):
            return unrounded
        scales = [scale for _, scale in found if scale is not None]
        scale = shared(torch.stack(scales)) if scales else None
        return partial(round_inputs, scheme=found[0][0], stored_scale=scale)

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
    if weights.rounding.cache:
        for name, path in layout.attention_modules(weights.info).items():
            if structure.block_of(name) == index:
                change = partial(round_cache, scales=weights.rounding.cache[name])
                intercept_cache(block.get_submodule(path), change)


def _run_experts(experts: Experts, *args: Any, **kwargs: Any) -> torch.Tensor:
    outputs = experts.forward(experts.routing(*args, **kwargs))
    return as_result(outputs, (*args, *kwargs.values())[0])
