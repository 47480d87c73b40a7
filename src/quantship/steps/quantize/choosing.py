"""`scheme: auto`: try schemes on the target, and choose the best."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import Problem, RefusedError
from quantship.serving.fit import GpuVerdict, gpu_verdict
from quantship.serving.gpus import ADA, BLACKWELL, HOPPER, Gpu
from quantship.steps.common.options import Target
from quantship.steps.quantize.options import WEIGHT_ONLY_INTEGERS, Quantize, conflicts, problem_at
from quantship.steps.quantize.settling import Settled, settle

AMPLE_CONTEXT = 32768  # tokens, where the spec asks for no length


@dataclass(frozen=True)
class Trial:
    """Settled options, judged for the target."""

    settled: Settled
    target: Target

    @cached_property
    def on_gpu(self) -> GpuVerdict | None:
        if not (gpu := (target := self.target).card):
            return None
        return gpu_verdict(self.settled.checker, gpu, target.tensor_parallel, target.serve)

    @cached_property
    def obstacles(self) -> list[Problem]:
        """The reasons that it would not serve, apart from memory."""
        loading = (p for n in self.target.tensor_parallel for p in self.settled.checker.problems(n))
        return [*self.settled.misfits, *(self.on_gpu.problems if self.on_gpu else ()), *loading]

    @property
    def name(self) -> str:
        return str(self.settled.options.scheme)


def trial_of(options: Quantize, model: ModelInfo, target: Target) -> Trial | None:
    """Try options, unless a spec that held them would be refused for them alone."""
    with suppress(RefusedError):
        if (options.calibration or options.may_round) and not any(conflicts(options, model)):
            return Trial(settle(options, model, target), target)
    return None


def best_scheme(asked: Quantize, model: ModelInfo, target: Target) -> Settled:
    """Settle `scheme: auto`: the first for this GPU that serves at every size, and fits."""
    if not (gpu := target.card):
        remedy = "Add `gpu: NAME` under `target`, such as `gpu: H100`. Or name a scheme."
        raise RefusedError(problem_at("`scheme: auto` needs the target's GPU", remedy, "scheme"))
    if not asked.method and not asked.calibration:
        asked = asked.model_copy(update={"method": "rtn"})
    names = list(merits := _merits(gpu, asked, model))
    # A budget decides the size, and gives each layer only what suits it.
    trials = _trials(names[:1] if asked.average_bits else names, asked, model, target)
    if not trials:  # the other options are at fault, and this says how
        return settle(asked.with_scheme(names[0]), model, target)
    chosen = min(trials, key=_rank)
    passed_over = takewhile(lambda trial: trial is not chosen, trials)
    whys = [merits[chosen.name], *(f"Not {t.name}: {_fault(t)}" for t in passed_over)]
    if PRESETS[chosen.name].bits == 4 and not asked.calibration:
        whys.append("With `calibration`, it would lose much less")
    has_groups = asked.group_size != "auto" or asked.symmetric is not None
    if has_groups and chosen.name not in WEIGHT_ONLY_INTEGERS:
        whys.append("`group_size` and `symmetric` do not apply to it")
    reason = f"`auto` chose {chosen.name} for the {gpu.name}: {'. '.join(whys)}."
    return replace(chosen.settled, options=chosen.settled.options.with_reason(reason))


def _trials(names: Sequence[str], asked: Quantize, model: ModelInfo, target: Target) -> list[Trial]:
    """Try schemes until one has no fault. After one that only lacks memory, try smaller ones."""
    trials, too_many_bits = list[Trial](), math.inf
    for name in names:
        bits = PRESETS[name].bits + 0.5 * PRESETS[name].has_global_scale
        if bits < too_many_bits and (trial := trial_of(asked.with_scheme(name), model, target)):
            trials.append(trial)
            if not _fault(trial):
                break
            too_many_bits = too_many_bits if trial.obstacles else bits
    return trials


def _merits(gpu: Gpu, asked: Quantize, model: ModelInfo) -> dict[str, str]:
    """The schemes to try on a GPU, the best first, each with what there is to say for it."""
    is_solved = bool(asked.calibration) and asked.method != "rtn"
    lacking = "with `method: rtn`" if asked.calibration else "without `calibration`"
    safe = f"4 bits lose much more {lacking}"
    fp8, small = "it computes in FP8 there, and loses very little", "its weights take only 4 bits"
    if gpu.capability >= BLACKWELL and is_solved:
        fp4 = "it computes in FP4 there, which is the fastest and the smallest"
        merits = {"NVFP4": fp4, "FP8_DYNAMIC": fp8}
    elif gpu.capability >= BLACKWELL:
        merits = {"FP8_DYNAMIC": f"it computes in FP8 there, and {safe}", "NVFP4A16": small}
    elif gpu.capability >= ADA:
        merits = {"FP8_DYNAMIC": fp8}
        if gpu.capability == HOPPER and is_solved and model.dtype != "float16":
            merits["W4AFP8"] = "its weights take 4 bits, and it still computes in FP8"
    elif is_solved:
        merits = {"W4A16": "there is no FP8 arithmetic there, and 4-bit weights decode the fastest"}
    else:
        merits = {"W8A16": f"there is no FP8 arithmetic there, and {safe}"}
    others = {"W4A16": small, "NVFP4A16": "its groups of 16 suit these shapes"}
    others |= dict.fromkeys(("W8A8", "FP8_DYNAMIC"), "it has no groups, so it suits any shape")
    return merits | {name: why for name, why in others.items() if name not in merits}


def _fault(trial: Trial) -> str:
    """Say what is wrong with a trial, if anything."""
    if trial.obstacles:
        return trial.obstacles[0].message
    fits = trial.on_gpu.fits if trial.on_gpu else {}
    short = (f"at tensor parallel {n}, {fit}" for n, fit in fits.items() if fit.fits is False)
    return next(short, "")


def _rank(trial: Trial) -> tuple[int, ...]:
    """Order trials. Where no full context fits, the first that holds an ample one is the best."""
    fits = trial.on_gpu.fits.values() if trial.on_gpu else ()
    ample = trial.target.max_model_len or AMPLE_CONTEXT
    is_cramped = any(fit.fits is False and (fit.longest_context or 0) < ample for fit in fits)
    return (
        bool(trial.settled.misfits),
        bool(trial.on_gpu and trial.on_gpu.problems),
        bool(trial.obstacles),
        trial.settled.layout.size if is_cramped else 0,
        bool(_fault(trial)),
    )
