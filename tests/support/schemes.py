"""Tiny checkpoints in any scheme or mix, rounded to the nearest value with no solver and no data.

    write_quantized(dense_folder, tmp_path / "fp4", "NVFP4", {"down_proj": "FP8"}, kv_cache=True)
    describe_quantized(dense_info, "FP8_BLOCK", {"experts": Scheme(4, 32, True)})

A scheme is a preset's name or a `Scheme`. An override is for whole parts of a name, as `skip` is;
the first that matches wins, and None leaves the module in 16 bits.
"""

import zlib
from fnmatch import fnmatchcase

import torch

from quantship.checkpoint.description import with_method
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.numbers import FP4, FP8, MINIFLOATS, power_of_two_below
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import E8M0, EVERY_ROW, PER_CHANNEL, preset
from quantship.checkpoint.writer import write_checkpoint
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused
from quantship.model.layout import is_thin, packed_layout
from quantship.model.sizes import linear_shape
from quantship.model.stacks import unstacked_weights

# Settings for `make_model` whose every linear fills groups and blocks of 128.
WHOLE_BLOCKS = {"num_key_value_heads": 4, "intermediate_size": 256, "moe_intermediate_size": 128}
LARGEST_INPUT = 8.0  # what static scales allow for, times 1 to 2 by the module's name


def describe_quantized(dense, scheme, overrides=None, kv_cache=False, format="compressed-tensors"):
    """The `ModelInfo` of a 16-bit model once it is quantized."""
    structure, schemes = structure_of(dense), {}
    choices = {
        match: preset(each, dense.dtype) if isinstance(each, str) else each
        for match, each in {**(overrides or {}), "*": scheme}.items()
    }
    experts = {name for mixture in structure.mixtures for name in mixture.linears}
    for linears in fused(structure.linears).values():
        if linears[0] in experts or not any(is_thin(n, *linear_shape(dense, n)) for n in linears):
            for name in linears:
                match = next(m for m in choices if fnmatchcase(f".{name}.", f"*.{m}.*"))
                schemes |= {name: choices[match]} if choices[match] else {}
    return with_method(packed_layout(dense, format, schemes, kv_cache), "rtn")


def write_quantized(source, folder, scheme, overrides=None, **options):
    """Quantize the 16-bit model in `source`. The options are those of `describe_quantized`."""
    dense = Checkpoint(source).dense()
    planned = describe_quantized(dense.info, scheme, overrides, **options)
    mixtures = structure_of(dense.info).mixtures
    dense = unstacked_weights(dense, [m for m in mixtures if m.expert(0)[0] in planned.packed])
    tensors = {name: _largest(name) / FP8.largest for name in planned.cache_scales}
    for module, linears in fused(planned.packed).items():
        weights = {name: dense.load(f"{name}.weight").float() for name in linears}
        largest = max(weight.abs().max() for weight in weights.values())
        for name, weight in weights.items():
            packing = planned.packed[name]
            parts = dict(WRITABLE[packing.format].pack(rounded(weight, packing.scheme, largest)))
            if part := packing.scheme.input_scale:
                parts[part] = _input_scale(module, packing.scheme.inputs)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    write_checkpoint(folder, planned, lambda n: tensors[n] if n in tensors else dense.load(n))
    return folder


def _largest(name):
    return torch.tensor([LARGEST_INPUT * (1 + zlib.crc32(name.encode()) % 64 / 64)])


def _input_scale(module, inputs):
    """vLLM keeps one for all of a block's experts."""
    mixture, is_expert, _ = module.partition(".experts.")
    largest = _largest(mixture + module.rpartition(".")[2] if is_expert else module)
    if inputs.has_global_scale:
        return FP8.largest * FP4.largest / largest
    return largest / (FP8.largest if inputs.type == "float" else 127)


def rounded(weight, scheme, largest=None):
    """A float32 matrix as a `PackedWeight`. `largest` is of all that share a scale with it."""
    outputs, inputs = weight.shape
    largest = weight.abs().max() if largest is None else largest
    size = inputs if scheme.group_size == PER_CHANNEL else scheme.group_size
    rows = outputs if scheme.rows == EVERY_ROW else scheme.rows
    tops = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, size), ceil_mode=True)[0]
    tops = tops.repeat_interleave(rows, 0)[:outputs].clamp(min=1e-4)
    tops = largest.expand_as(tops) if scheme.rows == EVERY_ROW else tops
    number, middle = MINIFLOATS.get(scheme.bits), 1 << (scheme.bits - 1)
    scales, overall = tops / (number.largest if scheme.type == "float" else middle - 0.5), None
    if scheme.has_global_scale:
        overall = (FP8.largest * FP4.largest / largest).expand(outputs, 1)
        scales = FP8.round_(scales * overall).clamp(min=2.0**-9) / overall
    elif scheme.scale_dtype == E8M0:
        scales = 2 * power_of_two_below(scales)
    else:
        scales = scales.to(getattr(torch, scheme.scale_dtype)).float()

    def spread(values):
        return values.repeat_interleave(size, 1)[:, :inputs]

    if scheme.type == "float":
        codes = number.encode(number.round_(weight / spread(scales)))
        return PackedWeight(codes, scales, torch.zeros_like(scales).byte(), scheme, None, overall)
    shifts = torch.arange(scales.numel()).view_as(scales) % (1 if scheme.symmetric else 2)
    codes = (weight / spread(scales)).round() + spread(middle - shifts)
    codes = codes.clamp(0, 2 * middle - 1).byte()
    return PackedWeight(codes, scales, (middle - shifts).byte(), scheme)
