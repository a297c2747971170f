"""95% intervals from the counts table, at a cost that does not depend on the number of rows."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.criteria import Criteria

DRAWS = 2000
TAIL = 0.025


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Intervals:
    """Intervals for one figure. `after` and `change` are None where they would not be valid."""

    before: Interval
    after: Interval | None = None
    change: Interval | None = None


def rate_interval(selected: np.ndarray, totals: np.ndarray, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's interval, with a continuity correction that keeps it honest for small cells."""
    z = NormalDist().inv_cdf(1 - tail)

    def bound(sign: int) -> np.ndarray:
        count = np.clip(selected + sign / 2, 0, totals)
        return (count + z * z / 2 + sign * z * np.sqrt(count * (1 - count / totals) + z * z / 4)) / (totals + z * z)

    return bound(-1), bound(1)


@np.errstate(invalid="ignore", divide="ignore")
def gap_interval(counts: np.ndarray, criteria: Criteria) -> Interval:
    """Bound the largest difference between two groups through Newcombe's interval for each difference.

    Picking the largest biases the gap upward, so the lower bound shares its error rate among all the
    differences. The upper bound needs only the truly largest difference to be covered.
    """
    selected, totals = criteria.selected_and_totals(counts)
    rates = selected / totals
    differences = rates[:, :, None] - rates[:, None, :]
    pairs = ~np.isnan(differences) & ~np.eye(rates.shape[1], dtype=bool)
    if not pairs.any():
        return Interval(np.nan, np.nan)

    def margins(tail: float) -> np.ndarray:
        low, high = rate_interval(selected, totals, tail)
        return np.hypot((rates - low)[:, :, None], (high - rates)[:, None, :])

    lowest = (differences - margins(TAIL / pairs.sum()))[pairs].max()
    highest = (differences + margins(TAIL).swapaxes(1, 2))[pairs].max()
    return Interval(max(float(lowest), 0.0), min(float(highest), 1.0))


def _redraw(joint: np.ndarray) -> np.ndarray:
    """Draw plausible versions of `joint[group, label, before, after]`, stacked on a last axis.

    Half a row is added to each outcome, so that one never seen is not taken for impossible.
    """
    filled = joint.sum(axis=(2, 3), keepdims=True) > 0
    return np.random.default_rng(0).gamma((joint + 0.5 * filled)[..., None], size=(*joint.shape, DRAWS))


def _middle(draws: np.ndarray, estimate: float) -> Interval:
    low, high = np.quantile(draws, [TAIL, 1 - TAIL])
    return Interval(float(np.minimum(low, estimate)), float(np.maximum(high, estimate)))


@np.errstate(invalid="ignore")
def score_intervals(joint: np.ndarray, kind: int) -> Intervals:
    pooled = joint.sum(axis=0, keepdims=True)
    draws = _redraw(pooled)
    before, after = (table.score(draws.sum(axis), kind) for axis in (3, 2))
    seen_before, seen_after = (table.score(pooled.sum(axis), kind) for axis in (3, 2))
    return Intervals(
        _middle(before, seen_before), _middle(after, seen_after), _middle(after - before, seen_after - seen_before)
    )


def _most_that_gap_rises(joint: np.ndarray) -> float:
    """An upper bound on the second gap minus the first, from joint[stratum, group, first, second].

    The first gap is at least any one difference between two groups. So each difference of the second model is
    set against the same difference of the first, which cancels most of the noise, and against the first's
    most surely large. Choosing that one, and the tighter of the two bounds, shares out the error rate. Taking the
    worst over the second model's differences does not, as only the truly largest needs to be covered.
    """
    totals = joint.sum(axis=(2, 3))
    first, second = joint[:, :, 1].sum(axis=-1) / totals, joint[..., 1].sum(axis=-1) / totals
    shares = (joint + 0.5) / (totals[..., None, None] + 2)  # So that an outcome never seen is not impossible.
    old, new = shares[:, :, 1].sum(axis=-1), shares[..., 1].sum(axis=-1)
    old_variance, new_variance = old * (1 - old) / totals, new * (1 - new) / totals
    covariance = (shares[..., 1, 1] - old * new) / totals

    def pairwise(values: np.ndarray, sign: int) -> np.ndarray:
        return values[:, :, None] + sign * values[:, None, :]

    was, now = pairwise(first, -1), pairwise(second, -1)
    pairs = ~np.isnan(was) & ~np.eye(totals.shape[1], dtype=bool)
    z_same, z_largest = (NormalDist().inv_cdf(1 - tail) for tail in (TAIL / 2, TAIL / pairs.sum()))
    surely = was - z_largest * np.sqrt(pairwise(old_variance, 1))
    stratum, higher, lower = largest = np.unravel_index(np.where(pairs, surely, -np.inf).argmax(), was.shape)
    shared = np.zeros_like(covariance)
    shared[stratum, [higher, lower]] = covariance[stratum, [higher, lower]] * [1, -1]
    same = now - was + z_same * np.sqrt(pairwise(old_variance + new_variance - 2 * covariance, 1))
    variance = pairwise(new_variance, 1) + pairwise(old_variance, 1)[largest] - 2 * pairwise(shared, -1)
    return float(np.minimum(same, now - was[largest] + z_largest * np.sqrt(variance))[pairs].max())


@np.errstate(invalid="ignore", divide="ignore")
def gap_intervals(joint: np.ndarray, criteria: Criteria) -> Intervals:
    """Intervals for the gap before and after, and for its change, paired over the same rows."""
    before, after = gap_interval(joint.sum(3), criteria), gap_interval(joint.sum(2), criteria)
    if not criteria.is_defined(joint.sum(3)):
        return Intervals(before, after, Interval(np.nan, np.nan))
    by_stratum = np.einsum("sl,glba->sgba", criteria.strata, joint[:-1])
    low, high = -_most_that_gap_rises(by_stratum.swapaxes(2, 3)), _most_that_gap_rises(by_stratum)
    return Intervals(before, after, Interval(max(low, -1.0), min(high, 1.0)))
