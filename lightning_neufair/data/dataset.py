"""A recipe carried out: the table's rows, encoded, labelled, grouped and split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_neufair.checks import listing
from lightning_neufair.data import copies, meps, sources, splits
from lightning_neufair.data.outcomes import Classes, Groups, check_options
from lightning_neufair.data.profiling import Profile
from lightning_neufair.data.reading import check_input, read_table
from lightning_neufair.data.recipe import Recipe, as_list
from lightning_neufair.data.rows import Batch, Rows
from lightning_neufair.data.task import Task
from lightning_neufair.data.text import find_column, name_key

FEWEST_TABLE_ROWS = 100


@dataclass(frozen=True)
class Dataset:
    task: Task
    rows: Rows
    descriptions: dict[str, str]  # How each column was read.
    notes: list[str]

    def batches(self, part: int) -> Sequence[Batch]:
        return self.rows.batches(self.task.parts == part)

    @classmethod
    def build(cls, recipe: Recipe, seed: int) -> "Dataset":
        """Read the table, split it, and fit the encoding on its training rows."""
        paths = _paths(recipe)
        table = _read(recipe, paths)
        check_options(table, recipe)
        classes = Classes.find(table, recipe)
        labels, groups = classes.labels(table, recipe), Groups.read(table, recipe, all_present=True)
        if (labelled := int((labels >= 0).sum())) < FEWEST_TABLE_ROWS:
            raise ValueError(
                f"The table has {labelled} rows with a target, and training needs at least {FEWEST_TABLE_ROWS}."
            )
        if recipe.split is None:
            parts = splits.random_parts(labels, groups.codes, seed)
        else:
            parts = splits.given_parts(table[find_column(table.columns, recipe.split, "dataset.split")], labels)

        roles = _roles(table, recipe)
        categorical = [find_column(table.columns, name, "dataset.categorical") for name in as_list(recipe.categorical)]
        features = table.drop(columns=list(roles))

        def encoded(parts: np.ndarray) -> tuple[Profile, Rows, list[str], np.ndarray]:
            _check_parts(parts, labels, groups, classes)
            training = parts == splits.TRAIN
            profile = Profile(
                features[training], labels[training], [name for name in categorical if name not in roles], recipe
            )
            rows, notes = Rows.encode(table, profile.encoding, recipe, labels, groups)
            return profile, rows, notes, rows.inputs.hashes()

        profile, rows, notes, hashes = encoded(parts)
        originals = copies.originals(hashes, labels)
        # The papers' datasets keep the papers' plain random split.
        if originals is not None and recipe.split is None and recipe.path is not None:
            parts = splits.random_parts_keeping_together(originals, labels, groups.codes, seed)
            profile, rows, notes, hashes = encoded(parts)
        warnings = profile.warnings + ([] if originals is None else [copies.warning(originals, parts)])

        descriptions = {name: (roles | profile.descriptions)[name] for name in table.columns}
        seen = np.unique(hashes[np.isin(parts, (splits.TRAIN, splits.VALIDATION))])
        overlap = float(pd.Series(hashes[parts == splits.TEST]).isin(seen).mean())
        task = Task(recipe, profile.encoding, classes, parts, checksum(paths), warnings, seen, overlap)
        return cls(task, rows, descriptions, notes)

    @classmethod
    def rebuild(cls, task: Task) -> "Dataset":
        """Give an earlier run's rows again, in that run's own split."""
        paths = _paths(task.recipe)
        if checksum(paths) != task.checksum:
            raise ValueError(
                f"{', '.join(map(str, paths))} has changed since this run was trained, so its test rows could leak "
                "into the search. Pass the original file with data=, or train again."
            )
        table = _read(task.recipe, paths)
        labels, groups = task.classes.labels(table, task.recipe), Groups.read(table, task.recipe, all_present=True)
        rows, notes = Rows.encode(table, task.encoding, task.recipe, labels, groups)
        return cls(task, rows, {}, notes)


def checksum(paths: Sequence[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def _paths(recipe: Recipe) -> list[Path]:
    if recipe.path is not None:
        return [check_input(Path(recipe.path))]
    if recipe.name == "meps":
        return [meps.locate(recipe.sources[0], recipe.accept_terms)]
    return [sources.locate(source) for source in recipe.sources]


def _read(recipe: Recipe, paths: list[Path]) -> pd.DataFrame:
    wanted = [recipe.target, *as_list(recipe.protected)]
    tables = [read_table(path, recipe, wanted, recipe.header) for path in paths]
    if recipe.path is not None:
        return tables[0]
    tables = [table.assign(**source.adds) for table, source in zip(tables, recipe.sources, strict=True)]
    return pd.concat(tables, ignore_index=True)


def _roles(table: pd.DataFrame, recipe: Recipe) -> dict[str, str]:
    """The columns that are not inputs, and why."""

    def named(option: str) -> list[str]:
        return [find_column(table.columns, name, f"dataset.{option}") for name in as_list(getattr(recipe, option))]

    if set(named("target")) & set(named("protected")):
        raise ValueError(f"{recipe.target!r} cannot be both the target and protected. Choose two different columns.")
    unlisted = [] if recipe.features is None else table.columns.difference(named("features"))
    roles = dict.fromkeys([*unlisted, *named("exclude")], "left out as asked")
    if not recipe.use_protected:
        # A repeated header's later columns are the same attribute again.
        repeats = [
            name for name in table.columns if name_key(name.removesuffix(" (2)")) in map(name_key, named("protected"))
        ]
        roles |= dict.fromkeys(repeats, "protected, and hidden from the model")
    return roles | dict.fromkeys(named("split"), "split") | dict.fromkeys(named("target"), "target")


def _check_parts(parts: np.ndarray, labels: np.ndarray, groups: Groups, classes: Classes) -> None:
    if len(groups.names) < 2:
        raise ValueError(
            f"There is only one group to compare, or none ({listing(groups.names)}). "
            "Check dataset.protected, dataset.cuts and dataset.groups."
        )
    for part, name in enumerate(splits.PART_NAMES):
        if absent := [each for label, each in enumerate(classes.names) if not (labels[parts == part] == label).any()]:
            raise ValueError(f"There are too few rows: no {name} row has the target {absent[0]!r}. Add rows that do.")
        if len(set(np.unique(groups.codes[parts == part])) - {-1}) < 2:
            raise ValueError(f"There are too few rows: the {name} rows hold fewer than two groups. Add rows of each.")
