"""What a repair did, and what it achieved, as data."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.comparison import Comparison, Metrics


class HistoryEntry(NamedTuple):
    """A new best mask, with its gap on the searched rows."""

    step: int
    seconds: float
    gap: float


@dataclass(frozen=True)
class Setup:
    """How a repair was made: its options, its rows, and where its weights and data came from."""

    search: dict[str, Any]  # Its name and settings.
    seed: int
    hold: tuple[str, ...] | None  # As it was asked for.
    target_gap: float | None
    groups: list[Hashable] | None
    scores: str
    threshold: float
    searched_counts: list[Any]  # The original model's counts table, for each set of searched rows.
    searched_gap: float | None  # Over all of those, after the repair. Version 1 did not store it.
    rows_checksum: str
    versions: dict[str, str]
    # Known to the callback.
    weights: str | None = None
    checkpoint: str | None = None
    # Known for a table.
    data: str | None = None
    data_checksum: str | None = None
    scored_data: str | None = None
    labels: list[str] | None = None
    protected: str | None = None
    sees_protected: bool | None = None
    group_accuracy: float | None = None  # The balanced accuracy with which the inputs predict the group.

    @property
    def t(self) -> float:
        return float(self.search.get("t", 1))

    @property
    def searched_rows(self) -> int:
        return int(np.sum(self.searched_counts))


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
    baseline_cut: float  # The margin at which the threshold-only baseline decides.
    notes: list[str]
    setup: Setup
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
