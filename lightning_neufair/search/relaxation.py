"""Gradient descent on continuous scales: the start of the guided search, and all of rescaling."""

import torch
from torch import Tensor

from lightning_neufair.evaluation.evaluator import NOT_DIFFERENTIABLE, gradient
from lightning_neufair.search.base import Candidate
from lightning_neufair.search.expedition import Expedition
from lightning_neufair.search.outlook import SCORE_WORTH

STEPS_PER_FOCUS = 12
DUAL_RATE, STIFFNESS = 5.0, 30.0
MOMENTUM = 0.8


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
