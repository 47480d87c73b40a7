"""merge: dequantize the base if need be, and fold LoRA adapters into it."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config, tower
from quantship.checkpoint.description import ModelInfo
from quantship.evaluation.pooling import MODULES
from quantship.lora.adapter import CONFIG, WEIGHTS, find_adapter, read_record
from quantship.lora.bases import base_warnings, find_base
from quantship.lora.heads import sentence_files
from quantship.lora.matching import MatchedAdapter
from quantship.lora.settings import setting_warnings
from quantship.lora.settings.setting import save_in
from quantship.lora.settings.tokens import numbered_as_trained, numbered_quickly
from quantship.lora.tokenizer import changed_flags, embedding_rows
from quantship.model.kinds import class_name, task_of
from quantship.steps.common.contract import CheckResult, Job, Outcome, Step
from quantship.steps.common.options import Target
from quantship.steps.common.resources import tensor_memory
from quantship.steps.merge.adapters import settle_adapters
from quantship.steps.merge.options import Adapter, Merge
from quantship.steps.merge.references import unrounded
from quantship.steps.merge.settings import Settled, accounts, detail_lines, settle
from quantship.steps.merge.weights import (
    bases_of,
    make_recipes,
    merged_onto,
    qlora_facts,
)
from quantship.system.text import listed

__all__ = ["STEP", "Adapter", "Merge", "unrounded"]

NOTABLE_LOSS = 0.1  # of the update, to rounding


def _save_for_plan(name: str, content: object) -> Path:
    """Keep an edited side file while this process lasts, for later steps' checks to read."""
    folder = tempfile.mkdtemp(prefix="quantship-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_in(Path(folder), name, content)


def check(options: Merge, model: ModelInfo, target: Target) -> CheckResult:
    adapters, warnings = settle_adapters(options, model)
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    options = options.model_copy(update={"adapter": adapters, "dtype": dtype})
    recipes = make_recipes(options, model)
    matched = [adapter for recipe in recipes for adapter, _ in recipe.adapters]
    facts = qlora_facts(options, model)
    settled = settle(options, recipes[-1].model, _save_for_plan, numbered_quickly)
    merged, taken = settled.model, accounts(options, model, matched, settled)
    facts |= (head := _head(merged))
    facts |= {f"trained {part}": changes for part, changes in settled.changes.items()}
    if flags := changed_flags(model.side_files, settled.tokenizer):
        facts["tokenizer settings"] = flags
    if any(adapter.is_regrouped for adapter in matched):
        facts["experts_regrouped"] = True
    if recipes[1:]:
        facts["depths"] = [adapter.depth for adapter in adapters]
    ignored = {name for account in taken for name in account.get("ignored", ())}
    if idle := [name for name in options.ignore if name not in ignored]:
        warnings.append(f"`ignore` names {listed(idle)}, and there is no such thing to leave out")
    folders = tuple(adapter.path for adapter in adapters)
    return CheckResult(
        replace(merged, is_merged=True, merged_adapters=(*model.merged_adapters, *folders)),
        options,
        f"{listed(folder.name for folder in folders)} onto {merged_onto(options, model)}, "
        f"in {dtype}" + (f", as {head['architecture']}" if head else ""),
        inputs=_inputs(matched, settled),
        facts=facts,
        warnings=[
            *warnings,
            *_adapter_warnings(options, model, matched, settled),
            *_head_warnings(options, model, merged),
        ],
        details=detail_lines(taken),
        memory=tensor_memory(model),
        disk=merged.size,
    )


def _inputs(matched: Sequence[MatchedAdapter], settled: Settled) -> dict[str, Path]:
    tokenizers = {each.folder: each.tokenizer for each in settled.trained}
    inputs: dict[str, Path] = {}
    for number, adapter in enumerate(matched):
        folder, label = adapter.folder, f"adapter {number + 1}" if number else "adapter"
        names = (CONFIG, *WEIGHTS, *adapter.beside.files)
        files = {name: folder / name for name in names if (folder / name).exists()}
        files |= {**tokenizers.get(folder, {}), **sentence_files(folder)}
        inputs |= {f"{label}/{name}": path for name, path in files.items()}
    return inputs


def _adapter_warnings(
    options: Merge, base: ModelInfo, matched: Sequence[MatchedAdapter], settled: Settled
) -> Iterator[str]:
    for adapter in matched:
        yield from base_warnings(adapter.folder, base) if options.check_base else ()
        yield from (*adapter.notes, *read_record(adapter.folder).notes)
    yield from setting_warnings(settled.trained)
    has_tokens = "tokenizer" in settled.changes or any(t.tokenizer for t in settled.trained)
    if embedding_rows(settled.model) > embedding_rows(base) and not has_tokens:
        yield "the vocabulary grew, but the adapter has no tokenizer for the new tokens"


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


def run(options: Merge, job: Job) -> Outcome:
    from quantship.checkpoint.writer import rewrite_checkpoint
    from quantship.lora.merging import Rounding, merged
    from quantship.lora.verify import verify

    stored = job.given.open(job.progress)
    recipes, rounding = make_recipes(options, stored.info), Rounding()
    bases = list(bases_of(recipes, options, stored.info, stored.dense()))
    notes = [note for pair in zip(bases, recipes, strict=True) for note in verify(*pair)]
    settled = settle(options, recipes[-1].model, partial(save_in, job.scratch), numbered_as_trained)
    weights = merged(bases[-1], recipes[-1], rounding)
    digests = rewrite_checkpoint(job.output, settled.model, weights.load, job.progress)

    if settled.tokenizer:
        notes.append(f"The adapter's tokenizer was taken, for its {' and '.join(settled.reasons)}.")
    if rounding.share_lost > NOTABLE_LOSS:
        wider = "float16" if options.dtype == "bfloat16" else "float32"
        lost = f"Rounding to {options.dtype} lost {rounding.share_lost:.0%} of the update."
        notes.append(f"{lost} `dtype: {wider}` keeps more.")
    onto = merged_onto(options, stored.info)
    matched = [adapter for recipe in recipes for adapter, _ in recipe.adapters]
    landed = sum((Counter(adapter.towers) for adapter in matched), Counter[str]())
    changed = {name for recipe in recipes for name in recipe.changed}
    metrics = {
        "adapters": [adapter.path.name for adapter in options.adapter],
        "merged_onto": onto,
        "adapter_tensors": dict(landed),
        "tensors_changed": dict(Counter(map(tower, sorted(changed)))),
        "dtype": options.dtype,
        "update_lost": rounding.share_lost,
        "tokenizer": "adapter" if settled.tokenizer else "base",
        "taken": accounts(options, stored.info, matched, settled),
        **_head(settled.model),
    }
    summary = f"{landed.total()} adapter tensors onto {onto}"
    return Outcome(summary, metrics, [*stored.notes, *notes], digests=digests)


def find_model(options: Merge, spec_folder: Path) -> str:
    return find_base(find_adapter(options.adapter[0].path).folder, spec_folder)


STEP = Step("merge", 1, "transform", Merge, check, run, find_model=find_model)
