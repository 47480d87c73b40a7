"""The `columns` option, which maps a data file's own layout."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from quantship.data.columns import MAPPABLE
from quantship.steps.common.options import OneOrMore, invalid
from quantship.system.text import suggestion

_LIKE = "Our name comes first, and then the file's, as in `{prompt: [article, question]}`."
_ONLY_ONE_OF = (("messages", "prompt", "text", "input_ids"), ("completion", "text", "input_ids"))


def _checked(columns: Any) -> Any:
    if not isinstance(columns, dict):
        raise invalid("`columns` must be a mapping", _LIKE)
    if unknown := next((name for name in columns if name not in MAPPABLE), None):
        remedy = f"{suggestion(str(unknown), MAPPABLE)} {_LIKE}"
        raise invalid(f"`{unknown}` is no part of a row", remedy)
    for rivals in _ONLY_ONE_OF:
        if len(given := [name for name in rivals if name in columns]) > 1:
            raise invalid(f"a row cannot have both `{given[0]}` and `{given[1]}`", "Keep one.")
    return {name: columns[name] for name in sorted(columns)}


Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1), OneOrMore]
ColumnMap = Annotated[dict[str, Names], BeforeValidator(_checked)]
