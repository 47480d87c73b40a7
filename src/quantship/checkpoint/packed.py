"""The one packed-weight type, and what each storage format must provide to convert it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quantship.checkpoint.conventions import method_of
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.numbers import MINIFLOATS
from quantship.checkpoint.schemes import E8M0, PER_CHANNEL, PRESETS, Scheme
from quantship.errors import refusal
from quantship.system.lazy import torch

Parts = Mapping[str, "torch.Tensor"]  # one module's tensors, by the last part of their names
Note = Callable[[str], None]

# The variants of FP8 and FP4 that are not compressed-tensors', by their `quant_method`.
VARIANTS = {"fp8": "official", "fbgemm_fp8": "fbgemm", "modelopt": "modelopt"}
INPUT_SCALES = ("input_global_scale", "input_scale", "activation_scale")
# These say how to compute with a module, and change nothing in its weights.
_ACTIVATION_PARTS = (*INPUT_SCALES, "input_zero_point", "output_scale", "output_zero_point")


@dataclass(frozen=True)
class Packing:
    """How one linear layer is stored."""

    format: str
    shape: tuple[int, ...]  # of the dense weight: outputs, inputs
    scheme: Scheme
    parts: tuple[str, ...]
    variant: str = ""  # the format's own dialect, such as `gemv` or `modelopt`

    @cached_property
    def is_stacked(self) -> bool:
        """Whether the module holds all of a block's experts. Its shape is then their output's."""
        return any(part.startswith("down_proj") for part in self.parts)


@dataclass(frozen=True)
class PackedWeight:
    """weight = (codes - zeros) * scales, with one zero and scale for each group of columns.

    A float's code is its bits, and stands for its value, with a zero of 0. Rows that share a scale
    each hold a copy of it. A stack of such weights has one more axis, in front.
    """

    codes: torch.Tensor  # uint8, outputs x inputs
    scales: torch.Tensor  # float32, outputs x groups
    zeros: torch.Tensor  # uint8, outputs x groups
    scheme: Scheme
    column_groups: torch.Tensor | None = None  # set only when groups are not runs of columns
    # NVFP4's, as outputs x 1. `scales` are already divided by it.
    global_scales: torch.Tensor | None = None

    def group_of_each_column(self) -> torch.Tensor:
        if self.column_groups is not None:
            return self.column_groups
        columns, size = self.codes.shape[-1], self.scheme.group_size
        order = torch.arange(columns, device=self.codes.device)
        return order // (columns if size == PER_CHANNEL else size)

    def with_groups(self, stored: torch.Tensor | None, note: Note) -> PackedWeight:
        """Honour a file's list of each column's group, whatever its config says."""
        if stored is None or torch.equal(stored.long(), self.group_of_each_column()):
            return self
        if stored.min() < 0 or stored.max() >= self.scales.shape[1]:
            cause = f"g_idx names groups outside 0 to {self.scales.shape[1] - 1}"
            raise refusal(cause, remedy="The file is damaged. Copy or download it again.")
        note("g_idx reorders the columns (desc_act). It was honoured, but vLLM 0.35 would not.")
        return replace(self, column_groups=stored.long())

    def dequantize(self) -> torch.Tensor:
        is_float = self.scheme.type == "float"
        weight = MINIFLOATS[self.scheme.bits].decode(self.codes) if is_float else self.codes.float()
        groups, columns = self.scales.shape[-1], weight.shape[-1]
        size = columns if self.scheme.group_size == PER_CHANNEL else self.scheme.group_size
        if self.column_groups is None and groups * size == columns:
            grouped = weight.unflatten(-1, (groups, size))
            grouped.sub_(self.zeros[..., None].float()).mul_(self.scales[..., None])
            return weight
        index = self.group_of_each_column()
        return weight.sub_(self.zeros[..., index]).mul_(self.scales[..., index])

    def stored_scales(self) -> torch.Tensor:
        """The scales in the scheme's own type, still one row for each output."""
        if self.scheme.scale_dtype == E8M0:
            return (self.scales.view(torch.int32) >> 23).byte()
        scales = self.scales if self.global_scales is None else self.scales * self.global_scales
        return scales.to(getattr(torch, self.scheme.scale_dtype))

    def rows(self, start: int, stop: int) -> PackedWeight:
        return self.map(lambda tensor: tensor[..., start:stop, :])

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> PackedWeight:
        """Apply the same change, to any axis but the columns', to all that each row has."""
        codes, scales, zeros = map(change, (self.codes, self.scales, self.zeros))
        overall = None if self.global_scales is None else change(self.global_scales)
        return replace(self, codes=codes, scales=scales, zeros=zeros, global_scales=overall)


