"""95% intervals from the counts table, at a cost that does not depend on the number of rows."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lightning_neufair.metrics.counts import Counts, pooled, score
from lightning_neufair.metrics.definitions import four_counts
from lightning_neufair.metrics.rates import TAIL, Rates

DRAWS, DRAWN_VALUES = (400, 2000), 500_000


class Interval(NamedTuple):
    low: float
    high: float


UNDEFINED = Interval(np.nan, np.nan)


@dataclass(frozen=True)
class Intervals:
    """Intervals for one figure. `after` and `change` are None where they would not be valid."""

    before: Interval
    after: Interval | None = None
    change: Interval | None = None


def _pairwise(values: np.ndarray, sign: int) -> np.ndarray:
    return values[..., :, None] + sign * values[..., None, :]


def _compared(rates: Rates) -> np.ndarray:
    judged = rates.judged
    return judged[..., :, None] & judged[..., None, :] & ~np.eye(judged.shape[-1], dtype=bool)


def gap_interval(rates: Rates) -> Interval:
    """Bound the largest difference between two groups through Newcombe's interval for each difference.

    Picking the largest biases the gap upward, so the lower bound shares its error rate among all the
    differences. The upper bound needs only the truly largest difference to be covered.
    """
    differences, pairs = _pairwise(rates.values, -1), _compared(rates)
    if not pairs.any():
        return UNDEFINED

    def margins(tail: float) -> np.ndarray:
        low, high = rates.bounds(tail)
        return np.hypot((rates.values - low)[..., :, None], (high - rates.values)[..., None, :])

    lowest = (differences - margins(TAIL / pairs.sum()))[pairs].max()
    highest = (differences + margins(TAIL).swapaxes(-1, -2))[pairs].max()
    return Interval(max(float(lowest), 0.0), min(float(highest), math.inf if rates.trials is None else 1.0))


def _most_that_gap_rises(first: Rates, second: Rates, correlations: np.ndarray) -> float:
    """An upper bound on the second gap minus the first.

    The first gap is at least any one difference between two groups. So each difference of the second model is
    set against the same difference of the first, which cancels most of the noise, and against the first's
    most surely large. Choosing that one, and the tighter of the two bounds, shares out the error rate. Taking the
    worst over the second model's differences does not, as only the truly largest needs to be covered.
    """
    covariance = np.nan_to_num(correlations * np.sqrt(first.variances * second.variances))
    was, now, old_pairs = _pairwise(first.values, -1), _pairwise(second.values, -1), _compared(first)
    z_same, z_largest = (NormalDist().inv_cdf(1 - tail) for tail in (TAIL / 2, TAIL / old_pairs.sum()))
    old_variances = _pairwise(first.variances, 1)
    surely = np.where(old_pairs, was - z_largest * np.sqrt(old_variances), -np.inf)
    *rate, higher, lower = largest = np.unravel_index(surely.argmax(), was.shape)
    shared = np.zeros_like(covariance)
    shared[*rate, [higher, lower]] = covariance[*rate, [higher, lower]] * [1, -1]
    same = now - was + z_same * np.sqrt(_pairwise(first.variances + second.variances - 2 * covariance, 1))
    variance = _pairwise(second.variances, 1) + old_variances[largest] - 2 * _pairwise(shared, -1)
    bounds = np.fmin(np.where(old_pairs, same, np.nan), now - was[largest] + z_largest * np.sqrt(variance))
    return float(bounds[_compared(second)].max())


@np.errstate(invalid="ignore", divide="ignore")
def gap_intervals(before: Rates, after: Rates, correlations: np.ndarray) -> Intervals:
    """Intervals for the gap before and after, and for its change, paired over the same rows."""
    change = UNDEFINED
    if before.judged.any() and after.judged.any():
        low, high = (
            -_most_that_gap_rises(after, before, correlations),
            _most_that_gap_rises(before, after, correlations),
        )
        change = Interval(low, high) if before.trials is None else Interval(max(low, -1.0), min(high, 1.0))
    return Intervals(gap_interval(before), gap_interval(after), change)


def _joint(before: np.ndarray, after: np.ndarray, unchanged: np.ndarray) -> np.ndarray:
    """All rows as [output, class, has the label, had the decision, has the decision]."""
    classes = np.arange(before.shape[-1])
    old, new, same = (
        np.stack(four_counts(np.stack([pooled(each)] * 2, axis=1), (classes, classes)))[..., 0]
        for each in (before, after, unchanged)
    )
    both = same[1::-1]
    lost, gained = old[1::-1] - both, new[1::-1] - both
    return np.moveaxis(np.array([[old[:1:-1] - gained, gained], [lost, both]]), (0, 1, 2), (3, 4, 2)).clip(min=0)


@np.errstate(invalid="ignore", divide="ignore")
def score_intervals(before: Counts, after: Counts, unchanged: Counts, names: list[str]) -> dict[str, Intervals]:
    """From plausible versions of each class's table of label, decision before and decision after.

    Half a row is added to each outcome, so that one never seen is not taken for impossible.
    """
    is_binary, parts = before.rows.shape[-1] == 2, (before, after, unchanged)
    sums, squares = _joint(*(each.sums for each in parts)), _joint(*(each.squares for each in parts))
    if is_binary:
        sums, squares = sums[:, 1:], squares[:, 1:]
    unit = np.where(sums > 1e-9 * sums.max(), squares / sums, squares.sum() / sums.sum())
    rows = sums / unit + 0.5 / sums.shape[1] * (sums.sum(axis=(3, 4), keepdims=True) > 0)
    size = (int(np.clip(DRAWN_VALUES // rows.size, *DRAWS)), *rows.shape)
    tables = np.concatenate([sums[None], unit * np.random.default_rng(0).gamma(rows, size=size)])
    if is_binary:
        tables = np.concatenate([tables[..., ::-1, ::-1, ::-1], tables], axis=2)

    def intervals(name: str) -> Intervals:
        old, new = (
            score(name, each[..., 1, 1], each[..., 1, :].sum(axis=-1), each[..., 1].sum(axis=-1))
            for each in (tables.sum(axis=-1), tables.sum(axis=-2))
        )
        # Classes are drawn apart, though a wrong decision lowers two classes' F1.
        stretch = math.sqrt(2) if name == "f1" and not is_binary else 1
        return Intervals(_middle(old, stretch), _middle(new, stretch), _middle(new - old, stretch))

    return {name: intervals(name) for name in names}


def _middle(values: np.ndarray, stretch: float) -> Interval:
    """From [estimate and draws, output]. The outputs' ends are averaged, which covers any correlation among them."""
    values = values[:, ~np.isnan(values[0])]
    if not values.size:
        return UNDEFINED
    estimate = values[0].mean()
    low, high = estimate + stretch * (np.quantile(values[1:], [TAIL, 1 - TAIL], axis=0).mean(axis=1) - estimate)
    return Interval(float(np.minimum(low, estimate)), float(np.maximum(high, estimate)))


def mean_interval(values: np.ndarray, weights: np.ndarray) -> Interval:
    """Of a weighted mean. Squared errors are skewed, so the longer side gets Johnson's correction."""
    shares = weights / weights.sum()
    terms, z = shares * (values - (mean := shares @ values)), NormalDist().inv_cdf(1 - TAIL)
    variance = np.square(terms).sum()
    lean = (2 * z * z + 1) / 6 * (terms**3).sum() / variance if variance else 0.0
    return Interval(float(mean - z * variance**0.5 + min(lean, 0)), float(mean + z * variance**0.5 + max(lean, 0)))
