"""Token rows in right-padded batches.

Attention is causal, so padding on the right changes no real token and needs no attention mask.
It only has to be left out of every sum. A model that may look ahead gets no padding.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from quantship.system.lazy import torch

ENOUGH_TOKENS = 2048  # to keep any device busy


@dataclass(frozen=True)
class Reply:
    """An assistant's turn among a row's tokens."""

    turn: int  # its message's number
    tokens: range  # their positions, of which some may lie beyond the row's cut
    missing: frozenset[str] = frozenset()  # parts of the message that they do not decode to
    is_estimated: bool = False  # it ends so far beyond the cut that its tokens were not counted


@dataclass(frozen=True)
class TokenRow:
    """A row of a data file as token ids. `place` is its file and line."""

    ids: tuple[int, ...]
    place: str
    truncated: bool = False
    # From the token ids to the model's inputs. Made when needed, because pixels are large.
    image_inputs: Callable[[torch.Tensor], Mapping[str, torch.Tensor]] | None = None
    weight: float = 1.0  # in calibration
    replies: tuple[Reply, ...] = ()  # if they were asked for, or if some of them may be lost
    scored: tuple[range, ...] | None = None  # the positions that evaluation counts, if not all

    @property
    def length_text(self) -> str:
        return f"{'over ' if self.truncated else ''}{len(self.ids)}"


@dataclass(frozen=True)
class Batch:
    """Rows of one weight and of like length, longest first."""

    rows: tuple[TokenRow, ...]
    numbers: tuple[int, ...]  # of its rows, in the list that it was made from
    ids: torch.Tensor  # rows x positions
    real: torch.Tensor | None  # the flat positions that are not padding; None if that is all

    @property
    def weight(self) -> float:
        return self.rows[0].weight

    def tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Drop the padding: rows x positions x features -> real tokens x features."""
        flat = values.flatten(0, -2)
        return flat if self.real is None else flat.index_select(0, self.real)

    def firsts(self, values: torch.Tensor) -> torch.Tensor:
        """Each row's first token: rows x positions x features -> rows x features."""
        return values.flatten(0, -2)[:: self.ids.shape[1]]

    def padded(self, tokens: torch.Tensor) -> torch.Tensor:
        """The inverse of `tokens`, with zeros for the padding."""
        if self.real is not None:
            flat = tokens.new_zeros(self.ids.numel(), tokens.shape[1])
            tokens = flat.index_copy_(0, self.real, tokens)
        return tokens.view(*self.ids.shape, -1)

    def inputs(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """The arguments with which to call a model that runs in `dtype`."""
        images = self.rows[0].image_inputs
        inputs = images(self.ids) if images else {"input_ids": self.ids}
        return {
            name: value.to(self.ids.device, dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
        }


def longest_first(rows: Sequence[TokenRow]) -> list[int]:
    """The rows' numbers, by weight and then by length."""
    return sorted(range(len(rows)), key=lambda index: (-rows[index].weight, -len(rows[index].ids)))


def make_batches(
    rows: Sequence[TokenRow], device: torch.device, tokens: int, padding: bool = True
) -> list[Batch]:
    """Batches of at most `tokens` tokens, padding included, or else of one row."""
    groups: list[list[int]] = []
    for number in longest_first(rows):
        row, first = rows[number], rows[groups[-1][0] if groups else number]
        fits = padding or len(row.ids) == len(first.ids)
        if groups and fits and _can_join(row, first, len(groups[-1]), tokens):
            groups[-1].append(number)
        else:
            groups.append([number])
    return [_batch(rows, numbers, device) for numbers in groups]


def _can_join(row: TokenRow, first: TokenRow, count: int, tokens: int) -> bool:
    """A row with images goes alone, and a large batch takes no row that would be much padded."""
    if row.image_inputs or first.image_inputs or row.weight != first.weight:
        return False
    width = len(first.ids)
    wasteful = count * width >= ENOUGH_TOKENS and len(row.ids) < 0.8 * width
    return (count + 1) * width <= tokens and not wasteful


def _batch(rows: Sequence[TokenRow], numbers: Sequence[int], device: torch.device) -> Batch:
    chosen = tuple(rows[number] for number in numbers)
    width = len(chosen[0].ids)
    padded = torch.tensor([[*row.ids, *[-1] * (width - len(row.ids))] for row in chosen])
    real = None if padded.min() >= 0 else (padded.flatten() >= 0).nonzero()[:, 0].to(device)
    return Batch(chosen, tuple(numbers), padded.clamp(min=0).to(device), real)
