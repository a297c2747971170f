"""Assigning rows to training, validation and test."""

import warnings

import numpy as np
import pandas as pd

from lightning_neufair.metrics.counts import Targets
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.features.text import Categories

TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, -1
SPLIT_NAMES = ("train", "validation", "test")
SPLITS_BY_NAME = {"train": TRAIN, "training": TRAIN, "validation": VALIDATION, "valid": VALIDATION, "val": VALIDATION}
SPLITS_BY_NAME |= {"test": TEST, "testing": TEST}
FOLDS = (TRAIN, TRAIN, VALIDATION, TRAIN, TEST)


def random_splits(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Split 60/20/20 within each group and label, so that every split gets its share of a small group."""
    from sklearn.model_selection import StratifiedKFold  # A second's import, which repairing and scoring skip.

    splits = np.full(len(labels), UNUSED, dtype=np.int8)
    rows = np.flatnonzero(labels >= 0)
    strata = Targets.of(groups, labels, groups.max() + 1, labels.max() + 1)[rows].cells
    if np.bincount(strata).max() < len(FOLDS):
        raise InputError(f"There are only {len(rows)} different people to split. Check dataset.person, or add rows.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About cells with under five rows.
        folds = StratifiedKFold(len(FOLDS), shuffle=True, random_state=seed).split(strata, strata)
        for split, (_, fold) in zip(FOLDS, folds, strict=True):
            splits[rows[fold]] = split
    return splits


def random_splits_keeping_together(
    originals: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Give the rows that share an original, as copies or as one person's, the same split."""
    labelled = np.flatnonzero(labels >= 0)
    leaders = np.full(len(labels), -1)
    leaders[originals[labelled[::-1]]] = labelled[::-1]  # The first of each set's rows that has a label.
    rows = np.arange(len(labels))
    splits = random_splits(np.where(leaders[originals] == rows, labels, -1), groups, seed)
    return np.where(labels >= 0, splits[leaders[originals]], UNUSED).astype(np.int8)


def given_splits(column: pd.Series, labels: np.ndarray) -> np.ndarray:
    values = Categories(column)
    strays = [name for key, name in zip(values.keys, values.names, strict=True) if key not in SPLITS_BY_NAME]
    if strays or (values.codes[labels >= 0] < 0).any():
        raise InputError(
            f"dataset.split needs train, validation or test in every row, and {column.name!r} has "
            f"{listing(strays, 3) or 'empty cells'}. Fill the column with those words."
        )
    splits = np.array([*(SPLITS_BY_NAME[key] for key in values.keys), UNUSED], dtype=np.int8)[values.codes]
    return np.where(labels >= 0, splits, UNUSED).astype(np.int8)
