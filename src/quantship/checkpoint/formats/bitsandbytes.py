"""bitsandbytes.

4 bits: `weight` is the flattened matrix, two indices into `quant_map` a byte, the high one first.
Each block has an `absmax`, itself quantized if there is a `nested_absmax`. The shape is in the
`quant_state`, which is JSON. 8 bits: int8 `weight`, and each row's largest magnitude in `SCB`.
"""

from __future__ import annotations

import json
import math

from quantship.checkpoint.packed import Candidate, Format, Note, Packing, Parts
from quantship.checkpoint.schemes import PER_CHANNEL, Scheme
from quantship.errors import refusal
from quantship.system.lazy import torch

_STATE = "weight.quant_state.bitsandbytes__"
_PLAIN = ("weight", "weight.absmax", "weight.quant_map")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")


def recognize(candidate: Candidate) -> Packing | None:
    parts = candidate.parts
    if candidate.has_matrices(weight="int8") and "SCB" in parts:
        present = tuple(part for part in ("weight", "SCB", "weight_format") if part in parts)
        return Packing(
            "bitsandbytes", parts["weight"].shape, Scheme(8, PER_CHANNEL, True), present, "int8"
        )
    kind = next((kind for kind in ("nf4", "fp4") if _STATE + kind in parts), None)
    if not kind:
        return None
    try:
        state = json.loads(candidate.peek(_STATE + kind))
        shape, block = tuple(state["shape"]), state["blocksize"]
    except (ValueError, KeyError, TypeError):
        return None
    needed = (*_PLAIN, *(_NESTED if "nested_offset" in state else ()), _STATE + kind)
    if not set(needed) <= parts.keys() or parts["weight"].size != -(-math.prod(shape) // 2):
        return None
    return Packing("bitsandbytes", shape, Scheme(4, block, True), needed, kind)


def dequantize(parts: Parts, packing: Packing, note: Note) -> torch.Tensor:
    if packing.variant == "int8":
        if "weight_format" in parts and parts["weight_format"].item() != 0:
            remedy = "Load it with bitsandbytes 0.42 and save it again, or use the 16-bit model."
            raise refusal("its int8 weights are in a GPU's tiled order", remedy=remedy)
        return parts["weight"].float().mul_(parts["SCB"].float()[:, None] / 127)

    state = json.loads(parts[_STATE + packing.variant].numpy().tobytes())
    absmax = parts["weight.absmax"]
    if "nested_offset" in state:
        values = parts["weight.nested_quant_map"][absmax.int()]
        absmax = scale_blocks(values, parts["weight.nested_absmax"], state["nested_blocksize"])
        absmax += state["nested_offset"]
    levels = parts["weight.quant_map"].float()
    pairs = torch.cartesian_prod(levels, levels)  # what each of the 256 bytes stands for
    values = pairs.index_select(0, parts["weight"].flatten().view(torch.uint8).int()).flatten()
    weight = scale_blocks(values[: math.prod(packing.shape)], absmax.float(), state["blocksize"])
    return weight.reshape(packing.shape)


def in_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    """Flat values as rows of `size`, the last one filled up with zeros."""
    spare = -len(values) % size
    return (torch.nn.functional.pad(values, (0, spare)) if spare else values).view(-1, size)


def scale_blocks(values: torch.Tensor, scales: torch.Tensor, size: int) -> torch.Tensor:
    return in_blocks(values, size).mul_(scales[:, None]).flatten()[: len(values)]


BITSANDBYTES = Format(
    name="bitsandbytes",
    methods=("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
    recognize=recognize,
    dequantize=dequantize,
)
