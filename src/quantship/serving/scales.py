"""Check the values of the scales for a whole tensor, which no shape shows to be wrong."""

from collections.abc import Iterator

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.packed import INPUT_SCALES, Packing
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import EVERY_ROW
from quantship.errors import Problem
from quantship.model.fusion import fused

TOLERANCE = 1e-5  # vLLM's own, for experts
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_REQUANTIZE = "There is no exact repair: run `dequantize`, then `quantize`."


def scale_problems(checkpoint: Checkpoint) -> Iterator[Problem]:
    """Yield the scales that vLLM loads and then computes wrongly with. Lesser faults get a note."""
    packed = checkpoint.info.packed
    for name in sorted(checkpoint.info.cache_scales):
        if name.endswith("_scale"):
            yield from _unless_positive(checkpoint, name)
    for linears in fused(packed).values():
        packing = packed[linears[0]]
        is_by_tensor = (packing.format, packing.scheme.rows) == ("fp8", EVERY_ROW)
        for part in packing.parts:
            names = [f"{name}.{part}" for name in linears if part in packed[name].parts]
            if part in _GLOBAL_SCALES:
                yield from _unequal_global_scales(checkpoint, names)
            elif part in INPUT_SCALES and packing.scheme.input_scale:
                yield from (p for name in names for p in _unless_positive(checkpoint, name))
                yield from _unequal_input_scales(checkpoint, names, packing)
            elif is_by_tensor and part == "weight_scale" and _spread(checkpoint, names) > TOLERANCE:
                checkpoint.note(
                    "Fused FP8 layers differ in their scales, so vLLM rounds their weights again "
                    "to the largest, which loses a little more."
                )


def _unequal_global_scales(checkpoint: Checkpoint, names: list[str]) -> Iterator[Problem]:
    if (spread := _spread(checkpoint, names)) > TOLERANCE:
        modules = [name.rpartition(".")[0] for name in names]
        cause = (
            f"its global scale and that of {' and '.join(map(leaf, modules[1:]))} differ by a "
            f"factor of {1 + spread:.4g}. vLLM fuses them under one, and computes wrong weights"
        )
        yield Problem(cause, modules[0], _REQUANTIZE, "global-scales")


def _unequal_input_scales(
    checkpoint: Checkpoint, names: list[str], packing: Packing
) -> Iterator[Problem]:
    if _spread(checkpoint, names) <= TOLERANCE:
        return
    if ".experts." in names[0] and (packing.format, packing.variant) == ("fp8", ""):
        cause = "vLLM refuses an expert whose gate and up projections differ in `input_scale`"
        yield Problem(cause, names[0].rpartition(".")[0], _REQUANTIZE, "input-scales")
    else:
        checkpoint.note("Fused layers differ in their input scales, of which vLLM keeps one.")


def _spread(checkpoint: Checkpoint, names: list[str]) -> float:
    """By what fraction the largest of these scales exceeds the smallest, if that is positive."""
    values = [checkpoint.read(name).float().max().item() for name in names] if names[1:] else [1.0]
    return max(values) / min(values) - 1 if min(values) > 0 else 0


def _unless_positive(checkpoint: Checkpoint, name: str) -> Iterator[Problem]:
    scales = checkpoint.read(name).float()
    if not (scales.isfinite() & (scales > 0)).all():
        cause = f"this scale is {scales.min().item():g}, so all that it scales is lost"
        yield Problem(cause, name, "Quantize it again, with calibration data.", "non-finite")
