"""A repair, and the layout that it leads to."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantship.checkpoint.description import ModelInfo, as_dense, with_method, without_quantization
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.model.layout import packed_layout
from quantship.model.structure import Structure
from quantship.serving.config_rules import weights_of
from quantship.serving.kernels import kernels_for
from quantship.serving.layers import OUTPUTS, Layer, every_layer, expert_layers
from quantship.serving.parts import WITHOUT_WORDS, resized
from quantship.serving.rules import ShardChecker

PADDED = {"mlp": "the MLP", "experts": "the experts", "shared expert": "the shared expert"}


@dataclass(frozen=True)
class Repair:
    """A change of layout that leaves what the model computes as it is."""

    changes: tuple[str, ...] = ()
    added_bytes: int = 0
    widths: Mapping[str, int] = field(default_factory=dict)  # by the config's setting
    format: str | None = None  # in which to pack and declare it again; None keeps its own
    schemes: Mapping[Scheme, Scheme] = field(default_factory=dict)  # by each `common_scheme`
    group_size: int = PER_CHANNEL

    def __str__(self) -> str:
        return ", ".join(self.changes) or "nothing to repair"


@dataclass(frozen=True)
class Growth:
    """Where a tensor takes its padding: along an axis, at the end of each of so many equal runs."""

    layer: Layer
    axis: int
    runs: int


def paddable(model: ModelInfo, structure: Structure) -> dict[str, Growth]:
    """The dense tensors that grow with an MLP's or an expert's width, by name."""
    found = {}
    for layer in (layer for layer in every_layer(model, structure) if layer.kind in PADDED):
        found[f"{layer.module}.weight"] = growth = Growth(layer, layer.axis, len(layer.shares))
        found |= {f"{layer.module}.bias": growth} if layer.axis == OUTPUTS else {}
    for mixture in structure.mixtures:
        by_role = {layer.role: layer for layer in expert_layers(model, mixture)}
        for stack in mixture.stacks:
            layer = by_role[stack.linears[0]]
            if stack.part == "weight" or layer.axis == OUTPUTS:
                axis = 1 + (layer.axis ^ (stack.transposed and stack.part == "weight"))
                runs = 1 if stack.interleaved else len(stack.linears)
                found[stack.tensor] = Growth(layer, axis, runs)
    return found


def padded(checker: ShardChecker, layer: Layer, widths: Mapping[str, int]) -> Layer:
    """Widen a layer. A shared expert, or a double MLP, stays the same multiple of its setting."""
    if (key := checker.architecture.widths.get(layer.kind, "")) not in widths:
        return layer
    return layer.widened(widths[key] * layer.width // checker.base_width(key))


def common_scheme(layer: Layer) -> Scheme | None:
    """The least scheme that holds, exactly, every packed layer that vLLM fuses with this one."""
    packings = [other.packing for other in layer.module_layers if other.packing]
    schemes = [packing.scheme for packing in packings]
    if len(set(schemes)) == 1:
        return schemes[0]
    if any(kernels_for(scheme) != "WNA16" for scheme in schemes):
        is_alike = len(set(map(weights_of, packings))) == 1
        return schemes[0].with_scales_in("float32") if is_alike else None
    groups = {scheme.group_size for scheme in schemes} - {PER_CHANNEL}
    group, dtypes = min(groups, default=PER_CHANNEL), {scheme.scale_dtype for scheme in schemes}
    if any(other % group for other in groups):
        return None
    bits, symmetric = max(s.bits for s in schemes), all(s.symmetric for s in schemes)
    return Scheme(bits, group, symmetric, scale_dtype="float32" if len(dtypes) > 1 else min(dtypes))


def aligned_layout(checker: ShardChecker, repair: Repair) -> ModelInfo:
    """Describe the checkpoint that a repair will write."""
    model = checker.model
    if not repair.changes:
        is_declared = model.packed and not any(p.variant == "modelopt" for p in model.packings)
        declared = {"quantization_config": model.declared} if is_declared else {}
        return replace(model, config={**declared, **model.config})
    dense = _padded_dense(checker, repair.widths)
    if repair.format:
        return _repacked(checker, dense, repair, repair.format)
    if not model.packed and not model.kv_cache:
        return dense
    # Its storage and its config stay as they are.
    packed = {
        module: replace(packing, shape=dense.tensors[f"{module}.weight"].shape)
        for module, packing in model.packed.items()
    }
    plain = {name: t for name, t in dense.tensors.items() if name in model.tensors}
    config = {**model.config, **dense.config}
    return _with_own_parts(
        model, replace(model, config=config, tensors={**model.tensors, **plain}, packed=packed)
    )


def _padded_dense(checker: ShardChecker, widths: Mapping[str, int]) -> ModelInfo:
    model = checker.model
    dense = as_dense(model, model.dtype)
    config, tensors = copy.deepcopy(without_quantization(model.config)), dict(dense.tensors)
    settings = checker.architecture.widths
    before = {key: checker.base_width(key) for key in widths}
    for name, growth in paddable(model, checker.structure).items() if widths else ():
        if name in tensors and (key := settings.get(growth.layer.kind, "")) in widths:
            shape = list(tensors[name].shape)
            shape[growth.axis] = shape[growth.axis] * widths[key] // before[key]
            tensors[name] = TensorInfo(tensors[name].dtype, tuple(shape))
    for key, width in widths.items():
        _set_width(config, key, width)
    # Unlike `dequantize`, this leaves every type as it is.
    for name in tensors.keys() & model.tensors.keys():
        if not model.is_packed_part(name):
            tensors[name] = replace(tensors[name], dtype=model.tensors[name].dtype)
    return replace(dense, config=config, tensors=tensors)


def _repacked(checker: ShardChecker, dense: ModelInfo, repair: Repair, format: str) -> ModelInfo:
    model, schemes, by_module = checker.model, dict[str, Scheme](), dict[int, Scheme]()
    layers = [layer for layer in every_layer(model, checker.structure) if layer.packing]
    for layer in layers:  # a block's experts all have the same `fused`
        key = id(layer.fused or layer)
        if key not in by_module and (common := common_scheme(layer)):
            by_module[key] = repair.schemes[common]
        schemes[layer.module] = by_module[key]
    packed = packed_layout(dense, format, {module: schemes[module] for module in model.packed})
    if format == "compressed-tensors":
        cache = {key: model.declared[key] for key in ("kv_cache_scheme",) if model.kv_cache}
        declared = {**packed.declared, **cache}
        scales = {name: model.tensors[name] for name in sorted(model.cache_scales)}
        packed = replace(
            packed,
            config={**packed.config, "quantization_config": declared},
            tensors={**packed.tensors, **scales},
            declared=declared,
        )
    # A new format and declaration would lose, or misstate, the evidence of the method.
    return with_method(_with_own_parts(model, packed), str(model.method))


def _with_own_parts(given: ModelInfo, aligned: ModelInfo) -> ModelInfo:
    """FP8, FP4 and int8 are padded as they are stored, so their parts keep their types and axes."""
    parts = {
        f"{module}.{part}": resized(packing, part, given.tensors[f"{module}.{part}"])
        for module, packing in aligned.packed.items()
        if packing.format in WITHOUT_WORDS
        for part in packing.parts
    }
    return replace(aligned, tensors={**aligned.tensors, **parts})


def _set_width(config: dict[str, Any], key: str, width: int) -> None:
    nested = config.get("text_config")
    for settings in ([nested] if nested else []) + (
        [config] if key in config or not nested else []
    ):
        settings[key] = width
    if config["model_type"] == "lfm2":  # which has an older name for it, and would round it
        config |= {"block_ff_dim": width} if "block_ff_dim" in config else {}
        config["block_auto_adjust_ff_dim"] = False
