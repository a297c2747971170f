"""A table as a file had it, and the limits on one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.features.text import name_key

MAX_BYTES = 4 * 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 2_000
HEADER_WITHIN_ROWS = 50


@dataclass(frozen=True)
class Table:
    """All rows but the empty ones. The frame's index is each row's line in the file, and its names are unique."""

    frame: pd.DataFrame
    header: list[str]  # The names as they were written.
    non_records: dict[int, str] = field(default_factory=dict)  # By line, why a row is not a record.
    separator: str | None = None  # Of a text file.
    plain_utf8: bool = True  # Otherwise the file came from a spreadsheet program, which wants a byte order mark.

    @property
    def is_record(self) -> Any:
        return ~self.frame.index.isin(list(self.non_records))

    @property
    def records(self) -> pd.DataFrame:
        """The records alone, numbered from 0. A column of a workbook may turn out to hold only numbers."""
        return (self.frame[self.is_record].infer_objects() if self.non_records else self.frame).reset_index(drop=True)


def check_size(source: object, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns and {rows:,} rows or more, and the limits are {MAX_COLUMNS:,} and "
            f"{MAX_ROWS:,}. Use a sample of the rows, or fewer columns."
        )


def check_bytes(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source} is larger than the limit of {MAX_BYTES >> 30} GB. Use a sample of its rows.")


def find_header(rows: Iterable[Sequence[Any]], wanted: Sequence[Any]) -> tuple[int, int]:
    """The first row that names the most wanted columns, or else the first full one; and how many it names."""
    keys = set(map(name_key, wanted))
    names = [{name_key(cell) for cell in row if not pd.isna(cell)} - {""} for row in rows] or [set()]
    most_named, fullest = max(len(each & keys) for each in names), max(map(len, names))
    fits = [(len(each & keys), len(each)) if most_named else (0, min(len(each), fullest - 1)) for each in names]
    return fits.index(max(fits)), most_named
