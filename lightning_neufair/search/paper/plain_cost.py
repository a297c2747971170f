"""The gap and the constraints of a plain binary table, compiled. The tests hold this to the general definitions."""

import math

import numpy as np

from lightning_neufair.metrics.counts import SCORES
from lightning_neufair.metrics.definitions import four_counts
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.search.base import Problem
from lightning_neufair.support.compiling import compiled


def plain_terms(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """What `gap_and_feasibility` takes beside a table, or None if the problem is not that plain."""
    criteria = problem.criteria
    if not (problem.evaluator.targets.is_plain and criteria.metric.share):
        return None
    units = np.zeros((4, 1, 1, 2, 2, 2))
    units[:, 0, 0, 0] = np.eye(4).reshape(4, 2, 2)
    # As [part or whole, cell, rate].
    shares = np.array(criteria.metric.share(*four_counts(units, criteria.pairs(2)))).reshape(2, 4, -1)
    limits = [(SCORES.index(each.score), *np.r_[each.low, each.high]) for each in problem.constraints]
    fewest = np.where(problem.judged, np.minimum(problem.rates.sizes, FEWEST_ROWS), 0)[0, 0]
    return shares, fewest, np.array(limits)


@compiled()
def gap_and_feasibility(
    tables: np.ndarray, shares: np.ndarray, fewest: np.ndarray, limits: np.ndarray
) -> tuple[float, bool]:
    """`fewest` is the rows that each rate must keep, or zero if it is not judged."""
    counts, gap, feasible = tables[0, 0, 0], 0.0, True
    for rate in range(len(fewest)):
        lowest, highest = math.inf, -math.inf
        for group in range(fewest.shape[1]):
            if fewest[rate, group]:
                part = whole = 0.0
                for cell in range(4):
                    part += shares[0, cell, rate] * counts[group, cell // 2, cell % 2]
                    whole += shares[1, cell, rate] * counts[group, cell // 2, cell % 2]
                feasible &= whole >= fewest[rate, group] - 1e-6
                lowest, highest = min(lowest, part / max(whole, 1)), max(highest, part / max(whole, 1))
        gap = max(gap, highest - lowest)
    tn = fp = fn = tp = 0
    for group in range(len(counts)):
        tn, fp = tn + counts[group, 0, 0], fp + counts[group, 0, 1]
        fn, tp = fn + counts[group, 1, 0], tp + counts[group, 1, 1]
    rows, recall = tn + fp + fn + tp, tp / (tp + fn)
    balanced, precision = (recall + tn / (tn + fp)) / 2, tp / max(tp + fp, 1)
    scores = 2 * tp / (2 * tp + fp + fn), (tp + tn) / rows, balanced, precision, recall, (tp + fp) / rows
    for index in range(len(limits)):
        feasible &= limits[index, 1] <= scores[int(limits[index, 0])] <= limits[index, 2]
    return gap, feasible


@compiled()
def feasible_gaps(stack: np.ndarray, shares: np.ndarray, fewest: np.ndarray, limits: np.ndarray) -> np.ndarray:
    gaps = np.empty(len(stack))
    for index in range(len(stack)):
        gap, feasible = gap_and_feasibility(stack[index], shares, fewest, limits)
        gaps[index] = gap if feasible else math.inf
    return gaps
