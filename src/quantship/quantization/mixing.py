"""`average_bits`: measure each unit's candidates, spend the budget, and say what was chosen."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError, Problem, RefusedError
from quantship.evaluation.kinds import output_of
from quantship.model.batches import TokenRow, make_batches
from quantship.model.hardware import fast_float32_products, hardware_for
from quantship.model.skeleton import explained
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import Progress
from quantship.quantization.budget import (
    MARLIN_BITS,
    Budget,
    Candidate,
    measured_tokens,
    mix_metrics,
)
from quantship.quantization.export import Exported, require_finite
from quantship.quantization.journal import Journals
from quantship.quantization.knapsack import cheapest_within
from quantship.quantization.memory import footprint
from quantship.quantization.ops import ops_for
from quantship.quantization.rescaling import with_method_recorded
from quantship.quantization.sensitivity import Meter
from quantship.system.files import read_json, stamp, write_json
from quantship.system.text import listed

RECORD = "costs.json"
BATCH_TOKENS = 1024  # the same on every device, and the most of a row that is measured
MEASURES = {"scores": "squared error", "embedding": "cosine distance"}  # for the rest, KL

Costs = Mapping[str, Sequence[float]]  # by unit, for each of its candidates


def choose_mix(
    budget: Budget,
    source: DenseModel,
    rows: Sequence[TokenRow],
    method: str,
    journals: Journals,
    device: torch.device,
    scratch: Path,
    halvings: int,
    progress: Progress,
) -> tuple[ModelInfo, Exported]:
    """The checkpoint to write, and the step's metrics and notes on the choice.

    The leader measures, unless the journal has the costs, and all workers take its figures.
    """
    rows, team, costs = _measured_rows(rows), journals.team, None
    name = f"{journals.input} {budget.facts}"
    if team.leads and not (costs := _recalled(journals.folder, name)):
        model = _model(source, budget, device, scratch, halvings)
        costs = _measure(model, budget, rows, method, BATCH_TOKENS >> halvings, progress)
        # Costs that may be those of other weights must not outlive a kill.
        if all(stamp(path) == was for path, was in journals.read.items()):
            journals.folder.mkdir(parents=True, exist_ok=True)
            write_json(journals.folder / RECORD, {"costs": costs, "seal": _seal(name, costs)})
    costs = team.exchange(costs)[0]
    assert costs
    groups = [
        [(each.size, cost) for each, cost in zip(unit.candidates, costs[unit.name], strict=True)]
        for unit in budget.units
    ]
    choice = cheapest_within(groups, budget.room)
    mix = [unit.candidates[taken] for unit, taken in zip(budget.units, choice, strict=True)]
    planned = with_method_recorded(budget.layout(mix), method)
    metrics = mix_metrics(planned, budget.dense)
    metrics["bytes"] = planned.size
    _explain(metrics["mix"], budget, mix, costs)
    measure = MEASURES.get(output_of(source.info), "KL")
    metrics["mix"] |= {"measure": measure, "tokens": sum(len(row.ids) for row in rows)}
    return planned, Exported(metrics=metrics, notes=list(_notes(mix)))


def _measured_rows(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """Evenly spaced rows. Only its start is taken of a long one, so that there are many."""
    cut = [row if row.image_inputs else replace(row, ids=row.ids[:BATCH_TOKENS]) for row in rows]
    wanted = measured_tokens(sum(len(row.ids) for row in rows))
    count = min(len(cut), -(-wanted * len(cut) // sum(len(row.ids) for row in cut)))
    return [cut[number * len(cut) // count] for number in range(count)]


def _model(
    source: DenseModel, budget: Budget, device: torch.device, scratch: Path, halvings: int
) -> StreamedModel:
    dtype = hardware_for(device).compute_dtype(torch.bfloat16)  # gradients underflow float16
    reserved = footprint(source.info, 1, dtype.itemsize).working(1)
    return StreamedModel(source, Workspace(device, scratch, reserved, halvings), dtype)


def _measure(
    model: StreamedModel,
    budget: Budget,
    rows: Sequence[TokenRow],
    method: str,
    batch_tokens: int,
    progress: Progress,
) -> Costs:
    device, is_causal = model.workspace.device, model.structure.task == "generate"
    quarter = sum(len(row.ids) for row in rows) // 4  # so that each fold has some
    batches = make_batches(rows, device, min(batch_tokens, quarter), padding=is_causal)
    served = getattr(torch, budget.dense.dtype)
    meter = Meter(model, ops_for(device, model.dtype), served, feeds_back=method != "rtn")
    remedy = "Leave `average_bits` out, and mix schemes with `overrides`."
    with explained(model.weights.info, "to take its gradients", remedy), fast_float32_products():
        costs = meter.costs(budget.units, batches, progress)
    if all(math.isfinite(cost) for each in costs.values() for cost in each):
        return costs
    for name in model.weights.info.tensors:
        require_finite(model.weights.load(name), name.removesuffix(".weight"))
    cause = "its activations or gradients overflow, or are NaN, on the calibration rows"
    remedy = "More rows will not help. Check that the model answers sensibly, and the adapter."
    raise FailedError(Problem(cause, model.weights.info.label, remedy))


def _recalled(folder: Path, name: str) -> Costs | None:
    """An earlier attempt's costs. Another device might measure others, and choose another mix."""
    with suppress(RefusedError):
        record = read_json(folder / RECORD)
        if record.get("seal") == _seal(name, costs := record.get("costs")):
            return costs
    return None


def _seal(name: str, costs: object) -> str:
    return hashlib.sha256(json.dumps([name, costs], sort_keys=True).encode()).hexdigest()


def _explain(shown: dict[str, Any], budget: Budget, mix: Sequence[Candidate], costs: Costs) -> None:
    """Add each unit's cost, and what it would be under the best single scheme within the budget."""
    tables = [
        {each.scheme: (each, cost) for each, cost in zip(u.candidates, costs[u.name], strict=True)}
        for u in budget.units
    ]
    for unit, taken, table in zip(budget.units, mix, tables, strict=True):
        shown["units"][unit.name]["cost"] = table[taken.scheme][1]
    shown["cost"] = sum(unit["cost"] for unit in shown["units"].values())

    def throughout(scheme: Scheme) -> list[tuple[Candidate, float]]:
        """A unit that has no choice keeps its own."""
        return [table.get(scheme) or next(iter(table.values())) for table in tables]

    free = [table for table in tables if len(table) > 1]
    shared = (scheme for scheme in (free or [{}])[0] if all(scheme in table for table in free))
    fitting = [s for s in shared if sum(each.size for each, _ in throughout(s)) <= budget.room]
    if not fitting:
        return
    rival = min(fitting, key=lambda scheme: sum(cost for _, cost in throughout(scheme)))
    candidates, its_costs = zip(*throughout(rival), strict=True)
    for unit, cost in zip(budget.units, its_costs, strict=True):
        shown["units"][unit.name]["uniform_cost"] = cost
    bits = budget.average(candidates)
    shown["uniform"] = {"scheme": rival.label, "bits": bits, "cost": sum(its_costs)}


def _notes(mix: Sequence[Candidate]) -> Iterator[str]:
    if widths := sorted({candidate.scheme.bits for candidate in mix}.difference(MARLIN_BITS)):
        yield (
            f"vLLM runs the layers of {listed(map(str, widths), 5)} bits with Humming, which "
            "compiles its kernels as the server first starts. `scheme: W4A16` keeps to 4 and 8."
        )
