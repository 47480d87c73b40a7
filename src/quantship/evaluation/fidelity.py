"""A candidate's next-token distributions against the fine-tune's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from quantship.checkpoint.reader import DenseModel
from quantship.data.rows import image_token
from quantship.evaluation.comparison import References
from quantship.evaluation.figures import RowSums, figures
from quantship.model.batches import TokenRow, longest_first
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress, silent, tracked

FAINT_KL = 0.01  # below this, the rounding of 16-bit activations is a good part of the figure


@dataclass(frozen=True)
class TokenScores:
    """What each scored token adds to each of the sums that the figures are made from."""

    values: Mapping[str, NDArray[np.float64]]
    rows: NDArray[np.int64]  # each token's row
    positions: NDArray[np.int64]  # and its place there
    dtype: torch.dtype  # that the models ran in

    @property
    def sums(self) -> RowSums:
        return {name: self.by_row(values) for name, values in self.values.items()}

    @property
    def figures(self) -> dict[str, float]:
        return figures({name: float(values.sum()) for name, values in self.values.items()})

    def by_row(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.bincount(self.rows, values).astype(np.float64)


def scored_positions(row: TokenRow, placeholder: int | None) -> list[int]:
    """The tokens that count. None predicts a row's first token, or an image's placeholders."""
    spans = (range(len(row.ids)),) if row.scored is None else row.scored
    return [at for span in spans for at in span if at and row.ids[at] != placeholder]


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
            batch, ids, predicted = batches[number], list[int](), list[int]()
            for row in batch.rows:
                predicted += [len(ids) + at for at in scored_positions(row, placeholder)]
                ids += row.ids
            tokens, scored = (
                torch.tensor(v, dtype=torch.long).to(device) for v in (ids, predicted)
            )
            states = [batch.tokens(final[number]()) for final in finals]
            for chunk in scored.split(first.tokens_per_chunk):
                yield tokens[chunk], [h(s[chunk - 1]) for h, s in zip(heads, states, strict=True)]


def token_log_probabilities(
    model: StreamedModel, rows: Sequence[TokenRow], progress: Progress = silent
) -> list[dict[int, float]]:
    """For each row, by position: of each token that is scored, given those before it."""
    chunks = predictions({"the checkpoint": model}, rows, progress)
    flat = iter([p for tokens, (scores,) in chunks for p in _of_tokens(scores, tokens).tolist()])
    placeholder, by_row = image_token(model.weights.info.config), {}
    for index in longest_first(rows):
        by_row[index] = {at: next(flat) for at in scored_positions(rows[index], placeholder)}
    return [by_row[index] for index in range(len(rows))]


def compare(
    candidate: DenseModel,
    references: References,
    rows: Sequence[TokenRow],
    workspace: Workspace,
    dtype: torch.dtype = torch.float32,
    progress: Progress = silent,
) -> TokenScores:
    """Run the models in `dtype`, and score each token. Every row must have one to score."""
    models = {"the checkpoint": StreamedModel(candidate, workspace, dtype)}
    for name, weights in references.by_name.items():
        models[name] = StreamedModel(weights, workspace, dtype, unbiased=True)
    chunks = defaultdict(list)  # on the device, so that no chunk waits to be read
    for tokens, scores in predictions(models, rows, progress):
        for name, values in _token_terms(tokens, scores, references.base_vocabulary):
            chunks[name].append(values)
    placeholder, order = image_token(candidate.info.config), longest_first(rows)
    places = [(n, at) for n in order for at in scored_positions(rows[n], placeholder)]
    terms = {name: torch.cat(parts).cpu().double().numpy() for name, parts in chunks.items()}
    numbers, positions = np.array(places).T
    return TokenScores(terms, numbers, positions, dtype)


def compare_quickly(
    candidate: DenseModel,
    references: References,
    rows: Sequence[TokenRow],
    workspace: Workspace,
    progress: Progress = silent,
) -> TokenScores:
    """`compare` in 16 bits on a GPU, unless they overflow or the models are too close to tell."""
    dtype = workspace.hardware.compute_dtype(getattr(torch, candidate.info.dtype))
    if workspace.hardware.is_gpu and dtype != torch.float32:
        scores = compare(candidate, references, rows, workspace, dtype, progress)
        found = scores.figures
        if all(FAINT_KL < found[name] < math.inf for name in found.keys() & {"kl", "base_kl"}):
            return scores
    return compare(candidate, references, rows, workspace, torch.float32, progress)


def _token_terms(
    tokens: torch.Tensor, scores: Sequence[torch.Tensor], base_vocabulary: int | None
) -> Iterator[tuple[str, torch.Tensor]]:
    ours, theirs, *bases = scores
    truth, loss = theirs.exp(), -_of_tokens(ours, tokens)
    yield "tokens", torch.ones_like(tokens)
    yield "kl", (truth * (theirs - ours)).sum(-1)
    yield "agreed", ours.argmax(-1) == theirs.argmax(-1)
    yield "loss", loss
    yield "reference_loss", -_of_tokens(theirs, tokens)
    if not bases:
        return
    base, *all_but_one = bases
    yield "base_kl", (truth * (theirs - base)).sum(-1)
    # The base knows no added token. It neither predicts one, nor loses probability to one.
    own = base[:, :base_vocabulary]
    is_known = tokens < own.shape[1]
    yield "base_tokens", is_known
    yield "base_loss", (own.logsumexp(-1) - _of_tokens(base, tokens)).where(is_known, 0)
    yield "loss_beside_base", loss.where(is_known, 0)
    for number, before in enumerate(all_but_one or [base]):
        # Retention is the adapter's move in log-probabilities, dotted with the candidate's move
        # over the same dotted with itself. Words count by how far the adapter moved their
        # probability. For a small move that is the Fisher metric, so the many words that neither
        # model would ever say have no vote.
        shift = truth - before.exp()
        yield f"kept {number}", (shift * (ours - before)).sum(-1)
        yield f"effect {number}", (shift * (theirs - before)).sum(-1)


def _of_tokens(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return scores.gather(1, tokens[:, None])[:, 0]
