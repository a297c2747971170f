"""Reading a table from CSV, TSV, Parquet or a workbook, which may be compressed."""

import bz2
import gzip
import hashlib
import lzma
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.dataset
import pyarrow.parquet

from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.features.text import tidy
from lightning_neufair.tabular.io.delimited import read_delimited, too_many_fields
from lightning_neufair.tabular.io.non_records import describe, find_non_records
from lightning_neufair.tabular.io.table import MAX_BYTES, Table, check_bytes, check_size
from lightning_neufair.tabular.io.workbook import read_workbook

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MOST_SHORT_ROWS = 10, 0.05  # Beyond this number and this share, the file is at fault and not the rows.


def files_of(path: Path) -> list[Path]:
    """The file, or a folder's Parquet parts."""
    if not path.exists():
        near = suggest(path.name, siblings) if (siblings := [each.name for each in path.parent.glob("*.*")]) else ""
        raise FileNotFoundError(f"There is no file {path}. {near}".strip())
    files = [path]
    if path.is_dir():
        visible = (
            each for each in path.rglob("*") if all(part[0] not in "._" for part in each.relative_to(path).parts)
        )
        files = sorted(each for each in visible if each.is_file())
        if not files or any(each.suffix.lower() not in ("", *PARQUET) for each in files):
            raise InputError(f"{path} is a folder, which must hold Parquet files and nothing else. Name one file.")
    check_bytes(path, sum(each.stat().st_size for each in files))
    return files


def checksum(paths: Sequence[Path]) -> str:
    digests = []
    for each in (each for path in paths for each in files_of(path)):
        with each.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests) if len(digests) == len(paths) else hashlib.sha256("".join(digests).encode()).hexdigest()


def read_table(path: Path, form: FileFormat, wanted: Sequence[Any], header: list[str] | None = None) -> Table:
    """Read a table whose header holds the `wanted` names. Text stays text, and empty rows are left out."""
    files = files_of(path)
    suffix, data = (PARQUET[0], b"") if path.is_dir() else _unpacked(path)
    if suffix in PARQUET:
        frame = _read_parquet(path, files, data)
        table = Table(frame.set_axis(range(1, len(frame) + 1)), list(map(str, frame.columns)))
    elif suffix in WORKBOOKS:
        table = _with_names(*read_workbook(data, path, form.sheet, wanted), path)
    else:
        cells = read_delimited(data, path, form, wanted, header)
        table = _with_names(cells.names, cells.body, path)
        table = replace(table, non_records=cells.short_rows, separator=cells.separator, plain_utf8=cells.plain_utf8)
    if table.frame.empty:
        raise InputError(f"{path} has no rows of data. Check that it is the right file.")
    check_size(path, *table.frame.shape)
    if len(table.non_records) > max(MOST_SHORT_ROWS[0], MOST_SHORT_ROWS[1] * len(table.frame)):
        raise InputError(
            f"{path} has {describe(table.non_records, 'line')}. With fields missing, no one can tell which column a "
            "value is in. Export it again, with a separator after every empty field."
        )
    others = {int(table.frame.index[row]): why for row, why in find_non_records(table.frame).items()}
    table = replace(table, non_records=dict(sorted((table.non_records | others).items())))
    if not table.is_record.any():
        raise InputError(f"{path} has only {describe(table.non_records, 'line')}. Check that it is the right file.")
    return table


def _unpacked(path: Path) -> tuple[str, bytes]:
    """The suffix that tells the contents' format, and the contents."""
    suffix = path.suffix.lower()
    if suffix != ".zip" and suffix not in COMPRESSED:
        return suffix, path.read_bytes()
    try:
        if suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
                if len(names) != 1:
                    raise InputError(f"{path} must hold one file, and holds {listing(names) or 'none'}. Unpack it.")
                name, data = names[0], archive.open(names[0]).read(MAX_BYTES + 1)
        else:
            with COMPRESSED[suffix](path) as file:
                name, data = path.stem, file.read(MAX_BYTES + 1)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} could not be unpacked ({error}). Copy or unpack it again.") from error
    check_bytes(f"The contents of {path}", len(data))
    return Path(name).suffix.lower(), data


def _read_parquet(path: Path, files: list[Path], data: bytes) -> pd.DataFrame:
    def exactly(kind: Any) -> Any:
        """Floats would round whole numbers beside a missing one, and NumPy would change lists."""
        return pd.ArrowDtype(kind) if pyarrow.types.is_integer(kind) or pyarrow.types.is_nested(kind) else None

    try:
        if path.is_dir():
            options = {"format": "parquet", "partitioning": "hive", "partition_base_dir": str(path)}
            parts = pyarrow.dataset.dataset(list(map(str, files)), **options)
            if len({frozenset(each.physical_schema.names) for each in parts.get_fragments()}) > 1:
                raise InputError(f"The files in {path} have different columns. Export them again, together.")
            check_size(path, parts.count_rows(), len(parts.schema))
            table = parts.to_table()
        else:
            file = pyarrow.parquet.ParquetFile(pyarrow.py_buffer(data))
            check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
        frame = table.to_pandas(date_as_object=False, types_mapper=exactly)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not readable as Parquet ({error}). Export it again.") from error
    return frame.reset_index(drop=not any(frame.index.names))


def _with_names(cells: list[Any], body: pd.DataFrame, path: Path) -> Table:
    """Leave out the empty rows and the nameless empty columns, and make the names unique."""
    if body.empty:
        return Table(body, [])
    header = ["" if pd.isna(cell) else str(cell) for cell in cells]
    names, first = list(map(tidy, header)), body.iloc[:, 0]
    blank = first.isna() | first.astype("str").str.fullmatch(r"\s*")
    if blank.any():
        body = body.drop(body.index[blank][body[blank].iloc[:, 1:].isna().all(axis=1)])
    columns: dict[str, pd.Series] = {}
    written = []
    for position, name in enumerate(names):
        column = body.iloc[:, position]
        if not name and not column.notna().any():
            continue
        if not name and not any(names[position:]) and not column.notna().all():
            raise too_many_fields(column.first_valid_index(), path)
        unique, repeats = name or f"column {position + 1}", 1
        while unique in columns:
            unique = f"{name} ({(repeats := repeats + 1)})"
        columns[unique] = column
        written.append(header[position] or unique)
    return Table(pd.DataFrame(columns, copy=False), written)
