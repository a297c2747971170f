"""Scaling units in place of dropping them."""

import math
from dataclasses import dataclass
from typing import ClassVar

from lightning_neufair.search.base import Outcome, Problem
from lightning_neufair.search.expedition import Expedition
from lightning_neufair.search.guard import GuardedSearch
from lightning_neufair.search.relaxation import STEPS_PER_FOCUS, Relaxation

DEFAULT_STEPS = 240
HIGHEST_SCALE = 4.0
RATE = 0.08


@dataclass(frozen=True, kw_only=True)
class Rescaling(GuardedSearch):
    """Multiply each unit by a factor from 0 to 4, and shift the output layer's bias where it has one.

    Args:
        t: The share of the original F1 that the result must keep on all the searched rows.
        steps: Gradient steps; 240 if None.
        time_limit: Seconds after which to stop. The result then depends on the machine's speed.
        guard: Leave the model alone when its gap is within sampling noise.
    """

    name: ClassVar[str] = "rescale"
    shifts_bias: ClassVar[bool] = True
    t: float = 0.98
    steps: int | None = None
    time_limit: float | None = None
    guard: bool = True

    def run(self, problem: Problem) -> Outcome:
        steps = self.steps or DEFAULT_STEPS
        expedition = Expedition(problem, self.time_limit)
        relaxation = Relaxation(expedition, HIGHEST_SCALE, problem.can_shift)
        best, lowest = relaxation.candidate, math.inf
        for step in expedition.outcome.counting(steps, "Rescaling"):
            candidate = relaxation.candidate
            tally = relaxation.descend(RATE * min(1, (step + 1) / 5, 2 * (1 - step / steps)))
            if (price := float(expedition.outlook.price(tally, weight=1e3))) < lowest:
                best, lowest = candidate, price
            if (step + 1) % STEPS_PER_FOCUS == 0:
                expedition.examine(best)
                lowest = math.inf
        expedition.examine(best)
        return expedition.outcome
