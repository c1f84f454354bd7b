"""Rows of text, from plain text, JSON, JSON Lines, CSV and TSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._tools import Error
from .options import Options

Row = tuple[str, ...]
"""A text, or a pair of them."""
Table = list[tuple[int, list[str]]]
"""The cells of each row, after the number of its line."""

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_USUAL_COLUMNS = ("text", "sentence", "content")


def read_rows(path: Path, options: Options) -> list[Row]:
    """The extension decides the format. Blank rows are left out."""
    text, suffix = _decode(path, options.encoding), path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        rows = list(_read_json(path, text, options.columns))
    elif suffix in (".csv", ".tsv", ".tab") or options.columns or options.delimiter:
        rows = _read_table(path, text, options)
    else:
        rows = [(line,) for line in text.split("\n")]
    rows = [row for row in rows if all(cell.strip() for cell in row)]
    if not rows:
        raise Error(f"{path} holds no text")
    return rows


def _decode(path: Path, given: str | None) -> str:
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), given or "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: not {encoding} text; name its encoding, as in --encoding=cp1252") from None
    if "\0" in text:
        raise Error(f"{path} has NUL bytes, so it is not {encoding} text; if it is UTF-16, give --encoding=utf-16-le")
    return re.sub("\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def _find_columns(place: str, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Case and surrounding spaces count only where two names differ in nothing else."""
    loose = [name.strip().casefold() for name in names]
    if not wanted:
        usual = [i for i, name in enumerate(loose) if name in _USUAL_COLUMNS]
        if len(names) > 1 and len(usual) != 1:
            raise Error(f"{place}: choose with --column among {_list(names)}, or by number if there is no header")
        return usual or [0]
    found = []
    for name in wanted:
        places = [i for i, each in enumerate(names) if each == name]
        places = places or [i for i, each in enumerate(loose) if each == name.casefold()]
        if len(places) != 1:
            raise Error(f"{place}: expected one column '{name}', found {len(places)} among {_list(names)}")
        found += places
    return found


def _list(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:12])


def _read_json(path: Path, text: str, wanted: Sequence[str]) -> Iterator[Row]:
    for place, record in _parse_json(path, text):
        if isinstance(record, str) and not wanted:
            yield (_check_whole(place, record),)
            continue
        if not isinstance(record, dict) or not record:
            raise Error(f"{place}: expected an object with text in it, got {json.dumps(record)[:40]}")
        items = list(record.items())
        chosen = [items[i] for i in _find_columns(place, list(record), wanted)]
        for name, value in chosen:
            if not isinstance(value, str | None):
                raise Error(f"{place}: expected text in '{name}', got {json.dumps(value)[:40]}")
        yield tuple(_check_whole(place, value or "") for _, value in chosen)


def _check_whole(place: str, text: str) -> str:
    """JSON can escape one half of a surrogate pair, which no tokenizer takes."""
    if half := re.search("[\ud800-\udfff]", text):
        raise Error(f"{place}: {json.dumps(half[0])} is half of a character; mend or remove this text")
    return text


def _parse_json(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Values may span lines, and an array stands for its items."""
    decoder, blank, end, line, counted = json.JSONDecoder(), re.compile(r"\S"), 0, 1, 0
    while found := blank.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise Error(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
        if isinstance(value, list):
            yield from ((f"{path}:{line}: item {i + 1}", item) for i, item in enumerate(value))
        else:
            yield f"{path}:{line}", value


def _read_table(path: Path, text: str, options: Options) -> list[Row]:
    delimiter, wanted = options.delimiter, options.columns
    if hint := re.match(r"sep=(.)\n", text):  # As Excel writes it.
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    table = _split(path, text, delimiter or _guess_delimiter(path, text, wanted))
    if not table:
        return []
    line, header = table[0]
    for number, cells in table:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise Error(
                f"{path}:{number}: {len(cells)} columns, but line {line} has {len(header)}; quote cells that "
                "hold the separator, remove any lines above the header, or give --separator"
            )
    if wanted and all(name.isdecimal() for name in wanted):
        places = [int(name) - 1 for name in wanted]
        if not all(0 <= place < len(header) for place in places):
            raise Error(f"option '--column': {path} has the columns 1 to {len(header)}, got {','.join(wanted)}")
    else:
        places = _find_columns(f"{path}:{line}", header, wanted)
        table = [row for row in table if row[1] != header]
    return [tuple(cells[place] if place < len(cells) else "" for place in places) for _, cells in table]


def _guess_delimiter(path: Path, text: str, wanted: Sequence[str]) -> str:
    """The one that shows the wanted names, or else that cuts the first rows most evenly."""
    candidates = "\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    names = {name.casefold() for name in wanted} or set(_USUAL_COLUMNS)

    def rate(delimiter: str) -> tuple[bool, float]:
        rows = [row for row in csv.reader(io.StringIO(text[:60000]), delimiter=delimiter) if "".join(row).strip()]
        if not rows or len(rows[0]) == 1:
            return False, 0
        has_name = any(cell.strip().casefold() in names for cell in rows[0])
        return has_name, sum(len(row) == len(rows[0]) for row in rows) / len(rows)

    return max(candidates, key=rate)


def _split(path: Path, text: str, delimiter: str) -> Table:
    def drop_blank(table: Table) -> Table:
        return [(number, cells) for number, cells in table if "".join(cells).strip()]

    # Most tab-separated files do not quote, so that a quotation mark in them is only text.
    plain = drop_blank([(i + 1, line.split(delimiter)) for i, line in enumerate(text.split("\n"))])
    may_be_plain = delimiter == "\t" and len({len(cells) for _, cells in plain}) == 1
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter in ",;", strict=True)
    try:
        quoted = drop_blank([(reader.line_num, cells) for cells in reader])
    except csv.Error as error:
        if may_be_plain:
            return plain
        raise Error(f"{path}:{reader.line_num}: a quotation mark is out of place: {error}") from None
    return plain if may_be_plain and len(plain[0][1]) > 1 and len(quoted) < len(plain) else quoted
