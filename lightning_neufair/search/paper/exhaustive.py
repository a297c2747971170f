"""Brute force: every mask within the bounds (the paper's Table 7), or every single unit (Table 6)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, islice
from math import comb
from typing import ClassVar

import numpy as np

from lightning_neufair.forward.counter import MaskCounter
from lightning_neufair.search.base import Problem, SearchResult
from lightning_neufair.search.paper.base import BoundedSearch, PaperSearch
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.progress import progress

BLOCK = 2**15
MULTIPLY_ADDS_A_SECOND = 1e10


@dataclass(frozen=True, kw_only=True)
class Exhaustive(BoundedSearch):
    """Find the best of all masks, or refuse at once if they are too many.

    Args:
        t: The share of the original F1 that a mask must keep.
        min_dropped: The fewest units to drop.
        max_dropped: The most; 40% of the units if None.
        steps: Refuse more masks than this.
        time_limit: Refuse a space that is estimated to take more seconds than this; 1,800 if None.
        p: Has no effect, since every mask is seen and only those that keep the floor compete.
    """

    name: ClassVar[str] = "exhaustive"

    def run(self, problem: Problem) -> SearchResult:
        # Imported here so that the default search never waits for numba.
        from lightning_neufair.forward.dense.incremental import fastest_counter

        with fastest_counter(problem.evaluator) as counter:
            return self._enumerate(problem, counter)

    def _enumerate(self, problem: Problem, counter: MaskCounter) -> SearchResult:
        from lightning_neufair.search.paper.cost import CostFunction

        evaluator = problem.evaluator
        allowed = self.allowed(evaluator.units)
        earlier = evaluator.units - evaluator.layout.masked_layers[-1].units
        # A mask is a head, in the earlier masked layers, and a subset of the last masked layer, which is cheap to vary.
        head_sizes = range(max(0, allowed[0] - (evaluator.units - earlier)), min(allowed[-1], earlier) + 1)
        masks, num_heads = _count(evaluator.units, allowed), _count(earlier, head_sizes)
        work = max(evaluator.ranks.gather(num_heads * counter.work_per_mask + masks * counter.work_per_subset))
        self._refuse_if_too_large(masks, work / MULTIPLY_ADDS_A_SECOND, evaluator.units, allowed)

        cost_function = CostFunction(problem, self.p, None)
        heads = (head for size in head_sizes for head in combinations(range(earlier), size))
        for head in progress(heads, "Enumerating", evaluator.ranks, num_heads):
            counter.reset(head)
            for size in range(max(0, allowed[0] - len(head)), allowed[-1] - len(head) + 1):
                for subsets in _subsets(earlier, evaluator.units, size):
                    stack = counter.counts_without(subsets)
                    cost_function.result.steps += len(subsets)
                    for index in cost_function.contenders(stack):
                        cost_function(stack[index], (*head, *subsets[index]))
        return cost_function.result

    def _refuse_if_too_large(self, masks: int, seconds: float, units: int, allowed: range) -> None:
        limit = self.time_limit or 1800
        if seconds > limit or masks > (self.steps or masks):
            size = f"{masks:,} masks, about {seconds:.3g} s of work" if masks < 1e18 else "more than 10^18 masks"
            budget = f"{limit:g} s" if seconds > limit else f"{self.steps:,} steps"
            raise InputError(
                f"Dropping {allowed[0]} to {allowed[-1]} of {units} units gives {size}, which the exhaustive search "
                f"cannot finish in {budget}. Lower max_dropped, search fewer layers, or use `sa` or `guided`."
            )


@dataclass(frozen=True, kw_only=True)
class SingleNeuron(PaperSearch):
    """Drop the one unit that helps most: the most that any single-neuron repair can achieve.

    Args:
        t: The share of the original F1 that a mask must keep.
        steps: Try only this many units, from the output backward.
        time_limit: Seconds after which to stop.
        p: Has no effect, since only units whose loss keeps the floor compete.
    """

    name: ClassVar[str] = "single"

    def run(self, problem: Problem) -> SearchResult:
        from lightning_neufair.forward.dense.incremental import fastest_counter
        from lightning_neufair.search.paper.cost import CostFunction

        units = problem.evaluator.units
        cost_function = CostFunction(problem, self.p, self.time_limit)
        with fastest_counter(problem.evaluator) as counter:
            for step in cost_function.result.counting(min(units, self.steps or units), "Searching"):
                cost_function.result.steps += 1
                unit = units - 1 - step
                cost_function(counter.counts_after(unit), [unit])
        return cost_function.result


def _count(units: int, sizes: range) -> int:
    """The number of subsets with these sizes, cut off once it is beyond any search."""
    total = 0
    for size in sizes:
        if (total := total + comb(units, size)) > 1e18:
            return 10**18
    return total


def _blocks(start: int, stop: int, size: int) -> Iterator[np.ndarray]:
    subsets = combinations(range(start, stop), size)
    while block := list(islice(subsets, BLOCK)):
        yield np.array(block, dtype=np.int64).reshape(len(block), size)


@lru_cache(maxsize=32)
def _remembered_blocks(start: int, stop: int, size: int) -> list[np.ndarray]:
    return list(_blocks(start, stop, size))


def _subsets(start: int, stop: int, size: int) -> Iterator[np.ndarray]:
    """All subsets of one size in lexicographic order, in blocks."""
    return iter((_remembered_blocks if comb(stop - start, size) <= 8 * BLOCK else _blocks)(start, stop, size))
