"""Numbers as people write them: either decimal mark, grouped digits, currencies, units, accountants' signs."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd

from lightning_neufair.data.text import tidy, value_key

SAMPLE_ROWS = 2000
MOSTLY = 0.9  # A column is of a kind if this share of its values is.
MARKS = {None: None, "point": ".", "comma": ","}
CURRENCY = "$€£¥₹"
PARTS = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])? ?(?P<currency>[{CURRENCY}]|USD|EUR|GBP|CHF|CAD|AUD|JPY|INR)? ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,']| (?=\d{3}))*)(?P<exponent>[eE][+-]?\d+)?(?P<minus>-)?\+?"
    rf"(?P<unit> ?[%{CURRENCY}]| [^\W\d][\w/.]{{0,9}}|[a-z]{{2,6}})?(?(open)\))"
)
DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})(?:[{mark}](\d*))?")
    for mark, other in (".,", ",.")
}


def sample_of(column: pd.Series) -> list[str]:
    """Evenly spaced values that are not missing, as tidy text."""
    present = column.dropna()
    return [tidy(value) for value in present.iloc[:: max(1, len(present) // SAMPLE_ROWS)].tolist() if value_key(value)]


def is_native(column: pd.Series) -> bool:
    """Whether the file or frame itself stores the column as numbers."""
    first = column.dropna().iloc[:1].tolist() if column.dtype == object else []
    return column.dtype.kind in "iuf" or any(isinstance(value, Decimal) for value in first)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _unit(parts: re.Match[str]) -> str:
    return (parts["unit"] or parts["currency"] or "").strip().casefold()


def read_number(text: str, mark: str, unit: str | None = None) -> float:
    """Return NaN unless `text` is a number with this decimal mark, and with this unit or none."""
    parts = PARTS.fullmatch(text)
    digits = parts and DIGITS[mark].fullmatch(parts["digits"])
    if not parts or not digits or (unit is not None and _unit(parts) not in ("", unit)):
        return np.nan
    value = float(f"{re.sub(r'[^0-9]', '', digits[1]) or 0}.{digits[2] or 0}{parts['exponent'] or ''}")
    return -value if parts["open"] or "-" in (parts["sign"], parts["late_sign"], parts["minus"]) else value


def common_unit(sample: Iterable[str]) -> str:
    units = Counter(unit for text in sample if (parts := PARTS.fullmatch(text)) and (unit := _unit(parts)))
    return units.most_common(1)[0][0] if units else ""


class NumberReader:
    """Reads the columns of one table, which settle the decimal mark for each other. `usual` is training's."""

    def __init__(self, table: pd.DataFrame, decimal: str | None, usual: str | None = None) -> None:
        if decimal not in MARKS:
            raise ValueError(f"decimal must be 'point' or 'comma', not {decimal!r}.")
        self.table, self.decimal, self.usual = table, MARKS[decimal], usual
        self.samples = {name: sample_of(column) for name, column in table.items() if not is_native(column)}
        self._readings = {
            name: np.array([[read_number(text, mark) for text in sample] for mark in ".,"])
            for name, sample in self.samples.items()
        }
        self.marks = {mark for name in self.samples if self.is_numeric(name) and (mark := self._own_mark(name))}

    def is_numeric(self, name: str) -> bool:
        if name not in self.samples:
            return True
        sample = self.samples[name]
        read = np.isfinite(self._readings[name])
        read = read[read.sum(axis=1).argmax()]
        units = [_unit(parts) for text in np.array(sample)[read] if (parts := PARTS.fullmatch(text))]
        strays = {text.casefold() for text in np.array(sample)[~read]}
        # A word or two among many different numbers, such as "unknown", marks missing values however often it comes.
        marked = len(strays) <= 2 and len(set(sample)) > 20
        same_unit = units.count("") + (units.count(unit) if (unit := common_unit(sample)) else 0)
        return bool(sample) and same_unit >= MOSTLY * (len(units) if marked else len(sample))

    def read(self, name: str, unit: str) -> np.ndarray:
        """The column as floats, with NaN for what is missing or not a finite number."""
        column = self.table[name]
        if name not in self.samples:
            values = column.to_numpy(dtype=float, na_value=np.nan)
        else:
            mark, text = self._mark(name), column.astype("str")
            if mark == ".":
                with suppress(ValueError):  # Most columns are plain throughout, and one cast reads them.
                    return _finite(text.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan))
            plain = text.str.fullmatch(rf"-?[0-9]+([{mark}][0-9]+)?").to_numpy()
            simple = text if plain.all() else text.where(plain)
            simple = simple if mark == "." else simple.str.replace(",", ".", regex=False)
            values = simple.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan, copy=True)
            codes, others = pd.factorize(text[~plain])
            values[~plain] = np.array([*(read_number(tidy(each), mark, unit) for each in others.tolist()), np.nan])[
                codes
            ]
        return _finite(values)

    def _own_mark(self, name: str) -> str | None:
        with_point, with_comma = np.isfinite(self._readings[name]).sum(axis=1)
        return None if with_point == with_comma else ".,"[int(with_comma > with_point)]

    def _mark(self, name: str) -> str:
        if mark := self.decimal or self._own_mark(name):
            return mark
        if len(self.marks) == 1:
            return next(iter(self.marks))
        with_point, with_comma = self._readings[name]
        unclear = [
            text for text, differ in zip(self.samples[name], np.abs(with_point - with_comma) > 0, strict=True) if differ
        ]
        if unclear and (self.usual != "." or any("," in text for text in unclear)):
            raise ValueError(
                f"In column {name!r}, {unclear[0]!r} could have a decimal mark or a thousands separator, and nothing "
                "else in the table tells which. Name the decimal mark with the decimal option: point or comma."
            )
        return "."
