"""What the inputs tell of the protected columns: copies of them, and how well the rest predict the group."""

import warnings

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_neufair.tabular.features.text import Categories

SAMPLE_ROWS = 5_000
VALUES_A_GROUP = 5
SLIPS = 0.05  # The share of the errors of guessing blindly that a copy may still make.


def copies_of(protected: str, table: pd.DataFrame) -> list[str]:
    """The other columns that equal the protected one, follow from it, or give it away: a code, a band or a title."""
    table = table.iloc[:: max(1, len(table) // SAMPLE_ROWS)]
    original = Categories(table[protected]).codes
    found = []
    for name, column in table.drop(columns=protected).items():
        codes = pd.factorize(column.astype("str").str.strip().str.lower())[0] + 1  # A blank can say as much as a word.
        pair = codes[original >= 0], original[original >= 0]
        # A column with many more values, such as hours worked, is a proxy and not a recoding.
        is_code = len(np.unique(codes)) <= VALUES_A_GROUP * len(np.unique(original))
        if column.equals(table[protected]) or _determines(*pair[::-1]) or (is_code and _determines(*pair)):
            found.append(name)
    return found


def _determines(given: np.ndarray, wanted: np.ndarray) -> bool:
    """Whether each value of `given` goes with one of `wanted`, judged on the rows that repeat a value."""
    pairs = pd.DataFrame({"given": given, "wanted": wanted}).value_counts()
    repeats = 1 - len(np.unique(given)) / max(len(given), 1)
    blind_errors = repeats * (len(wanted) - np.bincount(wanted).max(initial=0))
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
