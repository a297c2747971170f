"""Writing a scored table as CSV, TSV, Parquet or xlsx, with every value as it was."""

import codecs
import datetime
import json
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute as pc
import pyarrow.parquet
import xlsxwriter

from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import replacing
from lightning_neufair.tabular.io.table import Table

OUTPUTS = (".csv", ".tsv", ".parquet", ".xlsx")
# A spreadsheet would run such a cell as a formula, unless it is a plain number or a lone sign.
FORMULA, HARMLESS = r"^(\s*[=+\-@]|[\t\r])", r"^\s*[+\-][$€£¥]?[\d.,\s]*([eE][+\-]?\d+)?%?\s*$"
SHEET_ROWS, CELL_LENGTH, SHEET_DIGITS = 1_048_575, 32_767, 15
BLOCK_ROWS = 100_000
TEXT = pyarrow.large_string()


def check_output(path: Path) -> None:
    if path.suffix.lower() not in OUTPUTS:
        raise InputError(f"Cannot tell what to write from the name {path.name}. End it in one of {', '.join(OUTPUTS)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in. Create it first.")


def write_table(table: Table, path: Path, decimal_mark: str) -> None:
    """Write the whole table or nothing. No cell becomes a formula in a spreadsheet."""
    suffix, columns = path.suffix.lower(), [column for _, column in table.frame.items()]
    if table.separator and suffix in (".parquet", ".xlsx"):
        columns = [_as_numbers(column, decimal_mark) for column in columns]
    with replacing(path) as file:
        if suffix == ".xlsx":
            _write_workbook(table.header, columns, file)
        elif suffix == ".parquet":
            _write_parquet(table.header, columns, file)
        else:
            file.write(codecs.BOM_UTF8 * (not table.plain_utf8))
            _write_text(table.header, columns, "\t" if suffix == ".tsv" else table.separator or ",", decimal_mark, file)


def _as_numbers(column: pd.Series, mark: str) -> pd.Series:
    """A text column as numbers, if that loses no leading zero, no digit and no difference."""
    if column.dtype != "str" or column.isna().all():
        return column
    present = column.dropna()
    if present.str.fullmatch(r"-?(0|[1-9][0-9]{0,17})").all():
        return column.astype("int64[pyarrow]")
    plain = present.str.fullmatch(rf"-?(0|[1-9][0-9]*)([{mark}][0-9]+)?([eE][+-][0-9]{{1,2}})?")
    if not plain.all() or present.str.contains(rf"^-?[0-9]{{16}}|[1-9]([{mark}]?[0-9]){{17}}").any():
        return column
    numbers = column.str.replace(mark, ".", regex=False).astype("float64[pyarrow]")
    return numbers if numbers.nunique() == present.nunique() else column  # 250.10 beside 250.1 is a code.


def _as_text(column: pd.Series, mark: str = ".") -> Any:
    def spelled(value: Any) -> str | None:
        if isinstance(value, list | tuple | dict | np.ndarray):
            return json.dumps(
                value.tolist() if isinstance(value, np.ndarray) else value, default=str, ensure_ascii=False
            )
        if isinstance(value, bytes):
            raise InputError(f"Column {column.name!r} holds bytes, which only Parquet can take. Write a .parquet file.")
        return None if pd.isna(value) else str(value)

    if column.dtype.kind in "iuf":
        text = pyarrow.array(column).cast(TEXT)
        return text if mark == "." else pc.replace_substring(text, ".", mark)
    if column.dtype == "str" or column.dtype.kind in "Mm":
        return pyarrow.array(column.astype("str")).cast(TEXT)
    return pyarrow.array(map(spelled, column.tolist()), TEXT)


