"""quantize's options, their defaults, and the combinations that cannot be."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import holds
from quantship.checkpoint.schemes import PRESETS, Scheme
from quantship.errors import OptionProblem
from quantship.quantization.engines import ENGINES
from quantship.serving.versions import GROUP_SIZES
from quantship.steps.common.options import Choice, Device, OneOrMore, Options, invalid
from quantship.steps.common.sampling import Sampling
from quantship.system.machine import gpu_count

MOST_WORKERS = 64
AUTO, COMPRESSED_TENSORS = "auto", "compressed-tensors"
WEIGHT_ONLY_INTEGERS = ("W4A16", "W8A16")  # the schemes that take `group_size` and `symmetric`
_ROUND_WELL = ("FP8_DYNAMIC", "FP8_BLOCK")  # so well that they need no `method: rtn`
_ADD_CALIBRATION = "Add `calibration: {data: FILE}`, with rows like the fine-tune's own."
_OTHER_NAMES = {
    **dict.fromkeys(("INT4", "GPTQ", "AWQ", "W4A16_ASYM"), "W4A16"),
    **dict.fromkeys(("INT8", "SMOOTHQUANT"), "W8A8"),
    **dict.fromkeys(("FP8_E4M3", "E4M3", "W8A8_FP8"), "FP8_DYNAMIC"),
    **dict.fromkeys(("FP4", "W4A4"), "NVFP4"),
    "W4A8": "W4AFP8",
}
_UNQUANTIZED = ("NONE", "UNQUANTIZED", "BF16", "FP16", "BFLOAT16", "FLOAT16", "W16A16")


def _preset_name(written: Any) -> Any:
    """Take a preset's name in any letter case, or refuse it with the one that was likely meant."""
    if not isinstance(written, str):
        return written
    if (name := written.upper().replace("-", "_")) in PRESETS:
        return name
    close = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name, PRESETS, n=1)
    hint = f"Did you mean `{close[0]}`? " if close else ""
    if name in _UNQUANTIZED:
        hint = "To leave layers in 16 bits, list them under `skip`. "
    raise invalid(f"`{written}` is not a scheme", f"{hint}Choose from: {', '.join(PRESETS)}.")


def _preset_name_or_auto(written: Any) -> Any:
    return AUTO if str(written).lower() == AUTO else _preset_name(written)


PresetName = Literal[
    "W4A16", "W8A16", "W8A8", "W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK",
    "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16",
]  # fmt: skip
GroupSize = Annotated[Literal["auto", 128, 64, 32, -1], Choice]


class Override(Options):
    """Another scheme for some layers. Where two overrides match a layer, the later one wins."""

    match: Annotated[tuple[str, ...], Field(min_length=1), OneOrMore]
    scheme: Annotated[PresetName, BeforeValidator(_preset_name)]
    # For W4A16 and W8A16. Left out, they are the step's.
    group_size: GroupSize = "auto"
    symmetric: bool | None = None


