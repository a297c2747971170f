"""What every search is given, and what it returns."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lightning_neufair.checks import check_number
from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.progress import progress


@dataclass(frozen=True)
class Problem:
    evaluator: Evaluator
    criteria: Criteria
    counts: np.ndarray  # Of the unmasked model, on all the searched rows.
    t: float
    seed: int
    fewest_rows: int = 1  # A rate over fewer rows is not judged.
    can_shift: bool = False  # Whether the last site's bias moves the margins one for one.

    @cached_property
    def gap(self) -> float:
        return self.gap_of(self.counts)

    def gap_of(self, counts: np.ndarray) -> float:
        return float(self.criteria.gap(self.criteria.without_small_cells(counts, self.fewest_rows)))

    @cached_property
    def floor(self) -> float:
        return self.t * float(self.criteria.held(self.counts))

    def is_improved_by(self, counts: np.ndarray) -> bool:
        return bool(self.criteria.held(counts) >= self.floor and self.gap_of(counts) < self.gap)


class Candidate(NamedTuple):
    scales: Tensor
    shift: float = 0.0


class Milestone(NamedTuple):
    """A new best mask, with its gap on the searched rows."""

    step: int
    seconds: float
    gap: float


@dataclass
class Outcome:
    """A search's clock and its record of best masks. Each keeps the floor; the last is the best."""

    problem: Problem
    time_limit: float | None
    steps: int = 0
    candidates: list[Candidate] = field(default_factory=list)
    history: list[Milestone] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def add(self, candidate: Candidate, gap: float) -> None:
        self.candidates.append(candidate)
        self.history.append(Milestone(self.steps, self.seconds, gap))

    def out_of_time(self, share: float = 1.0) -> bool:
        """Whether `share` of the time limit is spent, as all ranks agree."""
        if self.time_limit is None:
            return False
        late = np.array([self.seconds >= share * self.time_limit], dtype=np.int64)
        return bool(self.problem.evaluator.team.sum_counts(late)[0])

    def counting(self, steps: int | None, title: str, share: float = 1.0) -> Iterator[int]:
        """Yield 0, 1, ... under a progress bar, until `steps` or `share` of the time limit is reached."""
        for step in progress(range(2**62 if steps is None else steps), title, self.problem.evaluator.team, steps):
            if self.out_of_time(share):
                return
            yield step


class Search(ABC):
    """A strategy and its settings. It holds no state, so one object can serve many repairs."""

    name: ClassVar[str]
    uses_extra_data: ClassVar[bool] = False
    shifts_bias: ClassVar[bool] = False
    fewest_rows: ClassVar[int] = 1
    t: float

    def __post_init__(self) -> None:
        settings = vars(self)
        check_number("t (the share of F1 to keep)", self.t, 1e-9, 1)
        if "p" in settings:
            check_number("p", settings["p"], 0)
        for name, lowest in {"steps": 1, "min_dropped": 0, "max_dropped": 1}.items():
            if settings.get(name) is not None:
                check_number(name, settings[name], lowest, whole=True)
        if settings.get("time_limit") is not None:
            check_number("time_limit (in seconds)", settings["time_limit"], 1e-3)
        if (settings.get("min_dropped") or 0) > (settings.get("max_dropped") or math.inf):
            raise ValueError(
                f"min_dropped={settings['min_dropped']} is above max_dropped={settings['max_dropped']}. Lower it."
            )
        if not isinstance(settings.get("guard", True), bool):
            raise TypeError(f"guard must be True or False, not {settings['guard']!r}.")

    def reason_to_stop(self, counts: np.ndarray, criteria: Criteria) -> str | None:
        """Say why a model with these counts on the searched rows should be left alone, if it should."""
        return "the gap is already zero on the searched rows" if criteria.gap(counts) == 0 else None

    @abstractmethod
    def run(self, problem: Problem) -> Outcome: ...


def bounds(fewest: int, most: int, units: int) -> range:
    """The allowed numbers of dropped units."""
    if fewest > units:
        raise ValueError(f"min_dropped={fewest}, but the searched layers have {units} units. Lower it, or add layers=.")
    return range(fewest, min(most, units) + 1)
