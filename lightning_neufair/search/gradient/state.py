"""What a gradient search carries from step to step: its estimator of the objective, and the best edit so far."""

import math

import torch
from torch import Tensor

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem, SearchResult
from lightning_neufair.search.floors import Statistics
from lightning_neufair.search.gradient.base import GradientSearch
from lightning_neufair.search.gradient.budget import budget_for
from lightning_neufair.search.objective import Objective, quadratic_penalty

STIFFNESS = 1000.0  # The weight of a squared violation when answers are compared, for each unit of `p`.


class SearchState:
    """Steps run on an importance sample of the rows, which estimates the change since the last pass over all."""

    def __init__(self, problem: Problem, search: GradientSearch, most_drift: float | None = None) -> None:
        self.problem = problem
        self.result = SearchResult(problem, search.time_limit)
        self.objective = objective = Objective(problem, most_drift)
        self.stiffness = STIFFNESS * search.p
        self.evaluator, self.rows = problem.evaluator, objective.rows
        self._kept: Tensor | slice = slice(None)
        self.steps, wanted = budget_for(problem.evaluator, search.steps)
        if self.rows.size > 1.25 * wanted:
            chances = _chances(objective.importance(), wanted / self.evaluator.ranks.size)
            by_margin = self.rows.margins[:, 0].argsort(stable=True)
            order = by_margin[
                torch.from_numpy(self.evaluator.targets.cells).to(by_margin.device)[by_margin].argsort(stable=True)
            ]
            self.evaluator, self._kept, weights = self.evaluator.sample(chances, order)
            self.rows = self.rows.take(self._kept, weights)
        self.spread = objective.rows.spread(objective.rows.margins)[0]
        self._best_loss = math.inf
        self._move_to(objective.rows.margins, objective.original)

    def estimate(self, margins: Tensor) -> Statistics:
        """The statistics of all rows, from the sample's margins [candidate, row, width]."""
        sampled = self.objective.statistics(self.rows, margins)
        return {name: values + self._offsets[name] for name, values in sampled.items()}

    def examine(self, edit: Edit, allowed: bool = True) -> None:
        """Score an edit on all rows, estimate from there on, and record it if it is the best answer so far."""
        everyone = self.problem.evaluator
        margins = everyone.margins(edit)
        self._move_to(margins, self.objective.exact_statistics(margins))
        if allowed and (loss := self.loss(self.stiffness)) < self._best_loss:
            counts = everyone.counts(margins)
            if self.problem.is_improved_by(counts) and self.problem.keeps_scores(margins):
                self._best_loss = loss
                self.result.add(edit, self.problem.gap_of(counts))

    def is_past_a_bound(self) -> bool:
        """Whether the edit that was last examined would have been the best answer, had it met the constraints."""
        return self.loss(self.stiffness) < self._best_loss

    def loss(self, stiffness: float) -> float:
        """Of the edit that was last examined."""
        return float(self.objective.loss(self.statistics, quadratic_penalty(stiffness)))

    def _move_to(self, margins: Tensor, exact: Statistics) -> None:
        sampled = self.objective.statistics(self.rows, margins[None, self._kept])
        self._offsets = {name: exact[name] - sampled[name] for name in exact}
        self.statistics = exact


def _chances(importance: Tensor, rows: float) -> Tensor:
    """Chances in proportion to `importance`, capped at 1, that add up to about `rows`."""
    chances = importance
    for _ in range(6):
        chances = (chances * rows / chances.sum().clamp(min=1e-30)).clamp(max=1)
    return chances
