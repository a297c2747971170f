"""Turning a table's columns into the network's inputs. The encoding is plain data, and lives in the checkpoint."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_neufair.support.checks import counted, listing
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.features import dates
from lightning_neufair.tabular.features.numbers import CURRENCY, NumberReader, is_native
from lightning_neufair.tabular.features.text import MISSING_INPUT, Categories, find_column, value_key

OUTSIDE_SHARE = 0.05  # Of a column's values, beyond which clipping is noted.
ROWS_TO_TELL_A_SCALE = 20
DOUBTFUL_SCALE, OTHER_SCALE = 2.0, 30.0  # Ratios between a column's median size and training's.


@dataclass(frozen=True)
class NumericColumn:
    """A number or a date: clipped to the training rows' range, standardised, and flagged where missing."""

    name: str
    is_date: bool
    value_format: str  # A number's unit, or a date's format.
    low: float
    high: float
    mean: float
    scale: float
    flags_missing: bool
    precedents: dict[str, str] = field(default_factory=dict)  # See `NumberReader.precedents`.
    sizes: list[float] = field(
        default_factory=list
    )  # Roughly, a small, a middling and a large value's distance from 0.


@dataclass(frozen=True)
class CategoricalColumn:
    """One input for each of `keys`, where "" is a missing value. Any other value sets none of them."""

    name: str
    keys: list[str]
    has_rare: bool = False  # Whether training saw other values too, which are not stored.

    def slots(self, values: Categories) -> np.ndarray:
        places = {key: place for place, key in enumerate(self.keys)}
        return np.array([places.get(key, -1) for key in (*values.keys, "")], dtype=np.int32)[values.codes]


@dataclass(frozen=True)
class Inputs:
    """Encoded rows. Categories stay as positions until a batch is asked for, which keeps large tables small."""

    dense: Tensor
    hot: Tensor  # [row, category column]: the input to set, or `width` for none.
    width: int

    def __len__(self) -> int:
        return len(self.dense)

    def hashes(self) -> np.ndarray:
        """A number for each row, which survives any respelling of the file."""
        columns = dict(enumerate([*self.dense.numpy().T, *self.hot.numpy().T]))
        return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False)).view(np.int64)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        dense = self.dense[rows]
        batch = torch.nn.functional.pad(dense, (0, self.width + 1 - dense.shape[1]))
        return batch.scatter_(1, self.hot[rows].long(), 1.0)[:, :-1].contiguous()


def unreadable(column: pd.Series, values: np.ndarray) -> pd.Series:
    """The cells that hold something, yet gave no value."""
    if not (missing := np.isnan(values)).any():
        return column.iloc[:0]
    failed = column[missing].dropna()
    return failed[failed.isin([value for value in failed.unique().tolist() if value_key(value)])]


@dataclass(frozen=True)
class Encoding:
    numeric_columns: list[NumericColumn]
    categories: list[CategoricalColumn]
    decimal_mark: str

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.numeric_columns] + [each.name for each in self.categories]

    @property
    def width(self) -> int:
        return self._dense_width + sum(len(category.keys) for category in self.categories)

    @property
    def _dense_width(self) -> int:
        return sum(1 + numeric.flags_missing for numeric in self.numeric_columns)

    def encode(self, table: pd.DataFrame, form: FileFormat, new: bool = True) -> tuple[Inputs, list[str]]:
        """Encode every row. Also return notes on the values that training did not prepare the model for.

        In a `new` table, blanks and outliers of a kind that training had are noted too: they may be a broken export.
        """
        role, remedy = "The model's input", "Add it, as the model was trained on it."
        found = {name: table[find_column(table.columns, name, role, remedy)] for name in self.names}
        numbers = NumberReader(table.loc[:, ~table.columns.duplicated()], form.decimal, self.decimal_mark)
        dense = np.empty((len(table), self._dense_width), dtype=np.float32)
        hot = np.empty((len(table), len(self.categories)), dtype=np.int32)
        notes: list[str] = []
        position = 0
        for numeric in self.numeric_columns:
            column = found[numeric.name]
            if numeric.is_date:
                values = _read_date(numeric, column, form)
            else:
                unit = numeric.value_format or numbers.unit(column.name)
                values = numbers.read(column.name, unit, numeric.precedents)
                if unit == "%" != numeric.value_format and max(-numeric.low, numeric.high) <= 2:
                    values = values / 100  # Training had fractions, as a workbook's percent cells are.
                elif unit != numeric.value_format and unit not in CURRENCY:
                    notes.append(f"{numeric.name}: the unit {unit!r} is ignored. Check that training used the same.")
            notes += _numeric_notes(numeric, column, values, new)
            notes += _scale_notes(numeric, values) if new and not numeric.is_date else []
            dense[:, position] = np.nan_to_num((values.clip(numeric.low, numeric.high) - numeric.mean) / numeric.scale)
            if numeric.flags_missing:
                dense[:, position + 1] = np.isnan(values)
            position += 1 + numeric.flags_missing
        for index, category in enumerate(self.categories):
            values_seen = Categories(found[category.name], MISSING_INPUT)
            slots = category.slots(values_seen)
            notes += _category_notes(category, values_seen, new)
            hot[:, index] = np.where(slots < 0, self.width, position + slots)
            position += len(category.keys)
        return Inputs(torch.from_numpy(dense), torch.from_numpy(hot), self.width), notes


