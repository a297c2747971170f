"""Gradient descent on continuous scales: the start of the guided search, and all of rescaling."""

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.evaluation.evaluator import NOT_DIFFERENTIABLE, gradient
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.search.base import Candidate, Outcome, Problem, Search
from lightning_neufair.search.focus import Focus, Sample
from lightning_neufair.search.outlook import FEWEST_ROWS, SCORE_WORTH, Outlook, within_noise

STEPS_PER_FOCUS = 12
DUAL_RATE, STIFFNESS = 5.0, 30.0
HEADROOM, MOST_HEADROOM = 0.001, 0.006
MOMENTUM = 0.8


class GuardedSearch(Search):
    """A search that aims at new rows: it takes extra rows, and leaves a gap within noise alone."""

    uses_extra_data = True
    fewest_rows = FEWEST_ROWS
    guard: bool

    def reason_to_stop(self, counts: np.ndarray, criteria: Criteria) -> str | None:
        return super().reason_to_stop(counts, criteria) or (within_noise(counts, criteria) if self.guard else None)


class Expedition:
    """The state that the phases of one guided search share: the objective, the focus and the best mask."""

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


class Relaxation:
    """Adam on the scales and a shift of the margins, with an augmented Lagrangian for the floor."""

    def __init__(self, expedition: Expedition, highest: float, shifting: bool) -> None:
        self.expedition = expedition
        self.highest = highest
        scales = expedition.problem.evaluator.unmasked()
        self.point = torch.cat([scales, scales.new_zeros(1)])
        self.free = torch.ones_like(self.point, dtype=torch.bool)
        self.free[-1] = shifting
        self.multiplier = 0.0
        self._shift_unit = float(expedition.focus.spread)
        self._mean, self._square = torch.zeros(2, len(self.point))
        self._steps = 0

    @property
    def scales(self) -> Tensor:
        return self.point[:-1]

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.scales.clone(), float(self.point[-1]) * self._shift_unit)

    def descend(self, rate: float) -> Tensor:
        """Take one step. Return the tally from before it."""
        expedition, outlook = self.expedition, self.expedition.outlook
        with torch.enable_grad():
            point = self.point.clone().requires_grad_()
            tally = expedition.focus.tally((point[:-1], point[-1] * self._shift_unit))
            shortfall = outlook.shortfall(tally)
            violation = float(shortfall.detach())
            weight = SCORE_WORTH + max(0.0, self.multiplier + STIFFNESS * violation)
            loss = outlook.expected_gap(tally) + weight * shortfall
            (slopes,) = gradient(loss, [point])
        slopes = expedition.problem.evaluator.team.sum(slopes).nan_to_num(0, 0, 0)
        if not self._steps and not slopes[:-1].any():
            raise ValueError(NOT_DIFFERENTIABLE)
        self.multiplier = max(0.0, self.multiplier + DUAL_RATE * violation)

        self._steps += 1
        self._mean.lerp_(slopes, 1 - MOMENTUM)
        self._square.lerp_(slopes.square(), max(0.05, 1 / self._steps))
        size = self._square.sqrt()
        # A floor under Adam's divisor keeps units that barely matter from drifting as fast as the rest.
        size = size + size[:-1].mean() / 2 + 1e-12
        self.point -= rate * self.free * self._mean / (1 - MOMENTUM**self._steps) / size
        self.scales.clamp_(0, self.highest)
        expedition.outcome.steps += 1
        return tally.detach()
