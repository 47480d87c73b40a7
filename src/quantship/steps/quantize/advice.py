"""Put a scheme's problems at the line that caused them, with the nearest thing that works."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import PRESETS
from quantship.errors import OptionProblem, Problem, refuse_any
from quantship.quantization.layout import overridden
from quantship.serving.fit import FP8_CACHE, GPU_CODE
from quantship.steps.common.options import Target
from quantship.steps.quantize.choosing import Trial, trial_of
from quantship.steps.quantize.options import AUTO, Override, Quantize, named_schemes, problem_at
from quantship.steps.quantize.settling import Settled

Place = tuple[str | int, ...]  # of the step, which is (), or of one of its overrides
# What to try in place of each scheme, the most alike first.
_NEAREST = {
    "W4A16": ("NVFP4A16",),
    "W4AFP8": ("W4A16", "NVFP4A16"),
    "NVFP4": ("W4A16",),
    "NVFP4A16": ("W4A16",),
    "MXFP4": ("NVFP4", "NVFP4A16", "W4A16"),
    "MXFP4A16": ("NVFP4A16", "W4A16"),
}
_THEN = ("FP8_DYNAMIC", "W8A8", "W8A16")
_SET = "Set `scheme: {}`"


def refuse_what_cannot_run(asked: Quantize, trial: Trial, model: ModelInfo) -> None:
    """Refuse layers that their scheme cannot hold, and schemes that the target's GPU cannot run."""
    settled = trial.settled
    problems = [replace(p, remedy=_misfit_remedy(settled, p.place)) for p in settled.misfits]
    problems += trial.on_gpu.problems if trial.on_gpu else ()
    cache = trial.target.serve.get("kv_cache_dtype", "auto")
    if asked.kv_cache and cache not in ("auto", "fp8", "fp8_e4m3"):
        cause = f"`kv_cache_dtype: {cache}` under `target.serve` would overrule it"
        problems.append(problem_at(cause, "Leave one of them out.", "kv_cache"))
    refuse_any(advised(problems, asked, settled.options, model, trial.target))


def advised(
    problems: Sequence[Problem],
    asked: Quantize,
    settled: Quantize,
    model: ModelInfo,
    target: Target,
) -> Iterator[Problem]:
    """Yield each problem at its scheme's line. A scheme's last gets the nearest that works."""
    places = [_blamed(problem, settled) for problem in problems]
    is_auto = asked.scheme == AUTO
    asked = asked.model_copy(update={"skip": settled.skip})
    if is_auto:
        asked = asked.with_scheme(str(settled.scheme)).model_copy(update={"method": settled.method})
    for index, (problem, place) in enumerate(zip(problems, places, strict=True)):
        is_on_gpu = problem.code == GPU_CODE and problem.message.startswith(FP8_CACHE)
        if asked.kv_cache and (is_on_gpu or problem.code == "kv-cache"):
            yield _at(problem, "Leave `kv_cache` out.", ("kv_cache",))
        elif place is None:
            yield problem
        else:
            # `auto` has tried the other schemes already.
            is_due = place not in places[index + 1 :] and not (is_auto and place == ())
            nearest = _nearest(place, asked, model, target, _SET) if is_due else ""
            # That is said of a checkpoint that is already written.
            is_moot = nearest and problem.remedy.startswith("There is no exact repair")
            remedy = _either(nearest, "" if is_moot else problem.remedy)
            yield _at(problem, remedy, (*place, "scheme"))


def with_scheme_that_runs(problem: Problem, model: ModelInfo, target: Target, how: str) -> Problem:
    """Advise on a checkpoint that the GPU cannot run. `how` words the way to ask for a scheme."""
    name = problem.message.partition(" ")[0]
    if name in PRESETS:
        asked = Quantize.model_validate({"scheme": name, "method": "rtn"})
        if nearest := _nearest((), asked, model, target, how):
            return replace(problem, remedy=_either(nearest, problem.remedy))
    return problem


def _either(remedy: str, other: str) -> str:
    return f"{remedy} Or {other[0].lower()}{other[1:]}" if remedy and other else remedy or other


def _at(problem: Problem, remedy: str, option: Place) -> OptionProblem:
    return OptionProblem(problem.message, problem.place, remedy, problem.code, option=option)


def _blamed(problem: Problem, options: Quantize) -> Place | None:
    """Find the scheme that a problem comes from, if it comes from one that the spec names."""
    module = problem.place.rpartition(": ")[2]
    if not re.search(r"\.\d+\.", module):  # it is of no layer, so it must name the scheme
        words = re.findall(r"\w+", problem.message.removeprefix(FP8_CACHE).partition(":")[0])
        return next((at for at, rule in named_schemes(options) if rule.scheme in words), None)
    if winner := overridden([module], [override.match for override in options.overrides]):
        return "overrides", winner[module]
    return () if options.scheme and not options.average_bits else None


def _nearest(place: Place, asked: Quantize, model: ModelInfo, target: Target, how: str) -> str:
    """Word the least change to one scheme that is rid of its problems. Native ones go first."""
    slower = []
    for words, changed in _changes(place, asked, how):
        if not (trial := trial_of(changed, model, target)):
            continue
        if any(_blamed(problem, trial.settled.options) == place for problem in trial.obstacles):
            continue
        if not trial.on_gpu:
            return f"{words} serves."
        found = trial.on_gpu.schemes.get(str(_rule(changed, place).scheme))
        if found and found.level == "native":
            return f"{words} runs natively on the {target.gpu}."
        slower += [f"{words} runs on the {target.gpu} by a slower fallback."] if found else []
    return slower[0] if slower else ""


def _changes(place: Place, asked: Quantize, how: str) -> Iterator[tuple[str, Quantize]]:
    rule = _rule(asked, place)
    if rule.group_size != "auto" or rule.symmetric is False:
        name = "group_size" if rule.group_size != "auto" else "symmetric"
        default = Override.model_fields[name].default
        yield f"Leave `{name}` out, and it", _changed(asked, place, {name: default})
    for name in (*_NEAREST.get(str(rule.scheme), ()), *_THEN):
        if name != rule.scheme:
            yield f"{how.format(name)}, which", _changed(asked, place, {"scheme": name})


def _rule(options: Quantize, place: Place) -> Quantize | Override:
    return options.overrides[int(place[1])] if place else options


def _changed(options: Quantize, place: Place, update: dict[str, object]) -> Quantize:
    if not place:
        return options.model_copy(update=update)
    overrides = list(options.overrides)
    overrides[int(place[1])] = overrides[int(place[1])].model_copy(update=update)
    return options.model_copy(update={"overrides": tuple(overrides)})


def _misfit_remedy(settled: Settled, module: str) -> str:
    checker = settled.checker
    if _blamed(Problem("", module), settled.options) is None:
        if checker.uncovered:
            return "Leave `group_size` out, set it to -1, or add this layer to `skip`."
        return "Leave `group_size` out, or put `- uses: align` above this step to pad the MLP."
    # Padding widens an MLP, and so helps only if nothing else is amiss.
    faulty = {problem.place for problem in checker.problems(1)}
    kinds = {layer.kind for layer in checker.layers if layer.module in faulty}
    if not checker.uncovered and kinds <= checker.architecture.widths.keys():
        return "Put `- uses: align` above this step to pad the MLP."
    return "Add such layers to `skip`, or give them another scheme under `overrides`."
