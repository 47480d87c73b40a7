"""A candidate's next-token distributions against the fine-tune's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch

from quantship.progress import Progress, silent, tracked
from quantship.streaming.batches import longest_first, make_batches
from quantship.streaming.model import StreamedModel


def predictions(
    models: Mapping[str, StreamedModel], rows: Sequence[Sequence[int]], progress: Progress = silent
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Chunks of tokens, each with every model's log-probabilities for those positions."""
    first = next(iter(models.values()))
    batches = make_batches([row[:-1] for row in rows], first.workspace.tokens_per_batch)
    finals = [m.run_blocks(batches, f"running {name}", progress) for name, m in models.items()]
    with ExitStack() as stack:
        heads = [stack.enter_context(model.head()) for model in models.values()]
        for number in tracked(range(len(batches)), "scoring", progress):
            batch = batches[number]
            following = [token for row in batch.rows for token in rows[row][1:]]
            tokens = torch.tensor(following, device=first.workspace.device)
            states = [batch.tokens(final[number]()) for final in finals]
            for start in range(0, len(tokens), first.tokens_per_chunk):
                chunk = slice(start, start + first.tokens_per_chunk)
                yield tokens[chunk], [h(s[chunk]) for h, s in zip(heads, states, strict=True)]


def token_log_probabilities(
    model: StreamedModel, rows: Sequence[Sequence[int]], progress: Progress = silent
) -> list[list[float]]:
    """Of each row's tokens after the first, given those before."""
    order = longest_first(rows)
    chunks = predictions({"the checkpoint": model}, [rows[index] for index in order], progress)
    flat = iter([p for tokens, (scores,) in chunks for p in _of_tokens(scores, tokens).tolist()])
    by_row = {index: list(itertools.islice(flat, len(rows[index]) - 1)) for index in order}
    return [by_row[index] for index in range(len(rows))]


def compare(
    candidate: StreamedModel,
    reference: StreamedModel,
    rows: Sequence[Sequence[int]],
    progress: Progress = silent,
) -> dict[str, float]:
    """Means per token. KL is from the reference to the candidate, in nats."""
    models = {"the checkpoint": candidate, "the fine-tune": reference}
    sums: dict[str, float] = defaultdict(float)
    for tokens, (ours, theirs) in predictions(models, rows, progress):
        sums["tokens"] += len(tokens)
        sums["kl"] += (theirs.exp() * (theirs - ours)).sum().item()
        sums["agreed"] += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
        sums["loss"] -= _of_tokens(ours, tokens).sum().item()
        sums["reference_loss"] -= _of_tokens(theirs, tokens).sum().item()
    mean = {name: total / sums["tokens"] for name, total in sums.items()}
    return {
        "kl": mean["kl"],
        "top1": mean["agreed"],
        "perplexity": _exp(mean["loss"]),
        "reference_perplexity": _exp(mean["reference_loss"]),
        "perplexity_ratio": _exp(mean["loss"] - mean["reference_loss"]),
    }


def _of_tokens(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]


def _exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)
