"""A dataset config carried out: the table's rows, encoded, labelled, grouped and split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular import duplicates, splitting
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features import proxies
from lightning_neufair.tabular.features.groups import Groups
from lightning_neufair.tabular.features.identifiers import linked
from lightning_neufair.tabular.features.merging import check_options
from lightning_neufair.tabular.features.profiling import Profile
from lightning_neufair.tabular.features.roles import Roles
from lightning_neufair.tabular.features.targets import Classes
from lightning_neufair.tabular.features.text import find_column
from lightning_neufair.tabular.io import meps, sources
from lightning_neufair.tabular.io.non_records import describe
from lightning_neufair.tabular.io.reading import checksum, read_table
from lightning_neufair.tabular.rows import Batch, Outcomes, Rows
from lightning_neufair.tabular.schema import TableSchema
from lightning_neufair.tabular.training_rows import TrainingRows

FEWEST_TABLE_ROWS = 100


@dataclass(frozen=True)
class Dataset:
    schema: TableSchema
    training: TrainingRows
    rows: Rows
    descriptions: dict[str, str]  # How each column was read.
    notes: list[str]

    @property
    def splits(self) -> np.ndarray:
        return self.training.splits

    @property
    def groups(self) -> Groups:
        return self.rows.outcomes.groups

    def batches(self, split: int) -> Sequence[Batch]:
        return self.rows.batches(self.splits == split)

    @classmethod
    def build(cls, config: DatasetConfig, seed: int) -> "Dataset":
        """Read the table, split it, and fit the encoding on its training rows."""
        paths = _paths(config)
        table, _, reading_notes = _read(config, paths)
        check_options(table, config)
        classes = Classes.find(table, config)
        outcomes = Outcomes.read(table, classes, config, all_present=True)
        labels, groups = outcomes.labels, outcomes.groups
        if (labelled := int((labels >= 0).sum())) < FEWEST_TABLE_ROWS:
            raise InputError(
                f"The table has {labelled} rows with a target, and training needs at least {FEWEST_TABLE_ROWS}."
            )
        roles = Roles(table, config, groups.codes)
        features = table.drop(columns=list(roles.left_out))

        def encoded(together: np.ndarray) -> tuple[np.ndarray, Profile, Rows, list[str], np.ndarray]:
            if config.split is None:
                splits = splitting.random_splits_keeping_together(together, labels, groups.codes, seed)
            else:
                splits = splitting.given_splits(
                    table[find_column(table.columns, config.split, "dataset.split")], labels
                )
            _check_splits(splits, labels, groups, classes)
            training = splits == splitting.TRAIN
            profile = Profile(features[training], labels[training], roles.people[training], roles.categorical, config)
            inputs, notes = profile.encoding.encode(table, config, new=False)
            return splits, profile, Rows(inputs, outcomes), outcomes.notes + notes, inputs.hashes()

        splits, profile, rows, notes, hashes = encoded(roles.people)
        originals = duplicates.originals(hashes, labels)
        if originals is not None and config.split is None:
            splits, profile, rows, notes, hashes = encoded(linked([roles.people, originals]))
        warnings = profile.warnings + ([] if originals is None else [duplicates.warning(originals, splits)])
        if roles.person_columns:
            warnings.append(duplicates.people_warning(roles.people, splits, roles.person_columns))

        descriptions = {name: (roles.left_out | profile.descriptions)[name] for name in table.columns}
        schema = TableSchema(replace(config, path=None), profile.encoding, classes, checksum(paths), warnings)
        training = TrainingRows.of(config.path, schema.checksum, splits, hashes)
        return cls(schema, training, rows, descriptions, reading_notes + notes)

    @classmethod
    def rebuild(cls, schema: TableSchema, training: TrainingRows) -> "Dataset":
        """Give an earlier run's rows again, in that run's own split."""
        config = replace(schema.config, path=training.path)
        paths = _paths(config)
        if checksum(paths) != schema.checksum:
            raise InputError(
                f"{', '.join(map(str, paths))} has changed since this run was trained, so its test rows could leak "
                "into the search. Pass the original file with data=, or train again."
            )
        table, is_record, _ = _read(config, paths)
        # Version 1 gave a split to every row, whether or not it was a record.
        splits = training.splits[is_record] if len(training.splits) == len(is_record) else training.splits
        if len(splits) != len(table):
            raise InputError(
                f"This run read {len(splits):,} rows of {paths[0]}, which has {len(table):,}. Train again."
            )
        outcomes = Outcomes.read(table, schema.classes, config, all_present=True)
        inputs, notes = schema.encoding.encode(table, config, new=False)
        return cls(schema, replace(training, splits=splits), Rows(inputs, outcomes), {}, outcomes.notes + notes)

    @cached_property
    def group_accuracy(self) -> float | None:
        """How well the inputs give the group away, where the protected columns are not among them."""

        def sample(split: int) -> tuple[Tensor, Tensor]:
            rows = np.flatnonzero(self.splits == split)
            return self.rows[torch.from_numpy(rows[:: len(rows) // proxies.SAMPLE_ROWS + 1].copy())][:3:2]

        hidden = not self.schema.sees_protected and None in self.groups.attributes
        return proxies.group_accuracy(sample(splitting.TRAIN), sample(splitting.VALIDATION)) if hidden else None


def _paths(config: DatasetConfig) -> list[Path]:
    if config.path is not None:
        return [Path(config.path)]
    if config.name == "meps":
        return [meps.locate(config.sources[0], config.accept_terms)]
    return [sources.locate(source) for source in config.sources]


def _read(config: DatasetConfig, paths: list[Path]) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """The records, which of the files' rows they are, and notes on the others."""
    tables = [read_table(path, config, [config.target, *as_list(config.protected)], config.header) for path in paths]
    notes = [f"Left out: {describe(table.non_records, 'line')}." for table in tables if table.non_records]
    frames = [table.records for table in tables]
    if config.path is None:
        frames = [frame.assign(**source.adds) for frame, source in zip(frames, config.sources, strict=True)]
    return pd.concat(frames, ignore_index=True), np.concatenate([table.is_record for table in tables]), notes


def _check_splits(splits: np.ndarray, labels: np.ndarray, groups: Groups, classes: Classes) -> None:
    if len(names := min(groups.names, key=len)) < 2:
        raise InputError(
            f"There is only one group to compare, or none ({listing(names)}). "
            "Check dataset.protected, dataset.cuts and dataset.groups."
        )
    if len(np.unique(labels[labels >= 0])) < 2:
        raise InputError("Every row has the same target. Choose another column, or add rows.")
    for split, name in enumerate(splitting.SPLIT_NAMES):
        if absent := [each for label, each in enumerate(classes.names) if not (labels[splits == split] == label).any()]:
            raise InputError(f"There are too few rows: no {name} row has the target {absent[0]!r}. Add rows that do.")
        if not groups.can_compare(splits == split):
            raise InputError(f"There are too few rows: the {name} rows hold fewer than two groups. Add rows of each.")
