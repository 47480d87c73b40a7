"""Types of value that a spec's options share."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from quantship.errors import RefusedError
from quantship.serving.gpus import GPUS, Gpu, find_gpu
from quantship.serving.options import TEMPLATE_KWARGS, checked_option, flags_of
from quantship.serving.versions import Rules, rules_for

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # as in JSON
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Options that do not change the result, and so stay out of the step's key.
    unkeyed: ClassVar[frozenset[str]] = frozenset()
    # The option that a plain value stands for, as in `calibration: FILE`.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, value: Any) -> Any:
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str | Path) else value


class BesideSpec(Options):
    """Options that know their spec's folder, which is no part of a key."""

    _folder: Path

    def model_post_init(self, context: Any) -> None:
        self._folder = context.folder if context else Path.cwd()

    @property
    def folder(self) -> Path:
        return self._folder


class Unquoted(str):
    """A scalar that the spec wrote without quotes, and that may be a number or a boolean."""

    @classmethod
    def if_ambiguous(cls, text: str) -> str:
        return cls(text) if text.lower() in _SWITCHES or _NUMBER.fullmatch(text) else text


def typed(value: Any, booleans: dict[str, bool] = _BOOLEANS) -> Any:
    """Give the scalars in a spec's value the types that they have in JSON."""
    if isinstance(value, dict):
        return {str(name): typed(inner, booleans) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item, booleans) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if _NUMBER.fullmatch(value) and math.isfinite(float(value)):
        return json.loads(value)
    return booleans.get(value.lower(), str(value))


def invalid(cause: str, remedy: str) -> PydanticCustomError:
    cause = cause.encode(errors="backslashreplace").decode()  # a path need not be Unicode
    return PydanticCustomError("invalid", "{cause}", {"cause": cause, "remedy": remedy})


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    if not re.fullmatch(f"(?:{_DURATION_PART})+", value.lower()):
        raise invalid(f"`{value}` is not a duration", "Write it like 90s, 45m, 4h or 1h30m.")
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, value.lower()))


def _choice(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else value.lower()


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name.lower()):
        raise invalid(f"`{name}` is not a device", "Choose from: auto, cpu, cuda, cuda:N.")
    return name.lower()


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", text):
        raise invalid(f"`{text}` is not a vLLM version", "Write it like 0.35.")
    return text


def _gpu(name: str) -> str:
    try:
        return find_gpu(name).name
    except RefusedError as error:
        raise invalid(error.problems[0].message, error.problems[0].remedy) from None


def _serving_options(written: Any, info: ValidationInfo) -> Any:
    """Check every option, and report each problem at its own line."""
    if isinstance(written, str | list):
        remedy = "Write it like {tool_call_parser: hermes, max_model_len: 16384}."
        raise invalid("`serve` must be a mapping of vLLM's options", remedy)
    if not isinstance(written, dict):
        return written or {}
    rules = rules_for(info.data.get("vllm", "0.35"))
    options: dict[str, Any] = {}
    errors: dict[str, PydanticCustomError] = {}
    for key, given in typed(written, _SWITCHES).items():
        if given is None:
            errors[key] = invalid(f"`{key}` has no value", "Give it one. A switch takes `true`.")
            continue
        try:
            name, value = checked_option(key, given, rules)
        except RefusedError as error:
            errors[key] = invalid(error.problems[0].message, error.problems[0].remedy)
            continue
        if name in options:
            errors[key] = invalid(f"`{name}` is given twice, in two spellings", "Keep one.")
        options[name] = value
    if errors:
        details = [InitErrorDetails(type=e, loc=(key,), input=None) for key, e in errors.items()]
        raise ValidationError.from_exception_data("serve", details)
    if options.get("enable_auto_tool_choice") and "tool_call_parser" not in options:
        remedy = "Add `tool_call_parser`, which turns this on by itself."
        raise invalid("`enable_auto_tool_choice` needs a parser", remedy)
    return {name: options[name] for name in sorted(options) if options[name] != {}}


Json = Annotated[Any, BeforeValidator(lambda value: typed(value))]  # with numbers and booleans
TemplateKwargs = Annotated[dict[str, Any], BeforeValidator(lambda value: typed(value, _SWITCHES))]
Choice = BeforeValidator(_choice)  # for a Literal: the spec gives every scalar as text
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Dtype = Annotated[Literal["auto", "float16", "bfloat16", "float32"], Choice]
Device = Annotated[str, AfterValidator(_device)]


Ranks = Annotated[int, Field(gt=0, le=4096)]  # GPUs that share one model


class Target(Options):
    """Where the checkpoint will be served."""

    vllm: Annotated[str, AfterValidator(_version)] = "0.35"
    gpu: Annotated[str, AfterValidator(_gpu)] | None = Field(None, examples=list(GPUS))
    tensor_parallel: Annotated[
        tuple[Ranks, ...],
        Field(min_length=1),
        OneOrMore,
        AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
    ] = (1,)
    serve: Annotated[dict[str, Any], BeforeValidator(_serving_options)] = {}

    @model_validator(mode="before")
    @classmethod
    def _with_template_kwargs_moved(cls, value: Any) -> Any:
        """Take `chat_template_kwargs` beside `serve` as one of its options."""
        if not isinstance(value, dict) or TEMPLATE_KWARGS not in value:
            return value
        rest = dict(value)
        kwargs, serve = rest.pop(TEMPLATE_KWARGS), rest.get("serve") or {}
        if not isinstance(serve, dict):
            return rest
        if TEMPLATE_KWARGS in serve:
            raise invalid(f"`{TEMPLATE_KWARGS}` is given twice", "Keep the one under `serve`.")
        return rest | {"serve": serve | {TEMPLATE_KWARGS: kwargs}}

    @property
    def serve_flags(self) -> list[str]:
        """`serve` as arguments of `vllm serve`."""
        return flags_of(self.serve)

    @property
    def max_model_len(self) -> int | None:
        length = self.serve.get("max_model_len")
        return length if isinstance(length, int) else None

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        return dict(self.serve.get(TEMPLATE_KWARGS, {}))

    @property
    def facts(self) -> dict[str, Any]:
        """All of the target, for the key of a step that serves or prints the serve line."""
        return self.loading_facts | ({"serve": self.serve} if self.serve else {})

    @property
    def loading_facts(self) -> dict[str, Any]:
        """What decides whether a checkpoint loads, for the key of a step that serves nothing."""
        return self.model_dump(mode="json", exclude={"serve"}, exclude_none=True)

    @property
    def card(self) -> Gpu | None:
        """The GPU that `gpu` names."""
        return find_gpu(self.gpu) if self.gpu else None

    @property
    def rules(self) -> Rules:
        return rules_for(self.vllm)

    def is_release(self, release: str) -> bool:
        """Whether `vllm` names this release, or the series that it belongs to."""
        return self.rules.is_release(release)
