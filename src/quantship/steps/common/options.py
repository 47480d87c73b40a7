"""Types of value that a spec's options share."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    model_validator,
)
from pydantic_core import PydanticCustomError

from quantship.serving.versions import Rules, rules_for

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"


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


def invalid(cause: str, remedy: str) -> PydanticCustomError:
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


Choice = BeforeValidator(_choice)  # for a Literal: the spec gives every scalar as text
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Dtype = Annotated[Literal["auto", "float16", "bfloat16", "float32"], Choice]
Device = Annotated[str, AfterValidator(_device)]


class Target(Options):
    """Where the checkpoint will be served."""

    vllm: Annotated[str, AfterValidator(_version)] = "0.35"
    tensor_parallel: Annotated[
        tuple[PositiveInt, ...],
        Field(min_length=1),
        OneOrMore,
        AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
    ] = (1,)

    @property
    def rules(self) -> Rules:
        return rules_for(self.vllm)

    def is_release(self, release: str) -> bool:
        """Whether `vllm` names this release, or the series that it belongs to."""
        return self.rules.is_release(release)
