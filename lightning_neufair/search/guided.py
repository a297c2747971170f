"""The default search: a relaxed start, rounded by degrees, then annealing over moves screened by gradients."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_neufair.search.base import Candidate, Outcome, Problem, bounds
from lightning_neufair.search.expedition import Expedition
from lightning_neufair.search.guard import GuardedSearch
from lightning_neufair.search.relaxation import STEPS_PER_FOCUS, Relaxation
from lightning_neufair.search.screen import Screen

DEFAULT_STEPS = 300
RELAXED_SHARE = 0.6  # Of the steps.
UNROUNDED_SHARE = 0.4  # Of the relaxed steps, before any scale is frozen.
RATE = 0.2
STEPS_PER_SCREEN = 8
MOVES_PER_FOCUS = 3 * STEPS_PER_SCREEN
TEMPERATURE = 0.002
GIVE_UP = 0.02  # Late in the search, a mask priced this far above the best is abandoned for it.


@dataclass(frozen=True, kw_only=True)
class GuidedAnnealing(GuardedSearch):
    """Find units to drop so that the gap falls on new rows. The model must be differentiable.

    Args:
        p: The first weight on a shortfall in F1; the search adapts it.
        t: The share of the original F1 that a mask must keep on all the searched rows.
        min_dropped: The fewest units to drop.
        max_dropped: The most; no limit if None.
        steps: Gradient steps and evaluated moves together; 300 if None.
        time_limit: Seconds after which to stop. The mask then depends on the machine's speed.
        guard: Leave the model alone when its gap is within sampling noise.
    """

    name: ClassVar[str] = "guided"
    p: float = 3.0
    t: float = 0.98
    min_dropped: int = 0
    max_dropped: int | None = None
    steps: int | None = None
    time_limit: float | None = None
    guard: bool = True

    def run(self, problem: Problem) -> Outcome:
        units, steps = problem.evaluator.units, self.steps or DEFAULT_STEPS
        allowed = bounds(self.min_dropped, self.max_dropped or units, units)
        expedition = Expedition(problem, self.time_limit)
        start = _relax_and_round(expedition, allowed, round(RELAXED_SHARE * steps))
        _anneal(expedition, start, allowed, steps - expedition.outcome.steps, self.p)
        return expedition.outcome


def _relax_and_round(expedition: Expedition, allowed: range, steps: int) -> Tensor:
    """Freeze the scales nearest to 0 or 1 a few at a time, while the rest make up for it."""
    relaxation = Relaxation(expedition, highest=1.0, shifting=False)
    scales, free = relaxation.scales, relaxation.free[:-1]
    for step in expedition.outcome.counting(steps, "Relaxing", share=0.5):
        relaxation.descend(RATE * min(1, (step + 1) / 5))
        _limit_loss(scales, free, allowed[-1])
        rounding_left = (1 - (step + 1) / steps) / (1 - UNROUNDED_SHARE)
        if (due := int(free.sum()) - round(len(scales) * min(1, rounding_left) ** 2)) > 0:
            _freeze(scales, free, torch.where(free, (scales - 0.5).abs(), -1).topk(due).indices, allowed[-1])
        if (step + 1) % STEPS_PER_FOCUS == 0:
            expedition.refocus(relaxation.candidate)
    dropped = min(max(int((scales < 0.5).sum()), allowed[0]), allowed[-1])
    return torch.ones_like(scales).index_fill(0, scales.argsort(stable=True)[:dropped], 0)


def _limit_loss(scales: Tensor, free: Tensor, most: int) -> None:
    """Raise the free scales alike until what is missing from all scales adds up to `most` units or fewer."""
    while (excess := float((1 - scales).sum()) - most) > 1e-2 and (lowered := free & (scales < 1)).any():
        scales[lowered] = (scales[lowered] + excess / lowered.sum()).clamp(max=1)


def _freeze(scales: Tensor, free: Tensor, units: Tensor, most: int) -> None:
    dropping = scales[units] < 0.5
    room = most - int((~free & (scales == 0)).sum())
    scales[units] = 1 - (dropping & (dropping.cumsum(0) <= room)).to(scales)
    free[units] = False


def _anneal(expedition: Expedition, scales: Tensor, allowed: range, steps: int, weight: float) -> None:
    """Metropolis steps over binary masks. Each evaluates the one move that the screen ranks first."""
    outcome, outlook = expedition.outcome, expedition.outlook
    expedition.examine(Candidate(scales))
    tally, best, lowest = expedition.focus.at_anchor, None, expedition.best_price
    for step in outcome.counting(steps, "Annealing"):
        if step and step % MOVES_PER_FOCUS == 0:
            # The sample only estimates the counts, so its best mask must prove itself on all rows.
            if best is not None and best is not scales:
                expedition.examine(Candidate(best))
            if step > steps / 2 and outlook.price(tally, weight) > expedition.best_price + GIVE_UP:
                scales = expedition.best.scales if int((expedition.best.scales == 0).sum()) in allowed else scales
            expedition.examine(Candidate(scales))
            tally, best, lowest = expedition.focus.at_anchor, None, expedition.best_price
        if step % STEPS_PER_SCREEN == 0:
            screen = Screen(expedition, scales)
        temperature = TEMPERATURE * (1 - step / steps)
        weight = min(max(weight * (1.15 if outlook.shortfall(tally) > 0 else 0.95), 0.3), 100)
        trial = screen.propose(scales, tally, allowed, weight, temperature)
        if trial is None:
            continue
        outcome.steps += 1
        tried = expedition.focus.tally(Candidate(trial))
        price = float(outlook.price(tried, weight))
        if price < lowest and outlook.shortfall(tried) <= 0:
            best, lowest = trial, price
        rise = price - float(outlook.price(tally, weight))
        if rise <= 0 or math.exp(-rise / temperature) >= torch.rand((), generator=expedition.generator):
            scales, tally = trial, tried
    if best is not None:
        expedition.examine(Candidate(best))
