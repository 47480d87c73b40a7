"""The small floating-point types, FP8 (e4m3) and FP4 (e2m1): their values and their codes."""

from __future__ import annotations

from dataclasses import dataclass

from quantship.system.lazy import torch

EXPONENT_MASK = 0x7F800000  # of a float32


@dataclass(frozen=True)
class Minifloat:
    """A type whose code is a sign, an exponent and a mantissa, from the highest bit down."""

    bits: int
    mantissa: int
    smallest_normal: float
    largest: float

    def round_(self, values: torch.Tensor) -> torch.Tensor:
        """Round float32 values in place to the nearest that it holds, with ties to even."""
        values.clamp_(-self.largest, self.largest)
        # Beside a number this much larger, float32 has only our mantissa's bits left for a value.
        large = power_of_two_below(values).clamp_(min=self.smallest_normal)
        large *= 1.5 * 2.0 ** (23 - self.mantissa)
        return values.add_(large).sub_(large)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """The uint8 codes of float32 values that it holds."""
        # Scaled so that its subnormals are float16's, a value has its code among the high bits.
        halves = (values * (2.0**-14 / self.smallest_normal)).half().view(torch.int16)
        sign = 1 << (self.bits - 1)
        sizes = (halves >> (10 - self.mantissa)) & (sign - 1)
        return (sizes | (halves >> (16 - self.bits)) & sign).byte()

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """The float32 values of uint8 codes."""
        every = torch.arange(1 << self.bits, device=codes.device, dtype=torch.uint8)
        if self.bits == 8:
            table = every.view(torch.float8_e4m3fn).float()
        else:
            size = every % 8
            table = torch.where(size < 2, size / 2, (2 + size % 2) * 2.0 ** (size // 2 - 2.0))
            table = table.where(every < 8, -table)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)


FP8 = Minifloat(bits=8, mantissa=3, smallest_normal=2.0**-6, largest=448.0)
FP4 = Minifloat(bits=4, mantissa=1, smallest_normal=1.0, largest=6.0)
MINIFLOATS = {number.bits: number for number in (FP8, FP4)}


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """The float32 values of e8m0 scales, which are one byte each."""
    return exponents.view(torch.float8_e8m0fnu).float()


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    """The largest power of two that is no more than each float32 value's size."""
    return (values.view(torch.int32) & EXPONENT_MASK).view(torch.float32)