def _write_text(header: list[str], columns: list[pd.Series], separator: str, mark: str, file: IO[bytes]) -> None:
    needs_quotes = rf'["\n\r\x{ord(separator):02x}]'

    def joined(*parts: Any, between: str = "") -> Any:
        parts = tuple(pyarrow.scalar(each, TEXT) if isinstance(each, str) else each for each in (*parts, between))
        return pc.binary_join_element_wise(*parts)

    def as_cells(text: Any) -> Any:
        text = text.fill_null("")
        text = text.combine_chunks() if isinstance(text, pyarrow.ChunkedArray) else text
        data = _bytes_of(text).to_pybytes()  # Most columns have none of these, and bytes are far quicker to search.
        if any(byte in data for byte in b'=+-@\t\r\n"' + separator.encode()):
            risky = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, HARMLESS))
            text = pc.if_else(risky, joined("'", text), text)
            special = pc.match_substring_regex(text, needs_quotes)
            text = pc.if_else(special, joined('"', pc.replace_substring(text, '"', '""'), '"'), text)
        return text

    file.write((separator.join(as_cells(pyarrow.array(header, TEXT)).to_pylist()) + "\n").encode())
    for start in range(0, len(columns[0]), BLOCK_ROWS):
        cells = [as_cells(_as_text(column.iloc[start : start + BLOCK_ROWS], mark)) for column in columns]
        file.write(_bytes_of(joined(joined(*cells, between=separator), "\n")))


def _bytes_of(text: Any) -> Any:
    """An array's texts, end to end."""
    _, offsets, data = text.buffers()
    start, stop = np.frombuffer(offsets, dtype=np.int64)[[text.offset, text.offset + len(text)]]
    return (data or pyarrow.py_buffer(b""))[start:stop]


def _write_parquet(header: list[str], columns: list[pd.Series], file: IO[bytes]) -> None:
    if len(set(header)) < len(header):
        raise InputError("Several columns have one name, which Parquet cannot hold. Rename them, or write CSV or xlsx.")
    # Parquet keeps a column of one type as it is. A workbook's column may have several.
    mixed = [each.dtype == object and "mixed" in pd.api.types.infer_dtype(each) for each in columns]
    arrays = [
        _as_text(each) if is_mixed else pyarrow.array(each) for each, is_mixed in zip(columns, mixed, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.table(arrays, names=header), file)


def _write_workbook(header: list[str], columns: list[pd.Series], file: IO[bytes]) -> None:
    if len(columns[0]) > SHEET_ROWS:
        raise InputError(f"A sheet holds {SHEET_ROWS:,} rows, and there are {len(columns[0]):,}. Write CSV or Parquet.")
    workbook = xlsxwriter.Workbook(file, {"in_memory": True})  # So that no copy lies in a temporary folder.
    sheet = workbook.add_worksheet()
    day, moment, percent = (
        workbook.add_format({"num_format": each}) for each in ("yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss", "0.0#%")
    )
    for place, (name, column) in enumerate(zip(header, columns, strict=True)):
        sheet.write_string(0, place, name)
        for row, (value, text) in enumerate(zip(column.tolist(), _as_text(column).to_pylist(), strict=True), start=1):
            if text is None:
                continue
            if isinstance(value, bool):
                sheet.write_boolean(row, place, value)
            elif _fits_a_cell(value):
                sheet.write_number(row, place, float(value))
            elif isinstance(value, datetime.datetime) and value.tzinfo is None and value.year >= 1901:
                sheet.write_datetime(row, place, value, moment if value.time() != datetime.time() else day)
            elif text.endswith("%") and re.fullmatch(r"-?(0|[1-9][0-9]{0,5})(\.[0-9]{1,8})?%", text):
                sheet.write_number(row, place, float(Decimal(text[:-1]) / 100), percent)
            elif len(text) <= CELL_LENGTH:
                sheet.write_string(row, place, text)
            else:
                raise InputError(f"Column {name!r} has a value that is too long for a sheet. Write CSV or Parquet.")
    workbook.close()


def _fits_a_cell(value: Any) -> bool:
    """A sheet keeps 15 digits, so a longer whole number or decimal goes in as text."""
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= SHEET_DIGITS
    return isinstance(value, float) and math.isfinite(value)
