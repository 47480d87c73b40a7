"""A row as lines for the terminal. A line is scored or not as a whole, so a margin can mark it."""

import re
from itertools import pairwise
from pathlib import Path

from quantship.data.shown import ShownRow

_WIDTH, _PART_LINES, _ROW_LINES = 200, 8, 24

Line = tuple[bool, str]  # whether it is scored, and its text


def row_heading(row: ShownRow) -> str:
    heading = Path(row.place).name
    if not row.text:
        return f"{heading} is {row.note or 'empty'}"
    heading += " as the model will see it"
    if row.tokens is not None:
        heading += f", {'cut at' if row.truncated else 'in'} {row.tokens:,} tokens"
    elif row.truncated:
        heading += ", but for its end"
    heading += ". `>` marks what is scored" if row.scored else ""
    return f"{heading} ({row.note})" if row.note else heading


def row_lines(row: ShownRow) -> list[Line]:
    """Each line keeps its line break, if it has one. What is long loses its middle."""
    ends = [0, *(end for span in row.scored for end in span), len(row.text)]
    lines: list[Line] = []
    for number, (start, stop) in enumerate(pairwise(ends)):
        is_scored = bool(number % 2)
        own = re.findall(r"[^\n]*\n+|[^\n]+", row.text[start:stop])
        lines += _few([(is_scored, _narrow(line)) for line in own], _PART_LINES)
    return _few(lines, _ROW_LINES)


def _narrow(line: str) -> str:
    if (over := len(line) - _WIDTH) < _WIDTH // 4:
        return line
    return f"{line[: _WIDTH // 2]} [... {over:,} more characters] {line[-_WIDTH // 2 :]}"


def _few(lines: list[Line], most: int) -> list[Line]:
    if len(middle := lines[most // 2 : -most // 2]) < 2:
        return lines
    gap = (all(is_scored for is_scored, _ in middle), "[... more lines]")
    return [*lines[: most // 2], gap, *lines[-most // 2 :]]
