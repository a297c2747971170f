"""Reading the sheet of a workbook that holds the wanted columns."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any

import pandas as pd

from lightning_neufair.support.checks import suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.features.text import name_key
from lightning_neufair.tabular.io.table import HEADER_WITHIN_ROWS, find_header

FORMATTED_ROWS = 200  # Whose cells tell a column's format.


def read_workbook(
    data: bytes, source: object, sheet: str | None, wanted: Sequence[Any]
) -> tuple[list[Any], pd.DataFrame]:
    """The header's cells, and the rows under it by their numbers."""
    try:
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, engine="calamine", na_values=[""], keep_default_na=False
        )
    except Exception as error:  # The engine has an error type for each way in which a workbook can be broken.
        raise InputError(
            f"{source} is not a readable workbook ({error}). Save it again, without a password."
        ) from error
    chosen = [name for name in sheets if name == sheet]
    chosen = chosen or [name for name in sheets if sheet is None or name_key(name) == name_key(sheet)]
    if not chosen:
        raise InputError(f"{source} has no sheet {sheet!r}. {suggest(sheet, list(sheets))}")
    headers = {name: find_header(sheets[name][:HEADER_WITHIN_ROWS].to_numpy(), wanted) for name in chosen}
    name = max(chosen, key=lambda name: (headers[name][1], not sheets[name].empty))
    (row, named), grid = headers[name], sheets[name]
    if named and sum(each == named for _, each in headers.values()) > 1:
        raise InputError(f"Several sheets of {source} have the wanted columns. Name one with the sheet option.")
    if grid.empty:
        return [], grid
    body = grid.iloc[row + 1 :].set_axis(grid.index[row + 1 :] + 1)
    for column in _percent_columns(data, name, row + 2) & set(body.columns):
        body[column] = body[column].map(_as_shown)
    return grid.iloc[row].tolist(), body.infer_objects()


def _percent_columns(data: bytes, sheet: str, first_row: int) -> set[int]:
    """A cell that shows 43% holds 0.43. The fast engine gives no formats, so the first rows are read again."""
    if not (zipfile.is_zipfile(io.BytesIO(data)) and "xl/styles.xml" in zipfile.ZipFile(io.BytesIO(data)).namelist()):
        return set()
    import openpyxl  # Only workbooks wait for this import.

    with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as workbook:
        workbook[sheet].reset_dimensions()
        rows = workbook[sheet].iter_rows(first_row, first_row + FORMATTED_ROWS)
        votes: Counter[int] = Counter()
        for place, cell in (each for cells in rows for each in enumerate(cells)):
            if isinstance(cell.value, int | float):
                # A quoted or escaped sign is only shown, and does not multiply.
                votes[place] += 1 if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format or "") else -1
        return set(+votes)


def _as_shown(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not pd.isna(value)
    return f"{(Decimal(f'{value:.15g}') * 100).normalize():f}%" if is_number else value
