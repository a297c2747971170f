"""A table's labels, amounts and weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import check_choice, listing
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import DatasetConfig
from lightning_neufair.tabular.features.encoding import unreadable
from lightning_neufair.tabular.features.merging import merged_values, place_of
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.features.text import find_column, value_key

MAX_TABLE_CLASSES = 100
DIRECTIONS = ("low", "high")


@dataclass(frozen=True)
class Classes:
    """The target's values, in the order of their labels. A regression has none."""

    names: list[str]
    favorable: int | None  # None where it was not said.

    @classmethod
    def find(cls, table: pd.DataFrame, config: DatasetConfig) -> "Classes":
        name = find_column(table.columns, config.target, "dataset.target")
        check_choice("dataset.task", config.task, ("binary", "multiclass", "regression"))
        if config.task != "binary" and config.positive is not None:
            raise InputError(f"dataset.positive is for a binary task, and this is {config.task}. Set it to null.")
        if config.task == "regression":
            check_choice("dataset.favorable (for a regression)", config.favorable, (None, *DIRECTIONS))
            return cls([], config.favorable and DIRECTIONS.index(config.favorable))
        values = merged_values(table, name, config)
        if config.task == "multiclass":
            if not 2 < len(values.keys) <= MAX_TABLE_CLASSES:
                raise InputError(
                    f"The target {name!r} has {len(values.keys):,} values, and dataset.task=multiclass takes from 3 to "
                    f"{MAX_TABLE_CLASSES}. Use dataset.task=binary or regression, or join values with dataset.merge."
                )
            good = None if config.favorable is None else place_of(values, config.favorable, "dataset.favorable")
            return cls(list(values.names), good)
        if len(values.keys) != 2:
            sizes = sorted(zip(values.sizes().tolist(), values.names, strict=True), reverse=True)
            found = ", ".join(f"{value!r} in {size:,} rows" for size, value in sizes[:6]) + ", ..." * (len(sizes) > 6)
            raise InputError(
                f"The target {name!r} must have two values, and has {len(sizes)} ({found}). Remove stray rows; "
                "join values with dataset.merge; or set dataset.task=multiclass or dataset.task=regression."
            )
        if config.positive is None:
            raise InputError(f"Say which value of {name!r} is label 1 with dataset.positive=: {listing(values.names)}.")
        positive = place_of(values, config.positive, "dataset.positive")
        favorable = (
            None
            if config.favorable is None
            else int(place_of(values, config.favorable, "dataset.favorable") == positive)
        )
        return cls([values.names[1 - positive], values.names[positive]], favorable)

    def labels(self, table: pd.DataFrame, config: DatasetConfig) -> np.ndarray:
        """Each row's label, or -1 where it has none. A regression's is whether the target is above its median."""
        if (amounts := self.amounts(table, config)) is not None:
            known = amounts[~np.isnan(amounts)]
            middle = np.median(known) if len(known) else 0
            return np.where(np.isnan(amounts), -1, amounts > middle if (known > middle).any() else amounts >= middle)
        name = find_column(table.columns, config.target, "The target")
        values, keys = merged_values(table, name, config), [value_key(each) for each in self.names]
        if others := [shown for key, shown in zip(values.keys, values.names, strict=True) if key not in keys]:
            raise InputError(
                f"The target {name!r} has {listing(others, 3)}, and the model knows {listing(self.names)}."
            )
        return np.array([*map(keys.index, values.keys), -1])[values.codes]

    def amounts(self, table: pd.DataFrame, config: DatasetConfig) -> np.ndarray | None:
        """A regression's targets, with NaN where a row has none."""
        return None if self.names else read_numbers(table, config.target, config.decimal, "The target")


def read_numbers(table: pd.DataFrame, wanted: Any, decimal: str | None, role: str) -> np.ndarray:
    """A column that must hold numbers, or nothing."""
    name = find_column(table.columns, wanted, role)
    numbers = NumberReader(table.loc[:, ~table.columns.duplicated()], decimal)
    amounts = numbers.read(name, numbers.unit(name))
    if len(strays := unreadable(table[name], amounts)):
        raise InputError(
            f"{role} needs numbers, and {name!r} has {listing(strays.unique().tolist(), 3)}. "
            "Correct or empty those cells."
        )
    return amounts


def read_weights(table: pd.DataFrame, config: DatasetConfig, used: np.ndarray) -> np.ndarray | None:
    if config.weight is None:
        return None
    weights = read_numbers(table, config.weight, config.decimal, "dataset.weight")
    if bad := int((used & ~(weights >= 0)).sum()):
        raise InputError(
            f"The weight {config.weight!r} is missing or negative in {bad:,} rows. Fill it in; 0 leaves a row out."
        )
    return np.where(used, weights, 0)
