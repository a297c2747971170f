"""The paper's cost (equation 2), compiled from the same definitions that the reports use."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numba.extending import register_jitable

from lightning_neufair.masking.edit import Edit
from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.criteria import SCORES
from lightning_neufair.search.base import TARGET_MARGIN, Problem, SearchResult
from lightning_neufair.support.compiling import compiled

for definition in (table.selected_and_total, table.rate, table.gap, table.score):
    register_jitable(error_model="numpy", _nrt=False)(definition)


@compiled()
def _gap_and_feasibility(counts: np.ndarray, strata: np.ndarray, limits: np.ndarray) -> tuple[float, bool]:
    """`limits` has a row (kind of score, low, high) for each constraint."""
    feasible = True
    for index in range(len(limits)):
        feasible &= limits[index, 1] <= table.score(counts, int(limits[index, 0])) <= limits[index, 2]
    return table.gap(counts, strata), feasible


@compiled()
def _feasible_gaps(stack: np.ndarray, strata: np.ndarray, limits: np.ndarray) -> np.ndarray:
    gaps = np.empty(len(stack))
    for index in range(len(stack)):
        gap, feasible = _gap_and_feasibility(stack[index], strata, limits)
        gaps[index] = gap if feasible else math.inf
    return gaps


class CostFunction:
    """Gives masks their cost, and records the best. Only a feasible mask can be the best, whatever `p` is.

    The best has the smallest gap. Among masks that reach `target_gap`, it is the one that moves the counts least.
    """

    def __init__(self, problem: Problem, p: float, time_limit: float | None) -> None:
        self.result = SearchResult(problem, time_limit)
        self.penalty = p * problem.gap
        self._problem = problem
        self._sum_over_ranks = problem.evaluator.ranks.sum_counts
        self._strata = np.array(problem.criteria.strata)
        self._limits = np.array([(SCORES[each.score], each.low, each.high) for each in problem.constraints])
        widest_error = math.sqrt(np.nansum(-np.sort(-problem.rate_variances)[:, :2], axis=1).max())
        self._aim = -1.0 if problem.target_gap is None else problem.target_gap - TARGET_MARGIN * widest_error
        self._best_gap, self._best_change = problem.gap, 0

    def __call__(self, local_counts: np.ndarray, dropped: Iterable[int]) -> float:
        """Return gap + p * original gap * [a constraint is violated]."""
        counts = self._sum_over_ranks(local_counts)
        gap, feasible = _gap_and_feasibility(counts, self._strata, self._limits)
        if feasible and (gap < self._best_gap or gap <= self._aim or self._problem.constrains_scores):
            feasible = self._consider(gap, counts, dropped)
        return gap if feasible else gap + self.penalty

    def contenders(self, local_stack: np.ndarray) -> Iterator[int]:
        """The positions, on the last axis, of the tables that could still be the best when their turn comes."""
        stack = self._sum_over_ranks(np.ascontiguousarray(np.moveaxis(local_stack, -1, 0)))
        gaps = _feasible_gaps(stack, self._strata, self._limits)
        hopeful = np.flatnonzero((gaps < self._best_gap) | (gaps <= self._aim))
        for index in hopeful[gaps[hopeful].argsort(kind="stable")]:
            if gaps[index] < self._best_gap or gaps[index] <= self._aim:
                yield int(index)

    def _consider(self, gap: float, counts: np.ndarray, dropped: Iterable[int]) -> bool:
        """Check the constraints on the scores, and record the mask if it is the best. Return whether they hold."""
        problem, gap_to_rank = self._problem, max(gap, self._aim)
        change = int(np.abs(counts - problem.counts).sum()) if gap <= self._aim else 0
        is_best = (gap_to_rank, change) < (self._best_gap, self._best_change)
        if not (is_best or problem.constrains_scores):
            return True
        edit = Edit(problem.evaluator.unmasked())
        edit.scales[list(dropped)] = 0
        if problem.constrains_scores and not problem.keeps_scores(problem.evaluator.margins(edit).numpy(force=True)):
            return False
        if is_best:
            self._best_gap, self._best_change = gap_to_rank, change
            self.result.add(edit, gap)
        return True
