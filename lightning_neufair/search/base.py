"""What every search is given, and what it returns."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.masking.edit import Edit, OutputLayer
from lightning_neufair.metrics.constraints import Constraint, error_constraint, satisfied
from lightning_neufair.metrics.counts import Counts, Targets
from lightning_neufair.metrics.criteria import DEFAULT_HOLD, Criteria
from lightning_neufair.metrics.rates import Rates
from lightning_neufair.metrics.scores import aucs, calibration_drift, squared_errors
from lightning_neufair.results.result import HistoryEntry
from lightning_neufair.support.checks import check_number
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.progress import progress

DEFAULT_PENALTY, DEFAULT_FLOOR = 3.0, 0.98  # The paper's p and t.
# Where the output layer takes no temperature, how far the scores may be from the original ones in calibration.
MOST_CALIBRATION_DRIFT = 0.015
TARGET_MARGIN = 1.5  # Standard errors by which a search aims below `target_gap`, so that new rows meet it too.


@dataclass(frozen=True)
class Problem:
    """The searched rows, and what a repair must achieve on them."""

    evaluator: Evaluator
    output: OutputLayer
    criteria: Criteria
    counts: Counts  # Of the original model, over all ranks.
    margins: Tensor  # Of the original model, on this rank.
    constraints: list[Constraint]
    t: float
    target_gap: float | None
    seed: int

    @cached_property
    def rates(self) -> Rates:
        return self.criteria.rates(self.counts)

    @cached_property
    def judged(self) -> np.ndarray:
        return self.rates.judged

    @cached_property
    def gap(self) -> float:
        return self.rates.gap

    def gap_of(self, counts: Counts) -> float:
        """Infinite if a rate is no longer judged, as when a group gets too few positive decisions for a precision."""
        rates = self.criteria.rates(counts)
        return rates.gap if (rates.judged >= self.judged).all() else math.inf

    @cached_property
    def rate_variances(self) -> np.ndarray:
        """The sampling variance of each compared rate, if the groups were alike. NaN where a rate is not judged."""
        return self.rates.fair[1]

    def is_improved_by(self, counts: Counts) -> bool:
        return bool(satisfied(self.constraints, counts.sums) and self.gap_of(counts) < self.gap)

    @cached_property
    def constrains_scores(self) -> bool:
        """Whether some constraint needs the scores themselves, and not only the counts."""
        return bool({"auc", "mse"} & set(self.criteria.hold)) or not self.output.can_scale

    def keeps_scores(self, margins: Tensor) -> bool:
        """Whether these margins hold what was asked of them, and stay probabilities where nothing will mend them."""
        if not self.constrains_scores:
            return True
        task, (original, targets), margins = self.evaluator.task, self._everyone, self._gathered(margins)
        if self.score_constraint and not self.score_constraint.allows(self._held_score(margins)):
            return False
        if self.output.can_scale or not task.has_temperature:
            return True
        return calibration_drift(task, margins, original, targets) <= MOST_CALIBRATION_DRIFT

    @cached_property
    def score_constraint(self) -> Constraint | None:
        """On AUC or on the squared error."""
        original, targets = self._everyone
        if targets.amounts is not None:
            mean = np.average(targets.amounts, weights=targets.row_weights)
            variance = np.average(np.square(targets.amounts - mean), weights=targets.row_weights)
            return error_constraint(self._held_score(original)[0], variance, self.t)
        return Constraint.holding("auc", self._held_score(original), self.t) if "auc" in self.criteria.hold else None

    def _held_score(self, margins: Tensor) -> np.ndarray:
        targets = self._everyone[1]
        if targets.amounts is None:
            return aucs(self.evaluator.task, margins, targets)
        return np.average(squared_errors(margins, targets), weights=targets.row_weights, keepdims=True)

    @cached_property
    def _everyone(self) -> tuple[Tensor, Targets]:
        return self._gathered(self.margins), Targets.join(self.evaluator.ranks.gather(self.evaluator.targets))

    def _gathered(self, margins: Tensor) -> Tensor:
        return torch.cat(self.evaluator.ranks.gather(margins.cpu()))


@dataclass
class SearchResult:
    """A search's clock and its record of best masks. Each meets the constraints; the last is the best."""

    problem: Problem
    time_limit: float | None
    steps: int = 0
    candidates: list[Edit] = field(default_factory=list)
    history: list[HistoryEntry] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def add(self, candidate: Edit, gap: float) -> None:
        self.candidates.append(candidate)
        self.history.append(HistoryEntry(self.steps, self.seconds, gap))

    def out_of_time(self, share: float = 1.0) -> bool:
        """Whether `share` of the time limit is spent, as all ranks agree."""
        if self.time_limit is None:
            return False
        late = np.array([self.seconds >= share * self.time_limit], dtype=np.int64)
        return bool(self.problem.evaluator.ranks.sum_counts(late)[0])

    def counting(self, steps: int | None, title: str, share: float = 1.0) -> Iterator[int]:
        """Yield 0, 1, ... under a progress bar, until `steps` or `share` of the time limit is reached."""
        for step in progress(range(2**62 if steps is None else steps), title, self.problem.evaluator.ranks, steps):
            if self.out_of_time(share):
                return
            yield step


class Search(ABC):
    """A strategy and its settings. It holds no state, so one object can serve many repairs."""

    name: ClassVar[str]
    uses_extra_data: ClassVar[bool] = False
    needs_hidden_units: ClassVar[bool] = True
    keeps_operating_point: ClassVar[bool] = False
    default_hold: ClassVar[tuple[str, ...]] = DEFAULT_HOLD
    t: float

    def __post_init__(self) -> None:
        settings = vars(self)
        check_number("t (the share of each score in `hold` to keep)", self.t, 1e-9, 1)
        if "p" in settings:
            check_number("p", settings["p"], 0)
        for name, lowest in {"steps": 1, "min_dropped": 0, "max_dropped": 1}.items():
            if settings.get(name) is not None:
                check_number(name, settings[name], lowest, whole=True)
        if settings.get("time_limit") is not None:
            check_number("time_limit (in seconds)", settings["time_limit"], 1e-3)
        if (settings.get("min_dropped") or 0) > (settings.get("max_dropped") or math.inf):
            raise InputError(
                f"min_dropped={settings['min_dropped']} is above max_dropped={settings['max_dropped']}. Lower it."
            )
        if not isinstance(settings.get("guard", True), bool):
            raise InputTypeError(f"guard must be True or False, not {settings['guard']!r}.")

    def reason_to_stop(self, counts: Counts, criteria: Criteria) -> str | None:
        """Say why a model with these counts on the searched rows should be left alone, if it should."""
        return "the gap is already zero on the searched rows" if criteria.rates(counts).gap == 0 else None

    @abstractmethod
    def run(self, problem: Problem) -> SearchResult: ...


def bounds(fewest: int, most: int, units: int) -> range:
    """The allowed numbers of dropped units."""
    if fewest > units:
        raise InputError(f"min_dropped={fewest}, but the searched layers have {units} units. Lower it, or add layers=.")
    return range(fewest, min(most, units) + 1)
