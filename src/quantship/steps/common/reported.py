"""The metrics that a user's command reports, as a JSON object on its last line."""

import json
import math
import re
import sys
from typing import Any

from quantship.errors import redact, secret_values
from quantship.system.capture import LONG_LINE
from quantship.system.text import listed

MAX_DEPTH = 16
PREFIX = "own_"
# Names that mean something to quantship or its report, whichever step gives them.
_RESERVED = re.compile(
    r"exit_status|serve(_\w+)?|previous(_\w+)?|location|version|held_back_by|task|vllm"
    r"|cpu_reference_kernels|tensor_parallel|replies|(graded|worst)_rows|layer_errors|intervals"
    r"|against"
)
_NO_METRICS = "so the command gave no metrics"


def reported_metrics(line: str) -> tuple[dict[str, Any], list[str]]:
    """Return the metrics on a line, if it has any, and notes on what was not taken as it stood."""
    line = line.strip()
    if line == LONG_LINE:
        return {}, [f"Its last line is over 1 MiB, {_NO_METRICS}."]
    if line == "}":
        return {}, [f"Its JSON is spread over several lines, {_NO_METRICS}. Print it on one."]
    if not line.startswith("{"):
        return {}, []
    lost: list[float] = []
    try:
        found = _storable(json.loads(line), lost, secret_values(), MAX_DEPTH)
    except RecursionError:
        return {}, [f"Its last line nests over {MAX_DEPTH} deep, {_NO_METRICS}."]
    except ValueError:
        return {}, [f"Its last line is not valid JSON, {_NO_METRICS}. In Python, use json.dumps."]
    notes = ["Figures that are not finite are recorded as null."] if lost else []
    if taken := [name for name in found if _RESERVED.fullmatch(name)]:
        for name in taken:
            free = PREFIX + name
            while free in found:
                free = PREFIX + free
            found[free] = found.pop(name)
        notes.append(
            f"Names that quantship uses were given the prefix `{PREFIX}`: {listed(taken)}."
        )
    return found, notes


def _storable(value: Any, lost: list[float], secrets: list[str], depth: int) -> Any:
    """Return the value as strict JSON in UTF-8, without secrets."""
    if depth < 0:
        raise RecursionError

    def inner(item: Any) -> Any:
        return _storable(item, lost, secrets, depth - 1)

    match value:
        case dict():
            return {inner(name): inner(item) for name, item in value.items()}
        case list():
            return list(map(inner, value))
        case str():
            return redact(value.encode(errors="replace").decode(), secrets)
        case int() | float() if abs(value) > sys.float_info.max or math.isnan(value):
            lost.append(value)
            return None
    return value
