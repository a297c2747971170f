"""Numbers as people write them: either decimal mark, grouped digits, currencies, units, accountants' signs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.features.text import tidy, value_key

SAMPLE_ROWS = 2000
MOSTLY = 0.9  # A column is of a kind if this share of its values is.
SLIPS = 0.05  # The share of values like 52,000 that may be mistyped, as 52,00.
MARKS = {None: None, "point": ".", "comma": ","}
CURRENCY = "$€£¥₹"
PARTS = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])? ?(?P<currency>[{CURRENCY}]|USD|EUR|GBP|CHF|CAD|AUD|JPY|INR)? ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,']| (?=\d{3}))*)(?P<exponent>[eE][+-]?\d+)?(?P<minus>-)?\+?"
    rf"(?P<unit> ?[%{CURRENCY}]| [^\W\d][\w/.]{{0,9}}|[a-z]{{2,6}})?(?(open)\))"
)
# Most cells are whole numbers, or have a point that cannot be a thousands separator. They skip the general rules.
PLAIN = re.compile(r"-?[0-9]+(\.([0-9]{1,2}|[0-9]{4,}))?")
DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})(?:[{mark}](\d*))?")
    for mark, other in (".,", ",.")
}


def sample_of(column: pd.Series) -> list[str]:
    """Evenly spaced values that are not missing, as tidy text."""
    present = column.dropna() if column.hasnans else column
    texts = list(map(str, present.iloc[:: max(1, len(present) // SAMPLE_ROWS)].tolist()))
    tidied = {text: text for text in texts if PLAIN.fullmatch(text)}
    tidied |= {text: tidy(text) for text in set(texts) - tidied.keys() if value_key(text)}
    return [tidied[text] for text in texts if text in tidied]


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
    if PLAIN.fullmatch(text):
        return float(text) if mark == "." or "." not in text else np.nan
    parts = PARTS.fullmatch(text)
    digits = parts and DIGITS[mark].fullmatch(parts["digits"])
    if not parts or not digits or (unit is not None and _unit(parts) not in ("", unit)):
        return np.nan
    value = float(f"{re.sub(r'[^0-9]', '', digits[1]) or 0}.{digits[2] or 0}{parts['exponent'] or ''}")
    return -value if parts["open"] or "-" in (parts["sign"], parts["late_sign"], parts["minus"]) else value


class _Column:
    """What a sample of one text column shows. Each part is worked out when it is first needed."""

    def __init__(self, column: pd.Series) -> None:
        self.column = column

    @cached_property
    def sample(self) -> Counter[str]:
        return Counter(sample_of(self.column))

    @cached_property
    def readings(self) -> np.ndarray:
        """Each distinct value with a decimal point, and with a decimal comma."""
        return np.array([[read_number(text, mark) for text in self.sample] for mark in ".,"])

    @cached_property
    def unit(self) -> str:
        units = self._units(self.sample)
        del units[""]
        return units.most_common(1)[0][0] if units else ""

    @cached_property
    def own_mark(self) -> str | None:
        """The decimal mark that this column shows by more than a slip of the keyboard."""
        rows = np.array([*self.sample.values()])
        # No slip gives a second mark, as in 1,200,000 or 1.200,50.
        votes = rows * [rows.sum() if text.count(".") + text.count(",") > 1 else 1 for text in self.sample]
        with_point, with_comma = np.isfinite(self.readings) @ votes
        unclear = rows[self.unclear].sum()
        if with_point == with_comma or abs(with_point - with_comma) < min(unclear, 1 + SLIPS * unclear):
            return None
        return ".,"[int(with_comma > with_point)]

    @property
    def unclear(self) -> np.ndarray:
        """Which distinct values read as one number under one mark, and as another under the other."""
        return np.abs(self.readings[0] - self.readings[1]) > 0

    @cached_property
    def unclear_separators(self) -> dict[str, str]:
        """The separators in the unclear values, each with an example."""
        return {
            separator: text for text in compress(self.sample, self.unclear) for separator in ".," if separator in text
        }

    @cached_property
    def is_numeric(self) -> bool:
        read = np.isfinite(self.readings[int(self.own_mark == ",")])
        units = self._units(compress(self.sample, read))
        strays = {text.casefold() for text in compress(self.sample, ~read)}
        # A word or two among many different numbers, such as "unknown", marks missing values however often it comes.
        marked = len(strays) <= 2 and len(self.sample) > 20
        same_unit = sum(units[unit] for unit in {"", self.unit})
        return bool(self.sample) and same_unit >= MOSTLY * (units if marked else self.sample).total()

    def _units(self, texts: Iterable[str]) -> Counter[str]:
        units: Counter[str] = Counter()
        for text in texts:
            if PLAIN.fullmatch(text):
                units[""] += self.sample[text]
            elif parts := PARTS.fullmatch(text):
                units[_unit(parts)] += self.sample[text]
        return units


class NumberReader:
    """Reads the columns of one table, which settle the decimal mark for each other. `usual` is training's."""

    def __init__(self, table: pd.DataFrame, decimal: str | None, usual: str | None = None) -> None:
        if decimal not in MARKS:
            raise InputError(f"decimal must be 'point' or 'comma', not {decimal!r}.")
        self.table, self.decimal, self.usual = table, MARKS[decimal], usual
        self._texts = {name: _Column(column) for name, column in table.items() if not is_native(column)}

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some column shows beyond doubt."""
        return {text.own_mark for text in self._texts.values() if text.is_numeric and text.own_mark}

    def table_mark(self, otherwise: str) -> str:
        """The decimal mark in which to add a number to the table."""
        return self.decimal or (next(iter(self.marks)) if len(self.marks) == 1 else otherwise)

    def is_numeric(self, name: str) -> bool:
        return name not in self._texts or self._texts[name].is_numeric

    def looks_unique(self, name: str) -> bool:
        sample = self._texts[name].sample
        return len(sample) > max(20, 0.8 * sample.total())

    def unit(self, name: str) -> str:
        """The column's commonest unit or currency, or ""."""
        return self._texts[name].unit if name in self._texts else ""

    def precedents(self, name: str) -> dict[str, str]:
        """For each separator in the column's unclear values, such as 36,928, the decimal mark they are read with."""
        separators = self._texts[name].unclear_separators if name in self._texts else {}
        return {separator: self._mark(name, {}) for separator in separators}

    def read(self, name: str, unit: str, precedents: Mapping[str, str] | None = None) -> np.ndarray:
        """The column as floats, with NaN for what is missing or not a finite number. `precedents` are training's."""
        if name not in self._texts:
            return _finite(self.table[name].to_numpy(dtype=float, na_value=np.nan))
        text = self.table[name].astype("str")
        # Whole numbers read alike under either mark, so the other columns need not be asked.
        whole = self._texts[name].own_mark is None and not text.str.contains("[^0-9-]").any()
        mark = "." if whole else self._mark(name, precedents or {})
        if mark == ".":
            with suppress(ValueError):  # Most columns are plain throughout, and one cast reads them.
                return _finite(text.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan))
        plain = text.str.fullmatch(rf"-?[0-9]+([{mark}][0-9]+)?").to_numpy()
        simple = text if plain.all() else text.where(plain)
        simple = simple if mark == "." else simple.str.replace(",", ".", regex=False)
        values = simple.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan, copy=True)
        codes, others = pd.factorize(text[~plain])
        readings = [read_number(tidy(each), mark, unit) for each in others.tolist()]
        values[~plain] = np.array([*readings, np.nan])[codes]
        return _finite(values)

    def _mark(self, name: str, precedents: Mapping[str, str]) -> str:
        column = self._texts[name]
        if mark := self.decimal or column.own_mark:
            return mark
        # Where the table keeps training's mark, a column whose separator changed is at odds with it.
        if len(self.marks) == 1 and not (column.unclear_separators and self.marks == set(precedents.values())):
            return next(iter(self.marks))
        # A spelling that training did not have may come from a re-export in another locale.
        known = precedents or ({".": "."} if self.usual == "." else {})
        for separator, example in column.unclear_separators.items():
            if separator not in known:
                raise InputError(
                    f"In column {name!r}, {example!r} could have a decimal mark or a thousands separator, and nothing "
                    "else in the table tells which. Name the decimal mark with the decimal option: point or comma."
                )
        return next((known[separator] for separator in column.unclear_separators), ".")
