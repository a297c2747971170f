"""What a repair did, and what it achieved, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.model_metrics import Metrics


class HistoryEntry(NamedTuple):
    """A new best mask, with its gap on the searched rows."""

    step: int
    seconds: float
    gap: float


class OtherOutputs(NamedTuple):
    """The outputs that the step leaves out of the last layer, and how far the repair moved them."""

    layer: str
    number: int
    largest_change: float
    flipped: float  # The largest share of rows on which one of them changed its sign.


@dataclass(frozen=True)
class Setup:
    """How a repair was made: its options, its rows, and where its weights and data came from."""

    search: dict[str, Any]  # Its name and settings.
    seed: int
    hold: tuple[str, ...] | None  # As it was asked for.
    target_gap: float | None
    max_gap: float | None
    groups: Any  # As they were asked for.
    task: Task
    searched_counts: list[Counts]  # The original model's counts table, for each set of searched rows.
    searched_gap: float | None  # Over all of those, after the repair. Version 1 did not store it.
    original_gap: float  # The same before it.
    rows_checksum: str
    versions: dict[str, str]
    # Known to the callback.
    weights: str | None = None
    checkpoint: str | None = None
    # Known for a table.
    data: str | None = None
    data_checksum: str | None = None
    scored_data: str | None = None
    inputs: list[str] | None = None
    protected: str | None = None
    sees_protected: bool | None = None
    group_accuracy: float | None = None  # The balanced accuracy with which the inputs predict the group.

    @property
    def t(self) -> float:
        return float(self.search.get("t", 1))

    @property
    def searched_rows(self) -> int:
        return sum(each.size for each in self.searched_counts)


@dataclass(frozen=True, eq=False, repr=False)
class RepairRecord:
    """The data of a `RepairResult`, which the reports read and a checkpoint stores."""

    repaired: bool
    reason: str | None  # Why the model was left alone.
    mask: NeuronMask
    searched: Comparison  # On `data`, without `extra_data`.
    holdout: Comparison | None
    steps: int
    seconds: float
    history: list[HistoryEntry]
    baseline_cut: float | None  # The margin at which a binary task's threshold-only baseline decides.
    notes: list[str]
    setup: Setup
    other_outputs: OtherOutputs | None = None
    frontier: "Mapping[float, RepairRecord] | None" = None  # Every point, if this is one of a frontier. Never stored.
    searched_hashes: np.ndarray | None = None  # To recognise the searched rows in a later holdout. Never stored.

    @property
    def before(self) -> Metrics:
        return self.searched.before

    @property
    def after(self) -> Metrics:
        return self.searched.after

    @property
    def target_reached(self) -> bool | None:
        """Whether the gap is within `target_gap`: on held-out rows if there are any. None without a target."""
        gap = self.holdout.after.gap if self.holdout and self.holdout.held_out else self.setup.searched_gap
        return None if gap is None or self.setup.target_gap is None else gap <= self.setup.target_gap

    @property
    def passed(self) -> bool | None:
        """Whether held-out rows show a gap within `max_gap`. None without a `max_gap`."""
        return None if self.setup.max_gap is None else self.passes(self.setup.max_gap)

    def passes(self, max_gap: float) -> bool:
        """A model does not pass without held-out rows, with an undefined gap, or by deciding the same for all."""
        return bool(self.holdout and self.holdout.held_out and self.holdout.is_within(max_gap))

    @property
    def gap_fell_beyond_chance(self) -> bool | None:
        """None without held-out rows."""
        if not (self.holdout and (change := self.holdout.intervals["gap"].change) and self.holdout.held_out):
            return None
        return change.high < 0

    @property
    def floors_held(self) -> dict[str, bool] | None:
        """Whether the held-out rows keep `t` of each score in `hold`. None without such rows."""
        return self.holdout.floors_held(self.setup.t) if self.holdout and self.holdout.held_out else None
