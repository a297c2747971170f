"""The bounds that a repaired model's scores must stay within."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_neufair.metrics.counts import SCORES, pooled, scores_by_output

# The share of its skill over chance that every repair keeps, whatever `hold` and `t` are. Where most
# labels are 1, saying yes to everyone would otherwise keep F1 and accuracy, and have no gap.
SKILL_KEPT = 2 / 3
# The selection rate may move by this many times 1 - t, or by the least drift, as a share of the rarer decision.
DRIFT_PER_LOSS, LEAST_DRIFT = 5.0, 0.1
ERROR_PER_LOSS = 1.25  # The squared error may grow by this many times 1 - t: by default, 2.5%.


class Constraint(NamedTuple):
    """Bounds on one score, for each output. A score that was undefined has NaN for bounds, which allow anything."""

    score: str
    low: Any
    high: Any
    unit: Any  # What a violation is measured against.

    @classmethod
    def holding(cls, score: str, original: Any, t: float) -> "Constraint":
        """Keep `t` of a score. The selection rate has no better direction, so it is held from both sides."""
        if score == "mse":
            return cls(score, -np.inf, original * (1 + ERROR_PER_LOSS * (1 - t)), np.maximum(original, 1e-30))
        high = original / t if score == "selection_rate" else np.inf
        return cls(score, t * original, high, np.maximum(original, 1e-9))

    def allows(self, values: Any) -> Any:
        """`values` has the outputs on its last axis."""
        return np.all((values >= self.low) & (values <= self.high) | np.isnan(self.unit), axis=-1)


def constraints_for(
    counts: np.ndarray, hold: Sequence[str], t: float, keep_operating_point: bool = False
) -> list[Constraint]:
    """The constraints on the counts of a repair of this model. A regression has none: its floor is on the errors."""
    if "mse" in hold:
        return []
    found = [Constraint.holding(name, scores_by_output(counts, name), t) for name in hold if name in SCORES]
    chance = 1 / (pooled(counts).sum(axis=-1) > 0).sum(axis=-1).clip(min=2)
    skill = scores_by_output(counts, "balanced_accuracy") - chance
    floor = chance + np.minimum(skill, SKILL_KEPT * skill)
    found.append(Constraint("balanced_accuracy", floor, np.inf, np.maximum(4 * skill, 0.01)))
    if keep_operating_point and counts.shape[-1] == 2:
        rate = scores_by_output(counts, "selection_rate")
        rarer = np.minimum(rate, 1 - rate)
        rarer = np.where(rarer > 0, rarer, np.nan)  # One of several labels may never be given.
        drift = max(LEAST_DRIFT, DRIFT_PER_LOSS * (1 - t)) * rarer
        found.append(Constraint("selection_rate", rate - drift, rate + drift, DRIFT_PER_LOSS * rarer))
    return found


def error_constraint(mse: float, variance: float, t: float) -> Constraint:
    """A regression's squared error is held, and it keeps its share of the variance explained."""
    held = Constraint.holding("mse", np.array([mse]), t)
    return held._replace(high=held.high.clip(max=mse + (1 - SKILL_KEPT) * max(variance - mse, 0)))


def satisfied(constraints: Sequence[Constraint], counts: np.ndarray) -> Any:
    """Whether a table, or each of a stack, is within all the bounds."""
    return np.all([each.allows(scores_by_output(counts, each.score)) for each in constraints], axis=0)
