"""A language model's figures, from sums over the scored tokens of each row."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from quantship.evaluation.comparison import Comparison
from quantship.evaluation.intervals import Drawn, bootstrap

RowSums = Mapping[str, NDArray[np.float64]]  # each has one value for each row


def summarize(sums: RowSums, seed: int, dtype: str) -> Comparison:
    """The figures, their intervals, and each row's means."""
    table = np.stack(list(sums.values()), axis=1)

    def measure(drawn: Drawn) -> dict[str, float]:
        return figures(dict(zip(sums, table[drawn].sum(0).tolist(), strict=True)))

    rows = [_of_one_row(dict(zip(sums, row, strict=True))) for row in table.tolist()]
    with np.errstate(invalid="ignore"):  # a ruined model's sums need not be finite
        found, intervals = measure(np.arange(len(table))), bootstrap(measure, len(table), seed)
    return Comparison(found, intervals, rows, dtype)


def figures(total: Mapping[str, float]) -> dict[str, float]:
    """Means per token, and their ratios. KL is from the reference, in nats."""
    tokens = total["tokens"]
    found = {
        "kl": abs(total["kl"]) / tokens,  # rounding can leave that of equal models just below 0
        "top1": total["agreed"] / tokens,
        "perplexity": _exp(total["loss"] / tokens),
        "reference_perplexity": _exp(total["reference_loss"] / tokens),
        "perplexity_ratio": _exp((total["loss"] - total["reference_loss"]) / tokens),
    }
    if "base_kl" in total:
        found["base_kl"] = total["base_kl"] / tokens
    else:  # with no merge, the reference is the base
        found["base_ratio"] = found["perplexity_ratio"]
    if count := total.get("base_tokens"):
        found["base_perplexity"] = _exp(total["base_loss"] / count)
        found["base_ratio"] = _exp((total["loss_beside_base"] - total["base_loss"]) / count)
    effects = (name for name in total if name.startswith("effect") and total[name])
    if shares := [total[name.replace("effect", "kept")] / total[name] for name in effects]:
        found["retention"] = min(shares)
    if count := total.get("previous_tokens"):
        # Each version has its own tokenizer, so both losses are spread over our tokens.
        found["previous_perplexity"] = _exp(total["previous_loss"] / count)
        excess = total["loss_beside_previous"] - total["previous_loss"]
        found["regression"] = _exp(excess / count) - 1
    return found


def _of_one_row(total: Mapping[str, float]) -> dict[str, float]:
    tokens = total["tokens"]
    found = {"tokens": int(tokens), "top1": total["agreed"] / tokens}
    found |= {name: total[name] / tokens for name in ("kl", "loss", "reference_loss")}
    for other in ("base", "previous"):
        if count := total.get(f"{other}_tokens"):
            found[f"{other}_loss"] = (theirs := total[f"{other}_loss"]) / count
            found[f"loss_over_{other}"] = (total[f"loss_beside_{other}"] - theirs) / count
    return found


def _exp(power: float) -> float:
    return math.inf if power > 700 else math.exp(power)
