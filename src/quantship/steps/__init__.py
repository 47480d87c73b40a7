"""The steps that a spec can use. To add one, write its file and list it here."""

from typing import Any

from quantship.steps import (
    align,
    check_shards,
    dequantize,
    evaluate,
    grade,
    merge,
    publish,
    quantize,
    run,
    smoke,
)
from quantship.steps.common.contract import Step

_MODULES = (merge, dequantize, align, quantize, check_shards, evaluate, smoke, grade, run, publish)
STEPS: dict[str, Step[Any]] = {module.STEP.name: module.STEP for module in _MODULES}
