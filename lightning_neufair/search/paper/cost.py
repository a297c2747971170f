"""The paper's cost (equation 2)."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_neufair.masking.edit import Edit
from lightning_neufair.metrics.constraints import satisfied
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.search.base import TARGET_MARGIN, Problem, SearchResult
from lightning_neufair.search.paper.plain_cost import feasible_gaps, gap_and_feasibility, plain_terms


class CostFunction:
    """Gives masks their cost, and records the best. Only a feasible mask can be the best, whatever `p` is.

    The best has the smallest gap. Among masks that reach `target_gap`, it is the one that moves the counts least.
    """

    def __init__(self, problem: Problem, p: float, time_limit: float | None) -> None:
        self.result = SearchResult(problem, time_limit)
        self.penalty = p * problem.gap
        self._problem = problem
        self._sum_over_ranks = problem.evaluator.ranks.sum_counts
        self._plain = plain_terms(problem)
        widest_error = math.sqrt(np.nansum(-np.sort(-problem.rate_variances)[..., :2], axis=-1).max())
        self._aim = -1.0 if problem.target_gap is None else problem.target_gap - TARGET_MARGIN * widest_error
        self._best_gap, self._best_change = problem.gap, 0

    def __call__(self, local_counts: np.ndarray, dropped: Iterable[int]) -> float:
        """Return gap + p * original gap * [a constraint is violated]."""
        counts = self._sum_over_ranks(local_counts)
        gap, feasible = gap_and_feasibility(counts, *self._plain) if self._plain else self._of_any_table(counts)
        if feasible and (gap < self._best_gap or gap <= self._aim or self._problem.constrains_scores):
            feasible = self._consider(gap, counts, dropped)
        return gap if feasible else gap + self.penalty

    def contenders(self, local_stack: np.ndarray) -> Iterator[int]:
        """The positions of the tables that could still be the best when their turn comes."""
        stack = self._sum_over_ranks(local_stack)
        if self._plain:
            gaps = feasible_gaps(stack, *self._plain)
        else:
            gaps = np.array([gap if feasible else math.inf for gap, feasible in map(self._of_any_table, stack)])
        hopeful = np.flatnonzero((gaps < self._best_gap) | (gaps <= self._aim))
        for index in hopeful[gaps[hopeful].argsort(kind="stable")]:
            if gaps[index] < self._best_gap or gaps[index] <= self._aim:
                yield int(index)

    def _of_any_table(self, tables: np.ndarray) -> tuple[float, bool]:
        gap = self._problem.gap_of(counts := Counts(tables))
        if math.isinf(gap):
            return self._problem.gap, False
        return gap, bool(satisfied(self._problem.constraints, counts.sums))

    def _consider(self, gap: float, counts: np.ndarray, dropped: Iterable[int]) -> bool:
        """Check the constraints on the scores, and record the mask if it is the best. Return whether they hold."""
        problem, gap_to_rank = self._problem, max(gap, self._aim)
        change = int(np.abs(counts[0] - problem.counts.rows).sum()) if gap <= self._aim else 0
        is_best = (gap_to_rank, change) < (self._best_gap, self._best_change)
        if not (is_best or problem.constrains_scores):
            return True
        edit = Edit(problem.evaluator.unmasked())
        edit.scales[list(dropped)] = 0
        if problem.constrains_scores and not problem.keeps_scores(problem.evaluator.margins(edit)):
            return False
        if is_best:
            self._best_gap, self._best_change = gap_to_rank, change
            self.result.add(edit, gap)
        return True
