"""The steps that a spec can use. To add one, write its file and list it here."""

from typing import Any

from quantship.steps import (
    align,
    check_shards,
    dequantize,
    evaluate,
    merge,
    publish,
    quantize,
    smoke,
)
from quantship.steps.common.contract import Step

STEPS: dict[str, Step[Any]] = {
    module.STEP.name: module.STEP
    for module in (merge, dequantize, align, quantize, check_shards, evaluate, smoke, publish)
}
