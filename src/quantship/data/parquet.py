"""The records of a Parquet file, as they were before Arrow gave them all one schema."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from quantship.data.columns import COLUMNS, LABELS, normalized_key
from quantship.errors import Problem, RefusedError

_BUFFER_BYTES = 2**20
_BATCH_ROWS, _BATCH_ROWS_WITH_FILES = 256, 16


def parquet_records(path: Path, extra: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place."""
    try:
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            wanted = [field for field in file.schema_arrow if _is_wanted(field, extra)]
            has_files = any("binary" in str(field.type) for field in wanted)
            batches = file.iter_batches(
                _BATCH_ROWS_WITH_FILES if has_files else _BATCH_ROWS,
                columns=[field.name for field in wanted] or None,
            )
            rows = (row for batch in batches for row in _rows(batch))
            yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        problem = Problem("not valid Parquet", str(path), "Copy it again.", quote=str(error))
        raise RefusedError(problem) from None


def _is_wanted(field: Any, extra: Collection[str]) -> bool:
    """Leave out unknown columns of many numbers or of times, such as embeddings. None is text."""
    return (
        (name := normalized_key(field.name)) in COLUMNS
        or name in extra
        or name in LABELS
        or pyarrow.types.is_boolean(field.type)
        or pyarrow.types.is_integer(field.type)
        or bool(re.search("string|binary|json", str(field.type)))
    )


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    kinds = {field.name: field.type for field in batch.schema}
    for row in batch.to_pylist():
        yield {name: _as_written(value, kinds[name]) for name, value in row.items()}


def _as_written(value: Any, kind: Any) -> Any:
    """Drop the nulls that pad a struct to its schema, decode JSON, and make maps mappings."""
    if value is None or not _is_nested(kind):
        return value
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        filled = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type) for field in filled}
    if pyarrow.types.is_map(kind):
        return {str(key): _as_written(item, kind.item_type) for key, item in value}
    if _is_nested(item_kind := kind.field(0).type):
        return [_as_written(item, item_kind) for item in value]
    return value


def _is_nested(kind: Any) -> bool:
    return bool(kind.num_fields) or isinstance(kind, pyarrow.JsonType)
