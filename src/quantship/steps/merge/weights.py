"""The merged weights: the base as training saw it, and then each layer of adapters in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.lora.adapter import read_record, stacked_its_experts
from quantship.lora.conversions import stored_linears
from quantship.lora.heads import with_head
from quantship.lora.recipe import Recipe, make_recipe
from quantship.lora.trainers.entry import QLoraConfig
from quantship.model.catalog import mixtures_to_restack
from quantship.model.stacks import restacked, restacked_weights
from quantship.steps.merge.adapters import on_top, stacked
from quantship.steps.merge.options import Merge

if TYPE_CHECKING:
    from quantship.checkpoint.reader import DenseModel


def make_recipes(options: Merge, stored: ModelInfo) -> list[Recipe]:
    """One recipe for all the adapters of each depth. Each starts from the one before."""
    model = restacked(as_dense(stored, options.dtype), mixtures_to_restack(stored))
    layers = [list(layer) for _, layer in groupby(stacked(options), lambda a: a.depth)]
    recipes = []
    for layer in layers:
        is_last = layer is layers[-1]
        task = options.task if is_last and options.task != "auto" else None
        headed = with_head(model, [a.path for a in layer], task, options.labels if is_last else ())
        recipes.append(make_recipe(headed, [(a.path, a.weight) for a in layer], options.ignore))
        model = recipes[-1].model
    return recipes


def qlora_config(options: Merge, model: ModelInfo) -> QLoraConfig | None:
    """How to round the base first, to get the weights that training saw."""
    choice = options.base_quantization
    if choice == "none" or (choice == "auto" and model.packed):
        return None
    if model.packed:
        cause = f"`base_quantization: {choice}` is for a 16-bit base, and this one is quantized"
        raise refusal(cause, model.label, "Leave the option out.")
    how: QLoraConfig | None = QLoraConfig(choice)
    if choice == "auto":
        recorded = [read_record(adapter.path).qlora for adapter in on_top(options)]
        refuse_any(found for found in recorded if isinstance(found, Problem))
        how, *others = {found for found in recorded if not isinstance(found, Problem)}
        if others:
            cause = "the adapters were trained on differently quantized bases"
            raise refusal(cause, remedy="Choose one for them all, with `base_quantization`.")
    double = options.double_quantization
    return replace(how, double=double) if how and double is not None else how


def qlora_facts(options: Merge, model: ModelInfo) -> dict[str, Any]:
    if not (how := qlora_config(options, model)):
        return {}
    stated = {name: v for name, v in asdict(how).items() if v is not None or name == "dtype"}
    left_experts = {"experts_rounded": False} if _rounded_linears(options, model) else {}
    return {"on_the_fly": stated, **left_experts}


def _rounded_linears(options: Merge, model: ModelInfo) -> set[str] | None:
    """What QLoRA rounded, if it left stacks of experts and their routers alone."""
    has_experts = any("expert" in name or "moe." in name for name in model.tensors)
    if has_experts and all(stacked_its_experts(adapter.path) for adapter in on_top(options)):
        with suppress(RefusedError):  # a model's own code holds its experts as the files do
            return stored_linears(model)
    return None


def merged_onto(options: Merge, model: ModelInfo) -> str:
    if formats := sorted({packing.format for packing in model.packed.values()}):
        return f"the dequantized {' and '.join(formats)} base"
    how = qlora_config(options, model)
    return f"the base rounded to {how}, as in training" if how else "the base as stored"


def _as_loaded(options: Merge, stored: ModelInfo, base: DenseModel) -> DenseModel:
    from quantship.lora.qlora import as_trained

    if how := qlora_config(options, stored):
        return as_trained(base, how, _rounded_linears(options, stored))
    return restacked_weights(base, mixtures_to_restack(stored))


def bases_of(
    recipes: Sequence[Recipe], options: Merge, stored: ModelInfo, base: DenseModel
) -> Iterator[DenseModel]:
    """Yield the weights that each recipe's adapters were trained on."""
    from quantship.lora.merging import merged
    from quantship.lora.qlora import as_trained

    yield (base := _as_loaded(options, stored, base))
    for recipe in recipes[:-1]:
        base = merged(base, recipe)
        if how := qlora_config(options, stored):  # PEFT rounds a layer again when it merges into it
            linears = _rounded_linears(options, stored) or recipe.changed
            base = as_trained(base, how, recipe.changed & linears)
        yield base
