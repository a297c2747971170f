"""Columns pass through scoring with every value as it was."""

import json
import zipfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.io.reading import read_table
from lightning_neufair.tabular.io.table import Table
from lightning_neufair.tabular.io.writing import write_table


def read(path):
    return read_table(Path(path), FileFormat(), ["n"])


def converted(source, suffix, mark="."):
    write_table(read(source), path := Path(f"out{suffix}"), mark)
    return path


@pytest.mark.parametrize("dtype", ["str", object, "category", pd.ArrowDtype(pa.string()), "string[python]"], ids=str)
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_written_cells_stay_text(suffix, dtype):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "-12.5", "007", 'a,"b"\nc', "{=1+1}"]
    frame = pd.DataFrame({"=name": pd.Series(cells, dtype=dtype), "n": range(7)})
    write_table(Table(frame, list(frame)), path := Path(f"out{suffix}"), ".")
    quote = "'" * (suffix in (".csv", ".tsv"))
    assert read(path).frame[f"{quote}=name"].tolist() == [quote + cell for cell in cells[:3]] + cells[3:]
    assert list(Path().glob("out*")) == [path]
    if suffix == ".xlsx":
        assert b"<f" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_long_numbers_lists_and_like_names(suffix):
    long, amount = 2**63 + 1, Decimal("12345678901234567.89")
    columns = {"id": pa.array([long, None], pa.uint64()), "n": [1, 2], "amount": [amount] * 2}
    columns |= {"list": [list(range(2000)), []], "Note": ["a", "b"], "note": ["c", "d"]}
    pyarrow.parquet.write_table(pa.table(columns), "in.parquet")
    back = read(converted("in.parquet", suffix))
    first = back.frame.iloc[0]
    assert back.header == list(columns)
    assert (int(first["id"]), Decimal(first["amount"])) == (long, amount)
    assert (first["list"] if suffix == ".parquet" else json.loads(first["list"])) == list(range(2000))


def test_text_keeps_its_separator_and_becomes_numbers_only_where_nothing_is_lost():
    text = "n;rate;zip;card;rate\n1;49,1;01234;12345678901234567890;a\n2;;99999;1;b\n"
    Path("in.csv").write_text(text)
    assert converted("in.csv", ".csv", ",").read_text() == text
    first = pd.read_excel(converted("in.csv", ".xlsx", ","), dtype=object, engine="calamine").iloc[0].tolist()
    assert first == [1, 49.1, "01234", "12345678901234567890", "a"]
    with pytest.raises(ValueError, match="one name"):
        converted("in.csv", ".parquet")
    Path("in.csv").write_text(text.replace("card;rate", "card;kind"))
    assert pd.read_parquet(converted("in.csv", ".parquet", ",")).iloc[0].tolist() == first


def test_what_a_sheet_cannot_hold_is_refused():
    Path("in.csv").write_text(f"n,text\n1,{'x' * 40_000}\n")
    with pytest.raises(ValueError, match="too long"):
        converted("in.csv", ".xlsx")
    assert not list(Path().glob("out*"))


def test_codes_that_look_like_numbers_stay_as_they_are():
    Path("in.csv").write_text("n,code,lot,long\n1,250.10,12E3,123456789012.123456789\n2,250.1,45E1,1.5\n")
    assert pd.read_parquet(converted("in.csv", ".parquet")).iloc[0].tolist() == [
        1,
        "250.10",
        "12E3",
        "123456789012.123456789",
    ]