def _read_date(numeric: NumericColumn, column: pd.Series, form: FileFormat) -> np.ndarray:
    if is_native(column):
        return np.full(len(column), np.nan)  # Bare numbers could count days or seconds, from any year.
    return dates.read_days(
        column, dates.find_format(column, form.day_first, numeric.value_format) or numeric.value_format
    )


def _numeric_notes(numeric: NumericColumn, column: pd.Series, values: np.ndarray, new: bool) -> list[str]:
    kind, strays, notes = "dates" if numeric.is_date else "numbers", unreadable(column, values), []
    examples = listing(strays.unique().tolist(), 3)
    if len(strays) > np.isfinite(values).sum() and (len(strays.unique()) > 2 or not numeric.flags_missing):
        unit = f" in {numeric.value_format!r}" if numeric.value_format and not numeric.is_date else ""
        raise InputError(
            f"Column {numeric.name!r} held {kind}{unit} in training, and most of these values are not ({examples}). "
            f"Write them as {'dates, like 2024-12-31' if numeric.is_date else 'plain numbers'}{unit}."
        )
    if len(strays):
        notes.append(
            f"{numeric.name}: {counted(len(strays), 'value')} unreadable as {kind} ({examples}), taken as missing."
        )
    if (empty := int(np.isnan(values).sum()) - len(strays)) and (new or not numeric.flags_missing):
        treatment = "flagged as in training" if numeric.flags_missing else "replaced by the training rows' mean"
        notes.append(f"{numeric.name}: {counted(empty, 'missing value')} of {len(values):,}, {treatment}.")
    beyond = np.fmax(numeric.low - values, values - numeric.high)
    outside, far = int((beyond > 0).sum()), (beyond > numeric.high - numeric.low).any()
    if outside > OUTSIDE_SHARE * len(values) or (new and far):
        notes.append(f"{numeric.name}: {counted(outside, 'value')} outside the training rows' range, clipped to it.")
    return notes


def _scale_notes(numeric: NumericColumn, values: np.ndarray) -> list[str]:
    """Refuse a column that is clearly on another scale than in training, and point out one that may be."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not len(sizes) or not numeric.sizes:
        return []
    (small, usual, large), size = numeric.sizes, float(np.median(sizes))
    ratio, many = max(size / usual, usual / size), len(sizes) >= ROWS_TO_TELL_A_SCALE
    unit = f" in {numeric.value_format!r}" if numeric.value_format else ""
    found = f"its values are around {size:.3g}, and training's were around {usual:g}{unit}"
    if many and ratio > OTHER_SCALE and not small <= size <= large:
        raise InputError(f"Column {numeric.name!r} is on another scale: {found}. Convert it to training's unit.")
    doubtful = (many and ratio > DOUBTFUL_SCALE) or not small / 2 <= size <= 2 * large
    return [f"{numeric.name}: {found}. Check that the unit is the same."] * doubtful


def _category_notes(category: CategoricalColumn, values: Categories, new: bool) -> list[str]:
    known, notes = set(category.keys), []
    sizes = zip(values.keys, values.names, values.sizes(), strict=True)
    unseen = {name: int(size) for key, name, size in sizes if key not in known}
    if unseen and (new or not category.has_rare):
        rows = counted(sum(unseen.values()), "row")
        seen = "saw too seldom or never" if category.has_rare else "did not see"
        notes.append(f"{category.name}: {rows} with a value that training {seen} ({listing(unseen, 3)}).")
    if (empty := int((values.codes < 0).sum())) and (new or "" not in known):
        notes.append(f"{category.name}: {counted(empty, 'missing value')} of {len(values.codes):,}.")
    return notes
