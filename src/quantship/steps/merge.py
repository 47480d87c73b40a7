"""merge: dequantize the base if need be, and fold LoRA adapters into it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from quantship.checkpoint.conventions import find_embedding_and_head, text_config, tower
from quantship.checkpoint.description import QUANTIZED_WITH, RESCALING, ModelInfo, as_dense
from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.evaluation.comparison import References
from quantship.evaluation.pooling import MODULES
from quantship.lora import tokenizer
from quantship.lora.adapter import CONFIG, WEIGHTS, find_adapter, read_record, stacked_its_experts
from quantship.lora.bases import base_warnings, find_base
from quantship.lora.conversions import stored_linears
from quantship.lora.heads import sentence_files, with_head
from quantship.lora.recipe import Recipe, make_recipe
from quantship.lora.trainers.entry import QLoraConfig
from quantship.model.catalog import mixtures_to_restack
from quantship.model.kinds import class_name, task_of
from quantship.model.rewrites import rewritten_weights
from quantship.model.stacks import restacked, restacked_weights
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.locations import InputFolder
from quantship.steps.common.options import Choice, Dtype, OneOrMore, Options, Target, invalid
from quantship.steps.common.resources import tensor_memory
from quantship.system.text import listed

if TYPE_CHECKING:
    from quantship.checkpoint.reader import Checkpoint, DenseModel

NOTABLE_LOSS = 0.1  # of the update, to rounding


def _not_zero(weight: float) -> float:
    if not weight:
        raise invalid("`weight: 0` would merge nothing", "Remove this adapter from the list.")
    return weight


def _distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(labels)) < len(labels):
        raise invalid("`labels` names one label twice", "Give each score a name of its own.")
    return labels


class Adapter(Options):
    path: InputFolder
    weight: Annotated[float, AfterValidator(_not_zero)] = 1.0

    shorthand = "path"


class Merge(Options):
    """Dequantize the base if need be, and fold LoRA adapters into it."""

    adapter: Annotated[tuple[Adapter, ...], Field(min_length=1), OneOrMore]
    dtype: Dtype = "auto"
    base_quantization: Annotated[Literal["auto", "none", "nf4", "fp4", "int8"], Choice] = "auto"
    double_quantization: bool | None = None
    check_base: bool = True
    task: Annotated[Literal["auto", "generate", "classify", "embed"], Choice] = "auto"
    labels: Annotated[tuple[str, ...], AfterValidator(_distinct)] = ()

    unkeyed = frozenset({"check_base"})


def _recipe(options: Merge, model: ModelInfo) -> Recipe:
    adapters = [(adapter.path, adapter.weight) for adapter in options.adapter]
    task = None if options.task == "auto" else options.task
    folders = [folder for folder, _ in adapters]
    base = restacked(as_dense(model, options.dtype), mixtures_to_restack(model))
    return make_recipe(with_head(base, folders, task, options.labels), adapters)


def _qlora_config(options: Merge, model: ModelInfo) -> QLoraConfig | None:
    """How to round the base first, to get the weights that training saw."""
    choice = options.base_quantization
    if choice == "none" or (choice == "auto" and model.packed):
        return None
    if model.packed:
        cause = f"`base_quantization: {choice}` is for a 16-bit base, and this one is quantized"
        raise refusal(cause, model.label, "Leave the option out.")
    how: QLoraConfig | None = QLoraConfig(choice)
    if choice == "auto":
        recorded = [read_record(adapter.path).qlora for adapter in options.adapter]
        refuse_any(found for found in recorded if isinstance(found, Problem))
        how, *others = {found for found in recorded if not isinstance(found, Problem)}
        if others:
            cause = "the adapters were trained on differently quantized bases"
            raise refusal(cause, remedy="Choose one for them all, with `base_quantization`.")
    double = options.double_quantization
    return replace(how, double=double) if how and double is not None else how


def _rounded_linears(options: Merge, model: ModelInfo) -> set[str] | None:
    """What QLoRA rounded, if it left stacks of experts and their routers alone."""
    has_experts = any("expert" in name or "moe." in name for name in model.tensors)
    if has_experts and all(stacked_its_experts(adapter.path) for adapter in options.adapter):
        with suppress(RefusedError):  # a model's own code holds its experts as the files do
            return stored_linears(model)
    return None


def _onto(how: QLoraConfig | None, model: ModelInfo) -> str:
    if formats := sorted({packing.format for packing in model.packed.values()}):
        return f"the dequantized {' and '.join(formats)} base"
    return f"the base rounded to {how}, as in training" if how else "the base as stored"


def check(options: Merge, model: ModelInfo, target: Target) -> CheckResult:
    found = [find_adapter(adapter.path) for adapter in options.adapter]
    adapters = [
        a.model_copy(update={"path": f.folder}) for a, f in zip(options.adapter, found, strict=True)
    ]
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    options = options.model_copy(update={"adapter": tuple(adapters), "dtype": dtype})
    warnings = [
        f"passed over an incomplete checkpoint: {why}" for f in found for why in f.passed_over
    ]
    merged, how = _recipe(options, model).model, _qlora_config(options, model)
    inputs: dict[str, Path] = {}
    rows = _vocabulary(merged)
    for number, folder in enumerate(adapter.path for adapter in adapters):
        warnings += base_warnings(folder, model) if options.check_base else ()
        own = tokenizer.tokenizer_files(folder)
        if rows:
            tokenizer.check_vocabulary(own, rows)
        merged = replace(merged, side_files=tokenizer.with_tokenizer(merged.side_files, own))
        files = {name: folder / name for name in (CONFIG, *WEIGHTS) if (folder / name).exists()}
        label = f"adapter {number + 1}" if number else "adapter"
        files |= {**own, **sentence_files(folder)}
        inputs |= {f"{label}/{name}": path for name, path in files.items()}
    if rows > _vocabulary(model) and not any(tokenizer.tokenizer_files(a.path) for a in adapters):
        warnings.append("the vocabulary grew, but the adapter has no tokenizer for the new tokens")
    head = _head(merged)
    facts = head | ({"on_the_fly": asdict(how)} if how else {})
    if how and _rounded_linears(options, model):
        facts["experts_rounded"] = False
    return CheckResult(
        replace(merged, is_merged=True),
        options,
        f"{listed(adapter.path.name for adapter in adapters)} onto {_onto(how, model)}, in {dtype}"
        + (f", as {head['architecture']}" if head else ""),
        inputs=inputs,
        facts=facts,
        warnings=[*warnings, *_head_warnings(options, model, merged)],
        memory=tensor_memory(model),
        disk=merged.size,
    )


def _head(merged: ModelInfo) -> dict[str, Any]:
    """What the merged model does, if that is not to generate."""
    if (task := task_of(merged)) == "generate":
        return {}
    found: dict[str, Any] = {"task": task, "architecture": class_name(merged.config)}
    if task == "classify":
        found["labels"] = list(merged.config["id2label"].values())
        found["problem_type"] = merged.config.get("problem_type")
        found["pad_token_id"] = text_config(merged.config).get("pad_token_id")
    return found


def _head_warnings(options: Merge, base: ModelInfo, merged: ModelInfo) -> Iterator[str]:
    task, head = task_of(merged), _head(merged)
    if task == "embed" != task_of(base) and MODULES not in merged.side_files:
        guessed = ". If it was trained to generate, set `task: generate`"
        yield (
            f"the result embeds, and with no {MODULES} vLLM will use a row's last token"
            + (guessed if options.task == "auto" else "")
        )
    if task == "classify" and head["pad_token_id"] is None:
        yield (
            "no padding token is recorded, so transformers will score only one row at a time. "
            "Save the tokenizer beside the adapter"
        )


def _vocabulary(model: ModelInfo) -> int:
    tables = find_embedding_and_head(model.tensors)
    return model.tensors[f"{tables[0]}.weight"].shape[0] if tables else 0


def base_as_trained(options: Merge, stored: ModelInfo, base: DenseModel) -> DenseModel:
    from quantship.lora.merging import as_trained

    if how := _qlora_config(options, stored):
        return as_trained(base, how, _rounded_linears(options, stored))
    return restacked_weights(base, mixtures_to_restack(stored))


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
    return References(fine_tune, base, _vocabulary(first.info) or None, several)


def _merges(
    options: Merge, stored: Checkpoint, unscaled: DenseModel | None
) -> tuple[Callable[[DenseModel], DenseModel], Callable[[DenseModel], DenseModel]]:
    """Two ways to take weights through a merge: with its adapters, and with only its shapes.

    `unscaled` is what the stored weights were before an earlier step rescaled them, if one did.
    """
    from quantship.lora.merging import merged
    from quantship.steps.common.unrounded import channel_scales, edited_at_scale

    recipe = _recipe(options, stored.info)
    weightless = replace(recipe, adapters=[(adapter, 0.0) for adapter, _ in recipe.adapters])

    def merge(recipe: Recipe, weights: DenseModel) -> DenseModel:
        return merged(base_as_trained(options, stored.info, weights), recipe)

    add, leave_out = partial(merge, recipe), partial(merge, weightless)
    if unscaled:
        scales = channel_scales(unscaled, stored.dense())
        add = partial(edited_at_scale, edit=add, changed=recipe.changed, scales=scales)
    return add, leave_out


def run(options: Merge, job: Job) -> Outcome:
    from quantship.checkpoint.writer import rewrite_checkpoint
    from quantship.lora.merging import Rounding, merged, verify

    stored = job.given.open(job.progress)
    recipe, rounding = _recipe(options, stored.info), Rounding()
    base = base_as_trained(options, stored.info, stored.dense())
    notes = list(verify(base, recipe))

    carried = recipe.model.side_files
    own = [tokenizer.tokenizer_files(adapter.path) for adapter in options.adapter]
    taken, differences = tokenizer.changed_tokenizer(carried, own)
    model = replace(recipe.model, side_files=tokenizer.with_tokenizer(carried, taken))
    digests = rewrite_checkpoint(
        job.output, model, merged(base, recipe, rounding).load, job.progress
    )
    if template := tokenizer.template_to_restore(carried, model.side_files):
        (job.output / "chat_template.jinja").write_text(template, encoding="utf-8")

    if taken:
        notes.append(f"The adapter's tokenizer was taken, for its {' and '.join(differences)}.")
    if rounding.share_lost > NOTABLE_LOSS:
        wider = "float16" if options.dtype == "bfloat16" else "float32"
        lost = f"Rounding to {options.dtype} lost {rounding.share_lost:.0%} of the update."
        notes.append(f"{lost} `dtype: {wider}` keeps more.")
    onto = _onto(_qlora_config(options, stored.info), stored.info)
    landed = sum((Counter(adapter.towers) for adapter, _ in recipe.adapters), Counter[str]())
    metrics = {
        "adapters": [adapter.path.name for adapter in options.adapter],
        "merged_onto": onto,
        "adapter_tensors": dict(landed),
        "tensors_changed": dict(Counter(map(tower, sorted(recipe.changed)))),
        "dtype": options.dtype,
        "update_lost": rounding.share_lost,
        "tokenizer": "adapter" if taken else "base",
        **_head(recipe.model),
    }
    summary = f"{landed.total()} adapter tensors onto {onto}"
    return Outcome(summary, metrics, [*stored.notes, *notes], digests=digests)


def find_model(options: Merge, spec_folder: Path) -> str:
    return find_base(find_adapter(options.adapter[0].path).folder, spec_folder)


STEP = Step("merge", 1, "transform", Merge, check, run, find_model=find_model)
