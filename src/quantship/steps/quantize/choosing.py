"""`scheme: auto`: try schemes on the target, and choose the best."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import Problem, RefusedError
from quantship.serving.fit import GpuVerdict, gpu_verdict
from quantship.serving.gpus import ADA, BLACKWELL, HOPPER, Gpu
from quantship.steps.common.options import Target
from quantship.steps.quantize.options import WEIGHT_ONLY_INTEGERS, Quantize, conflicts, problem_at
from quantship.steps.quantize.settling import Settled, settle


@dataclass(frozen=True)
class Trial:
    """Settled options, judged for the target."""

    settled: Settled
    target: Target

    @cached_property
    def on_gpu(self) -> GpuVerdict | None:
        target, gpu = self.target, self.target.card
        return gpu and gpu_verdict(self.settled.checker, gpu, target.tensor_parallel, target.serve)

    @cached_property
    def obstacles(self) -> list[Problem]:
        """The reasons that it would not serve, apart from memory."""
        loading = (p for n in self.target.tensor_parallel for p in self.settled.checker.problems(n))
        return [*self.settled.misfits, *(self.on_gpu.problems if self.on_gpu else ()), *loading]

    @property
    def name(self) -> str:
        return str(self.settled.options.scheme)


def trials_of(every: Iterable[Quantize], model: ModelInfo, target: Target) -> Iterator[Trial]:
    """Try each set of options that a spec could hold."""
    for options in every:
        with suppress(RefusedError):
            if (options.calibration or options.may_round) and not any(conflicts(options, model)):
                yield Trial(settle(options, model, target), target)


def best_scheme(asked: Quantize, model: ModelInfo, target: Target) -> Quantize:
    """Settle `scheme: auto`: the first for this GPU that serves at every size, and fits."""
    if not (gpu := target.card):
        remedy = "Add `gpu: NAME` under `target`, such as `gpu: H100`. Or name a scheme."
        raise RefusedError(problem_at("`scheme: auto` needs the target's GPU", remedy, "scheme"))
    if not asked.method and not asked.calibration:
        asked = asked.model_copy(update={"method": "rtn"})
    merits = _merits(gpu, asked, model)
    trials: list[Trial] = []
    # A budget decides the size, and takes for each layer only what suits it.
    names = list(merits)[: 1 if asked.average_bits else None]
    for trial in trials_of(map(asked.with_scheme, names), model, target):
        trials.append(trial)
        if not _fault(trial):
            break
    if not trials:  # the other options are at fault, and settling the first scheme says how
        return asked.with_scheme(next(iter(merits)))
    chosen = min(trials, key=_rank)
    passed_over = trials[: trials.index(chosen)]
    whys = [merits[chosen.name], *(f"Not {t.name}: {_fault(t)}" for t in passed_over)]
    if PRESETS[chosen.name].bits == 4 and not asked.calibration:
        whys.append("With `calibration`, it would lose much less")
    has_groups = asked.group_size != "auto" or asked.symmetric is not None
    if has_groups and chosen.name not in WEIGHT_ONLY_INTEGERS:
        whys.append("`group_size` and `symmetric` do not apply to it")
    reason = f"`auto` chose {chosen.name} for the {gpu.name}: {'. '.join(whys)}."
    return asked.with_scheme(chosen.name, reason)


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
    """Order trials. Where no full context fits, one whose weights fit is as good as another."""
    fits = trial.on_gpu.fits.values() if trial.on_gpu else ()
    is_too_large = not all(fit.holds_weights and fit.longest_context != 0 for fit in fits)
    return (
        bool(trial.settled.misfits),
        bool(trial.on_gpu and trial.on_gpu.problems),
        bool(trial.obstacles),
        trial.settled.layout.size if is_too_large else 0,
        bool(_fault(trial)),
    )
