"""The records of a CSV file: its header, its cells, and the lines that are not data."""

import ast
import csv
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.data.columns import (
    COLUMNS,
    STRUCTURED,
    TEXT_OR_TURNS,
    has_known_columns,
    has_lone_column,
    is_turns,
    normalized_key,
)
from quantship.errors import refusal

LINES_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_FENCE = "```"
_NO_HEADER = (
    "Name the columns with `columns`. Or give JSON Lines, a JSON array, Parquet, "
    "or a .txt file with a row on each line."
)

# What spreadsheets put below a table, in the languages that they are most used in.
_LABEL = (
    r"(?:grand|sub|overall|sous)?[ -]?(?:totals?|totale|totaal|sum|summe|somme|suma|soma)"
    r"(?: general| général| geral)?|gesamt(?:summe|ergebnis)?|zwischensumme|count"
    r"|итого|всего|[合总總小][计計]|[합총소]계"
)
_UNIT = r"(?:rows?|records?|items?|entries|lines?|examples?|samples?|pairs?|count|[条行件])"
_NUMBER = r"(?:n ?= ?)?[-+]?[$€£¥]? ?\d[\d.,'\s]{0,30}[%$€£¥]?"
_COUNT = re.compile(rf"{_NUMBER}{_UNIT}?|{_UNIT}:? ?{_NUMBER}|=\w+\(.*\)|[-\u2013\u2014]+|n/a")
_TOTAL = re.compile(
    rf"(?:{_NUMBER}{_UNIT}? ?(?:in )?)?(?:{_LABEL})(?: (?:number )?(?:of )?{_UNIT})?"
    rf"[\s:\uff1a=(,;|]*(?:(?:{_COUNT.pattern})\)?)?"
)
_OPENS_A_VALUE = re.compile(r"\s*(\{|\[\s*[\[{'\"\d\]])")
_LONGEST_TOTAL = 80  # characters in a cell


@dataclass(frozen=True)
class _Header:
    line: int  # counted from 1
    delimiter: str
    names: list[str]  # normalized


def table_records(
    lines: Iterator[str], path: Path, is_tsv: bool, extra: Collection[str], notes: list[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row below the header with its place, and add a note for a total left out."""
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    header = _find_header(top, path, "\t" + _DELIMITERS if is_tsv else _DELIMITERS, extra)
    # A completion may start with a space. Only the header can show that spaces are mere layout.
    padded = f"{header.delimiter} " in top[header.line - 1]
    rows = _rows(itertools.chain(top[header.line :], lines), header, padded, path)
    if any(line.startswith(_FENCE) for line in top[: header.line]):  # it was copied from Markdown
        rows = (row for row in rows if row[1] != [_FENCE])
    keys = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
    totals: list[int] = []
    for line, cells in _without_totals(rows, header, COLUMNS.union(extra), totals):
        if any(cell.strip() for cell in cells[len(keys) :]):
            cause = f"the row has {len(cells)} cells, and the header has {len(keys)}"
            remedy = f"Put quotes around a cell that holds `{header.delimiter}`."
            raise refusal(cause, f"{path}:{line}", remedy)
        pairs = zip(keys, cells, strict=False)
        yield f"{path}:{line}", {key: _cell(key, cell, key in extra) for key, cell in pairs}
    if totals:
        first = f"line {totals[0]} of {path.name}"
        which = f"{first} is" if len(totals) == 1 else f"{first} and {len(totals) - 1} more are"
        notes.append(f"{which} left out, as a closing total is not data")


def _find_header(
    top: Sequence[str], path: Path, delimiters: str, extra: Collection[str]
) -> _Header:
    """Find the first line that names a row's columns, and the delimiter that splits it so."""
    known, lines = COLUMNS.union(extra), []
    for number, line in enumerate(top, 1):
        splits = (_Header(number, delimiter, _names(line, delimiter)) for delimiter in delimiters)
        # A header of one column shows no delimiter, so the first wins.
        lines.append(max(splits, key=lambda split: len(known.intersection(split.names))))
    whole = [h for h in lines if has_known_columns(h.names) or set(h.names).intersection(extra)]
    # A line that names only prompts or only responses may be a title, so a whole header wins.
    if lone := next((h for h in lines if has_lone_column(h.names) and _is_top(h, top)), None):
        whole = [h for h in whole if not _is_inside_quotes(top[lone.line : h.line - 1])] + [lone]
    if not whole:
        cause = (
            "found no header with columns such as `text`, `messages`, or `prompt` and `completion`"
        )
        raise refusal(cause, f"{path}:1", _NO_HEADER)
    header = whole[0]
    if twice := next((k for k in header.names if k in known and header.names.count(k) > 1), None):
        cause = f"the column `{twice}` is there twice"
        raise refusal(cause, f"{path}:{header.line}", "Rename or remove one.")
    return header


def _is_top(header: _Header, top: Sequence[str]) -> bool:
    """Whether only titles are above it, and no rows of its own width."""
    *above, own = (sum(map(bool, _names(x, header.delimiter))) for x in top[: header.line])
    return own == 1 or own not in above


def _is_inside_quotes(above: Sequence[str]) -> bool:
    return bool("".join(above).count('"') % 2)


def _names(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return list(map(normalized_key, cells))
    return []


def _rows(
    lines: Iterator[str], header: _Header, padded: bool, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line and cells, but for blank ones and a rule under the header."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            layout = _DELIMITERS + " \n" + ("-=:" if line == header.line + 1 else "")
            if "".join(cells).strip(layout):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        remedy = 'Close each quote, and write a quote inside a cell as "".'
        raise refusal(f"not valid CSV: {error}", f"{path}:{line}", remedy) from None


def _without_totals(
    rows: Iterator[tuple[int, list[str]]],
    header: _Header,
    known: Collection[str],
    totals: list[int],
) -> Iterator[tuple[int, list[str]]]:
    """Drop the totals that close a table, and add their lines to `totals`.

    Files that were joined repeat the header, which then closes the table above it.
    """
    held: list[tuple[int, list[str]]] = []
    for line, cells in rows:
        if len(cells) == len(header.names) and list(map(normalized_key, cells)) == header.names:
            totals += (line for line, _ in held)
            held.clear()
        elif _is_total(cells, header.names, known):
            held.append((line, cells))
        else:
            yield from held
            held.clear()
            yield line, cells
    totals += (line for line, _ in held)


def _is_total(cells: Sequence[str], names: Sequence[str], known: Collection[str]) -> bool:
    """Whether a row has a label such as `Total`, and beside it nothing but counts."""
    is_labelled = False
    for name, cell in itertools.zip_longest(names, cells, fillvalue=""):
        if not (text := cell.strip().lower()):
            continue
        if len(text) > _LONGEST_TOTAL:
            return False
        if _TOTAL.fullmatch(text.strip("*_=-# .")):
            is_labelled = True
        # Before the label may stand a row number, but not a question that `sum` answers.
        elif not _COUNT.fullmatch(text) or (name in known and not is_labelled):
            return False
    return is_labelled


def _cell(key: str, cell: str, is_mapped: bool) -> Any:
    """Parse a cell that holds a list or a mapping, in JSON or as pandas writes Python's."""
    may_be_text = key in TEXT_OR_TURNS or key not in STRUCTURED
    if (is_mapped or key in STRUCTURED) and _OPENS_A_VALUE.match(cell):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(cell.strip())
                return cell if may_be_text and not is_turns(value) else value
    return cell


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return ast.literal_eval(text)
