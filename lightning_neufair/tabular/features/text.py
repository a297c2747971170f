"""Matching names and values whatever their letter case, spacing or Unicode form."""

import re
import unicodedata
from collections.abc import Iterable, Set
from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import suggest
from lightning_neufair.support.errors import InputError

MISSING = frozenset({"", "?", "-", "--", "na", "n/a", "n.a", "nan", "nat", "null", "<na>"})
MISSING_INPUT = MISSING | {"none"}  # As pandas reads it, so that a DataFrame scores as its file does.
SPREADSHEET_ERROR = re.compile(r"#(n/a|div/0!|value!|ref!|name\?|num!|null!)")
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---", "\0\u200b\ufeff")


def tidy(value: Any) -> str:
    """A value as it is shown: plain punctuation, and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(value)).translate(TYPOGRAPHY).split())


def value_name(value: Any) -> str:
    """A category's name, where 12.0 is 12."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", tidy(value))


def value_key(value: Any, missing: Set[str] = MISSING) -> str:
    """What spellings of one value share. A missing value gives ""."""
    key = value_name(value).casefold().removesuffix(".")
    return "" if value is None or key in missing or SPREADSHEET_ERROR.fullmatch(key) else key


def name_key(name: Any) -> str:
    """The same for a column's name, where `Loan Amount` and `loan_amount` are alike too, as are `é` and `e`."""
    return re.sub(r"[\s_.\-()\[\],\u0300-\u036f]+", "", unicodedata.normalize("NFD", tidy(name).casefold()))


def find_column(columns: Iterable[Any], name: Any, role: str, remedy: str = "") -> Any:
    columns = list(columns)
    matches = [column for column in columns if str(column) == str(name)]
    matches = matches or [column for column in columns if name_key(column) == name_key(name)]
    if len(matches) > 1:
        raise InputError(f"{role} {name!r} matches several columns, {matches}. Rename one of them.")
    if not matches:
        hint = " If the columns were not split apart, set the separator option." if len(columns) == 1 else ""
        hint += " Several columns are written as [a,b]." * ("," in str(name))
        hint += " If a number was made of its name, put that in quotes." * (not isinstance(name, str))
        raise InputError(f"{role} {name!r} is not a column of the table. {suggest(name, columns, remedy)}{hint}")
    return matches[0]


class Categories:
    """A column's distinct values, in the order of their keys, and each row's code. Missing is -1."""

    def __init__(self, column: pd.Series, missing: Set[str] = MISSING) -> None:
        # A cell may be a list, which cannot be hashed.
        codes, spellings = pd.factorize(
            column.astype("str") if column.dtype.kind == "O" and column.dtype != "category" else column
        )
        spellings = spellings.tolist()
        keys = [value_key(each, missing) for each in spellings]
        self.keys = sorted(set(keys) - {""})
        places = {key: place for place, key in enumerate(self.keys)}
        self.codes: np.ndarray = np.array([*(places.get(key, -1) for key in keys), -1])[codes]
        # The commonest spelling names a value.
        commonest_last = np.bincount(codes[codes >= 0], minlength=len(keys)).argsort(kind="stable")
        names = {keys[index]: value_name(spellings[index]) for index in commonest_last}
        self.names = [names[key] for key in self.keys]

    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.keys))
