"""Writing a scored table as CSV, TSV, Parquet or xlsx."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.compute

from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import replacing

OUTPUTS = (".csv", ".tsv", ".parquet", ".xlsx")
# A spreadsheet would run such a cell as a formula, unless it is a plain number or a lone sign.
FORMULA, HARMLESS = r"^(\s*[=+\-@]|[\t\r])", r"\s*[+\-][$€£¥]?[\d.,\s]*([eE][+\-]?\d+)?%?\s*"


def check_output(path: Path) -> None:
    if path.suffix.lower() not in OUTPUTS:
        raise InputError(f"Cannot tell what to write from the name {path.name}. End it in one of {', '.join(OUTPUTS)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in. Create it first.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write the whole table or nothing. No cell becomes a formula in a spreadsheet."""
    suffix = path.suffix.lower()
    with replacing(path) as file:
        if suffix == ".xlsx":
            options = {"options": {"strings_to_formulas": False, "strings_to_urls": False}}
            zoned = dict.fromkeys(table.select_dtypes("datetimetz").columns, "str")  # A workbook has no time zones.
            table.astype(zoned).to_excel(file, index=False, engine="xlsxwriter", engine_kwargs=options)
            return
        # Parquet keeps a column of one type as it is. Text files spell everything out.
        loose = [name for name, dtype in table.dtypes.items() if dtype.kind == "O"]
        if suffix == ".parquet":
            loose = [name for name in loose if "mixed" in pd.api.types.infer_dtype(table[name])]
        table = table.astype(dict.fromkeys(loose, "str"))
        if suffix == ".parquet":
            table.to_parquet(file, index=False)
            return
        table = table.apply(_inert).set_axis(_inert(pd.Series(table.columns.astype("str"))), axis=1)
        with duckdb.connect() as database:
            database.execute("SET enable_progress_bar = false")
            relation = database.from_arrow(pyarrow.Table.from_pandas(table, preserve_index=False))
            try:
                relation.write_csv(file.name, sep="\t" if suffix == ".tsv" else ",", header=True, use_tmp_file=False)
            except duckdb.IOException as error:
                raise OSError(str(error)) from error


def _inert(column: pd.Series) -> pd.Series:
    if column.dtype != "str" or not (risky := _matches(column, FORMULA)).any():
        return column
    risky &= ~_matches(column, f"^{HARMLESS}$")
    return column.mask(risky, "'" + column) if risky.any() else column


def _matches(column: pd.Series, pattern: str) -> np.ndarray:
    """pandas would run some patterns in Python, a row at a time."""
    found = pyarrow.compute.match_substring_regex(pyarrow.array(column), pattern)
    return np.array(found.fill_null(False))
