"""What the inputs tell of the protected columns: copies of them, and how well the rest predict the group."""

import warnings

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_neufair.tabular.features.text import Categories

SAMPLE_ROWS = 5_000
ROWS_A_VALUE = 10
SLIPS = 0.01  # The share of the errors of guessing blindly that a copy may still make.


def copies_of(protected: str, table: pd.DataFrame) -> list[str]:
    """The other columns that equal the protected one, follow from it, or give it away: a code, a band or a title."""
    table = table.iloc[:: max(1, len(table) // SAMPLE_ROWS)]
    original = Categories(table[protected]).codes
    found = []
    for name, column in table.drop(columns=protected).items():
        codes = pd.factorize(column.astype("str").str.strip().str.lower())[0]
        known = (codes >= 0) & (original >= 0)
        pair = codes[known], original[known]
        if known.mean() > 0.5 and (column.equals(table[protected]) or _determines(*pair) or _determines(*pair[::-1])):
            found.append(name)
    return found


def _determines(given: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether each value of `given` goes with one of `wanted`. Values that seldom repeat would do so by chance."""
    if len(np.unique(given)) > len(given) / ROWS_A_VALUE:
        return False
    pairs = pd.DataFrame({"given": given, "wanted": wanted}).value_counts()
    blind_errors = len(wanted) - np.bincount(wanted).max(initial=0)
    return bool(blind_errors >= 10 and len(wanted) - pairs.groupby("given").max().sum() <= SLIPS * blind_errors)


def group_accuracy(training: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> float | None:
    """The balanced accuracy with which a linear model tells the group from the inputs, given (inputs, groups)."""
    from sklearn.linear_model import RidgeClassifier  # Repairing and scoring do not wait for this import.
    from sklearn.metrics import balanced_accuracy_score

    (inputs, groups), (new_inputs, new_groups) = (
        (each[numbers >= 0].numpy(), numbers[numbers >= 0].numpy()) for each, numbers in (training, validation)
    )
    if len(set(groups)) < 2 or not len(new_groups):
        return None
    with warnings.catch_warnings(action="ignore"):  # About rare groups, and inputs that repeat others.
        model = RidgeClassifier(class_weight="balanced").fit(inputs, groups)
        return float(balanced_accuracy_score(new_groups, model.predict(new_inputs)))
