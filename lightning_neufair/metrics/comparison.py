"""The comparison of two models on the same rows."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_neufair.metrics import noise
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.constraints import Constraint
from lightning_neufair.metrics.counts import SCORES, Counts, is_constant, pooled
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS
from lightning_neufair.metrics.intervals import Interval, Intervals, gap_intervals, score_intervals
from lightning_neufair.metrics.model_metrics import Metrics
from lightning_neufair.metrics.rates import FEWEST_ROWS, Rates, correlations
from lightning_neufair.metrics.scores import ScoreQuality


class Changes(NamedTuple):
    """How many of a group's decisions changed.

    To gain is to get the favourable decision. Without one, it is to get the decision 1, or of many the right one.
    """

    changed: int
    gained: int
    lost: int


class CustomRates(NamedTuple):
    """All that is needed of a user's own metric, so that a result can do without its code."""

    before: Rates
    after: Rates
    threshold_only: Rates | None
    correlations: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The model before and after the repair, on the same rows."""

    counts: tuple[Counts, Counts, Counts]  # Before, after, and of the decisions that did not change.
    axes: Axes
    criteria: Criteria
    quality: tuple[ScoreQuality, ScoreQuality]
    held_out: bool
    repaired: bool
    threshold_counts: Counts | None = None  # Of a binary task.
    error_intervals: Intervals | None = None  # Of a regression's squared error.
    custom: CustomRates | None = None  # Only as it was loaded.

    def __repr__(self) -> str:
        return f"Comparison(rows={self.rows}, held_out={self.held_out}, before={self.before}, after={self.after})"

    @cached_property
    def before(self) -> Metrics:
        return Metrics(self.counts[0], self.axes, self.criteria, self.quality[0], self.custom and self.custom.before)

    @cached_property
    def after(self) -> Metrics:
        return Metrics(self.counts[1], self.axes, self.criteria, self.quality[1], self.custom and self.custom.after)

    @cached_property
    def threshold_only(self) -> Metrics | None:
        """The unrepaired model with one global threshold, chosen on the searched rows under the same floor."""
        stored = self.custom and self.custom.threshold_only
        counts = self.threshold_counts
        return None if counts is None else Metrics(counts, self.axes, self.criteria, stored=stored)

    @property
    def groups(self) -> list[Hashable]:
        return list(self.axes.places)

    @property
    def rows(self) -> int:
        return self.counts[0].size

    @property
    def changed(self) -> int:
        """How many decisions differ. A row has one for each label or cut."""
        return int(pooled(self.counts[0].rows - self.counts[2].rows).sum())

    @property
    def changed_share(self) -> float:
        return float(1 - pooled(self.counts[2].sums).sum() / pooled(self.counts[0].sums).sum())

    @cached_property
    def changes(self) -> dict[Hashable, Changes | None]:
        """None for a group of so few rows that this would tell of one person."""
        before, after, unchanged = (each.rows.sum(axis=0).astype(int) for each in self.counts)
        classes, favorable = before.shape[-1], self.criteria.favorable
        good = (
            np.eye(classes)
            if favorable is None and classes > 2
            else np.eye(classes)[1 if favorable is None else favorable]
        )
        sums = [(before - unchanged), (after - unchanged) * good, (before - unchanged) * good]
        return {
            group: Changes(*(int(each[place].sum()) for each in sums))
            if self.before.rates[group].rows >= FEWEST_ROWS
            else None
            for group, place in self.axes.places.items()
        }

    @property
    def worse_off(self) -> list[Hashable]:
        """Groups that get the favourable decision less often: overall, or when it is the right one.

        It is empty if no outcome was named as favourable.
        """
        pairs = ((group, self.before.rates[group], self.after.rates[group]) for group in self.groups)
        return [
            group
            for group, before, after in pairs
            if after.favorable_rate < before.favorable_rate - 1e-12
            or after.opportunity_rate < before.opportunity_rate - 1e-12
        ]

    def is_within(self, max_gap: float) -> bool:
        return self.after.gap <= max_gap + 1e-12 and not (is_constant(self.counts[1]) or self.after.is_nearly_constant)

    def floors_held(self, t: float) -> dict[str, bool]:
        """Whether these rows keep `t` of each score in `hold`, for every label."""
        return {
            name: bool(Constraint.holding(name, self.before.by_output(name), t).allows(self.after.by_output(name)))
            for name in self.criteria.hold
        }

    @cached_property
    def noise_floors(self) -> dict[str, float]:
        """For each metric, the mean gap of a perfectly fair model with the repaired model's overall rates."""
        return {name: noise.noise_floor(rates, self.criteria.task) for name, rates in self.after.compared.items()}

    @cached_property
    def noise_floor(self) -> float:
        return noise.noise_floor(self.after.compared[self.criteria.metric.name], self.criteria.task)

    def correlations(self, name: str) -> np.ndarray:
        if self.custom and name not in METRICS:
            return self.custom.correlations
        metric = METRICS.get(name, self.criteria.metric)
        return correlations(*self.counts, metric, metric.pairs(self.counts[0].rows.shape[-1], self.criteria.favorable))

    @cached_property
    def intervals(self) -> dict[str, Intervals]:
        """95% intervals under "gap", each metric's name and each score's name."""
        found = {
            name: gap_intervals(rates, self.after.compared[name], self.correlations(name))
            for name, rates in self.before.compared.items()
        }
        found["gap"] = found[self.criteria.metric.name]
        found |= {"mse": self.error_intervals} if self.error_intervals else score_intervals(*self.counts, list(SCORES))
        if not self.repaired:
            return {name: Intervals(each.before, each.before, Interval(0.0, 0.0)) for name, each in found.items()}
        return found if self.held_out else {name: Intervals(each.before) for name, each in found.items()}
