"""Token rows in right-padded batches.

Attention is causal, so padding on the right changes no real token and needs no attention mask.
It only has to be left out of every sum.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 8192}  # on a CPU, small enough to stay in cache


@dataclass(frozen=True)
class TokenRow:
    ids: tuple[int, ...]
    place: str
    truncated: bool = False
    # From the token ids to the model's inputs. Made when needed, because pixels are large.
    image_inputs: Callable[[torch.Tensor], Mapping[str, torch.Tensor]] | None = None


@dataclass(frozen=True)
class Batch:
    rows: tuple[TokenRow, ...]
    ids: torch.Tensor  # rows x positions
    real: torch.Tensor | None  # the flat positions that are not padding; None if that is all

    def tokens(self, values: torch.Tensor) -> torch.Tensor:
        """rows x positions x features -> real tokens x features"""
        flat = values.flatten(0, -2)
        return flat if self.real is None else flat.index_select(0, self.real)


def longest_first(rows: Sequence[TokenRow]) -> list[int]:
    return sorted(range(len(rows)), key=lambda index: -len(rows[index].ids))


def make_batches(rows: Sequence[TokenRow], device: torch.device, halvings: int = 0) -> list[Batch]:
    """Rows of like length go together, and a row with images goes alone.

    Each halving cuts every batch in two, and leaves the order and padding of the rows as they were.
    """
    groups: list[list[TokenRow]] = []
    for row in (rows[index] for index in longest_first(rows)):
        last = groups[-1] if groups else None
        fits = last and (len(last) + 1) * len(last[0].ids) <= TOKENS_PER_BATCH[device.type]
        if last and fits and not row.image_inputs and not last[0].image_inputs:
            last.append(row)
        else:
            groups.append([row])
    batches = []
    for group in groups:
        size, width = -(-len(group) // 2**halvings), len(group[0].ids)
        batches += [_batch(group[i : i + size], width, device) for i in range(0, len(group), size)]
    return batches


def _batch(rows: Sequence[TokenRow], width: int, device: torch.device) -> Batch:
    padded = torch.tensor([[*row.ids, *[-1] * (width - len(row.ids))] for row in rows])
    real = None if padded.min() >= 0 else (padded.flatten() >= 0).nonzero()[:, 0].to(device)
    return Batch(tuple(rows), padded.clamp(min=0).to(device), real)
