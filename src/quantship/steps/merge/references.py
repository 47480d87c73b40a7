"""The fine-tune and its base as they would be if no step had rounded them, for `evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from quantship.checkpoint.description import QUANTIZED_WITH, RESCALING
from quantship.evaluation.comparison import References
from quantship.lora.recipe import Recipe
from quantship.lora.settings import agreed
from quantship.lora.settings.config import with_config
from quantship.lora.tokenizer import embedding_rows
from quantship.model.rewrites import rewritten_weights
from quantship.steps.common.contract import Job
from quantship.steps.merge.options import Merge
from quantship.steps.merge.settings import read_settings_of
from quantship.steps.merge.weights import bases_of, make_recipes

if TYPE_CHECKING:
    from quantship.checkpoint.reader import Checkpoint, DenseModel


def unrounded(job: Job) -> References:
    """The model that the job's checkpoint would be if no step had rounded it, and its base.

    That is the spec's model with the adapters of every `merge` on the way, in float32.
    """
    from quantship.steps.common.unrounded import laid_out

    makers = [ancestor for ancestor in job.ancestors if ancestor.is_producer]
    first = (makers[0].given if makers else job.given).open(job.progress)
    fine_tune = base = first.dense()
    all_but_one: list[DenseModel] = []
    was_rescaled = False
    merges = [index for index, maker in enumerate(makers) if isinstance(maker.options, Merge)]
    for index, maker in enumerate(makers[: max(merges, default=-1) + 1]):
        if not isinstance(maker.options, Merge):
            if hasattr(maker.options, "method"):  # its output records whether it also smoothed
                made = makers[index + 1].given.open(job.progress).info
                methods = (maker.options.method, made.config.get(QUANTIZED_WITH))
                was_rescaled |= any(method in RESCALING for method in methods)
            continue
        stored = maker.given.open(job.progress)
        fine_tune, base, *all_but_one = (
            laid_out(weights, stored.dense().info) for weights in (fine_tune, base, *all_but_one)
        )
        add, leave_out = _merges(maker.options, stored, fine_tune if was_rescaled else None)
        all_but_one = [*map(add, all_but_one), leave_out(fine_tune)]
        fine_tune, base = add(fine_tune), leave_out(base)
    fine_tune, base, *all_but_one = map(rewritten_weights, (fine_tune, base, *all_but_one))
    if not all_but_one:
        return References(fine_tune)
    several = all_but_one if all_but_one[1:] else ()
    return References(fine_tune, base, embedding_rows(first.info) or None, several)


def _merges(
    options: Merge, stored: Checkpoint, unscaled: DenseModel | None
) -> tuple[Callable[[DenseModel], DenseModel], Callable[[DenseModel], DenseModel]]:
    """Two ways to take weights through a merge: with its adapters, and with all but those.

    `unscaled` is what the stored weights were before an earlier step rescaled them, if one did.
    """
    from quantship.lora.merging import merged
    from quantship.steps.common.unrounded import channel_scales, edited_at_scale

    recipes = make_recipes(options, stored.info)
    weightless = [replace(r, adapters=[(a, 0.0) for a, _ in r.adapters]) for r in recipes]
    model = recipes[-1].model
    changes = agreed(read_settings_of(options, model)).get("config", {})
    model = replace(model, config=with_config(model.config, changes))

    def merge(recipes: Sequence[Recipe], weights: DenseModel) -> DenseModel:
        *_, base = bases_of(recipes, options, stored.info, weights)
        return replace(merged(base, recipes[-1]), info=model)

    add, leave_out = partial(merge, recipes), partial(merge, weightless)
    if unscaled:
        scales = channel_scales(unscaled, stored.dense())
        changed = {name for recipe in recipes for name in recipe.changed}
        add = partial(edited_at_scale, edit=add, changed=changed, scales=scales)
    return add, leave_out
