"""How one module's weights and inputs are rounded, and compressed-tensors' names for that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

PER_CHANNEL = -1  # the group size that means one group for each row
EVERY_ROW = -1  # the block height that means one block for the whole tensor
E4M3, E8M0 = "float8_e4m3fn", "uint8"  # NVFP4's scales, and MXFP4's powers of two


@dataclass(frozen=True)
class Scheme:
    """The grid that a matrix is rounded to. A weight's rows are outputs, and an input's tokens."""

    bits: int
    group_size: int  # the columns that share a scale
    symmetric: bool
    type: Literal["int", "float"] = "int"
    rows: int = 1  # that share a scale
    scale_dtype: str = "float16"
    dynamic: bool = False  # whether the server computes the scales, as it can for inputs
    inputs: Scheme | None = None  # None leaves the module's inputs in 16 bits

    def groups(self, columns: int) -> int:
        return 1 if self.group_size == PER_CHANNEL else -(-columns // self.group_size)

    def blocks(self, rows: int) -> int:
        return 1 if self.rows == EVERY_ROW else -(-rows // self.rows)

    @property
    def has_global_scale(self) -> bool:
        """Whether the scales are themselves quantized, under one float32 for the tensor."""
        return self.scale_dtype == E4M3

    @property
    def input_scale(self) -> str | None:
        """The name of the part that holds its inputs' calibrated scale, if they have one."""
        if not self.inputs:
            return None
        if self.inputs.has_global_scale:
            return "input_global_scale"
        return None if self.inputs.dynamic else "input_scale"

    @property
    def preset(self) -> str | None:
        """Its name, if it has one. Weight-only integers have theirs with any groups."""
        if self.type == "int" and not self.inputs:
            return f"W{self.bits}A16"
        return _NAMES.get(self.with_scales_in("float16"))

    @property
    def label(self) -> str:
        """Its name for a message: the preset's if it is just that, or else its parts in words."""
        if name := _NAMES.get(self.with_scales_in("float16")):
            return name
        number = f"{'' if self.symmetric else 'asymmetric '}{self.type}{self.bits}"
        if self.group_size == PER_CHANNEL:
            share = "with one scale" if self.rows == EVERY_ROW else "by row"
        elif self.rows == 1:
            share = f"in groups of {self.group_size}"
        else:
            share = f"in blocks of {self.rows}x{self.group_size}"
        inputs = f", with {self.inputs.type}{self.inputs.bits} inputs" if self.inputs else ""
        return f"{number.replace('float', 'FP')} {share}{inputs.replace('float', 'FP')}"

    def with_scales_in(self, dtype: str) -> Scheme:
        """The same with its scales in a model's type, unless they have a type of their own."""
        own = self.scale_dtype if self.scale_dtype in (E4M3, E8M0) else dtype
        inputs = self.inputs and self.inputs.with_scales_in(dtype)
        return replace(self, scale_dtype=own, inputs=inputs)


_INT4 = Scheme(4, 128, True)
_INT8_ROWS = Scheme(8, PER_CHANNEL, True)
_FP8_ROWS = Scheme(8, PER_CHANNEL, True, "float")
_FP8_GROUPS = Scheme(8, 128, True, "float")
_NVFP4 = Scheme(4, 16, True, "float", scale_dtype=E4M3)
_MXFP4 = Scheme(4, 32, True, "float", scale_dtype=E8M0)
FP8_TENSOR = replace(_FP8_ROWS, rows=EVERY_ROW)  # also that of an FP8 cache's keys and values


def _with_dynamic(weights: Scheme, inputs: Scheme) -> Scheme:
    return replace(weights, inputs=replace(inputs, dynamic=True))


PRESETS = {
    "W4A16": _INT4,
    "W8A16": Scheme(8, 128, True),
    "W8A8": _with_dynamic(_INT8_ROWS, _INT8_ROWS),
    "FP8": replace(FP8_TENSOR, inputs=FP8_TENSOR),
    "FP8_DYNAMIC": _with_dynamic(_FP8_ROWS, _FP8_ROWS),
    "FP8_BLOCK": _with_dynamic(replace(_FP8_GROUPS, rows=128), _FP8_GROUPS),
    "NVFP4": _with_dynamic(_NVFP4, _NVFP4),
    "NVFP4A16": _NVFP4,
    "MXFP4": _with_dynamic(_MXFP4, _MXFP4),
    "MXFP4A16": _MXFP4,
    "W4AFP8": _with_dynamic(_INT4, _FP8_ROWS),
}
_NAMES = {scheme: name for name, scheme in PRESETS.items()}


def preset(name: str, dtype: str) -> Scheme:
    """A named scheme, for a model of the given 16-bit type."""
    return PRESETS[name].with_scales_in(dtype)
