"""A candidate's next-token distributions against the fine-tune's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch

from quantship.model.batches import TokenRow, longest_first, make_batches
from quantship.model.streamed import StreamedModel
from quantship.progress import Progress, silent, tracked


def predictions(
    models: Mapping[str, StreamedModel], rows: Sequence[TokenRow], progress: Progress = silent
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Chunks of tokens, longest row first, each with every model's log-probabilities for them."""
    first = next(iter(models.values()))
    device, placeholder = first.workspace.device, first.weights.info.config.get("image_token_id")
    batches = make_batches(rows, device)
    finals = [m.run_blocks(batches, f"running {name}", progress) for name, m in models.items()]
    with ExitStack() as stack:
        heads = [stack.enter_context(model.head()) for model in models.values()]
        for number in tracked(range(len(batches)), "scoring", progress):
            batch = batches[number]
            # Nothing follows a row's last token, and no model predicts an image's placeholders.
            following = [
                t if t != placeholder else -1 for r in batch.rows for t in (*r.ids[1:], -1)
            ]
            tokens = torch.tensor(following, device=device)
            states = [batch.tokens(final[number]()) for final in finals]
            for chunk in (tokens >= 0).nonzero()[:, 0].split(first.tokens_per_chunk):
                yield tokens[chunk], [h(s[chunk]) for h, s in zip(heads, states, strict=True)]


def token_log_probabilities(
    model: StreamedModel, rows: Sequence[TokenRow], progress: Progress = silent
) -> list[dict[int, float]]:
    """For each row, by position: of each token that is predicted, given those before it."""
    chunks = predictions({"the checkpoint": model}, rows, progress)
    flat = iter([p for tokens, (scores,) in chunks for p in _of_tokens(scores, tokens).tolist()])
    placeholder, by_row = model.weights.info.config.get("image_token_id"), {}
    for index in longest_first(rows):
        ids = rows[index].ids
        by_row[index] = {at: next(flat) for at in range(1, len(ids)) if ids[at] != placeholder}
    return [by_row[index] for index in range(len(rows))]


def compare(
    candidate: StreamedModel,
    reference: StreamedModel,
    base: StreamedModel | None,
    rows: Sequence[TokenRow],
    progress: Progress = silent,
) -> dict[str, float]:
    """Means per token. KL is from the reference, in nats. With a `base`, retention too."""
    models = {"the checkpoint": candidate, "the fine-tune": reference}
    sums: dict[str, float] = defaultdict(float)
    chunks = predictions(models | {"the base": base} if base else models, rows, progress)
    for tokens, (ours, theirs, *before) in chunks:
        sums["tokens"] += len(tokens)
        sums["kl"] += _divergence(theirs, ours)
        sums["agreed"] += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
        sums["loss"] -= _of_tokens(ours, tokens).sum().item()
        sums["reference_loss"] -= _of_tokens(theirs, tokens).sum().item()
        for scores in before:
            sums["base_kl"] += _divergence(theirs, scores)
            kept, effect = _projection(ours, theirs, scores)
            sums["kept"] += kept
            sums["effect"] += effect
    mean = {name: total / sums["tokens"] for name, total in sums.items()}
    found = {
        "tokens_scored": int(sums["tokens"]),
        "kl": abs(mean["kl"]),  # rounding can leave that of equal models just below 0
        "top1": mean["agreed"],
        "perplexity": _exp(mean["loss"]),
        "reference_perplexity": _exp(mean["reference_loss"]),
        "perplexity_ratio": _exp(mean["loss"] - mean["reference_loss"]),
    }
    if base:
        found["base_kl"] = mean["base_kl"]
        if mean["effect"]:
            found["retention"] = mean["kept"] / mean["effect"]
    return found


def _divergence(truth: torch.Tensor, other: torch.Tensor) -> float:
    return (truth.exp() * (truth - other)).sum().item()


def _projection(ours: torch.Tensor, tuned: torch.Tensor, base: torch.Tensor) -> tuple[float, float]:
    """The adapter's move in log-probabilities, dotted with the candidate's move and with itself.

    Words count by how far the adapter moved their probability. For a small move that is the Fisher
    metric, so the many words that neither model would ever say have no vote.
    """
    shift = tuned.exp() - base.exp()
    return (shift * (ours - base)).sum().item(), (shift * (tuned - base)).sum().item()


def _of_tokens(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]


def _exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)
