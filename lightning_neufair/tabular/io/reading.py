"""Reading CSV, TSV, Parquet and xlsx files."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import duckdb
import pandas as pd
import pyarrow.parquet

from lightning_neufair.support.checks import suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.features.text import name_key, tidy

MAX_BYTES = 4 * 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 2_000
HEADER_WITHIN_ROWS = 50
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
NULLABLE = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.int32(): pd.Int32Dtype()}  # Floats would round identifiers.


def check_input(path: Path) -> Path:
    if not path.is_file():
        near = suggest(path.name, siblings) if (siblings := [each.name for each in path.parent.glob("*.*")]) else ""
        raise FileNotFoundError(f"There is no file {path}. {near}".strip())
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB. Use a sample of its rows.")
    return path


def read_table(path: Path, form: FileFormat, wanted: Sequence[Any], header: list[str] | None = None) -> pd.DataFrame:
    """Read a table whose header holds the `wanted` names. Text stays text, and empty rows are left out."""
    check_input(path)
    if path.suffix.lower() in (".parquet", ".pq"):
        table = _read_parquet(path)
    else:
        grids = _read_sheets(path, form.sheet) if path.suffix.lower() in WORKBOOKS else [_read_text(path, form)]
        table = grids[0].set_axis(header, axis=1) if header else _under_header(grids, wanted, path)
    if table.empty:
        raise InputError(f"{path} has no rows of data. Check that it is the right file.")
    _check_size(path, *table.shape)
    return table.reset_index(drop=True)


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise InputError(
            f"{path} has {columns:,} columns and {rows:,} rows or more, and the limits are {MAX_COLUMNS:,} and "
            f"{MAX_ROWS:,}. Use a sample of the rows, or fewer columns."
        )


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read().to_pandas(date_as_object=False, types_mapper=NULLABLE.get)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Export it again.") from error
    return table.reset_index(drop=not any(table.index.names))


def _read_sheets(path: Path, sheet: str | None) -> list[pd.DataFrame]:
    try:
        sheets = pd.read_excel(
            path, None, header=None, dtype=object, engine="calamine", na_values=[""], keep_default_na=False
        )
    except Exception as error:  # The engine has an error type for each way in which a workbook can be broken.
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again, without a password.") from error
    chosen = [grid for name, grid in sheets.items() if sheet is None or name_key(name) == name_key(sheet)]
    if not chosen:
        raise InputError(f"{path} has no sheet {sheet!r}. {suggest(sheet, list(sheets))}")
    return chosen


def _encoding_of(path: Path) -> str:
    match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1.0, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or set the encoding option."
        )
    return match.encoding


def _read_text(path: Path, form: FileFormat) -> pd.DataFrame:
    encoding = form.encoding or _encoding_of(path)
    separator: dict[str, Any] = {"delimiter": form.separator} if form.separator else {}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        copy = Path(folder, "table.csv")
        try:
            with path.open(encoding=encoding) as source, copy.open("w", encoding="utf-8", newline="\n") as target:
                shutil.copyfileobj(source, target)
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{path} is not text in {encoding}. Save it as UTF-8, or set the encoding option."
            ) from error
        database.execute("SET enable_progress_bar = false")
        try:
            # Padding needs one thread where a quoted field holds a line break.
            relation = database.read_csv(
                str(copy), header=False, all_varchar=True, null_padding=True, parallel=False,
                quotechar='"', escapechar='"', comment="", **separator,
            )  # fmt: skip
            _check_size(path, 0, len(relation.columns))
            return relation.limit(MAX_ROWS + HEADER_WITHIN_ROWS + 1).to_arrow_table().to_pandas()
        except duckdb.Error as error:
            cause = " ".join(str(error).split("Possible ")[0].split("The search space")[0].split())
            raise InputError(
                f"{path} is not a readable table: {cause.replace(str(copy), path.name)} Look for a stray quote or "
                "separator, or set the separator option."
            ) from error


def _under_header(grids: list[pd.DataFrame], wanted: Sequence[Any], path: Path) -> pd.DataFrame:
    """Take the first row, on any sheet, that names the most wanted columns, or else that is fullest."""
    keys = {name_key(name) for name in wanted}

    def fit(cells: pd.Series) -> tuple[int, int]:
        names = {name_key(cell) for cell in cells.dropna()} - {""}
        return len(names & keys), len(names)

    rows = [(grid, row) for grid in grids for row in range(min(len(grid), HEADER_WITHIN_ROWS))]
    if not rows:
        return pd.DataFrame()
    fits = [fit(grid.iloc[row]) for grid, row in rows]
    most_named, fullest = map(max, zip(*fits, strict=True))
    grid, row = rows[
        max(range(len(rows)), key=lambda index: fits[index] if most_named else (0, min(fits[index][1], fullest - 1)))
    ]
    if (
        most_named
        and len({id(each) for (each, _), (named, _) in zip(rows, fits, strict=True) if named == most_named}) > 1
    ):
        raise InputError(f"Several sheets of {path} have the wanted columns. Name one with the sheet option.")
    names = ["" if pd.isna(cell) else tidy(cell) for cell in grid.iloc[row]]
    body = grid.iloc[row + 1 :]

    first = body.iloc[:, 0]
    blank = body.iloc[:, 1:].isna().all(axis=1) & (first.isna() | first.astype("str").str.fullmatch(r"\s*"))
    if blank.any():
        body = body[~blank]
    columns: dict[str, pd.Series] = {}
    for position, name in enumerate(names):
        column = body.iloc[:, position].infer_objects()
        if not name and not column.notna().any():
            continue
        if not name and not any(names[position:]) and not column.notna().all():
            raise InputError(
                f"Row {column.first_valid_index() + 1} of {path} has more fields than the header, so its values are "
                "in the wrong columns. Put quotes around a value that holds the separator."
            )
        _check_for_swallowed_rows(column, len(names), path)
        unique, duplicates = name or f"column {position + 1}", 1
        while unique in columns:
            unique = f"{name} ({(duplicates := duplicates + 1)})"
        columns[unique] = column
    return pd.DataFrame(columns, copy=False)


def _check_for_swallowed_rows(column: pd.Series, width: int, path: Path) -> None:
    if column.dtype != "str" or width < 4:
        return
    for row, cell in column[column.str.contains("\n", regex=False)].items():
        lines = cell.split("\n")[1:-1]
        if lines and any(all(line.count(mark) == width - 1 for line in lines) for mark in ",;\t|"):
            raise InputError(
                f"A stray quote in row {row + 1} of {path} swallows the {len(lines) + 1} rows after it. Remove it."
            )
