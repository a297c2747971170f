"""The paper's search space: masks within bounds on the units dropped, joined by single flips."""

import math
import random
from collections.abc import Iterator

from lightning_neufair.forward.counter import MaskCounter
from lightning_neufair.search.base import Problem
from lightning_neufair.search.paper.cost import CostFunction

REMEMBERED_BITS = 2**27


class Walk:
    """A current mask, starting at a random one, with its cost and the costs of masks already tried."""

    def __init__(self, problem: Problem, counter: MaskCounter, cost_function: CostFunction, allowed: range) -> None:
        self.rng = random.Random(problem.seed)
        self.units = problem.evaluator.units
        self.fewest, self.most = allowed[0], allowed[-1]
        self.cost_function = cost_function
        self.counter = counter
        self.known: dict[int, float] = {}
        self.capacity = REMEMBERED_BITS // (self.units + 512)
        self.restart()

    def restart(self, dropped: list[int] | None = None) -> None:
        """Jump to a mask, by default a random one."""
        if dropped is None:
            dropped = self.rng.sample(range(self.units), self.rng.randint(self.fewest, self.most))
        self.dropped = dropped
        self.bits = sum(1 << unit for unit in self.dropped)
        self.counter.reset(self.dropped)
        self.cost = self.cost_function(self.counter.counts(), self.dropped)

    def propose(self) -> tuple[int, float]:
        """Draw a neighbour uniformly. Return the unit to flip, and the cost after flipping it."""
        if len(self.dropped) == self.most:
            unit = self.rng.choice(self.dropped)
        else:
            unit = self.rng.randrange(self.units)
            while len(self.dropped) == self.fewest and self.bits >> unit & 1:
                unit = self.rng.randrange(self.units)
        bits = self.bits ^ 1 << unit
        if (cost := self.known.get(bits)) is None:
            if len(self.known) > self.capacity:
                self.known.clear()
            # The paper's line 17 compares the current cost with the best; it must be the candidate's.
            cost = self.known[bits] = self.cost_function(self.counter.counts_after(unit), self._dropped_after(unit))
        return unit, cost

    def move(self, unit: int, cost: float) -> None:
        if self.bits >> unit & 1:
            self.dropped.remove(unit)
        else:
            self.dropped.append(unit)
        self.bits ^= 1 << unit
        self.cost = cost
        self.counter.flip(unit)

    def _dropped_after(self, unit: int) -> Iterator[int]:
        yield from {*self.dropped} ^ {unit}


def temperature_for(uphill: list[tuple[float, float]], acceptance: float) -> float:
    """Ben-Ameur's (2004) temperature, at which the uphill moves (cost from, cost to) are accepted at this rate."""
    lowest = min(start for start, _ in uphill)
    temperature = -sum(end - start for start, end in uphill) / len(uphill) / math.log(acceptance)
    power, previous = 1.0, 0.0
    for _ in range(200):
        reached, left = (sum(math.exp((lowest - move[end]) / temperature) for move in uphill) for end in (1, 0))
        rate = max(reached / left, 1e-300)
        if abs(rate - acceptance) < 1e-4:
            break
        if previous * (rate - acceptance) < 0:
            power *= 2  # Ben-Ameur's remedy for an oscillating estimate.
        previous = rate - acceptance
        temperature *= (math.log(rate) / math.log(acceptance)) ** (1 / power)
    return temperature
