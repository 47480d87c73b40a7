"""The values that a weight may take, in units of its scale: all that a solver knows of a type."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from quantship.checkpoint.numbers import EXPONENT_MASK, FP8, MINIFLOATS, Minifloat
from quantship.checkpoint.schemes import Scheme

# float32 has no fractions from here on, so adding this rounds. `torch.round` would wake every
# thread for each column, which takes longer than the work.
WHOLE = 1.5 * 2**23

Rounder = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Integers:
    """Whole numbers from 0 to `top`, which are their own codes. A zero point shifts them."""

    top: int

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        return values.round().clamp_(0, self.top)

    def encode_(self, steps: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        """The nearest codes to these distances from the zero points, which it overwrites."""
        levels = steps.round_().add_(zeros).clamp_(0, self.top)
        return levels.short().byte()  # which is quicker than in one step

    def rounder(self, like: torch.Tensor) -> Rounder:
        """`nearest` of values over scales, in place, with the least overhead for each call."""
        whole, highest = like.new_full((), WHOLE), WHOLE + self.top

        def round_(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            torch.addcdiv(whole, values, scales, out=values)
            return values.clamp_(WHOLE, highest).sub_(whole)

        return round_


@dataclass(frozen=True)
class Floats:
    """A small float's values, whose spacing doubles with each power of two. Zero points are 0."""

    number: Minifloat

    @property
    def top(self) -> float:
        return self.number.largest

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        return self._round_(values.clamp(-self.top, self.top))

    def encode_(self, steps: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        steps.clamp_(-self.top, self.top)
        if self.number == FP8:  # PyTorch has this type, and rounds to it in one pass
            return steps.to(torch.float8_e4m3fn).view(torch.uint8)
        return self.number.encode(self._round_(steps))

    def rounder(self, like: torch.Tensor) -> Rounder:
        mask, top = like.new_full((), EXPONENT_MASK, dtype=torch.int32), self.top
        return lambda values, scales: self._round_(values.div_(scales).clamp_(-top, top), mask)

    def _round_(
        self, values: torch.Tensor, mask: torch.Tensor | int = EXPONENT_MASK
    ) -> torch.Tensor:
        powers = values.view(torch.int32).bitwise_and(mask).view(torch.float32)
        powers.clamp_min_(self.number.smallest_normal)
        large = WHOLE / 2**self.number.mantissa
        return values.add_(powers, alpha=large).sub_(powers, alpha=large)


Levels = Integers | Floats


def levels_of(scheme: Scheme) -> Levels:
    if scheme.type == "float":
        return Floats(MINIFLOATS[scheme.bits])
    return Integers((1 << scheme.bits) - 1)