class Quantize(Options):
    """Quantize the language model's linear layers with GPTQ, AWQ or plain rounding."""

    method: Annotated[Literal["gptq", "awq", "rtn"] | None, Choice] = None
    effort: Annotated[Literal["fast", "best", "max"], Choice] = "best"
    format: Annotated[Literal["gptq", "awq", "compressed-tensors"] | None, Choice] = None
    scheme: Annotated[Literal[PresetName, "auto"] | None, BeforeValidator(_preset_name_or_auto)] = (
        None
    )
    bits: Annotated[Literal[4, 8], Choice] = 4
    group_size: GroupSize = "auto"
    symmetric: bool | None = None
    kv_cache: Annotated[Literal["fp8"] | None, Choice] = None
    overrides: Annotated[tuple[Override, ...], OneOrMore] = ()
    average_bits: Annotated[float, Field(gt=0, le=16)] | None = None
    calibration: Sampling | None = None
    skip: Annotated[tuple[str, ...], OneOrMore] = ()
    engine: Annotated[Literal["quantship", "autoawq", "auto-gptq"], Choice] = "quantship"
    trust_remote_code: bool = False
    device: Device = "auto"
    workers: Annotated[int, Field(ge=1, le=MOST_WORKERS)] | None = None

    unkeyed = frozenset({"device", "trust_remote_code", "workers"})
    _reason: str = ""  # why `auto` chose its scheme. The key has only the scheme.

    @model_validator(mode="after")
    def _is_calibrated(self) -> Self:
        if not self.calibration and not self.may_round:
            remedy = (
                f"{_ADD_CALIBRATION} Or set `method: rtn`." if self.scheme else _ADD_CALIBRATION
            )
            if not next(self.calibrated_options(), None):  # which `conflicts` puts at its line
                raise invalid("every method but `rtn` needs calibration data", remedy)
        return self

    @property
    def may_round(self) -> bool:
        """Whether its method is `rtn`, or is that by default when it has no calibration."""
        names = (self.scheme, *(override.scheme for override in self.overrides))
        rounds_well = self.scheme == AUTO or all(name in _ROUND_WELL for name in names)
        return self.method == "rtn" or (not self.method and rounds_well)

    @property
    def reason(self) -> str:
        return self._reason

    @property
    def scheme_options(self) -> list[str]:
        """The names of those that it has of the options that imply compressed-tensors."""
        names = ("scheme", "overrides", "kv_cache", "average_bits")
        return [name for name in names if getattr(self, name)]

    @property
    def is_calibrated_here(self) -> bool:
        """Whether our own engine runs the model on calibration rows."""
        return bool(self.calibration) and self.engine not in ENGINES

    def calibrated_options(self) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """Yield the place and the words for each option that needs calibration even with `rtn`."""
        for at, rule in named_schemes(self):
            if PRESETS[str(rule.scheme)].input_scale:
                yield (*at, "scheme"), f"{rule.scheme} has static scales for its activations"
        if self.kv_cache:
            yield ("kv_cache",), "an FP8 cache has static scales"
        if self.average_bits:
            yield ("average_bits",), "`average_bits` measures what each layer costs"

    def with_scheme(self, name: str) -> "Quantize":
        """The same with another scheme, and without the options that do not apply to that."""
        groups = {"group_size": "auto", "symmetric": None}
        takes_groups = self.average_bits or any(
            scheme in WEIGHT_ONLY_INTEGERS for scheme in (name, *(o.scheme for o in self.overrides))
        )
        return self.model_copy(update={"scheme": name, **({} if takes_groups else groups)})

    def with_reason(self, reason: str) -> "Quantize":
        changed = self.model_copy()
        changed._reason = reason
        return changed


def named_schemes(options: Quantize) -> Iterator[tuple[tuple[str | int, ...], Quantize | Override]]:
    """Yield the step, if it names a preset, and each override, with their places among options."""
    if options.scheme in PRESETS:
        yield (), options
    yield from ((("overrides", at), override) for at, override in enumerate(options.overrides))


def scheme_of(rule: Quantize | Override, scale_dtype: str) -> Scheme:
    """The scheme that a step or an override gives its layers. `auto` is the largest group."""
    group = GROUP_SIZES[0] if rule.group_size == "auto" else rule.group_size
    if isinstance(rule, Quantize) and not rule.scheme:
        return Scheme(rule.bits, group, bool(rule.symmetric))
    scheme = PRESETS[str(rule.scheme)].with_scales_in(scale_dtype)
    if rule.scheme not in WEIGHT_ONLY_INTEGERS:
        return scheme
    return replace(scheme, group_size=group, symmetric=rule.symmetric is not False)


def with_defaults(options: Quantize) -> Quantize:
    """Fill in all that does not depend on the model."""
    engine = ENGINES.get(options.engine)
    rounds = options.may_round and not options.calibration
    method = options.method or (engine.method if engine else "rtn" if rounds else "gptq")
    usual = "awq" if method == "awq" and options.bits == 4 else "gptq"
    format = options.format or (COMPRESSED_TENSORS if options.scheme_options else usual)
    symmetric = options.symmetric
    if symmetric is None:
        # The presets are symmetric, and transformers loads no mix that has zero points.
        is_usual = format == "gptq" or options.bits == 8 or bool(options.scheme_options)
        symmetric = engine.symmetric if engine else is_usual
    uses_rows = method != "rtn" or any(options.calibrated_options())
    update = {
        "method": method,
        "format": format,
        "bits": PRESETS[options.scheme].bits if options.scheme in PRESETS else options.bits,
        "symmetric": symmetric,
        "overrides": tuple(_with_the_steps(override, options) for override in options.overrides),
        "calibration": options.calibration if uses_rows else None,
    }
    return options.model_copy(update=update)


def _with_the_steps(override: Override, step: Quantize) -> Override:
    if override.scheme not in WEIGHT_ONLY_INTEGERS:
        return override
    group_size = step.group_size if override.group_size == "auto" else override.group_size
    symmetric = step.symmetric is not False if override.symmetric is None else override.symmetric
    return override.model_copy(update={"group_size": group_size, "symmetric": symmetric})


def problem_at(cause: str, remedy: str, *option: str | int) -> OptionProblem:
    return OptionProblem(cause, remedy=remedy, option=option)


