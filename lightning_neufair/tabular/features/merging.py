"""A column's values, joined as `dataset.merge` says."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import suggest
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.text import MISSING, Categories, find_column, name_key, value_key

EVERYONE_ELSE = "*"
AS_SPELLED: frozenset[str] = frozenset()  # No spelling stands for a missing value.


def for_column(option: Any, name: Any) -> Any:
    return next((value for key, value in option.items() if name_key(key) == name_key(name)), None)


def merged_values(table: pd.DataFrame, name: Any, config: DatasetConfig) -> Categories:
    """The column's values, merged as the config says. A spelling that a merge names, such as NA, is not missing."""
    if not (merge := for_column(config.merge or {}, name)):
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
                place_of(values, member, f"dataset.merge for {name!r}")
    for name in config.cuts if isinstance(config.cuts, dict) else ():
        find_column(table.columns, name, "dataset.cuts")
    # A benchmark's config also prepares the columns that could be chosen as protected.
    usable = set(map(name_key, [*as_list(config.protected), config.target]))
    for name in [*(config.merge or ()), *(config.cuts if isinstance(config.cuts, dict) else ())]:
        if name_key(name) not in usable and not config.sources:
            raise InputError(
                f"dataset.merge and dataset.cuts cannot change the input {name!r}. Name a protected column."
            )


def place_of(values: Categories, value: Any, role: str) -> int:
    if (key := value_key(value, AS_SPELLED)) not in values.keys:
        raise InputError(f"{role} has {value!r}, which no row has. {suggest(value, values.names)}")
    return values.keys.index(key)
