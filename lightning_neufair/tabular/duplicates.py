"""Telling copied rows, as from oversampling or a repeated export, from rows that are alike by chance."""

import numpy as np
import pandas as pd

from lightning_neufair.support.checks import listing
from lightning_neufair.tabular.splitting import TEST, TRAIN, UNUSED, VALIDATION

NOTABLE_SHARE = 0.05  # Of one label's rows, which have a duplicate.
MIXED_SHARE = 0.05  # Of the rate at which random duplicates would differ in their label.
COMMON_SHARE, COMMON_ROWS = 0.01, 10  # Inputs that more rows than both share are a common case, which new rows repeat.


def originals(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """For each row, the row that it copies, or itself. None if the table holds no notable copies.

    Duplicates are rows with the same inputs. Chance duplicates often differ in their label, and copies never do.
    """
    kinds, _ = pd.factorize(hashes)
    sizes = np.stack(
        [np.bincount(kinds[labels == label], minlength=kinds.max() + 1) for label in range(labels.max() + 1)]
    )
    rows, alike = sizes.sum(axis=1), sizes.sum(axis=0)
    has_duplicates = (alike > 1) & (alike <= max(COMMON_SHARE * rows.sum(), COMMON_ROWS))
    duplicated, mixed = (
        sizes[:, has_duplicates].sum(axis=1),
        sizes[:, has_duplicates & ((sizes > 0).sum(axis=0) > 1)].sum(axis=1),
    )
    if not ((duplicated >= NOTABLE_SHARE * rows) & (mixed <= MIXED_SHARE * (1 - rows / rows.sum()) * duplicated)).any():
        return None
    _, first, inverse = np.unique((labels.max() + 2) * kinds + labels, return_index=True, return_inverse=True)
    return np.where(has_duplicates[kinds], first[inverse], np.arange(len(labels)))


def warning(originals: np.ndarray, splits: np.ndarray) -> str:
    if leaked := np.isin(originals[splits == TEST], originals[np.isin(splits, (TRAIN, VALIDATION))]).sum():
        return (
            f"{leaked:,} of the {(splits == TEST).sum():,} test rows are copies of training or validation rows, which "
            "can flatter the held-out figures. To avoid that, give a dataset.split that keeps copies together."
        )
    repeats = ((originals != np.arange(len(splits))) & (splits != UNUSED)).sum()
    return (
        f"{repeats:,} rows are copies of others, and each lies in the same split as its original. They "
        "count as separate people, so remove them if they are not: the intervals are then too narrow."
    )


def people_warning(people: np.ndarray, splits: np.ndarray, columns: list[str]) -> str:
    """`people` has the first row of each row's person."""
    used = splits != UNUSED
    named = f"Going by {listing(columns)}, {used.sum():,} rows are from {len(np.unique(people[used])):,} people."
    if leaked := np.isin(people[splits == TEST], people[np.isin(splits, (TRAIN, VALIDATION))]).sum():
        return f"{named} dataset.split has {leaked:,} test rows of people seen in training, which flatters the figures."
    return f"{named} Each person's rows lie in one split. The intervals count rows, not people, so they are too narrow."
