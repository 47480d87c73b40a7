"""One byte a weight, FP8 or int8, times a scale for the tensor, or each row, group or block.

weight             float8_e4m3fn or int8  outputs x inputs
weight_scale       float                  blocks x groups, or just one; the last may be short
weight_zero_point  int8                   the same, if asymmetric
input_scale        float                  one, if the inputs' scale is static

Official FP8 and ModelOpt store the same under other names and shapes, which we only read.
"""

from __future__ import annotations

from dataclasses import replace

from quantship.checkpoint import config_groups
from quantship.checkpoint.formats.stacked import recognize_fp8
from quantship.checkpoint.headers import FLOATS, TensorInfo
from quantship.checkpoint.numbers import MINIFLOATS, powers_of_two
from quantship.checkpoint.packed import (
    Candidate,
    Note,
    PackedWeight,
    Packing,
    Parts,
    WritableFormat,
    input_layout,
)
from quantship.checkpoint.schemes import E4M3, E8M0, EVERY_ROW, PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.system.lazy import torch

_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # despite a name, they all multiply
_EXPONENTS = (E8M0, "float8_e8m0fnu")
_USUAL_BLOCK = (128, 128)
_E5M2 = "e5m2"


def _recognize(candidate: Candidate, name: str) -> Packing | None:
    parts, declared = candidate.parts, candidate.scheme
    scale = next((part for part in _SCALES if part in parts), None)
    if not scale or not candidate.has_matrices(weight=""):
        return None
    shape, dtype, scales = parts["weight"].shape, parts["weight"].dtype, parts[scale]
    if dtype not in ((E4M3, "float8_e5m2") if name == "fp8" else ("int8",)):
        return None
    # With exponents for scales, an int8 `weight` would be pairs of FP4 values.
    if scales.dtype not in (*FLOATS, *(_EXPONENTS if name == "fp8" else ())):
        return None
    if not (block := _block(shape, scales, declared)):
        return None
    if "weight_zero_point" in parts and parts["weight_zero_point"].count != scales.count:
        return None
    (rows, size), scale_dtype = block, scales.dtype
    if scale_dtype in _EXPONENTS:  # MXFP8's are part of its scheme; a block's only save space
        scale_dtype = E8M0 if rows == 1 else "float32"
    is_narrow = name == "int8" and declared and declared.type == "int" and declared.bits < 8
    scheme = Scheme(
        declared.bits if declared and is_narrow else 8,
        size,
        # Early releases stored zeros for a symmetric grid too.
        "weight_zero_point" not in parts or bool(declared and declared.symmetric),
        "float" if name == "fp8" else "int",
        rows,
        scale_dtype,
    )
    if scheme.symmetric and declared and not declared.symmetric:
        return None
    own = ("weight", scale, *candidate.present("weight_zero_point"))
    packing = candidate.packing(name, shape, scheme, own)
    return replace(packing, variant=_E5M2) if dtype == "float8_e5m2" else packing


