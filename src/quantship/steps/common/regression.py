"""`evaluate`'s comparison with the version that was published before."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantship.errors import refusal
from quantship.model.rewrites import rewritten_weights
from quantship.steps.common.contract import Job
from quantship.storage import releases
from quantship.storage.destinations import open_destination

if TYPE_CHECKING:
    import torch

    from quantship.checkpoint.reader import Checkpoint
    from quantship.model.batches import TokenRow
    from quantship.model.workspace import Workspace


@dataclass(frozen=True)
class Score:
    perplexity: float
    tokens: int


def still_holds(place: Path | str, metrics: Mapping[str, Any], checkpoint: str) -> bool:
    """Whether a stored verdict was against what is now the latest version, or is about it.

    The previous version is not in the key, or publishing a checkpoint would spoil its own verdict.
    """
    to = open_destination(place)
    latest = releases.manifest_of(to, version := to.latest())
    if not latest:
        return not version and "previous_checkpoint" in metrics
    return latest["checkpoint"] in (metrics.get("previous_checkpoint"), checkpoint)


def against_latest(
    place: Path | str,
    ours: Score,
    encode: Callable[[Checkpoint], list[TokenRow]],
    workspace: Workspace,
    dtype: torch.dtype,
    job: Job,
) -> dict[str, Any]:
    """Score the latest published version on the same rows, and return the comparison's metrics."""
    from quantship.checkpoint.reader import Checkpoint
    from quantship.evaluation.fidelity import token_log_probabilities
    from quantship.model.streamed import StreamedModel

    to = open_destination(place, job.digests)
    found = {"previous": (version := to.latest()), "previous_in": str(place)}
    if not version:
        return found | {"previous_checkpoint": None}
    manifest = releases.manifest_of(to, version)
    if not manifest or to.damage(version, manifest["files"], job.progress):
        remedy = "Roll back to a whole version, or leave `max_regression` out for one run."
        raise refusal("the version to compare with is damaged", to.location(version), remedy)
    (folder := job.scratch / "previous").mkdir()
    rival = Checkpoint(to.fetch(version, manifest["files"], folder, job.progress))
    model = StreamedModel(rewritten_weights(rival.dense()), workspace, dtype)
    rows = [row for row in encode(rival) if len(row.ids) > 1]
    loss = -sum(sum(row.values()) for row in token_log_probabilities(model, rows, job.progress))
    # Each reads the rows with its own tokenizer, so both losses are spread over our tokens.
    theirs = math.exp(min(loss / ours.tokens, 700))
    return found | {
        "previous_checkpoint": manifest["checkpoint"],
        "previous_perplexity": theirs,
        "regression": ours.perplexity / theirs - 1,
    }
