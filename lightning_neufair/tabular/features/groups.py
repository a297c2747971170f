"""A table's groups."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.merging import AS_SPELLED, for_column, merged_values
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.features.targets import read_numbers
from lightning_neufair.tabular.features.text import Categories, find_column, value_key

MAX_TABLE_GROUPS = 100
MOST_NUMERIC_GROUPS = 12


@dataclass(frozen=True)
class Attribute:
    """One protected column, or several that are crossed."""

    names: list[str]  # Of the compared groups.
    codes: np.ndarray  # Each row's group, or -1 if it counts toward the scores only.
    without_group: int  # Rows whose protected value is missing.
    maybe_codes: dict[str, str]  # By column, a spelling that was taken as missing and could name a group.

    @classmethod
    def read(cls, table: pd.DataFrame, config: DatasetConfig, *, all_present: bool) -> "Attribute":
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


@dataclass(frozen=True)
class Groups:
    attributes: dict[str | None, Attribute]  # One without a name, unless the columns are judged apart.

    @classmethod
    def read(cls, table: pd.DataFrame, config: DatasetConfig, *, all_present: bool) -> "Groups":
        columns = [find_column(table.columns, name, "dataset.protected") for name in as_list(config.protected)]
        if config.crossed or len(columns) == 1:
            return cls({None: Attribute.read(table, config, all_present=all_present)})
        if not isinstance(config.groups or {}, dict) or not isinstance(config.cuts or {}, dict):
            raise InputError(
                "With dataset.crossed=false, dataset.groups and dataset.cuts name their columns, as in "
                "dataset.groups={race:[White,Black]} and dataset.cuts={age:[25,60]}."
            )
        for name in config.groups or ():
            find_column(pd.Index(columns), name, "dataset.groups")
        own = (replace(config, protected=name, groups=for_column(config.groups or {}, name)) for name in columns)
        found = [Attribute.read(table, each, all_present=all_present) for each in own]
        return cls(dict(zip(map(str, as_list(config.protected)), found, strict=True)))

    @property
    def codes(self) -> np.ndarray:
        """A number for each combination of groups, to split by. That of one attribute is -1 for no group."""
        columns = [each.codes for each in self.attributes.values()]
        return columns[0] if len(columns) == 1 else np.unique(columns, axis=1, return_inverse=True)[1].reshape(-1)

    @property
    def names(self) -> list[list[Any]]:
        return [list(each.names) for each in self.attributes.values()]

    @property
    def numbers(self) -> dict[Any, list[int]]:
        """The numbers of the compared groups, by attribute."""
        return {name: list(range(len(each.names))) for name, each in self.attributes.items()}

    def can_compare(self, rows: np.ndarray) -> bool:
        """Whether these rows have two groups or more of every attribute."""
        return all(len(set(np.unique(each.codes[rows])) - {-1}) > 1 for each in self.attributes.values())


def _protected_values(
    numbers: NumberReader, name: Any, columns: list[Any], config: DatasetConfig
) -> tuple[list[str], np.ndarray]:
    table = numbers.table
    if isinstance(config.cuts, dict):
        cuts = for_column(config.cuts, name)
    else:
        numeric = [each for each in columns if config.cuts is not None and numbers.is_numeric(each)]
        if config.cuts is not None and len(numeric) != 1:
            raise InputError(
                "Say which column dataset.cuts is for, and give it numbers, as in dataset.cuts={age:[25,60]}."
            )
        cuts = config.cuts if name in numeric else None
    if cuts is None:
        values = merged_values(table, name, config)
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
    amounts = read_numbers(table, name, config.decimal, "dataset.cuts")
    bands = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} and over"]
    return bands, np.where(np.isnan(amounts), -1, np.searchsorted(cuts, amounts, side="right"))
