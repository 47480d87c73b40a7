"""Token rows in right-padded batches.

Attention is causal, so padding on the right changes no real token and needs no attention mask.
It only has to be left out of every sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 8192}  # on a CPU, small enough to stay in cache


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # rows x positions
    real: torch.Tensor  # the same shape: false at padding
    rows: tuple[int, ...]  # the index of each in the caller's list

    def tokens(self, values: torch.Tensor) -> torch.Tensor:
        """rows x positions x features -> real tokens x features"""
        return values.flatten(0, 1) if self.real.all() else values[self.real.to(values.device)]


def longest_first(rows: Sequence[Sequence[int]]) -> list[int]:
    return sorted(range(len(rows)), key=lambda index: -len(rows[index]))


def make_batches(rows: Sequence[Sequence[int]], tokens_per_batch: int) -> list[Batch]:
    """Rows of like length go together, so that little is padding."""
    waiting = longest_first(rows)
    batches = []
    while waiting:
        count = max(1, tokens_per_batch // len(rows[waiting[0]]))
        taken, waiting = waiting[:count], waiting[count:]
        ids = [torch.tensor(rows[index]) for index in taken]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-1)
        batches.append(Batch(padded.clamp(min=0), padded >= 0, tuple(taken)))
    return batches
