"""What a model gives for a row, and so which metrics can be measured."""

from collections.abc import Mapping
from typing import Literal

from quantship.checkpoint.description import ModelInfo
from quantship.model.kinds import task_of

Output = Literal["tokens", "class", "labels", "scores", "embedding"]

METRICS: Mapping[Output, tuple[str, ...]] = {
    "tokens": ("kl", "top1", "perplexity_ratio", "base_ratio", "retention", "regression"),
    "class": ("kl", "top1", "score_error", "retention"),
    "labels": ("kl", "top1", "score_error", "retention"),
    "scores": ("score_error", "rank_correlation", "retention"),
    "embedding": ("cosine", "rank_correlation", "retention"),
}
IN_PROSE: Mapping[Output, str] = {
    "tokens": "a model that generates text",
    "class": "a classifier",
    "labels": "a multi-label classifier",
    "scores": "a reward or regression model",
    "embedding": "an embedding model",
}


def output_of(model: ModelInfo) -> Output:
    if (task := task_of(model)) != "classify":
        return "tokens" if task == "generate" else "embedding"
    problem = model.config.get("problem_type")
    if problem == "multi_label_classification":
        return "labels"
    return "scores" if problem == "regression" or len(labels_of(model)) == 1 else "class"


def labels_of(model: ModelInfo) -> list[str]:
    """A classifier's labels, in the order of its scores. transformers omits its default two."""
    named = model.config.get("id2label") or {}
    count = len(named) or model.config.get("num_labels") or 2
    return [str(named.get(str(number), f"LABEL_{number}")) for number in range(count)]
