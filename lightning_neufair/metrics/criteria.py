"""What is to be made equal between groups, and what must hold meanwhile."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_neufair.metrics.counts import SCORES, Counts
from lightning_neufair.metrics.definitions import METRICS, Metric, Pairs, four_counts
from lightning_neufair.metrics.rates import Rates
from lightning_neufair.support.checks import check_choice, check_number, in_words, listing
from lightning_neufair.support.errors import InputError

# What `hold` can name. AUC and the squared error need the model's scores, and the rest only the counts.
SCORE_TITLES = {name: name.replace("_", " ") for name in SCORES} | {"f1": "F1", "auc": "AUC", "mse": "squared error"}
DEFAULT_HOLD = ("f1", "accuracy", "balanced_accuracy")
DEFAULT_METRIC = "equalized_odds"


@dataclass(frozen=True)
class Criteria:
    metric: Metric = METRICS[DEFAULT_METRIC]
    favorable: int | None = None  # None where it was not said. Equal opportunity is then about label 1.
    hold: tuple[str, ...] = DEFAULT_HOLD
    task: str | None = None  # None until the first batch has told.

    def __post_init__(self) -> None:
        if self.favorable is not None:
            object.__setattr__(self, "favorable", self._checked_favorable(self.favorable))
        if not self.hold:
            raise InputError(f"hold must name one score or more, from {listing(self.holdable)}.")
        for name in self.hold:
            check_choice(f"hold (for a {self.task} task)" if self.task else "hold", name, self.holdable)

    def _checked_favorable(self, favorable: Any) -> int:
        favorable = int(favorable) if isinstance(favorable, bool | np.bool_) else favorable
        if self.task in (None, "multiclass"):
            check_number("favorable (a label)", favorable, 0, whole=True)
        else:
            check_choice("favorable", favorable, (0, 1))
        return int(favorable)

    def check_favorable(self, classes: int) -> None:
        check_number("favorable (a label)", self.favorable or 0, 0, classes - 1)

    @property
    def holdable(self) -> list[str]:
        if self.task == "regression":
            return ["mse"]
        return [
            name for name in SCORE_TITLES if name != "mse" and (name, self.task) != ("selection_rate", "multiclass")
        ]

    @property
    def title(self) -> str:
        return self.metric.title

    @property
    def hold_title(self) -> str:
        return in_words([SCORE_TITLES[name] for name in self.hold])

    def pairs(self, classes: int) -> Pairs:
        return self.metric.pairs(classes, self.favorable)

    def values(self, counts: Any) -> Any:
        """The compared rates of a table or a stack, as [output, attribute, rate, group]."""
        return self.metric.values(*four_counts(counts, self.pairs(counts.shape[-1])))

    def rates(self, counts: Counts) -> Rates:
        return Rates.of(counts, self.metric, self.pairs(counts.rows.shape[-1]))
