"""The paper's Algorithm 2: simulated annealing, and the random walk."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from lightning_neufair.search.base import Problem, SearchResult
from lightning_neufair.search.paper.base import BoundedSearch
from lightning_neufair.support.checks import check_number
from lightning_neufair.support.errors import InputError

if TYPE_CHECKING:
    from lightning_neufair.search.paper.walk import Walk

DEFAULT_STEPS = 100_000
TEMPERATURE_STARTS, MOVES_PER_START = 20, 20


@dataclass(frozen=True, kw_only=True)
class RandomWalk(BoundedSearch):
    """Take every proposed flip, and keep the best mask seen.

    Args:
        p: What falling below the floor costs, as a multiple of the original gap.
        t: The share of the original F1 that a mask must keep.
        min_dropped: The fewest units to drop.
        max_dropped: The most; 40% of the units if None.
        steps: Flips to propose; if None, 100,000, or fewer where each is a forward pass, or as many
            as `time_limit` allows where that is set.
        time_limit: Seconds after which to stop. The mask then depends on the machine's speed.
    """

    name: ClassVar[str] = "rw"

    def run(self, problem: Problem) -> SearchResult:
        # Imported here so that the default search never waits for numba.
        from lightning_neufair.forward.dense.incremental import fastest_counter
        from lightning_neufair.search.paper.cost import CostFunction
        from lightning_neufair.search.paper.walk import Walk

        allowed = self.allowed(problem.evaluator.units)
        if len(allowed) < 2:
            raise InputError(
                f"Single flips cannot move while exactly {allowed[0]} units must be dropped. "
                "Set min_dropped below max_dropped and the number of units, or use Exhaustive."
            )
        cost_function = CostFunction(problem, self.p, self.time_limit)
        with fastest_counter(problem.evaluator) as counter:
            self._anneal(Walk(problem, counter, cost_function, allowed), cost_function.result)
        return cost_function.result

    def _anneal(self, walk: "Walk", result: SearchResult) -> None:
        steps = self.steps
        if steps is None and self.time_limit is None:
            steps = min(result.problem.evaluator.ranks.gather(walk.counter.affordable_flips(DEFAULT_STEPS)))
        initial_temperature = self.initial_temperature(walk)
        for step in result.counting(steps, "Searching"):
            result.steps += 1
            temperature = initial_temperature / math.log(2 + step)
            unit, cost = walk.propose()
            rise = cost - walk.cost
            if rise <= 0 or math.exp(-rise / temperature) >= walk.rng.random():
                walk.move(unit, cost)

    def initial_temperature(self, walk: "Walk") -> float:
        return math.inf


@dataclass(frozen=True, kw_only=True)
class SimulatedAnnealing(RandomWalk):
    """The walk of `RandomWalk`, but an uphill flip is taken with a chance that falls as the search cools.

    Args:
        acceptance: The share of uphill flips, among those that stay on their side of the floor, that
            the initial temperature accepts.
    """

    name: ClassVar[str] = "sa"
    acceptance: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("acceptance", self.acceptance, 0.01, 0.99)

    def initial_temperature(self, walk: "Walk") -> float:
        from lightning_neufair.search.paper.walk import temperature_for

        uphill, starts, crossing = [], [], walk.cost_function.penalty / 2 or math.inf
        for _ in range(TEMPERATURE_STARTS):
            costs = [
                walk.propose()[1] for _ in range(MOVES_PER_START) if not walk.cost_function.result.out_of_time(0.25)
            ]
            # A move across the floor costs the penalty, which would set a temperature too high to see the gap.
            uphill += [(walk.cost, cost) for cost in costs if 0 < cost - walk.cost < crossing]
            starts.append((walk.cost, walk.dropped))
            if not costs:
                break
            walk.restart()
        # Below the floor the penalty is flat, so a walk that starts there has nothing to lead it back.
        walk.restart(min(starts)[1])
        # With no uphill move in sight, the original gap is the only scale there is.
        return temperature_for(uphill, self.acceptance) if uphill else walk.cost_function.result.problem.gap
