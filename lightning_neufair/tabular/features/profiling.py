"""Deciding how each column is read, and fitting its encoding on the training rows alone."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.features import dates
from lightning_neufair.tabular.features.encoding import CategoricalColumn, Encoding, NumericColumn
from lightning_neufair.tabular.features.identifiers import MOST_CATEGORIES
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.features.text import MISSING_INPUT, Categories, name_key

FEWEST_CATEGORY_ROWS = 5  # From different people, for a category to get an input.
MAX_INPUTS = 20_000
CLIPPED_SHARE = 0.001
LEAK_ACCURACY = 0.95


class Profile:
    """The encoding of the training rows, with a description of each column and warnings about some."""

    def __init__(
        self,
        table: pd.DataFrame,
        labels: np.ndarray,
        people: np.ndarray,
        categorical: Collection[Any],
        form: FileFormat,
    ) -> None:
        self.descriptions: dict[str, str] = {}
        self.warnings: list[str] = []
        self._labels = labels
        self._one_row_each = np.unique(people, return_index=True)[1]
        numbers = NumberReader(table.drop(columns=list(categorical)), form.decimal)
        columns: list[NumericColumn | CategoricalColumn | None] = []
        # Sorted, so that the order of the file's columns does not change the model.
        for name in sorted(table.columns, key=name_key):
            column = table[name]
            if name in categorical:
                columns.append(self._category(name, column))
            elif column.dtype.kind != "M" and numbers.is_numeric(name):
                unit = numbers.unit(name)
                numeric = self._numeric(name, numbers.read(name, unit), False, unit)
                columns.append(numeric and replace(numeric, precedents=numbers.precedents(name)))
            elif value_format := dates.find_format(column, form.day_first):
                columns.append(self._numeric(name, dates.read_days(column, value_format), True, value_format))
            else:
                columns.append(self._category(name, column))
        self.encoding = Encoding(
            [column for column in columns if isinstance(column, NumericColumn)],
            [column for column in columns if isinstance(column, CategoricalColumn)],
            numbers.decimal or ("," if numbers.marks == {","} else "."),
        )
        if not self.encoding.width:
            reasons = (
                "; ".join(f"{name} ({why})" for name, why in self.descriptions.items())
                or "all are identifiers, protected or excluded"
            )
            raise InputError(f"No column is left to learn from: {reasons}. Add columns, or exclude fewer.")
        if self.encoding.width > MAX_INPUTS:
            raise InputError(
                f"The columns give {self.encoding.width:,} inputs, and the limit is {MAX_INPUTS:,}. "
                "Exclude some columns with many categories."
            )

    def _numeric(self, name: str, values: np.ndarray, is_date: bool, value_format: str) -> NumericColumn | None:
        missing = np.isnan(values)
        present = values[~missing]
        if not len(present) or (present.min() == present.max() and not missing.any()):
            self.descriptions[name] = "left out as constant or empty"
            return None
        low, high = np.quantile(present, [CLIPPED_SHARE, 1 - CLIPPED_SHARE], method="nearest")
        if low == high:
            low, high = present.min(), present.max()
        low, high = _rounded_outward(low, high)
        clipped = present.clip(low, high)
        self.descriptions[name] = (
            f"dates as {value_format}" if is_date else "numbers"
        ) + f"; {missing.mean():.1%} missing" * bool(missing.any())
        sample = slice(None, None, max(1, len(values) // 50_000))
        edges = np.unique(np.quantile(present[sample], np.linspace(0, 1, min(64, len(present) // 10 + 2))))
        bins = np.searchsorted(edges, values[sample], "left") + np.searchsorted(edges, values[sample], "right")
        self._check_for_leak(name, np.where(missing[sample], -1, bins), self._labels[sample])
        mean, scale = float(clipped.mean()), float(clipped.std()) or 1.0
        return NumericColumn(
            name,
            is_date,
            value_format,
            float(low),
            float(high),
            mean,
            scale,
            bool(missing.any()),
            sizes=_usual_sizes(present[sample]),
        )

    def _category(self, name: str, column: pd.Series) -> CategoricalColumn | None:
        values = Categories(column, MISSING_INPUT)
        keys = [*values.keys, ""]
        sizes = np.bincount(values.codes[self._one_row_each] % len(keys), minlength=len(keys))
        commonest = np.argsort(-sizes, kind="stable")[:MOST_CATEGORIES]
        kept = sorted(keys[index] for index in commonest if sizes[index] >= FEWEST_CATEGORY_ROWS)
        if (sizes > 0).sum() < 2 or not kept:
            self.descriptions[name] = "left out as constant or empty" if kept else "left out, with no common value"
            return None
        rare = int((sizes > 0).sum()) - len(kept)
        category = CategoricalColumn(name, kept, has_rare=rare > 0)
        self.descriptions[name] = f"categories; {len(kept)}" + f", and {rare:,} rare" * bool(rare)
        self._check_for_leak(name, category.slots(values), self._labels)
        return category

    def _check_for_leak(self, name: str, bins: np.ndarray, labels: np.ndarray) -> None:
        shares = [np.bincount(bins[labels == label] + 1, minlength=bins.max() + 2) for label in np.unique(labels)]
        accuracy = np.max([share / max(share.sum(), 1) for share in shares], axis=0).sum() / max(len(shares), 2)
        if accuracy >= LEAK_ACCURACY:
            self.warnings.append(
                f"Column {name!r} alone predicts the target with {accuracy:.1%} balanced accuracy, so it may leak the "
                "outcome and flatter every figure. If it is not known at decision time, add it to dataset.exclude."
            )


def _rounded_outward(low: float, high: float) -> tuple[float, float]:
    """A bound is stored with the model, and must not be one person's own amount or birth date."""
    digits = -math.floor(math.log10((high - low or abs(high) or 1) / 30))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)


def _usual_sizes(values: np.ndarray) -> list[float]:
    sizes = np.abs(values[values != 0])
    return [float(f"{each:.2g}") for each in np.quantile(sizes, [0.05, 0.5, 0.95])] if len(sizes) else []
