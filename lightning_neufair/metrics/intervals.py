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


def _gap_errors(counts: np.ndarray, draws: np.ndarray, lowest: float, criteria: Criteria) -> np.ndarray:
    """Simulate the error of a measured gap, as [2, draw]: if the truth is as seen, and if it is `lowest`."""
    selected, totals = criteria.selected_and_totals(counts)
    rates = selected / totals
    drawn = np.divide(*criteria.selected_and_totals(draws))
    noise = drawn - drawn.mean(axis=-1, keepdims=True)
    seen = criteria.gap(counts)
    errors = []
    for truth in (seen, lowest):
        noisy = rates[..., None] * (truth / seen if seen else 0) + noise
        # A table of shares, one stratum at a time, lets `gap` stay the only definition of a gap.
        shares = np.zeros((len(counts), 2, 2, *noisy[:, 0].shape))
        shares[:-1, 1, 1] = noisy.swapaxes(0, 1)
        shares[:-1, 1, 0] = 1 - shares[:-1, 1, 1]
        errors.append(np.fmax.reduce(table.gap(shares, [(0, 1)]), axis=0) - truth)
    return np.array(errors)


@np.errstate(invalid="ignore")
def gap_intervals(joint: np.ndarray, criteria: Criteria) -> Intervals:
    """Intervals for the gap before and after, and for its change, paired over the same rows.

    A measured gap's bias depends on the true gap. So the change's error is simulated twice, with both gaps
    as seen and with both at their lower bounds, and the interval allows for either.
    """
    draws = _redraw(joint)
    before, after = joint.sum(3), joint.sum(2)
    before_interval, after_interval = gap_interval(before, criteria), gap_interval(after, criteria)
    if not criteria.is_defined(before):
        return Intervals(before_interval, after_interval, Interval(np.nan, np.nan))
    errors = _gap_errors(after, draws.sum(2), after_interval.low, criteria)
    errors -= _gap_errors(before, draws.sum(3), before_interval.low, criteria)
    low, high = np.quantile(errors, [TAIL, 1 - TAIL], axis=1)
    change = criteria.gap(after) - criteria.gap(before)
    bounds = np.clip([change - max(high.max(), 0), change - min(low.min(), 0)], -1, 1)
    return Intervals(before_interval, after_interval, Interval(*bounds.tolist()))
