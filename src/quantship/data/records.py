"""Stream the records of a JSON, CSV, Parquet or text file, each with its place in the file."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from quantship.data.columns import normalized_key
from quantship.data.tables import table_records
from quantship.errors import Problem, RefusedError, refusal
from quantship.system.files import read_bytes, unicode_encoding

MAX_ROW_CHARACTERS = 2**24
_CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")  # `surrogateescape`'s marks for bytes that are not UTF-8
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")

Records = Iterator[tuple[str, Any]]


def read_records(
    path: Path, extra: Collection[str] = (), notes: list[str] | None = None
) -> Records:
    """Yield each record with its place. The content decides the type, as names are often wrong.

    `extra` names more columns to keep, any one of which makes a line a table's header. What is
    left out is told in `notes`, once the last record has been read.
    """
    extra = {normalized_key(name) for name in extra}
    start = read_bytes(path, 64)
    if start.startswith(b"PAR1"):
        from quantship.data.parquet import parquet_records  # pyarrow is slow to import

        yield from parquet_records(path, extra)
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
                csv.field_size_limit(MAX_ROW_CHARACTERS)
                told = [] if notes is None else notes
                yield from table_records(_lines(text, path), path, named == "tsv", extra, told)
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
