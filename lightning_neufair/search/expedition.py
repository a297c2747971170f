"""What the phases of one guided search share."""

import torch
from torch import Tensor

from lightning_neufair.search.base import Candidate, Outcome, Problem
from lightning_neufair.search.focus import Focus, Sample
from lightning_neufair.search.outlook import Outlook

HEADROOM, MOST_HEADROOM = 0.001, 0.006


class Expedition:
    """The objective, the focus and the best mask so far."""

    def __init__(self, problem: Problem, time_limit: float | None) -> None:
        self.problem = problem
        self.outcome = Outcome(problem, time_limit)
        # Every rank draws the same moves, and its own rows.
        self.generator = torch.Generator().manual_seed(problem.seed)
        self._row_generator = torch.Generator().manual_seed(problem.seed + 1)
        self.outlook = Outlook(problem, self.generator)
        self.best = Candidate(problem.evaluator.unmasked())
        margins = problem.evaluator.margins(self.best.scales)
        self._everyone = Sample.of_everyone(problem.evaluator, margins)
        self._pool = self._everyone.pool(self.outlook, self._row_generator)
        self.focus = Focus(self._everyone, margins, self.outlook, self._row_generator)
        self.best_price = self._anchor_price()

    def refocus(self, anchor: Candidate) -> None:
        """Move the focus to scales that are on the way to an answer."""
        self._focus_on(self._pool, anchor)

    def examine(self, anchor: Candidate) -> None:
        """Move the focus to `anchor`, scored on all rows. If it is the best answer so far, record it."""
        evaluator = self.problem.evaluator
        counts = evaluator.team.sum_counts(evaluator.local_counts(self._focus_on(self._everyone, anchor)))
        # Masks that are chosen on a sample tend to miss the floor narrowly, so each miss raises the aim.
        missed = self.problem.criteria.held(counts) < self.problem.floor
        self.outlook.headroom = min(max(self.outlook.headroom * (1.5 if missed else 0.7), HEADROOM), MOST_HEADROOM)
        if self.problem.is_improved_by(counts) and self._anchor_price() < self.best_price:
            self.best, self.best_price = anchor, self._anchor_price()
            self.outcome.add(anchor, float(self.problem.criteria.gap(counts)))

    def _focus_on(self, rows: Sample, anchor: Candidate) -> Tensor:
        margins = rows.evaluator.margins(anchor.scales) + anchor.shift
        self.focus = Focus(rows, margins, self.outlook, self._row_generator)
        return margins

    def _anchor_price(self) -> float:
        return float(self.outlook.price(self.focus.at_anchor, 0))
