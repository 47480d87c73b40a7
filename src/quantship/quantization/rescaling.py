"""Which modules have their input channels rescaled, and the config's record of that."""

from quantship.checkpoint.description import ModelInfo, with_method
from quantship.checkpoint.schemes import Scheme


def is_rescaled(method: str, scheme: Scheme) -> bool:
    """AWQ rescales every module. GPTQ smooths integer inputs, whose step an outlier decides."""
    has_integer_inputs = scheme.inputs is not None and scheme.inputs.type == "int"
    return method == "awq" or (method == "gptq" and has_integer_inputs)


def with_method_recorded(planned: ModelInfo, method: str) -> ModelInfo:
    """Record the method or, if it smooths, SmoothQuant: the original's adapters will not fit."""
    smooths = any(is_rescaled(method, packing.scheme) for packing in planned.packings)
    return with_method(planned, "smoothquant" if smooths and method != "awq" else method)
