"""What is to be made equal between groups, and what must hold meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_neufair.metrics import counts as table
from lightning_neufair.support.checks import check_choice, in_words, listing
from lightning_neufair.support.errors import InputError

# A stratum marks the labels whose rows a rate is taken over.
Stratum = tuple[int, int]
NEGATIVES, POSITIVES, EVERYONE = (1, 0), (0, 1), (1, 1)
# Each metric's strata, given the stratum of people whose true outcome is the favourable one.
METRICS: dict[str, Callable[[Stratum], tuple[Stratum, ...]]] = {
    "equalized_odds": lambda _: (NEGATIVES, POSITIVES),
    "equal_opportunity": lambda deserving: (deserving,),
    "demographic_parity": lambda _: (EVERYONE,),
}
SCORES = {
    "f1": table.F1,
    "accuracy": table.ACCURACY,
    "balanced_accuracy": table.BALANCED_ACCURACY,
    "precision": table.PRECISION,
    "recall": table.RECALL,
    "selection_rate": table.SELECTION_RATE,
}
# What `hold` can name. AUC needs the model's scores, and the rest only the counts.
SCORE_TITLES = {name: name.replace("_", " ") for name in SCORES} | {"f1": "F1", "auc": "AUC"}
DEFAULT_HOLD = ("f1", "accuracy", "balanced_accuracy")


@dataclass(frozen=True)
class Criteria:
    metric: str = "equalized_odds"
    favorable: int | None = None  # None where it was not said. Equal opportunity is then about label 1.
    hold: tuple[str, ...] = DEFAULT_HOLD

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, METRICS)
        if self.favorable is not None:
            check_choice("favorable", self.favorable, (0, 1))
            object.__setattr__(self, "favorable", int(self.favorable))  # It may be a bool or a NumPy integer.
        if not self.hold:
            raise InputError(f"hold must name one score or more, from {listing(SCORE_TITLES)}.")
        for name in self.hold:
            check_choice("hold", name, SCORE_TITLES)

    @property
    def title(self) -> str:
        return self.metric.replace("_", " ")

    @property
    def hold_title(self) -> str:
        return in_words([SCORE_TITLES[name] for name in self.hold])

    @property
    def deserving(self) -> Stratum:
        """The stratum of people whose true outcome is the favourable one."""
        return NEGATIVES if self.favorable == 0 else POSITIVES

    @property
    def strata(self) -> tuple[Stratum, ...]:
        return METRICS[self.metric](self.deserving)

    def selected_and_totals(self, counts: np.ndarray) -> np.ndarray:
        """Return the numerators and denominators of the compared rates, as [2, stratum, group]."""
        return np.stack([table.selected_and_total(counts, slice(-1), stratum) for stratum in self.strata], axis=1)

    def is_defined(self, counts: np.ndarray) -> bool:
        """Whether some rate can be compared between two groups."""
        return bool(((self.selected_and_totals(counts)[1] > 0).sum(axis=1) > 1).any())

    def without_small_cells(self, counts: np.ndarray, fewest_rows: int) -> np.ndarray:
        """Empty the cells of the rates over too few rows, unless that leaves nothing to compare."""
        small = np.array(self.strata).T @ (self.selected_and_totals(counts)[1] < fewest_rows)
        kept = counts.copy()
        kept[:-1][small.T > 0] = 0
        return kept if self.is_defined(kept) else counts

    def gap_or_nan(self, counts: np.ndarray) -> float:
        """One group alone has no gap, which is not a gap of zero."""
        return float(self.gap(counts)) if self.is_defined(counts) else np.nan

    @np.errstate(invalid="ignore")
    def gap(self, counts: np.ndarray) -> Any:
        return table.gap(counts, self.strata)
