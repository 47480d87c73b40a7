"""The options of `merge`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from quantship.steps.common.locations import InputFolder
from quantship.steps.common.options import Choice, Dtype, OneOrMore, Options, invalid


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
    ignore: Annotated[tuple[str, ...], OneOrMore] = ()

    unkeyed = frozenset({"check_base"})
