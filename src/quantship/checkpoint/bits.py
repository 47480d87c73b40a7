"""Small unsigned integers, packed end to end into little-endian int32 words."""

from __future__ import annotations

from quantship.system.lazy import torch


def pack_bits(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack along the last axis, the first value in the lowest bits. Spare bits are zero."""
    values = values.to(torch.uint8)
    if 8 % bits:  # values straddle bytes, so go through single bits
        values, bits = _split(values, 1, bits), 1
    values = torch.nn.functional.pad(values, (0, -values.shape[-1] % (32 // bits)))
    return _join(values, bits, 8 // bits).view(torch.int32)


def unpack_bits(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` values along the last axis, as uint8."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits:
        return _join(_split(octets, 1, 8)[..., : count * bits], 1, bits)
    return _split(octets, bits, 8 // bits)[..., :count]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _split(values: torch.Tensor, bits: int, fields: int) -> torch.Tensor:
    mask = (1 << bits) - 1
    return torch.stack([(values >> bits * i) & mask for i in range(fields)], -1).flatten(-2)


def _join(values: torch.Tensor, bits: int, fields: int) -> torch.Tensor:
    joined = values[..., ::fields].clone(memory_format=torch.contiguous_format)
    for i in range(1, fields):
        joined |= values[..., i::fields] << bits * i
    return joined
