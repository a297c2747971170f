"""A table's labels and groups."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.encoding import unreadable
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.features.text import MISSING, Categories, find_column, name_key, value_key

MAX_TABLE_GROUPS = 100
MOST_NUMERIC_GROUPS = 12
EVERYONE_ELSE = "*"
AS_SPELLED: frozenset[str] = frozenset()  # No spelling stands for a missing value.


def _for_column(option: Any, name: Any) -> Any:
    return next((value for key, value in option.items() if name_key(key) == name_key(name)), None)


def _categories(table: pd.DataFrame, name: Any, config: DatasetConfig) -> Categories:
    """The column's values, merged as the config says. A spelling that a merge names, such as NA, is not missing."""
    if not (merge := _for_column(config.merge or {}, name)):
        return Categories(table[name])
    merged = {value_key(old, AS_SPELLED): str(new) for new, members in merge.items() for old in as_list(members)}
    values = Categories(table[name], MISSING - merged.keys())
    names = [
        merged.get(key, merged.get(EVERYONE_ELSE, old)) for key, old in zip(values.keys, values.names, strict=True)
    ]
    return Categories(pd.Series(np.array([*names, None], dtype=object)[values.codes]))


def check_options(table: pd.DataFrame, config: DatasetConfig) -> None:
    """Refuse a `merge` or `cuts` that names what the table lacks, since it would be ignored in silence."""
    if not isinstance(config.merge or {}, dict) or not all(
        isinstance(each, dict) for each in (config.merge or {}).values()
    ):
        raise InputTypeError("dataset.merge must look like {race:{White:[White],other:'*'}}.")
    for name, merge in (config.merge or {}).items():
        values = Categories(table[find_column(table.columns, name, "dataset.merge")], AS_SPELLED)
        if unnamed := [new for new in merge if not value_key(new)]:
            raise InputError(f"dataset.merge's new name {unnamed[0]!r} reads as a missing value. Choose another.")
        for member in (member for members in merge.values() for member in as_list(members)):
            if member != EVERYONE_ELSE:
                _place(values, member, f"dataset.merge for {name!r}")
    for name in config.cuts if isinstance(config.cuts, dict) else ():
        find_column(table.columns, name, "dataset.cuts")
    # A benchmark's config also prepares the columns that could be chosen as protected.
    usable = set(map(name_key, [*as_list(config.protected), config.target]))
    for name in [*(config.merge or ()), *(config.cuts if isinstance(config.cuts, dict) else ())]:
        if name_key(name) not in usable and not config.sources:
            raise InputError(
                f"dataset.merge and dataset.cuts cannot change the input {name!r}. Name a protected column."
            )


def _place(values: Categories, value: Any, role: str) -> int:
    if (key := value_key(value, AS_SPELLED)) not in values.keys:
        raise InputError(f"{role} has {value!r}, which no row has. {suggest(value, values.names)}")
    return values.keys.index(key)


@dataclass(frozen=True)
class Classes:
    """The target's two values, as labels 0 and 1."""

    names: list[str]
    favorable: int | None  # None where it was not said.

    @classmethod
    def find(cls, table: pd.DataFrame, config: DatasetConfig) -> "Classes":
        name = find_column(table.columns, config.target, "dataset.target")
        values = _categories(table, name, config)
        if len(values.keys) != 2:
            sizes = sorted(zip(values.sizes().tolist(), values.names, strict=True), reverse=True)
            found = ", ".join(f"{value!r} in {size:,} rows" for size, value in sizes[:6]) + ", ..." * (len(sizes) > 6)
            raise InputError(
                f"The target {name!r} must have two values, and has {len(sizes)} ({found}). Remove stray rows; "
                "join values with dataset.merge; or choose another column."
            )
        if config.positive is None:
            raise InputError(f"Say which value of {name!r} is label 1 with dataset.positive=: {listing(values.names)}.")
        positive = _place(values, config.positive, "dataset.positive")
        favorable = (
            None if config.favorable is None else int(_place(values, config.favorable, "dataset.favorable") == positive)
        )
        return cls([values.names[1 - positive], values.names[positive]], favorable)

    def labels(self, table: pd.DataFrame, config: DatasetConfig) -> np.ndarray:
        """Each row's label, or -1 where it has none."""
        name = find_column(table.columns, config.target, "The target")
        values, keys = _categories(table, name, config), [value_key(each) for each in self.names]
        if others := [shown for key, shown in zip(values.keys, values.names, strict=True) if key not in keys]:
            raise InputError(
                f"The target {name!r} has {listing(others, 3)}, and the model knows {listing(self.names)}."
            )
        return np.array([*map(keys.index, values.keys), -1])[values.codes]


