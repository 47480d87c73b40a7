"""Stream the records of a JSON, CSV, Parquet or text file, each with its place in the file."""

import ast
import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from quantship.data.chats import COLUMNS, STRUCTURED, has_known_columns, normalized_key
from quantship.errors import Problem, RefusedError, refusal
from quantship.system.files import refuse_lfs_pointer, unicode_encoding

MAX_ROW_CHARACTERS = 2**24
LINES_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")  # `surrogateescape`'s marks for bytes that are not UTF-8
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_TYPES = "Give JSON Lines, a JSON array, CSV, Parquet, or a .txt file with a row on each line."

Records = Iterator[tuple[str, Any]]


def read_records(path: Path, extra: Collection[str] = ()) -> Records:
    """Yield each record with its place. The content decides the type, as names are often wrong.

    `extra` names more columns to keep, any one of which makes a line a table's header.
    """
    with path.open("rb") as stream:
        start = stream.read(64)
    refuse_lfs_pointer(start, path)
    if start.startswith(b"PAR1"):
        yield from _parquet(path, extra)
        return
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise refusal(
            "this is a workbook or an archive", path, "Save it as CSV UTF-8, or unzip it."
        )
    named = type_by_name(path)
    try:
        with gzip.open(path) if start.startswith(b"\x1f\x8b") else path.open("rb") as raw:
            encoding = unicode_encoding(raw.read(4))
            raw.seek(0)
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            is_json = re.match(r'\s*(\{\s*"|\[\s*[{"\]])', text.read(4096))
            text.seek(0)
            if is_json or named == "json":
                yield from _json(text, path)
            elif named == "text":
                lines = enumerate(_lines(text, path), 1)
                yield from ((f"{path}:{n}", x.removesuffix("\n")) for n, x in lines if x.strip())
            else:
                yield from _table(_lines(text, path), path, extra)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError):
        raise refusal("the file is truncated or damaged", path, "Copy it again.") from None


def type_by_name(path: Path) -> str:
    """How a file is read if its content does not say."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    if suffix in (".txt", ".text", ".md"):
        return "text"
    return "tsv" if ".tsv" in path.name.lower() else "csv"


def _too_long(place: str) -> RefusedError:
    cause = f"the row is over {MAX_ROW_CHARACTERS:,} characters long"
    return refusal(cause, place, "Split it into rows, or look for a quote that is not closed.")


def _require_unicode(text: str, place: str) -> None:
    if not text.isascii() and _UNDECODED.search(text):
        cause = "this is not UTF-8, but an encoding such as GBK or Windows-1252"
        raise refusal(cause, place, "Save the file as UTF-8. In Excel, choose CSV UTF-8.")


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(f"{path}:{number}")
        _require_unicode(line, f"{path}:{number}")
        yield line.lstrip(codecs.BOM_UTF8.decode()).rstrip("\x1a")


def _json(text: IO[str], path: Path) -> Records:
    """Yield consecutive JSON values, on a line each or not, and inside one array or not."""
    decoder, buffer, at, line = json.JSONDecoder(strict=False), "", 0, 1
    in_array = ended = False
    while True:
        start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        place = f"{path}:{line}"
        if buffer[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            if not ended and len(buffer) - at <= MAX_ROW_CHARACTERS:
                more = text.read(max(_CHUNK, len(buffer) - at))
                buffer, at, ended = buffer[at:] + more, 0, not more
                continue
            if at == len(buffer) and not in_array:
                return
            raise _bad_json(error, place, ended) from None
        except (RecursionError, ValueError):
            cause = "the row nests too deep, or holds an absurd number"
            raise refusal(cause, place, "Repair or remove it.") from None
        if end - at > MAX_ROW_CHARACTERS:
            raise _too_long(place)
        _require_unicode(source := buffer[at:end], place)
        yield place, value
        line, at = line + source.count("\n"), end


def _bad_json(error: json.JSONDecodeError, place: str, ended: bool) -> RefusedError:
    if error.pos >= len(error.doc.rstrip()) - 8 or error.msg.startswith("Unterminated"):
        if not ended:
            return _too_long(place)
        if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
            return refusal("not valid JSON: the file ends early", place, "Copy it again.")
    seen = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    remedy = "JSON takes double quotes, and no comments or trailing commas."
    return RefusedError(Problem(f"not valid JSON: {error.msg}", place, remedy, quote=seen))


def _table(lines: Iterator[str], path: Path, extra: Collection[str]) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    above, delimiter, header = _find_header(top, path, extra)
    # A completion may start with a space. Only the header can show that spaces are mere layout.
    padded = f"{delimiter} " in top[above]
    below = itertools.chain(top[above + 1 :], lines)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        place = f"{path}:{above + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Close each quote, and write a quote inside a cell as "".'
            raise refusal(f"not valid CSV: {error}", place, remedy) from None
        if (
            not "".join(cells).strip(_DELIMITERS + " \n")
            or list(map(normalized_key, cells)) == header
        ):
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = f"the row has {len(cells)} cells, and the header has {len(header)}"
            raise refusal(cause, place, f"Put quotes around a cell that holds `{delimiter}`.")
        yield place, {key: _cell(key, cell) for key, cell in zip(header, cells, strict=False)}


def _find_header(top: list[str], path: Path, extra: Collection[str]) -> tuple[int, str, list[str]]:
    known = COLUMNS.union(extra)
    # A header of one column shows no delimiter, so the first in this order wins.
    delimiters = "\t" + _DELIMITERS if type_by_name(path) == "tsv" else _DELIMITERS
    for number, line in enumerate(top):
        readings = {}
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                readings[delimiter] = list(map(normalized_key, cells))
        best = max(readings, key=lambda d: len(known.intersection(readings[d])), default="")
        header = readings.get(best, [])
        if has_known_columns(header) or any(key in extra for key in header):
            if twice := next((k for k in header if k in known and header.count(k) > 1), None):
                cause = f"the column `{twice}` is there twice"
                raise refusal(cause, f"{path}:{number + 1}", "Rename or remove one.")
            return number, best, header
    cause = "found no header with columns such as `text`, `messages`, or `prompt` and `completion`"
    raise refusal(cause, f"{path}:1", _TYPES)


def _cell(key: str, cell: str) -> Any:
    """Parse a CSV cell that holds a list or a mapping, in JSON or as pandas writes Python's."""
    opening = r"\s*\{" if key == "chat_template_kwargs" else r"\s*\[\s*[\[{'\"\d\]]"
    if key in STRUCTURED and re.match(opening, cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(cell.strip())
                if key not in ("prompt", "completion") or all("role" in turn for turn in value):
                    return value
    return cell


def _parquet(path: Path, extra: Collection[str]) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=_CHUNK, pre_buffer=False) as file:
            wanted = COLUMNS.union(extra)
            known = [name for name in file.schema_arrow.names if normalized_key(name) in wanted]
            batches = file.iter_batches(batch_size=256, columns=known or None)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        problem = Problem("not valid Parquet", str(path), "Copy it again.", quote=str(error))
        raise RefusedError(problem) from None
