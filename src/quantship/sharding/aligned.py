"""The checkpoint that a repair will write, worked out from headers alone."""

import copy
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo, as_dense, without_quantization
from quantship.checkpoint.families import width_key
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.headers import FLOATS
from quantship.checkpoint.packing import packed_layout
from quantship.sharding.layers import OUTPUTS, layers
from quantship.sharding.repairs import Repair
from quantship.sharding.rules import Judge


def aligned_layout(judge: Judge, repair: Repair) -> ModelInfo:
    model = judge.model
    if not repair.changes:
        declared = {"quantization_config": model.declared} if model.packed else {}
        return replace(model, config={**declared, **model.config})
    dense = as_dense(model, model.dtype)
    config, tensors = copy.deepcopy(without_quantization(model.config)), dict(dense.tensors)
    for layer in layers(model, judge.family):
        if layer.kind in repair.widths:
            shape = layer.widened(repair.widths[layer.kind]).shape
            for part, grown in (("weight", shape), ("bias", shape[:1])):
                name = f"{layer.module}.{part}"
                if name in tensors and (part == "weight" or layer.axis == OUTPUTS):
                    tensors[name] = replace(tensors[name], shape=grown)
    for kind, width in repair.widths.items():
        key, nested = width_key(model, kind), config.get("text_config")
        for settings in ([nested] if nested else []) + (
            [config] if key in config or not nested else []
        ):
            settings[key] = width
    # Unlike `dequantize`, this leaves every type as it is.
    for name in tensors.keys() & model.tensors.keys():
        tensors[name] = replace(tensors[name], dtype=model.tensors[name].dtype)
    padded = replace(dense, config=config, tensors=tensors)
    if not (repair.format and repair.scheme):
        return padded
    packed = packed_layout(padded, WRITABLE[repair.format], repair.scheme, list(model.packed))
    # float16 cannot hold every bfloat16 scale.
    module, packing = next(iter(model.packed.items()))
    stored = (model.tensors[f"{module}.{part}"].dtype for part in packing.parts)
    dtype = next(dtype for dtype in stored if dtype in FLOATS)
    scales = {
        name: replace(tensor, dtype=dtype)
        for name, tensor in packed.tensors.items()
        if tensor.dtype in FLOATS and name not in tensors
    }
    return replace(packed, tensors={**packed.tensors, **scales})
