"""A candidate's next-token distributions against the fine-tune's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

import torch

from quantship.checkpoint.reader import DenseModel
from quantship.data.rows import image_token
from quantship.model.batches import TokenRow, longest_first
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress, silent, tracked

FAINT_KL = 0.01  # below this, the rounding of 16-bit activations is a good part of the figure


def predictions(
    models: Mapping[str, StreamedModel], rows: Sequence[TokenRow], progress: Progress = silent
) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Chunks of tokens, longest row first, each with every model's log-probabilities for them."""
    first = next(iter(models.values()))
    device, placeholder = first.workspace.device, image_token(first.weights.info.config)
    batches = first.batches(rows)
    finals = [m.final_states(batches, f"running {name}", progress) for name, m in models.items()]
    with ExitStack() as stack:
        heads = [stack.enter_context(model.head()) for model in models.values()]
        for number in tracked(range(len(batches)), "scoring", progress):
            batch = batches[number]
            # Nothing follows a row's last token, and no model predicts an image's placeholders.
            following = [
                t if t != placeholder else -1 for r in batch.rows for t in (*r.ids[1:], -1)
            ]
            tokens = torch.tensor(following)
            scored = (tokens >= 0).nonzero()[:, 0].to(device)
            tokens = tokens.to(device)
            states = [batch.tokens(final[number]()) for final in finals]
            for chunk in scored.split(first.tokens_per_chunk):
                yield tokens[chunk], [h(s[chunk]) for h, s in zip(heads, states, strict=True)]


def token_log_probabilities(
    model: StreamedModel, rows: Sequence[TokenRow], progress: Progress = silent
) -> list[dict[int, float]]:
    """For each row, by position: of each token that is predicted, given those before it."""
    chunks = predictions({"the checkpoint": model}, rows, progress)
    flat = iter([p for tokens, (scores,) in chunks for p in _of_tokens(scores, tokens).tolist()])
    placeholder, by_row = image_token(model.weights.info.config), {}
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
    totals: dict[str, torch.Tensor] = {}  # on the device, so that no chunk waits to be read
    chunks = predictions(models | {"the base": base} if base else models, rows, progress)
    for tokens, scores in chunks:
        for name, value in _chunk_sums(tokens, *scores):
            totals[name] = value.double() + totals.get(name, 0)
    sums = {name: total.item() for name, total in totals.items()}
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


def compare_quickly(
    candidate: DenseModel,
    reference: DenseModel,
    base: DenseModel | None,
    rows: Sequence[TokenRow],
    workspace: Workspace,
    progress: Progress = silent,
) -> tuple[dict[str, float], torch.dtype]:
    """`compare`'s figures, and the type that they were computed in.

    That is 16 bits on a GPU, unless they overflow or the models are too close for them to tell.
    """

    def compare_in(dtype: torch.dtype) -> dict[str, float]:
        ours = StreamedModel(candidate, workspace, dtype)
        exact = StreamedModel(reference, workspace, dtype, unbiased=True)
        before = StreamedModel(base, workspace, dtype, unbiased=True) if base else None
        return compare(ours, exact, before, rows, progress)

    dtype = workspace.hardware.compute_dtype(getattr(torch, candidate.info.dtype))
    if workspace.hardware.is_gpu and dtype != torch.float32:
        scores = compare_in(dtype)
        if all(FAINT_KL < scores[name] < math.inf for name in scores.keys() & {"kl", "base_kl"}):
            return scores, dtype
    return compare_in(torch.float32), torch.float32


def _chunk_sums(
    tokens: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor, base: torch.Tensor | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    truth = theirs.exp()
    yield "tokens", torch.ones_like(tokens).sum()
    yield "kl", (truth * (theirs - ours)).sum()
    yield "agreed", (ours.argmax(-1) == theirs.argmax(-1)).sum()
    yield "loss", -_of_tokens(ours, tokens).sum()
    yield "reference_loss", -_of_tokens(theirs, tokens).sum()
    if base is not None:
        # Retention is the adapter's move in log-probabilities, dotted with the candidate's move
        # over the same dotted with itself. Words count by how far the adapter moved their
        # probability. For a small move that is the Fisher metric, so the many words that neither
        # model would ever say have no vote.
        move, shift = theirs - base, truth - base.exp()
        yield "base_kl", (truth * move).sum()
        yield "kept", (shift * (ours - base)).sum()
        yield "effect", (shift * move).sum()


def _of_tokens(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]


def _exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)
