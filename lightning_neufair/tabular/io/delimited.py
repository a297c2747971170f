"""Splitting delimited text into cells, so that every line is accounted for."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
from bs4 import UnicodeDammit

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.io.table import HEADER_WITHIN_ROWS, check_size, find_header

SEPARATORS = ",;\t|"
HEAD_ROWS = 200
BLOCK_BYTES = 2**24


class Cells(NamedTuple):
    names: list[str]
    body: pd.DataFrame  # Indexed by line.
    short_rows: dict[int, str]
    separator: str
    plain_utf8: bool


def read_delimited(
    data: bytes, source: object, form: FileFormat, wanted: Sequence[Any], names: list[str] | None
) -> Cells:
    """`names` stand in for the header of a file that has none."""
    text, plain_utf8 = _as_utf8(data, source, form.encoding)
    separator, header = _choose_separator(text, form.separator, wanted)
    head = _head(text, separator)
    lines_before = 0
    if names is None:
        names, lines_before = head[header][1] if head else [], head[header][0] if head else 0
        head = head[header + 1 :]
    widths = Counter(len(row) for _, row in head if any(map(str.strip, row)))
    named = max((place + 1 for place, name in enumerate(names) if name.strip()), default=0)
    # Separators may trail the header, or every row.
    width = max(named, widths.most_common(1)[0][0] if widths else 1)
    check_size(source, text.count(b"\n") - HEADER_WITHIN_ROWS, width)
    start = 0
    for _ in range(lines_before):
        start = text.find(b"\n", start) + 1 or len(text)
    body, odd_rows = _split(text, start, lines_before + 1, separator, width, source) if widths else (pd.DataFrame(), {})

    odd_rows = {line: row for line, row in odd_rows.items() if any(map(str.strip, row))}
    for line in (line for line, row in odd_rows.items() if any(map(str.strip, row[width:]))):
        raise too_many_fields(line, source)
    if odd_rows:
        padded = [[cell or None for cell in (row + [""] * width)[:width]] for row in odd_rows.values()]
        body = pd.concat([body, pd.DataFrame(padded, list(odd_rows), body.columns, dtype="str")]).sort_index()
    short = {line: f"{len(row)} of {named} fields" for line, row in odd_rows.items() if len(row) < named}
    return Cells((names + [""] * width)[:width], body, short, separator, plain_utf8)


def too_many_fields(line: object, source: object) -> InputError:
    return InputError(
        f"Line {line} of {source} has more fields than the header, so its values are in the wrong columns. "
        "Put quotes around a value that holds the separator."
    )


def _as_utf8(data: bytes, source: object, encoding: str | None) -> tuple[bytes, bool]:
    """The text with plain line ends, and whether it was UTF-8 without a byte order mark."""
    decoded = UnicodeDammit(data, [encoding] if encoding else [], user_encodings=["utf-8", "windows-1252"])
    allowed = [decoded.find_codec(encoding)] if encoding else ["utf-8", "utf-16le", "utf-16be", "windows-1252"]
    text = decoded.unicode_markup or ""
    is_binary = text[:1000].count("\0") > len(text[:1000]) / 10
    if data and (decoded.original_encoding not in allowed or decoded.contains_replacement_characters or is_binary):
        raise InputError(
            f"{source} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as UTF-8, or set the "
            "encoding option."
        )
    plain = decoded.original_encoding == "utf-8" and len(decoded.markup) == len(data)
    utf8 = data if plain else text.encode()
    return (utf8.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in utf8 else utf8), plain


def _reader(text: bytes, separator: str, strict: bool, start: int = 0) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
    stream = io.BytesIO(text)
    stream.seek(start)
    return csv.reader(io.TextIOWrapper(stream, "utf-8", newline=""), delimiter=separator, strict=strict)


def _head(text: bytes, separator: str) -> list[tuple[int, list[str]]]:
    """The first rows, each with the line that it ends on."""
    reader = _reader(text[: text.find(b"\n", BLOCK_BYTES // 2) + 1 or None], separator, strict=False)
    return [(reader.line_num, row) for row in islice(reader, HEAD_ROWS)]


def _choose_separator(text: bytes, given: str | None, wanted: Sequence[Any]) -> tuple[str, int]:
    """The one that brings out the most wanted names, then the most rows of one width; and the header's row."""
    given = given and {"\\t": "\t", "tab": "\t"}.get(given, given)
    if given and not (len(given.encode()) == 1 and given not in '"\n\r'):
        raise InputError(f"The separator must be one character, such as ';', or the word tab, not {given!r}.")

    def fit(separator: str) -> tuple[tuple[int, int, int], str, int]:
        rows = [row for _, row in _head(text, separator)]
        header, named = find_header(rows[:HEADER_WITHIN_ROWS], wanted)
        width, even_rows = (Counter(len(row) for row in rows if len(row) > 1).most_common(1) or [(1, 0)])[0]
        return (named, even_rows, width), separator, header

    return max(map(fit, given or SEPARATORS), key=lambda each: each[0])[1:]


def _split(
    text: bytes, start: int, first_line: int, separator: str, width: int, source: object
) -> tuple[pd.DataFrame, dict[int, list[str]]]:
    """The rows that have `width` fields, and by line the cells of those that do not."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[(row.number or 0) - 1] = row.text
        return "skip"

    def parse(use_threads: bool) -> Any:
        odd.clear()
        names = list(map(str, range(width)))
        return pyarrow.csv.read_csv(
            pyarrow.py_buffer(text)[start:],
            pyarrow.csv.ReadOptions(column_names=names, use_threads=use_threads, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pyarrow.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )

    try:
        table = parse(use_threads=len(text) > BLOCK_BYTES)
        table = parse(use_threads=False) if -1 in odd else table  # Threads do not number the rows.
    except pyarrow.ArrowInvalid as error:
        list(_checked_lines(text, start, first_line, separator, width, source))
        raise InputError(f"{source} is not a readable table ({error}). Look for a stray quote.") from error
    rows = len(table) + len(odd)
    if rows == text.count(b"\n", start) + (not text.endswith(b"\n")):
        lines = first_line + np.arange(rows)
        last = max(text.rfind(b"\n", 0, -1) + 1, start)  # A quote that opens here spans no other line.
        list(_checked_lines(text, last, int(lines[-1]), separator, width, source))
    else:  # Some quotes span lines, which they may do by mistake.
        lines = np.fromiter(_checked_lines(text, start, first_line, separator, width, source), dtype=np.int64)
    if len(lines) != rows:
        raise InputError(f"{source} has quotes that leave its rows unclear. Export it again.")
    odd_rows = {int(lines[row]): next(csv.reader([cells], delimiter=separator), []) for row, cells in odd.items()}
    return table.to_pandas().set_axis(np.delete(lines, list(odd))), odd_rows


def _checked_lines(
    text: bytes, start: int, first_line: int, separator: str, width: int, source: object
) -> Iterator[int]:
    """Yield each row's first line. Refuse a quote that is never closed, or that swallows whole rows."""
    reader, line = _reader(text, separator, strict=True, start=start), first_line
    separators = re.compile(f"{re.escape(separator)}(?! )")  # In a sentence, a space follows.
    try:
        for row in reader:
            end = first_line + reader.line_num
            swallowed = end - line - 1
            if swallowed and any(
                len(separators.findall(cell)) >= swallowed * max(width - 1, 2) for cell in row if "\n" in cell
            ):
                raise csv.Error(f"it swallows the {swallowed:,} rows after it")
            yield line
            line = end
    except csv.Error as error:
        raise InputError(f"There is a stray quote in line {line} of {source} ({error}). Remove it.") from error
