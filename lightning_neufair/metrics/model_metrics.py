"""One model's metrics on one set of rows."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.counts import SCORES, Counts, scores_by_output
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS, Pairs
from lightning_neufair.metrics.rates import FEWEST_ROWS, Rates
from lightning_neufair.metrics.scores import ScoreQuality, defined_mean

NEARLY_CONSTANT = 0.01  # The share of the rarer decision.


@dataclass(frozen=True)
class GroupRates:
    """A group's size and rates. With several labels, cuts or classes, a rate is their mean.

    A rate over too few rows is NaN, and so that no one's outcome can be read off, so are the counts beside it.
    """

    rows: int
    positives: int | None  # Of a binary task.
    negatives: int | None
    tpr: float
    fpr: float
    precision: float
    selection_rate: float  # The share given the decision 1.
    favorable_rate: float  # The share given the favourable decision; NaN if none was named.
    opportunity_rate: float  # The same, among those whose true outcome is favourable.


class Metrics:
    """Gaps, scores and each group's rates, all as fractions. With several labels, a score is their mean."""

    def __init__(
        self,
        counts: Counts,
        axes: Axes,
        criteria: Criteria,
        quality: ScoreQuality = ScoreQuality(),  # noqa: B008 (frozen)
        stored: Rates | None = None,
    ) -> None:
        """`stored` has the rates of a user's own metric, whose code a loaded result lacks."""
        self.counts, self.axes, self.criteria, self.quality = counts, axes, criteria, quality
        known = METRICS if axes.labelled else ["demographic_parity"]
        self.compared = {name: replace(criteria, metric=METRICS[name]).rates(counts) for name in known}
        if criteria.metric.name not in METRICS:
            self.compared[criteria.metric.name] = stored or criteria.rates(counts)
        self.gaps = {name: rates.gap for name, rates in self.compared.items()}
        self.gap = self.gaps[criteria.metric.name]
        self.tpr_gap = replace(criteria, metric=METRICS["equal_opportunity"], favorable=None).rates(counts).gap
        self.fpr_gap = self.gaps.get("false_positive_rate", np.nan)
        self.f1, self.accuracy, self.balanced_accuracy, self.precision, self.recall, self.selection_rate = (
            defined_mean(self.by_output(name)) for name in SCORES
        )
        self.auc, self.calibration_error, self.mse = quality.auc, quality.calibration_error, quality.mse

    def by_output(self, score: str) -> np.ndarray:
        if not self.axes.labelled and score != "selection_rate":
            return np.array([np.nan])
        if score in SCORES:
            return scores_by_output(self.counts.sums, score)
        return np.array((score == "auc" and self.quality.aucs) or [getattr(self.quality, score)])

    @property
    def is_nearly_constant(self) -> bool:
        """Whether it gives one decision to nearly all, and shows no skill. It then has no gap to speak of."""
        return min(self.selection_rate, 1 - self.selection_rate) < NEARLY_CONSTANT and self.balanced_accuracy < 0.55

    @property
    def attribute_gaps(self) -> dict[str | None, float]:
        spreads = np.fmax.reduce(self.compared[self.criteria.metric.name].spreads, axis=(0, 2))
        return dict(zip(self.axes.by_attribute, spreads.tolist(), strict=True))

    @cached_property
    def rates(self) -> dict[Hashable, GroupRates]:
        classes, favorable = self.counts.rows.shape[-1], self.criteria.favorable
        each = METRICS["demographic_parity"].pairs(classes, None)
        good = (np.array([favorable or 0]),) * 2
        names = {"tpr": "equal_opportunity", "fpr": "false_positive_rate", "precision": "predictive_parity"}
        columns = {name: self._mean_rates(metric, each) for name, metric in names.items()}
        columns["selection_rate"] = self._mean_rates("demographic_parity", each) * (1 if classes == 2 else np.nan)
        for name, metric in (("favorable_rate", "demographic_parity"), ("opportunity_rate", "equal_opportunity")):
            columns[name] = self._mean_rates(metric, good) * (np.nan if favorable is None else 1)
        found = {}
        for group, place in self.axes.places.items():
            sizes = self.counts.rows[:, *place].sum(axis=-1).astype(int)
            is_shown = (
                self.axes.labelled
                and sizes.shape == (1, 2)
                and sizes.sum() >= FEWEST_ROWS
                and not (0 < sizes.min() < FEWEST_ROWS)
            )
            negatives, positives = sizes[0].tolist() if is_shown else (None, None)
            values = {name: float(column[place]) for name, column in columns.items()}
            found[group] = GroupRates(int(sizes.sum(axis=1).max()), positives, negatives, **values)
        return found

    @cached_property
    def impact_ratio(self) -> float:
        """The ratio of the four-fifths rule, for the attribute where it is lowest."""
        return np.nan if self.criteria.favorable is None else self._lowest_ratio(self.criteria.favorable)

    @cached_property
    def selection_ratio(self) -> float:
        """The same for the decision 1, whether or not that is the favourable one."""
        return self._lowest_ratio(1) if self.counts.rows.shape[-1] == 2 else np.nan

    @np.errstate(invalid="ignore")
    def _lowest_ratio(self, decision: int) -> float:
        rates = Rates.of(self.counts, METRICS["demographic_parity"], (np.array([decision]),) * 2)
        shares = np.where(rates.judged, rates.values, np.nan)
        if self.criteria.task == "regression":  # The usual rule there is about those above the median.
            shares = shares[len(shares) // 2]
        return float(np.fmin.reduce(np.fmin.reduce(shares, axis=-1) / np.fmax.reduce(shares, axis=-1), axis=None))

    @np.errstate(invalid="ignore")
    def _mean_rates(self, metric: str, pairs: Pairs) -> np.ndarray:
        """As [attribute, group], over the outputs and classes that have enough rows."""
        rates = Rates.of(self.counts, METRICS[metric], pairs)
        shown = rates.enough_rows & (self.axes.labelled or metric == "demographic_parity")
        return np.where(shown, rates.values, 0).sum(axis=(0, 2)) / shown.sum(axis=(0, 2))

    def __repr__(self) -> str:
        scores = ("mse",) if self.criteria.task == "regression" else ("f1", "accuracy")
        return f"Metrics({', '.join(f'{name}={getattr(self, name):.4f}' for name in ('gap', *scores))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metrics) and self.axes.groups == other.axes.groups and self.counts == other.counts