def _block(
    shape: tuple[int, ...], scales: TensorInfo, declared: Scheme | None
) -> tuple[int, int] | None:
    """The rows and columns that share a scale: as declared, if the shapes bear that out."""
    # ModelOpt gives blocks' scales four axes.
    counts = scales.shape[::2] if len(scales.shape) == 4 else (*scales.shape, 1, 1)[:2]
    if not scales.count or counts[0] * counts[1] != scales.count:
        return None
    blocks = [(declared.rows, declared.group_size)] if declared else []
    blocks += [(EVERY_ROW, PER_CHANNEL), (1, PER_CHANNEL)]
    if not any(n % count for n, count in zip(shape, counts, strict=True)):
        blocks.append((shape[0] // counts[0], shape[1] // counts[1]))
    for rows, size in (*blocks, _USUAL_BLOCK):
        scheme = Scheme(8, size, True, rows=rows)
        if (scheme.blocks(shape[0]), scheme.groups(shape[1])) == counts:
            return rows, size
    return None


def _for_each_row(values: torch.Tensor, packing: Packing) -> torch.Tensor:
    outputs, scheme = packing.shape[0], packing.scheme
    grid = values.reshape(scheme.blocks(outputs), -1)
    return grid.repeat_interleave(outputs if scheme.rows == EVERY_ROW else scheme.rows, 0)[:outputs]


def _scales(parts: Parts, packing: Packing) -> torch.Tensor:
    stored = next(parts[part] for part in _SCALES if part in parts)
    return _for_each_row(
        powers_of_two(stored) if stored.element_size() == 1 else stored.float(), packing
    )


def unpack(parts: Parts, packing: Packing, note: Note) -> PackedWeight:
    scheme, scales = packing.scheme, _scales(parts, packing)
    codes, zeros = parts["weight"].view(torch.uint8), torch.zeros_like(scales, dtype=torch.uint8)
    stored = parts.get("weight_zero_point")
    if scheme.type == "float":
        if packing.variant == _E5M2 or (stored is not None and stored.float().any()):
            cause = "only symmetric e4m3 weights can be repacked"
            raise refusal(cause, remedy="Run `dequantize`, then `quantize`.")
        return PackedWeight(codes, scales, zeros, scheme)
    if stored is not None:
        zeros = _for_each_row(stored.to(torch.int8), packing).view(torch.uint8)
    middle = 1 << (scheme.bits - 1)  # the sums wrap around, which makes signed values unsigned
    return PackedWeight(codes + middle, scales, zeros + middle, scheme)


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    (outputs, inputs), size, stored = packing.shape, packing.scheme.group_size, parts["weight"]
    is_e4m3 = stored.dtype == torch.float8_e4m3fn  # a table is quicker than PyTorch's conversion
    weight = MINIFLOATS[8].decode(stored.view(torch.uint8)) if is_e4m3 else stored.float()
    size = inputs if size == PER_CHANNEL else size
    if spare := -inputs % size:
        weight = torch.nn.functional.pad(weight, (0, spare))
    groups = weight.view(outputs, -1, size)
    if "weight_zero_point" in parts:
        groups -= _for_each_row(parts["weight_zero_point"].float(), packing)[..., None]
    groups *= _scales(parts, packing)[..., None]
    return weight[:, :inputs].contiguous()


def pack(weight: PackedWeight) -> Parts:
    scheme, middle = weight.scheme, 1 << (weight.scheme.bits - 1)

    def for_each_block(values: torch.Tensor) -> torch.Tensor:
        return values[..., 0, :] if scheme.rows == EVERY_ROW else values[..., :: scheme.rows, :]

    parts = {"weight_scale": for_each_block(weight.stored_scales())}
    if scheme.type == "float":
        return {"weight": weight.codes.view(torch.float8_e4m3fn), **parts}
    if not scheme.symmetric:
        parts["weight_zero_point"] = for_each_block(weight.zeros - middle).view(torch.int8)
    return {"weight": (weight.codes - middle).view(torch.int8), **parts}


def layout(outputs: int, inputs: int, scheme: Scheme) -> dict[str, TensorInfo]:
    grid = (1,) if scheme.rows == EVERY_ROW else (scheme.blocks(outputs), scheme.groups(inputs))
    parts = {
        "weight": TensorInfo(E4M3 if scheme.type == "float" else "int8", (outputs, inputs)),
        "weight_scale": TensorInfo(scheme.scale_dtype, grid),
    }
    if not scheme.symmetric and scheme.type == "int":
        parts["weight_zero_point"] = TensorInfo("int8", grid)
    return parts | input_layout(scheme)


FP8 = WritableFormat(
    name="fp8",
    methods=("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"),
    recognize=lambda candidate: _recognize(candidate, "fp8") or recognize_fp8(candidate),
    dequantize=dequantize,
    bits=(8,),
    unpack=unpack,
    pack=pack,
    layout=layout,
    declare=config_groups.declare,
    output_axis=0,
)
INT8 = replace(
    FP8,
    name="int8",
    methods=("compressed-tensors",),
    recognize=lambda candidate: _recognize(candidate, "int8"),
)
