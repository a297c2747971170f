"""A dataset config carried out: the table's rows, encoded, labelled, grouped and split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular import duplicates, splitting
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.profiling import Profile
from lightning_neufair.tabular.features.targets import Classes, Groups, check_options
from lightning_neufair.tabular.features.text import find_column, name_key
from lightning_neufair.tabular.io import meps, sources
from lightning_neufair.tabular.io.reading import check_input, read_table
from lightning_neufair.tabular.rows import Batch, Rows
from lightning_neufair.tabular.schema import TableSchema

FEWEST_TABLE_ROWS = 100


@dataclass(frozen=True)
class Dataset:
    schema: TableSchema
    rows: Rows
    descriptions: dict[str, str]  # How each column was read.
    notes: list[str]

    def batches(self, split: int) -> Sequence[Batch]:
        return self.rows.batches(self.schema.splits == split)

    @classmethod
    def build(cls, config: DatasetConfig, seed: int) -> "Dataset":
        """Read the table, split it, and fit the encoding on its training rows."""
        paths = _paths(config)
        table = _read(config, paths)
        check_options(table, config)
        classes = Classes.find(table, config)
        labels, groups = classes.labels(table, config), Groups.read(table, config, all_present=True)
        if (labelled := int((labels >= 0).sum())) < FEWEST_TABLE_ROWS:
            raise InputError(
                f"The table has {labelled} rows with a target, and training needs at least {FEWEST_TABLE_ROWS}."
            )
        if config.split is None:
            splits = splitting.random_splits(labels, groups.codes, seed)
        else:
            splits = splitting.given_splits(table[find_column(table.columns, config.split, "dataset.split")], labels)

        roles = _roles(table, config)
        categorical = [find_column(table.columns, name, "dataset.categorical") for name in as_list(config.categorical)]
        features = table.drop(columns=list(roles))

        def encoded(splits: np.ndarray) -> tuple[Profile, Rows, list[str], np.ndarray]:
            _check_splits(splits, labels, groups, classes)
            training = splits == splitting.TRAIN
            profile = Profile(
                features[training], labels[training], [name for name in categorical if name not in roles], config
            )
            rows, notes = Rows.encode(table, profile.encoding, config, labels, groups)
            return profile, rows, notes, rows.inputs.hashes()

        profile, rows, notes, hashes = encoded(splits)
        originals = duplicates.originals(hashes, labels)
        # The papers' datasets keep the papers' plain random split.
        if originals is not None and config.split is None and config.path is not None:
            splits = splitting.random_splits_keeping_together(originals, labels, groups.codes, seed)
            profile, rows, notes, hashes = encoded(splits)
        warnings = profile.warnings + ([] if originals is None else [duplicates.warning(originals, splits)])

        descriptions = {name: (roles | profile.descriptions)[name] for name in table.columns}
        seen = np.unique(hashes[np.isin(splits, (splitting.TRAIN, splitting.VALIDATION))])
        overlap = float(pd.Series(hashes[splits == splitting.TEST]).isin(seen).mean())
        schema = TableSchema(config, profile.encoding, classes, splits, checksum(paths), warnings, seen, overlap)
        return cls(schema, rows, descriptions, notes)

    @classmethod
    def rebuild(cls, schema: TableSchema) -> "Dataset":
        """Give an earlier run's rows again, in that run's own split."""
        paths = _paths(schema.config)
        if checksum(paths) != schema.checksum:
            raise InputError(
                f"{', '.join(map(str, paths))} has changed since this run was trained, so its test rows could leak "
                "into the search. Pass the original file with data=, or train again."
            )
        table = _read(schema.config, paths)
        labels, groups = (
            schema.classes.labels(table, schema.config),
            Groups.read(table, schema.config, all_present=True),
        )
        rows, notes = Rows.encode(table, schema.encoding, schema.config, labels, groups)
        return cls(schema, rows, {}, notes)


def checksum(paths: Sequence[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def _paths(config: DatasetConfig) -> list[Path]:
    if config.path is not None:
        return [check_input(Path(config.path))]
    if config.name == "meps":
        return [meps.locate(config.sources[0], config.accept_terms)]
    return [sources.locate(source) for source in config.sources]


def _read(config: DatasetConfig, paths: list[Path]) -> pd.DataFrame:
    wanted = [config.target, *as_list(config.protected)]
    tables = [read_table(path, config, wanted, config.header) for path in paths]
    if config.path is not None:
        return tables[0]
    tables = [table.assign(**source.adds) for table, source in zip(tables, config.sources, strict=True)]
    return pd.concat(tables, ignore_index=True)


def _roles(table: pd.DataFrame, config: DatasetConfig) -> dict[str, str]:
    """The columns that are not inputs, and why."""

    def named(option: str) -> list[str]:
        return [find_column(table.columns, name, f"dataset.{option}") for name in as_list(getattr(config, option))]

    if set(named("target")) & set(named("protected")):
        raise InputError(f"{config.target!r} cannot be both the target and protected. Choose two different columns.")
    unlisted = [] if config.features is None else table.columns.difference(named("features"))
    roles = dict.fromkeys([*unlisted, *named("exclude")], "left out as asked")
    if not config.use_protected:
        # A repeated header's later columns are the same attribute again.
        repeats = [
            name for name in table.columns if name_key(name.removesuffix(" (2)")) in map(name_key, named("protected"))
        ]
        roles |= dict.fromkeys(repeats, "protected, and hidden from the model")
    return roles | dict.fromkeys(named("split"), "split") | dict.fromkeys(named("target"), "target")


def _check_splits(splits: np.ndarray, labels: np.ndarray, groups: Groups, classes: Classes) -> None:
    if len(groups.names) < 2:
        raise InputError(
            f"There is only one group to compare, or none ({listing(groups.names)}). "
            "Check dataset.protected, dataset.cuts and dataset.groups."
        )
    for split, name in enumerate(splitting.SPLIT_NAMES):
        if absent := [each for label, each in enumerate(classes.names) if not (labels[splits == split] == label).any()]:
            raise InputError(f"There are too few rows: no {name} row has the target {absent[0]!r}. Add rows that do.")
        if len(set(np.unique(groups.codes[splits == split])) - {-1}) < 2:
            raise InputError(f"There are too few rows: the {name} rows hold fewer than two groups. Add rows of each.")
