"""Small unsigned integers, packed end to end into little-endian int32 words.

Neighbours are read as one wider integer and shifted together, since strided slices are slow.
"""

from __future__ import annotations

from quantship.system.lazy import torch

# For joining 1, 2 and 4 bytes to their neighbours within an int64: a 1 at the start of each pair.
_PAIRS = {1: 0x0001000100010001, 2: 0x0000000100000001, 4: 1}


def pack_bits(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack along the last axis, the first value in the lowest bits. Spare bits are zero."""
    count = values.shape[-1]
    octets = _padded(values.to(torch.uint8), 32)
    if 8 % bits:  # values straddle bytes, and eight of them fill `bits` bytes
        wide = _as(octets, torch.int64)
        for size, ones in _PAIRS.items():
            mask = ones * ((1 << size * bits) - 1)
            wide = wide & mask | (wide >> 8 * size & mask) << size * bits
        octets = _as(wide[..., None], torch.uint8)[..., :bits].flatten(-2)
    else:
        for width in (width for width in (2, 4) if width >= bits):
            octets = join_pairs(octets, width)
    return _as(octets, torch.int32)[..., : words_for(count, bits)]


def unpack_bits(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` values along the last axis, as uint8."""
    octets = _as(words, torch.uint8)
    if 8 % bits:
        wide = _as(_padded(torch.unflatten(_padded(octets, bits), -1, (-1, bits)), 8), torch.int64)
        for size, ones in reversed(_PAIRS.items()):
            mask = ones * ((1 << size * bits) - 1)
            wide = wide & mask | (wide >> size * bits & mask) << 8 * size
        return _as(wide, torch.uint8).flatten(-2)[..., :count]
    for width in (width for width in (4, 2) if width >= bits):
        octets = split_pairs(octets, width)
    return octets[..., :count]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def join_pairs(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Put each two bytes of `bits` bits into one, the first of them low."""
    pairs = _as(values, torch.int16)
    return (pairs | pairs >> 8 - bits).byte()


def split_pairs(octets: torch.Tensor, bits: int) -> torch.Tensor:
    """Undo `join_pairs`."""
    pairs = octets.short()
    return _as((pairs | pairs << 8 - bits) & 0x0101 * ((1 << bits) - 1), torch.uint8)


def _padded(octets: torch.Tensor, multiple: int) -> torch.Tensor:
    """A fresh copy whose rows are filled up with zeros."""
    return torch.nn.functional.pad(octets, (0, -octets.shape[-1] % multiple))


def _as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each row's bytes as another type. Flattening drops the strides that a view would refuse."""
    return tensor.contiguous().flatten().view(dtype).view(*tensor.shape[:-1], -1)
