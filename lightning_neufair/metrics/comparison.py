"""One model's metrics on one set of rows, and the comparison of two models on the same rows."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics import noise
from lightning_neufair.metrics.criteria import EVERYONE, METRICS, NEGATIVES, POSITIVES, SCORES, Criteria
from lightning_neufair.metrics.intervals import Interval, Intervals, gap_intervals, score_intervals
from lightning_neufair.metrics.scores import ScoreQuality


@dataclass(frozen=True)
class GroupRates:
    """A group's size and rates. A rate over no rows is NaN."""

    rows: int
    positives: int
    negatives: int
    tpr: float
    fpr: float
    selection_rate: float  # The share given the decision 1.
    favorable_rate: float  # The share given the favourable decision; NaN if none was named.
    opportunity_rate: float  # The same, among those whose true outcome is favourable.


class Metrics:
    """Gaps, scores and each group's rates, all as fractions."""

    @np.errstate(invalid="ignore")
    def __init__(
        self, counts: np.ndarray, groups: list[Hashable], criteria: Criteria, quality: ScoreQuality | None = None
    ) -> None:
        def favoured(group: int, stratum: tuple[int, int]) -> float:
            if criteria.favorable is None:
                return np.nan
            return float(table.rate(counts if criteria.favorable else counts[:, :, ::-1], group, stratum))

        self.counts = counts
        self.gaps = {metric: Criteria(metric, criteria.favorable).gap_or_nan(counts) for metric in METRICS}
        self.gap = self.gaps[criteria.metric]
        self.fpr_gap, self.tpr_gap = (Criteria("equal_opportunity", label).gap_or_nan(counts) for label in (0, 1))
        self.f1, self.accuracy, self.balanced_accuracy, self.precision, self.recall, self.selection_rate = (
            float(table.score(counts, kind)) for kind in SCORES.values()
        )
        self.auc = quality.auc if quality else np.nan
        self.calibration_error = quality.calibration_error if quality else np.nan
        self.rates = {
            name: GroupRates(
                rows=int(counts[group].sum()),
                positives=int(counts[group, 1].sum()),
                negatives=int(counts[group, 0].sum()),
                tpr=float(table.rate(counts, group, POSITIVES)),
                fpr=float(table.rate(counts, group, NEGATIVES)),
                selection_rate=float(table.rate(counts, group, EVERYONE)),
                favorable_rate=favoured(group, EVERYONE),
                opportunity_rate=favoured(group, criteria.deserving),
            )
            for group, name in enumerate(groups)
        }
        shares = [rates.favorable_rate for rates in self.rates.values() if rates.rows]
        # The ratio of the four-fifths rule.
        self.impact_ratio = min(shares) / max(shares) if len(shares) > 1 and max(shares) else np.nan

    def __repr__(self) -> str:
        return f"Metrics(gap={self.gap:.4f}, f1={self.f1:.4f}, accuracy={self.accuracy:.4f})"

    def __eq__(self, other: object) -> bool:
        same_groups = isinstance(other, Metrics) and list(self.rates) == list(other.rates)
        return same_groups and np.array_equal(self.counts, other.counts)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The model before and after the repair, on the same rows."""

    joint: np.ndarray  # [group, label, decision before, decision after]
    groups: list[Hashable]
    criteria: Criteria
    quality: tuple[ScoreQuality, ScoreQuality]
    threshold_counts: np.ndarray
    held_out: bool
    repaired: bool

    def __repr__(self) -> str:
        return f"Comparison(rows={self.rows}, held_out={self.held_out}, before={self.before}, after={self.after})"

    @cached_property
    def before(self) -> Metrics:
        return Metrics(self.joint.sum(axis=3), self.groups, self.criteria, self.quality[0])

    @cached_property
    def after(self) -> Metrics:
        return Metrics(self.joint.sum(axis=2), self.groups, self.criteria, self.quality[1])

    @cached_property
    def threshold_only(self) -> Metrics:
        """The unrepaired model with one global threshold, chosen on the searched rows under the same floor."""
        return Metrics(self.threshold_counts, self.groups, self.criteria)

    @property
    def rows(self) -> int:
        return int(self.joint.sum())

    @property
    def changed(self) -> int:
        """How many decisions differ."""
        return int(self.joint[..., 0, 1].sum() + self.joint[..., 1, 0].sum())

    @property
    def worse_off(self) -> list[Hashable]:
        """Groups that get the favourable decision less often: overall, or when it is the right one.

        It is empty if no outcome was named as favourable.
        """
        pairs = ((group, self.before.rates[group], self.after.rates[group]) for group in self.groups)
        return [
            group
            for group, before, after in pairs
            if after.favorable_rate < before.favorable_rate or after.opportunity_rate < before.opportunity_rate
        ]

    @cached_property
    def noise_floors(self) -> dict[str, float]:
        """For each metric, the mean gap of a perfectly fair model with the repaired model's overall rates."""
        favorable = self.criteria.favorable
        return {metric: noise.noise_floor(self.after.counts, Criteria(metric, favorable)) for metric in METRICS}

    @property
    def noise_floor(self) -> float:
        return self.noise_floors[self.criteria.metric]

    @cached_property
    def intervals(self) -> dict[str, Intervals]:
        """95% intervals under "gap", each metric's name and each score's name."""
        found = {metric: gap_intervals(self.joint, Criteria(metric, self.criteria.favorable)) for metric in METRICS}
        found |= {name: score_intervals(self.joint, kind) for name, kind in SCORES.items()}
        found["gap"] = found[self.criteria.metric]
        if not self.repaired:
            return {name: Intervals(each.before, each.before, Interval(0.0, 0.0)) for name, each in found.items()}
        return found if self.held_out else {name: Intervals(each.before) for name, each in found.items()}
