"""What every search is given, and what it returns."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.masking.edit import Edit, OutputLayer
from lightning_neufair.metrics.constraints import Constraint, satisfied
from lightning_neufair.metrics.criteria import DEFAULT_HOLD, Criteria
from lightning_neufair.metrics.scores import auc, calibration, sigmoid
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
    counts: np.ndarray  # Of the original model, over all ranks.
    margins: np.ndarray  # Of the original model, on this rank.
    constraints: list[Constraint]
    t: float
    target_gap: float | None
    seed: int
    fewest_rows: int  # A rate over fewer rows is not judged.

    @cached_property
    def gap(self) -> float:
        return self.gap_of(self.counts)

    def gap_of(self, counts: np.ndarray) -> float:
        return float(self.criteria.gap(self.criteria.without_small_cells(counts, self.fewest_rows)))

    @cached_property
    def rate_variances(self) -> np.ndarray:
        """The sampling variance of each compared rate, as [stratum, group]. NaN where a rate is not judged."""
        judged = self.criteria.without_small_cells(self.counts, self.fewest_rows)
        selected, totals = self.criteria.selected_and_totals(judged)
        pooled = (selected.sum(axis=1, keepdims=True) + 1) / (totals.sum(axis=1, keepdims=True) + 2)
        return pooled * (1 - pooled) / np.where(totals > 0, totals, np.nan)

    def is_improved_by(self, counts: np.ndarray) -> bool:
        return bool(satisfied(self.constraints, counts) and self.gap_of(counts) < self.gap)

    @cached_property
    def constrains_scores(self) -> bool:
        """Whether some constraint needs the scores themselves, and not only the counts."""
        return "auc" in self.criteria.hold or not self.output.can_scale

    def keeps_scores(self, margins: np.ndarray) -> bool:
        """Whether these margins hold AUC where that was asked, and stay probabilities where nothing will mend them."""
        if not self.constrains_scores:
            return True
        (original, labels, original_auc), logits = (
            self._original_scores,
            self._gathered(margins) + self.evaluator.task.cut,
        )
        if "auc" in self.criteria.hold and auc(logits, labels) < self.t * original_auc:
            return False
        return self.output.can_scale or calibration(logits, original)[0] <= MOST_CALIBRATION_DRIFT

    @cached_property
    def _original_scores(self) -> tuple[np.ndarray, np.ndarray, float]:
        margins, labels = self._gathered(self.margins), self._gathered(self.evaluator.targets.labels)
        return sigmoid(margins + self.evaluator.task.cut), labels, auc(margins, labels)

    def _gathered(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(self.evaluator.ranks.gather(values[self.evaluator.targets.counted]))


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
    fewest_rows: ClassVar[int] = 1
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

    def reason_to_stop(self, counts: np.ndarray, criteria: Criteria) -> str | None:
        """Say why a model with these counts on the searched rows should be left alone, if it should."""
        return "the gap is already zero on the searched rows" if criteria.gap(counts) == 0 else None

    @abstractmethod
    def run(self, problem: Problem) -> SearchResult: ...


def bounds(fewest: int, most: int, units: int) -> range:
    """The allowed numbers of dropped units."""
    if fewest > units:
        raise InputError(f"min_dropped={fewest}, but the searched layers have {units} units. Lower it, or add layers=.")
    return range(fewest, min(most, units) + 1)
