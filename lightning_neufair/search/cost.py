"""The paper's cost (equation 2), compiled from the same definitions that the reports use."""

import math
from collections.abc import Iterable

import numba
import numpy as np
from numba.extending import register_jitable

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.criteria import SCORES
from lightning_neufair.search.base import Candidate, Outcome, Problem

for definition in (table.selected_and_total, table.rate, table.gap, table.score):
    register_jitable(error_model="numpy", _nrt=False)(definition)


@numba.njit(cache=True, error_model="numpy")
def _cost(counts: np.ndarray, strata: np.ndarray, kind: int, floor: float, penalty: float) -> tuple[float, bool]:
    holds = table.score(counts, kind) >= floor
    return table.gap(counts, strata) + (0.0 if holds else penalty), holds


@numba.njit(cache=True, error_model="numpy")
def _cheapest(stack: np.ndarray, strata: np.ndarray, kind: int, floor: float) -> int:
    best, lowest = 0, math.inf
    for index in range(len(stack)):
        cost = _cost(stack[index], strata, kind, floor, math.inf)[0]
        if cost < lowest:
            best, lowest = index, cost
    return best


class Judge:
    """Prices masks, and records the best. Only a mask that keeps the floor can be the best, whatever `p` is."""

    def __init__(self, problem: Problem, p: float, time_limit: float | None) -> None:
        self.outcome = Outcome(problem, time_limit)
        self.best = problem.gap
        self._problem = problem
        self._sum_over_ranks = problem.evaluator.team.sum_counts
        self._terms = np.array(problem.criteria.strata), SCORES[problem.criteria.hold], problem.floor
        self.penalty = p * problem.gap

    def cost(self, local_counts: np.ndarray) -> tuple[float, bool]:
        """Return gap + p * original gap * [F1 < t * original F1], and whether F1 holds."""
        return _cost(self._sum_over_ranks(local_counts), *self._terms, self.penalty)

    def cheapest(self, local_stack: np.ndarray) -> int:
        """The position, on the last axis, of the smallest gap among the tables that keep the floor."""
        stack = np.ascontiguousarray(np.moveaxis(local_stack, -1, 0))
        return int(_cheapest(self._sum_over_ranks(stack), *self._terms))

    def consider(self, cost: float, holds: bool, dropped: Iterable[int]) -> None:
        if holds and cost < self.best:
            self.best = cost
            scales = self._problem.evaluator.unmasked()
            scales[list(dropped)] = 0
            self.outcome.add(Candidate(scales), cost)
