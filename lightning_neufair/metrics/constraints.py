"""The bounds that a repaired model's scores must stay within."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.criteria import SCORES

# The share of its balanced accuracy over chance that every repair keeps, whatever `hold` and `t` are. Where most
# labels are 1, saying yes to everyone would otherwise keep F1 and accuracy, and have no gap.
SKILL_KEPT = 2 / 3
# The selection rate may move by this many times 1 - t, or by the least drift, as a share of the rarer decision.
DRIFT_PER_LOSS, LEAST_DRIFT = 5.0, 0.1


class Constraint(NamedTuple):
    """Bounds on one score of the counts table."""

    score: str
    low: float
    high: float
    unit: float  # What a violation is measured against.

    @classmethod
    def holding(cls, score: str, original: float, t: float) -> "Constraint":
        """Keep `t` of a score. The selection rate has no better direction, so it is held from both sides."""
        return cls(score, t * original, original / t if score == "selection_rate" else math.inf, max(original, 1e-9))

    def allows(self, value: Any) -> Any:
        return (value >= self.low) & (value <= self.high)


def constraints_for(
    counts: np.ndarray, hold: Sequence[str], t: float, keep_operating_point: bool = False
) -> list[Constraint]:
    """The constraints on a repair of the model with these counts. A floor on AUC is not among them."""
    with np.errstate(invalid="ignore"):
        original = {name: float(table.score(counts, kind)) for name, kind in SCORES.items()}
    found = [Constraint.holding(name, original[name], t) for name in hold if name in SCORES]
    skill = original["balanced_accuracy"] - 0.5
    found.append(Constraint("balanced_accuracy", 0.5 + min(skill, SKILL_KEPT * skill), math.inf, max(4 * skill, 0.01)))
    if keep_operating_point:
        rate = original["selection_rate"]
        rarer = max(min(rate, 1 - rate), 1e-9)
        drift = max(LEAST_DRIFT, DRIFT_PER_LOSS * (1 - t)) * rarer
        found.append(Constraint("selection_rate", rate - drift, rate + drift, DRIFT_PER_LOSS * rarer))
    return found


@np.errstate(invalid="ignore")
def satisfied(constraints: Sequence[Constraint], counts: np.ndarray) -> Any:
    """Whether a table, or each of a stack, is within all the bounds."""
    return np.all([each.allows(table.score(counts, SCORES[each.score])) for each in constraints], axis=0)
