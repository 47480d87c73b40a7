"""Which modules have their input channels rescaled, and the config's record of that."""

from quantship.checkpoint.description import ModelInfo, with_method
from quantship.checkpoint.schemes import Scheme


def is_rescaled(method: str, scheme: Scheme) -> bool:
    """AWQ rescales every module. GPTQ smooths inputs whose step an outlier decides.

    Those are int8 and FP4. FP8's own exponent leaves nothing to gain.
    """
    inputs = scheme.inputs
    is_sensitive = inputs is not None and (inputs.type == "int" or inputs.bits < 8)
    return method == "awq" or (method == "gptq" and is_sensitive)


def with_method_recorded(planned: ModelInfo, method: str) -> ModelInfo:
    """Record the method or, if it smooths, SmoothQuant: the original's adapters will not fit."""
    smooths = any(is_rescaled(method, packing.scheme) for packing in planned.packings)
    return with_method(planned, "smoothquant" if smooths and method != "awq" else method)
