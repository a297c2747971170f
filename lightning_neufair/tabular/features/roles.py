"""Which of a table's columns are inputs, and which rows are one person's."""

import numpy as np
import pandas as pd

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features import dates
from lightning_neufair.tabular.features.identifiers import first_rows, is_identifier, linked, names_people
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.features.proxies import copies_of
from lightning_neufair.tabular.features.text import find_column


class Roles:
    """None of this looks at the labels, so it may look at every row."""

    def __init__(self, table: pd.DataFrame, config: DatasetConfig, groups: np.ndarray) -> None:
        def named(option: str) -> list[str]:
            return [find_column(table.columns, name, f"dataset.{option}") for name in as_list(getattr(config, option))]

        protected = named("protected")
        if set(named("target")) & set(protected):
            raise InputError(
                f"{config.target!r} cannot be both the target and protected. Choose two different columns."
            )
        given = {name: option for option in ("person", "split", "weight", "target") for name in named(option)}
        unlisted = [] if config.features is None else table.columns.difference(named("features"))
        self.left_out = dict.fromkeys([*unlisted, *named("exclude")], "left out as asked")  # With the reasons.

        others = table.drop(columns=[*given, *protected, *named("categorical")])
        numbers = NumberReader(others, config.decimal)
        identifiers = [name for name in others if not _is_date(name, numbers) and is_identifier(name, numbers)]
        # Numbers that `features` asks for are amounts, whatever they look like.
        identifiers = [name for name in identifiers if not (name in named("features") and numbers.is_numeric(name))]
        self.left_out = dict.fromkeys(identifiers, "left out as identifiers or free text") | self.left_out | given

        firsts = {name: first_rows(table[name], skip_common=False) for name in named("person")}
        if not firsts:
            found = {name: first_rows(table[name], skip_common=True) for name in identifiers}
            firsts = {name: rows for name, rows in found.items() if names_people(table[name], rows, groups)}
        self.person_columns = list(firsts)
        self.people = linked(list(firsts.values())) if firsts else np.arange(len(table))  # Each one's first row.

        if not config.use_protected:
            # One row a person, since a person's own income goes with their group however often it repeats.
            candidates = table.drop(columns=list(self.left_out.keys() - set(protected))).iloc[np.unique(self.people)]
            copies = [copy for name in protected for copy in copies_of(name, candidates)]
            self.left_out |= dict.fromkeys(copies, "left out as copies of a protected column")
            self.left_out |= dict.fromkeys(protected, "protected, and hidden from the model")
        self.categorical = [name for name in named("categorical") if name not in self.left_out]


def _is_date(name: str, numbers: NumberReader) -> bool:
    column = numbers.table[name]
    return column.dtype.kind == "M" or not (numbers.is_numeric(name) or dates.find_format(column, True) is None)
