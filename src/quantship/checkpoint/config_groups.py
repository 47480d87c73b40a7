"""compressed-tensors' config: a group for each scheme, with the modules that it targets."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quantship.checkpoint.conventions import canonical_name
from quantship.checkpoint.packed import Selection, name_pattern
from quantship.checkpoint.schemes import E4M3, E8M0, EVERY_ROW, FP8_TENSOR, PER_CHANNEL, Scheme

Group = Mapping[str, Any]

# What files, transformers and vLLM put before `layers`. Targets may be written for any of them.
_DECODERS = ("model.", "model.language_model.", "language_model.model.")


def compression_format(scheme: Scheme) -> str:
    """compressed-tensors' name for the way that vLLM needs a scheme to be stored."""
    if scheme.type == "int":
        return "int-quantized" if scheme.bits == 8 and scheme.inputs else "pack-quantized"
    if scheme.bits == 8:
        return "float-quantized"
    return "nvfp4-pack-quantized" if scheme.has_global_scale else "mxfp4-pack-quantized"


def declare(scheme: Scheme, selection: Selection) -> dict[str, Any]:
    """The config for `scheme` on every linear, but for those that the selection names."""
    targets = {each: [f"re:{p}" for p in found] for each, found in selection.schemes.items()}
    targets.setdefault(scheme, []).append("Linear")
    formats = {compression_format(each) for each in targets}
    groups = [_group(each, named, is_alone=len(targets) == 1) for each, named in targets.items()]
    declared = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [f"re:{name_pattern(name)}" for name in ("lm_head", *selection.dense)],
    }
    return declared | ({"kv_cache_scheme": _arguments(FP8_TENSOR)} if selection.kv_cache else {})


def _group(scheme: Scheme, targets: list[str], is_alone: bool) -> Group:
    group: dict[str, Any] = {"targets": targets, "weights": _arguments(scheme)}
    if is_alone and scheme.type == "int" and not scheme.inputs:
        del group["weights"]["dynamic"]  # the short form, which old loaders read too
        return group
    if scheme.inputs:
        group["input_activations"] = _arguments(scheme.inputs, row="token")
    return group | {"format": compression_format(scheme)}


def _arguments(scheme: Scheme, row: str = "channel") -> dict[str, Any]:
    found: dict[str, Any] = {"type": scheme.type, "num_bits": scheme.bits}
    found |= {"symmetric": scheme.symmetric}
    if scheme.rows == EVERY_ROW:
        found |= {"strategy": "tensor"}
    elif scheme.rows > 1:
        found |= {"strategy": "block", "block_structure": [scheme.rows, scheme.group_size]}
    elif scheme.group_size == PER_CHANNEL:
        found |= {"strategy": row}
    else:
        strategy = "tensor_group" if scheme.has_global_scale else "group"
        found |= {"strategy": strategy, "group_size": scheme.group_size}
    if scheme.scale_dtype in (E4M3, E8M0):
        found |= {"scale_dtype": f"torch.{scheme.scale_dtype}"}
    is_local = scheme.dynamic and scheme.has_global_scale  # the global scale is calibrated
    return found | {"dynamic": "local" if is_local else scheme.dynamic}


def group_scheme(group: Group) -> Scheme | None:
    """What a group declares. Configs do not give the type of 16-bit scales."""
    if not (weights := group.get("weights")):
        return None
    inputs = group.get("input_activations")
    return replace(_scheme(weights), inputs=_scheme(inputs) if inputs else None)


def _scheme(arguments: Mapping[str, Any]) -> Scheme:
    """The defaults are compressed-tensors' own."""
    size, block = arguments.get("group_size"), arguments.get("block_structure")
    strategy = arguments.get("strategy") or ("group" if size else "tensor")
    rows, size = EVERY_ROW if strategy == "tensor" else 1, size or PER_CHANNEL
    if block:
        rows, size = map(int, block.split("x") if isinstance(block, str) else block)
    scheme = Scheme(
        int(arguments.get("num_bits", 8)),
        int(size),
        bool(arguments.get("symmetric", True)),
        "float" if str(arguments.get("type")).lower() == "float" else "int",
        rows,
        dynamic=bool(arguments.get("dynamic")),
    )
    is_fp4 = (scheme.type, scheme.bits) == ("float", 4)
    if strategy == "tensor_group" or (is_fp4 and size == 16):
        return replace(scheme, scale_dtype=E4M3)
    is_power_of_two = is_fp4 or arguments.get("scale_dtype") == f"torch.{E8M0}"
    return replace(scheme, scale_dtype=E8M0) if is_power_of_two else scheme


def group_finder(groups: list[Group]) -> Callable[[str], int | None]:
    """Build a search for a linear's group. As in vLLM, the first to name it beats `Linear`."""
    names: dict[str, int] = {}
    patterns: list[tuple[int, Callable[[str], object]]] = []
    for index, group in enumerate(groups):
        for target in group.get("targets") or ():
            if not target.startswith("re:"):
                names[canonical_name(target)] = index
                continue
            with suppress(re.error):  # then no loader matches it either
                patterns.append((index, re.compile(target.removeprefix("re:")).match))
    rest = names.pop("Linear", None)

    def find(module: str) -> int | None:
        name = canonical_name(module)
        for spelling in dict.fromkeys((module, *(decoder + name for decoder in _DECODERS))):
            if (index := next((i for i, match in patterns if match(spelling)), None)) is not None:
                return min(index, names.get(name, index))
        return names.get(name, rest)

    return find if names or patterns else lambda module: rest
