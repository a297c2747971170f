"""Each group's value of a metric, with its sampling error, and the gap between the groups."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.definitions import Metric, Pairs, four_counts

FEWEST_ROWS = 20  # A rate over fewer rows is mostly noise, and can tell of one person. No gap or search uses it.
TAIL = 0.025


@dataclass(frozen=True, eq=False)
class Rates:
    """Arrays of [output, attribute, rate, group]."""

    values: np.ndarray  # NaN over no rows.
    sizes: np.ndarray  # The rows that each rests on; with weights, Kish's effective number.
    variances: np.ndarray
    trials: np.ndarray | None  # Of a share: how many unweighted rows would make it as precise.

    @classmethod
    @np.errstate(invalid="ignore", divide="ignore")
    def of(cls, counts: Counts, metric: Metric, pairs: Pairs) -> "Rates":
        sums, squares = (np.stack(four_counts(each, pairs)) for each in (counts.sums, counts.squares))
        values = metric.values(*sums)
        if metric.share is None:
            unit = np.nan_to_num(squares.sum(axis=0) / sums.sum(axis=0))
            slopes = metric.slopes(sums + unit / 2)  # Half a row, so that an outcome never seen is not impossible.
            used = slopes != 0
            sizes = (used * sums).sum(axis=0) ** 2 / (used * squares).sum(axis=0)
            return cls(values, np.nan_to_num(sizes), (slopes**2 * (squares + unit**2 / 2)).sum(axis=0), None)
        (part, whole), (part_squares, whole_squares) = metric.share(*sums), metric.share(*squares)
        sizes = np.nan_to_num(whole / whole_squares * whole)
        chance = (values * sizes + 1) / (sizes + 2)
        # The rarer outcome's weights count for more: they may well differ from the other's.
        inside, outside = (
            np.where(weight > 1e-9 * whole, square / weight, whole_squares / whole)
            for weight, square in ((part, part_squares), (whole - part, whole_squares - part_squares))
        )
        trials = whole / (inside + chance * (outside - inside))
        return cls(values, sizes, chance * (1 - chance) / trials, trials)

    @property
    def enough_rows(self) -> np.ndarray:
        return (self.sizes > FEWEST_ROWS - 1e-6) & ~np.isnan(self.values)

    @property
    def judged(self) -> np.ndarray:
        """The rates that a gap compares. Where none at all has enough rows, that is every one which is defined."""
        usable = self.enough_rows if self.enough_rows.any() else ~np.isnan(self.values)
        return usable & (usable.sum(axis=-1, keepdims=True) > 1)

    @property
    def spreads(self) -> np.ndarray:
        return spreads(self.values, self.judged)

    @property
    def gap(self) -> float:
        return float(widest(self.values, self.judged))

    @property
    @np.errstate(invalid="ignore", divide="ignore")
    def fair(self) -> tuple[np.ndarray, np.ndarray]:
        """The value that the judged groups would share if they did not differ, and each one's variance about it."""
        precisions = np.where(self.judged, 1 / self.variances if self.trials is None else self.trials, 0)
        total = precisions.sum(axis=-1, keepdims=True)
        common = np.nansum(precisions * self.values, axis=-1, keepdims=True) / total
        variances = self.variances if self.trials is None else (common * (1 - common)).clip(min=0) / self.trials
        return common, np.where(self.judged, variances, np.nan)

    @np.errstate(invalid="ignore", divide="ignore")
    def bounds(self, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
        """For a share, Wilson's interval, with a continuity correction that keeps it honest for small cells."""
        z, trials = NormalDist().inv_cdf(1 - tail), self.trials
        if trials is None:
            return self.values - z * np.sqrt(self.variances), self.values + z * np.sqrt(self.variances)

        def bound(sign: int) -> np.ndarray:
            count = np.clip(self.values * trials + sign / 2, 0, trials)
            return (count + z * z / 2 + sign * z * np.sqrt(count * (1 - count / trials) + z * z / 4)) / (trials + z * z)

        return bound(-1), bound(1)


def spreads(values: np.ndarray, judged: Any) -> np.ndarray:
    """Each rate's largest value minus its smallest. One group alone has none, which is not a spread of zero."""
    values = np.where(judged, values, np.nan)
    spread = np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1)
    return np.where((~np.isnan(values)).sum(axis=-1) > 1, spread, np.nan)


def widest(values: np.ndarray, judged: Any = True) -> np.ndarray:
    """The gap: the widest spread of any output, attribute and rate."""
    return np.fmax.reduce(spreads(values, judged), axis=(-3, -2, -1))


@np.errstate(invalid="ignore", divide="ignore")
def correlations(before: Counts, after: Counts, unchanged: Counts, metric: Metric, pairs: Pairs) -> np.ndarray:
    """Of each rate's sampling errors under two models on the same rows, by the delta method."""
    old, new, same = (np.stack(four_counts(each.squares, pairs)) for each in (before, after, unchanged))
    weights = [np.stack(four_counts(each.sums, pairs)) for each in (before, after)]
    unit = old.sum(axis=0) / weights[0].sum(axis=0)
    first, second = (metric.slopes(np.nan_to_num(each + unit)) for each in weights)
    terms = []
    for yes, no in ((0, 2), (1, 3)):  # The rows with the label, and those without.
        both, lost, gained = same[yes], old[yes] - same[yes], new[yes] - same[yes]
        cells = (both, yes, yes), (lost, yes, no), (gained, no, yes), (old[no] - gained, no, no)
        terms += [(squares + unit**2 / 2, first[was], second[now]) for squares, was, now in cells]
    squares, first, second = map(np.stack, zip(*terms, strict=True))
    variances = (squares * first**2).sum(axis=0) * (squares * second**2).sum(axis=0)
    return np.nan_to_num((squares * first * second).sum(axis=0) / np.sqrt(variances))
