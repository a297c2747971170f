"""Assigning rows to training, validation and test."""

import warnings

import numpy as np
import pandas as pd

from lightning_neufair.checks import listing
from lightning_neufair.data.text import Categories

TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, -1
PART_NAMES = ("train", "validation", "test")
SPELLINGS = {"train": TRAIN, "training": TRAIN, "validation": VALIDATION, "valid": VALIDATION, "val": VALIDATION}
SPELLINGS |= {"test": TEST, "testing": TEST}
FOLDS = (TRAIN, TRAIN, VALIDATION, TRAIN, TEST)


def random_parts(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Split 60/20/20 within each group and label, so that every part gets its share of a small group."""
    from sklearn.model_selection import StratifiedKFold  # A second's import, which repairing and scoring skip.

    parts = np.full(len(labels), UNUSED, dtype=np.int8)
    rows = np.flatnonzero(labels >= 0)
    strata = 2 * groups[rows] + labels[rows]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About cells with under five rows.
        folds = StratifiedKFold(len(FOLDS), shuffle=True, random_state=seed).split(strata, strata)
        for part, (_, fold) in zip(FOLDS, folds, strict=True):
            parts[rows[fold]] = part
    return parts


def random_parts_keeping_together(
    originals: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Split the original rows, and give each copy its original's part."""
    return random_parts(np.where(originals == np.arange(len(labels)), labels, -1), groups, seed)[originals]


def given_parts(column: pd.Series, labels: np.ndarray) -> np.ndarray:
    values = Categories(column)
    strays = [name for key, name in zip(values.keys, values.names, strict=True) if key not in SPELLINGS]
    if strays or (values.codes[labels >= 0] < 0).any():
        raise ValueError(
            f"dataset.split needs train, validation or test in every row, and {column.name!r} has "
            f"{listing(strays, 3) or 'empty cells'}. Fill the column with those words."
        )
    parts = np.array([*(SPELLINGS[key] for key in values.keys), UNUSED], dtype=np.int8)[values.codes]
    return np.where(labels >= 0, parts, UNUSED).astype(np.int8)
