"""The checkpoint that quantizing will write, worked out from headers alone."""

from collections.abc import Sequence
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.families import Family, all_linears
from quantship.checkpoint.packed import Packing, Scheme, WritableFormat


def quantized_layout(
    model: ModelInfo, family: Family, format: WritableFormat, scheme: Scheme
) -> ModelInfo:
    # Quantized kernels compute in 16 bits, and only bfloat16 has float32's range.
    dense = as_dense(model, "float16" if model.dtype == "float16" else "bfloat16")
    tensors, packed = dict(dense.tensors), {}
    modules: Sequence[str] = all_linears(model, family)
    for module in modules:
        outputs, inputs = tensors.pop(f"{module}.weight").shape
        parts = format.layout(outputs, inputs, scheme)
        tensors |= {f"{module}.{part}": info for part, info in parts.items()}
        packed[module] = Packing(format.name, (outputs, inputs), scheme, tuple(parts))
    config = {**dense.config, "quantization_config": format.declare(scheme, modules, [family.head])}
    return replace(dense, config=config, tensors=tensors, packed=packed)
