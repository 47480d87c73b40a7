"""What a checkpoint is compared with, and what comes of it, for any kind of model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel


@dataclass(frozen=True)
class References:
    """The unrounded models that a checkpoint is measured against."""

    fine_tune: DenseModel
    base: DenseModel | None = None  # before any adapter, in the fine-tune's shape
    base_vocabulary: int | None = None  # its size before any token was added
    all_but_one: Sequence[DenseModel] = ()  # of several merges, for each one's retention

    @property
    def by_name(self) -> dict[str, DenseModel]:
        """The fine-tune, the base and the rest, in that order, as progress names them."""
        others = {f"all but merge {n}": model for n, model in enumerate(self.all_but_one, 1)}
        return (
            {"the fine-tune": self.fine_tune}
            | ({"the base": self.base} if self.base else {})
            | others
        )


@dataclass(frozen=True)
class Comparison:
    figures: Mapping[str, float]
    intervals: Mapping[str, Sequence[float]]
    rows: Sequence[Mapping[str, float]]  # each one's own figures
    dtype: str = "float32"  # that they were computed in
