"""Types of value that a spec's options share."""

import os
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
    ValidationInfo,
)
from pydantic_core import PydanticCustomError

from quantship.sharding.versions import Rules, rules_for
from quantship.text import suggestion

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Options that do not change the result, and so stay out of the step's key.
    unkeyed: ClassVar[frozenset[str]] = frozenset()


def invalid(cause: str, remedy: str) -> PydanticCustomError:
    return PydanticCustomError("invalid", "{cause}", {"cause": cause, "remedy": remedy})


def beside_spec(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111 - never raises


def existing(path: Path, info: ValidationInfo) -> Path:
    full = beside_spec(path, info)
    if os.path.exists(full):  # noqa: PTH110 - never raises
        return full
    remedy = "Relative paths start at the spec's folder."
    if os.path.exists(path):  # noqa: PTH110
        remedy += f" Did you mean {path.absolute()}?"
    elif full.parent.is_dir():
        hint = suggestion(full.name, sorted(sibling.name for sibling in full.parent.iterdir()))
        remedy = hint if hint.startswith("Did you") else remedy
    raise invalid(f"{full} does not exist", remedy)


def is_hub_name(name: str, folder: Path) -> bool:
    """Whether it could be one, and does not start with a folder that exists."""
    is_valid = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?", name, re.ASCII)
    return bool(is_valid) and not (folder / name.partition("/")[0]).is_dir()


def model_location(name: str, info: ValidationInfo) -> Path | str:
    on_hub = is_hub_name(name, beside_spec(Path(), info))
    return name if on_hub else _folder(existing(Path(name), info))


def _file(path: Path) -> Path:
    if not path.is_file():
        raise invalid(f"{path} is not a file", "Name the file itself.")
    return path


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise invalid(f"{path} is not a folder", "Name the folder that holds it.")
    return path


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
InputFile = Annotated[Path, AfterValidator(existing), AfterValidator(_file)]
InputFolder = Annotated[Path, AfterValidator(existing), AfterValidator(_folder)]
OutputFolder = Annotated[Path, AfterValidator(beside_spec)]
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
        return f"{release}.".startswith(f"{self.vllm}.") or self.vllm.startswith(f"{release}.")