@dataclass(frozen=True)
class Groups:
    names: list[str]  # Of the compared groups.
    codes: np.ndarray  # Each row's group, or -1 if it counts toward the scores only.
    without_group: int  # Rows whose protected value is missing.
    maybe_codes: dict[str, str]  # By column, a spelling that was taken as missing and could name a group.

    @classmethod
    def read(cls, table: pd.DataFrame, config: DatasetConfig, *, all_present: bool) -> "Groups":
        """Cross the protected columns. With `all_present`, each group that the config names must have rows."""
        columns = [find_column(table.columns, name, "dataset.protected") for name in as_list(config.protected)]
        numbers = NumberReader(table.loc[:, ~table.columns.duplicated()], config.decimal)
        parts = [_protected_values(numbers, name, columns, config) for name in columns]
        known = np.all([codes >= 0 for _, codes in parts], axis=0)
        shape = [max(len(names), 1) for names, _ in parts]
        crossed, inverse = np.unique(
            np.ravel_multi_index([each[known] for _, each in parts], shape), return_inverse=True
        )
        present = [
            " & ".join(names[code] for (names, _), code in zip(parts, np.unravel_index(each, shape), strict=True))
            for each in crossed
        ]
        names = present
        if config.groups is not None:
            by_key = {value_key(name): name for name in present}
            wanted = [" & ".join(map(str, as_list(group))) for group in as_list(config.groups)]
            if all_present and (absent := [group for group in wanted if value_key(group) not in by_key]):
                raise InputError(
                    f"dataset.groups has {absent[0]!r}, which no row has. {suggest(absent[0], present)} "
                    "dataset.groups=null compares them all."
                )
            names = list(dict.fromkeys(by_key.get(value_key(group), group) for group in wanted))
        if len(names) > MAX_TABLE_GROUPS:
            raise InputError(
                f"{listing(columns)} gives {len(names):,} groups, and the limit is {MAX_TABLE_GROUPS}. "
                "Use dataset.groups, dataset.merge or dataset.cuts to get fewer."
            )
        codes = np.full(len(table), -1)
        places = {name: place for place, name in enumerate(names)}
        codes[known] = np.array([places.get(name, -1) for name in present], dtype=int)[inverse]
        spellings = (
            (name, Categories(table[name][each < 0], AS_SPELLED))
            for name, (_, each) in zip(columns, parts, strict=True)
        )
        words = {name: code for name, found in spellings for code in found.names if code.isalpha()}
        maybe_codes = {name: code for name, code in words.items() if not numbers.is_numeric(name)}
        return cls(names, codes, int((~known).sum()), maybe_codes)


def _protected_values(
    numbers: NumberReader, name: Any, columns: list[Any], config: DatasetConfig
) -> tuple[list[str], np.ndarray]:
    table = numbers.table
    if isinstance(config.cuts, dict):
        cuts = _for_column(config.cuts, name)
    else:
        numeric = [each for each in columns if config.cuts is not None and numbers.is_numeric(each)]
        if config.cuts is not None and len(numeric) != 1:
            raise InputError(
                "Say which column dataset.cuts is for, and give it numbers, as in dataset.cuts={age:[25,60]}."
            )
        cuts = config.cuts if name in numeric else None
    if cuts is None:
        values = _categories(table, name, config)
        if len(values.keys) > MOST_NUMERIC_GROUPS and numbers.is_numeric(name) and config.groups is None:
            raise InputError(
                f"The protected column {name!r} has {len(values.keys):,} different numbers. "
                "Cut it into bands, as in dataset.cuts=[25,60]."
            )
        if len(columns) > 1 and numbers.is_numeric(name):
            return [f"{name} {value}" for value in values.names], values.codes
        return values.names, values.codes
    cuts = as_list(cuts)
    if not cuts or not all(isinstance(cut, int | float) for cut in cuts) or any(a >= b for a, b in pairwise(cuts)):
        raise InputError(f"dataset.cuts must be rising numbers, such as [25,60], not {cuts}.")
    amounts = numbers.read(name, numbers.unit(name))
    if len(strays := unreadable(table[name], amounts)):
        raise InputError(
            f"dataset.cuts needs numbers, and {name!r} has {listing(strays.unique().tolist(), 3)}. "
            "Correct or empty those cells."
        )
    bands = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} and over"]
    return bands, np.where(np.isnan(amounts), -1, np.searchsorted(cuts, amounts, side="right"))