def conflicts(asked: Quantize, model: ModelInfo) -> Iterator[OptionProblem]:
    """Yield the options that cannot go together, each at the line of the one to change."""
    options = with_defaults(asked)
    if asked.scheme_options:
        yield from _scheme_conflicts(asked)
        yield from _group_conflicts(asked)
    else:
        yield from _format_conflicts(options)
        yield from _engine_conflicts(options, model)
    if (options.workers or 1) > 1 and not options.is_calibrated_here:
        cause = "`workers` share calibration, which `method: rtn` and other engines do not split"
        yield problem_at(cause, "Leave `workers` out.", "workers")


def _scheme_conflicts(asked: Quantize) -> Iterator[OptionProblem]:
    first = asked.scheme_options[0]
    shown = f"`scheme: {asked.scheme}`" if asked.scheme else f"`{first}`"
    as_bits = ""
    if asked.scheme_options == ["scheme"] and asked.scheme in WEIGHT_ONLY_INTEGERS:
        as_bits = f" Or write `bits: {PRESETS[asked.scheme].bits}` in place of `scheme`."
    if asked.format not in (None, COMPRESSED_TENSORS):
        cause = f"{shown} is written as compressed-tensors, not in the {asked.format} format"
        yield problem_at(cause, f"Leave `format` out.{as_bits}", "format")
    if asked.engine in ENGINES:
        remedy = f"Leave `engine` out, to use quantship's own.{as_bits}"
        yield problem_at(f"`engine: {asked.engine}` cannot do {shown}", remedy, "engine")
    disagrees = asked.scheme not in (None, f"W{asked.bits}A16")
    if "bits" in asked.model_fields_set and (disagrees or asked.average_bits):
        other = shown if disagrees else "`average_bits`"
        cause = f"`bits: {asked.bits}` asks for W{asked.bits}A16, which {other} contradicts"
        yield problem_at(cause, "Leave `bits` out.", "bits")
    for at, why in () if asked.calibration else asked.calibrated_options():
        dynamic = " Or use FP8_DYNAMIC, which needs none." if at[-1] == "scheme" else ""
        cause = f"{why}, so it needs calibration data with any method"
        yield problem_at(cause, _ADD_CALIBRATION + dynamic, *at)


def _group_conflicts(asked: Quantize) -> Iterator[OptionProblem]:
    """Yield each `group_size` and `symmetric` that the scheme beside it would ignore."""
    is_inherited = asked.average_bits or any(
        override.scheme in WEIGHT_ONLY_INTEGERS for override in asked.overrides
    )
    for at, rule in named_schemes(asked):
        if rule.scheme in WEIGHT_ONLY_INTEGERS or (rule is asked and is_inherited):
            continue
        remedy = "Leave it out. Only W4A16 and W8A16 take it."
        if rule.group_size not in ("auto", PRESETS[str(rule.scheme)].group_size):
            cause = f"{rule.scheme} cannot have `group_size: {rule.group_size}`"
            yield problem_at(cause, remedy, *at, "group_size")
        if rule.symmetric is False:
            yield problem_at(f"{rule.scheme} is always symmetric", remedy, *at, "symmetric")


def _format_conflicts(options: Quantize) -> Iterator[OptionProblem]:
    if not holds(str(options.format), Scheme(options.bits, GROUP_SIZES[0], True)):
        cause = f"the {options.format} format cannot hold {options.bits} bits"
        yield problem_at(cause, "Set `format: gptq` or `format: compressed-tensors`.", "format")
    if options.format == "gptq" and not options.symmetric:
        cause = "vLLM serves the gptq format only if it is symmetric"
        yield problem_at(cause, "Set `format: awq` or `format: compressed-tensors`.", "symmetric")


def _engine_conflicts(options: Quantize, model: ModelInfo) -> Iterator[OptionProblem]:
    if not (engine := ENGINES.get(options.engine)):
        return
    has_cuda = options.device != "cpu" and gpu_count() > 0
    needs = {
        f"`method: {engine.method}`": options.method == engine.method,
        f"`symmetric: {str(engine.symmetric).lower()}`": options.symmetric == engine.symmetric,
        f"`bits` of {' or '.join(map(str, engine.bits))}": options.bits in engine.bits,
        "no `skip`": not options.skip,
        f"a model of type {', '.join(engine.families)}": model.config["model_type"]
        in engine.families,
        "a CUDA device": has_cuda or not engine.needs_cuda,
    }
    for need in (need for need, met in needs.items() if not met):
        remedy = "Leave `engine` out, to use quantship's own."
        yield problem_at(f"`engine: {engine.name}` needs {need}", remedy, "engine")
