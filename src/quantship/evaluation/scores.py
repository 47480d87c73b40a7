"""A candidate's scores or embeddings against the fine-tune's. Each row has one result."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import normalize

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.evaluation.comparison import Comparison, References
from quantship.evaluation.intervals import Drawn, bootstrap
from quantship.evaluation.kinds import Output, output_of
from quantship.evaluation.pooling import embedder, read_pooling
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress, silent

MOST_ROWS_PAIRED = 2048  # the similarities of all pairs of embeddings are ranked
MOST_ROWS_PAIRED_AGAIN = 256  # for each resample; fewer rows make the interval wider
RESAMPLES = 200


def row_results(
    model: StreamedModel, rows: Sequence[TokenRow], activity: str, progress: Progress = silent
) -> torch.Tensor:
    """Each row's embedding, or its logits. Those are of its last token, as in vLLM."""

    def logits(states: torch.Tensor) -> torch.Tensor:
        return model.outputs(states[None, -1:])[0].float().cpu()

    info = model.weights.info
    result_of = embedder(read_pooling(info)) if output_of(info) == "embedding" else logits
    batches, results = model.batches(rows), {}
    for batch, final in zip(batches, model.final_states(batches, activity, progress), strict=True):
        for number, row, states in zip(batch.numbers, batch.rows, final(), strict=True):
            results[number] = result_of(states[: len(row.ids)])
    return torch.stack([results[number] for number in range(len(rows))])


def padding_note(model: ModelInfo, rows: Sequence[TokenRow]) -> Iterator[str]:
    """Yield a note if vLLM would score some rows at another token than training did."""
    pad = text_config(model.config).get("pad_token_id")
    if output_of(model) != "embedding" and (count := sum(row.ids[-1] == pad for row in rows)):
        yield (
            f"{count} of its {len(rows)} rows end in the padding token. vLLM scores that token, "
            "and training scored the one before it. Leave it off the rows that you send."
        )


def compare_results(
    candidate: DenseModel,
    references: References,
    rows: Sequence[TokenRow],
    workspace: Workspace,
    seed: int = 0,
    progress: Progress = silent,
) -> Comparison:
    """Run the models in float32, and measure. With a base, retention too."""
    models = {"the checkpoint": candidate} | references.by_name
    if references.all_but_one:
        del models["the base"]
    results = [
        row_results(StreamedModel(weights, workspace), rows, f"running {name}", progress).double()
        for name, weights in models.items()
    ]
    output = output_of(candidate.info)

    def resampled(drawn: Drawn) -> dict[str, float]:
        numbers = torch.from_numpy(drawn)
        paired = numbers[:MOST_ROWS_PAIRED_AGAIN]
        return measure(output, *(result[numbers] for result in results), paired=paired)

    found = measure(output, *results)
    intervals = bootstrap(resampled, len(rows), seed, RESAMPLES)
    ours, theirs = (_comparable(output, result) for result in results[:2])
    errors = [{"error": error} for error in (ours - theirs).norm(dim=1).tolist()]
    return Comparison(found, intervals, errors)


def measure(
    output: Output,
    ours: torch.Tensor,
    theirs: torch.Tensor,
    *bases: torch.Tensor,
    paired: torch.Tensor | None = None,
) -> dict[str, float]:
    """The metrics of one kind of result. One that needs the rows to differ may be left out.

    `paired` has the numbers of the first rows, whose embeddings are compared, if some are repeats.
    """
    ours, theirs = _comparable(output, ours), _comparable(output, theirs)
    found: dict[str, torch.Tensor] = {}
    spread = (theirs - theirs.mean(0)).norm()
    differ = not spread <= 1e-6 * theirs.norm()  # as they are taken to, if they are not finite
    if output == "embedding":
        found["cosine"] = (ours * theirs).sum(1).mean()
    elif differ:
        found["score_error"] = (ours - theirs).norm() / spread
    if output in ("class", "labels"):
        mine, truth = (_log_probabilities(output, logits) for logits in (ours, theirs))
        found["kl"] = (truth.exp() * (truth - mine)).sum(-1).mean().abs()
        found["top1"] = (mine.argmax(-1) == truth.argmax(-1)).double().mean()
    elif differ:
        ranked = [_similarities(r, paired) if output == "embedding" else r for r in (ours, theirs)]
        found["rank_correlation"] = _rank_correlation(*ranked)
    for base in (_comparable(output, base) for base in bases):
        if (move := theirs - base).any():
            # The candidate's move from the base, as a share of the adapter's, along the adapter's.
            share = ((ours - base) * move).sum() / move.square().sum()
            found["retention"] = share.minimum(found.get("retention", share))
    return {name: value.item() for name, value in found.items()}


def _comparable(output: Output, results: torch.Tensor) -> torch.Tensor:
    """Without what changes no answer: an embedding's length, or a shift of every class's logit."""
    if output == "embedding":
        return normalize(results, dim=1)
    return results - results.mean(1, keepdim=True) if output == "class" else results


def _log_probabilities(output: Output, logits: torch.Tensor) -> torch.Tensor:
    """Of each class, or of each label's yes and no."""
    choices = torch.stack([logits, torch.zeros_like(logits)], -1) if output == "labels" else logits
    return choices.log_softmax(-1)


def _similarities(embeddings: torch.Tensor, numbers: torch.Tensor | None) -> torch.Tensor:
    """Those of each pair of rows. A row and its own repeat are no pair."""
    if numbers is None:
        numbers = torch.arange(min(len(embeddings), MOST_ROWS_PAIRED))
    paired = embeddings[: len(numbers)]
    return (paired @ paired.T)[(numbers[:, None] != numbers).triu()][:, None]


def _rank_correlation(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Spearman's, averaged over columns. It is 0 for a column whose values are all equal."""

    def ranks(values: torch.Tensor) -> torch.Tensor:
        columns = values.T.contiguous()
        ordered = columns.sort().values
        ends = (torch.searchsorted(ordered, columns, side=side) for side in ("left", "right"))
        middle = torch.add(*ends).double()  # equal values share their mean rank
        return normalize(middle - middle.mean(1, keepdim=True), dim=1)

    return (ranks(ours) * ranks(theirs)).sum(1).mean()