@dataclass(frozen=True)
class Candidate:
    """One module's tensors, shown to each format in turn."""

    parts: Mapping[str, TensorInfo]
    declared: Mapping[str, Any]  # the config's account of this module's quantization
    peek: Callable[[str], bytes]  # the bytes of a small part, for shapes that are stored as data
    scheme: Scheme | None = None  # as the config has it, if it names number types

    def has_matrices(self, **dtypes: str) -> bool:
        """Whether each named part is a matrix whose dtype's name contains the given word."""
        return all(
            (part := self.parts.get(name))
            and len(part.shape) == 2
            and part.count
            and d in part.dtype
            for name, d in dtypes.items()
        )

    def present(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.parts)

    def packing(
        self, format: str, shape: tuple[int, ...], weights: Scheme, parts: tuple[str, ...]
    ) -> Packing:
        """Complete a packing with what the config and the other tensors say of the inputs."""
        inputs = self.scheme and self.scheme.inputs
        static = [self.parts[name] for name in self.present(*INPUT_SCALES)]
        if static and not self.scheme:  # the stored scale is all the evidence there is
            usual = PRESETS["NVFP4" if weights.has_global_scale else "FP8"].inputs
            inputs = usual and replace(usual, type=weights.type)
        types = (*(scale.dtype for scale in static), weights.scale_dtype)
        inputs = inputs and inputs.with_scales_in(
            next((t for t in types if t in FLOATS), "float32")
        )
        variant = VARIANTS.get(method_of(self.declared), "")
        parts += self.present(*_ACTIVATION_PARTS)
        return Packing(format, shape, replace(weights, inputs=inputs), parts, variant)


@dataclass(frozen=True)
class Selection:
    """Which modules are quantized, unless that is every linear but `lm_head`.

    A name is the end of a module's own, and a dense one stands for all that is below it too.
    """

    packed: tuple[str, ...] = ()
    dense: tuple[str, ...] = ()
    # In a mix, regular expressions for each scheme's modules. Those of none have the main scheme.
    schemes: Mapping[Scheme, tuple[str, ...]] = field(default_factory=dict)
    kv_cache: bool = False


def name_pattern(name: str) -> str:
    """A regular expression for the modules that one of a selection's names stands for."""
    return rf"(.*\.)?{re.escape(name)}(\..*)?$"


@dataclass(frozen=True)
class Format:
    """A way to store quantized weights that we can read."""

    name: str
    methods: tuple[str, ...]  # the values of `quant_method` that announce it
    recognize: Callable[[Candidate], Packing | None]
    dequantize: Callable[[Parts, Packing, Note], torch.Tensor]


@dataclass(frozen=True)
class WritableFormat(Format):
    """One that we can also write, and cut into tensor-parallel shards."""

    bits: tuple[int, ...]
    unpack: Callable[[Parts, Packing, Note], PackedWeight]
    pack: Callable[[PackedWeight], Parts]  # for a stack, parts that all share need no axis for it
    layout: Callable[[int, int, Scheme], Mapping[str, TensorInfo]]  # outputs, inputs -> parts
    declare: Callable[[Scheme, Selection], Mapping[str, Any]]  # -> quantization_config
    output_axis: int  # of each matrix part; the other axis runs along the inputs


def input_layout(scheme: Scheme) -> dict[str, TensorInfo]:
    """The part that holds a scheme's static input scale, if it has one."""
    if not scheme.inputs or not scheme.input_scale:
        return {}
    dtype = "float32" if scheme.inputs.has_global_scale else scheme.inputs.scale_dtype
    return {scheme.input_scale: TensorInfo(dtype, (1,))}


def infer_group_size(inputs: int, groups: int, declared: object) -> int | None:
    """The declared group size if the shapes bear it out, or else the one that they imply."""
    if isinstance(declared, int) and declared > 0 and -(-inputs // declared) == groups:
        return declared
    if groups == 1:
        return PER_CHANNEL
    return inputs // groups if inputs % groups == 0 else None
