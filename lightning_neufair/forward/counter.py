"""Exact counts for a binary mask that changes one unit at a time."""

from collections.abc import Sequence

import numpy as np

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.masking.edit import Edit

CALL_OVERHEAD = 2e6  # Python's cost for one chunk, in multiply-adds.
COUNTING = 1e3  # The cost of counting one decision.
MOST_WORK, FEWEST_FLIPS = 5e11, 500  # Of a default search.


class MaskCounter:
    """Runs the searched layers for each mask. It gives the `tables` of this rank's `Counts`."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.scales = evaluator.unmasked()

    def reset(self, dropped: Sequence[int]) -> None:
        self.scales = self.evaluator.unmasked()
        self.scales[list(dropped)] = 0

    def flip(self, unit: int) -> None:
        self.scales[unit] = 1 - self.scales[unit]

    def counts(self) -> np.ndarray:
        return self.evaluator.local_counts(self.evaluator.margins(Edit(self.scales))).tables

    def counts_after(self, unit: int) -> np.ndarray:
        """The counts if `unit` were flipped. The array is valid until the next call."""
        self.flip(unit)
        counts = self.counts()
        self.flip(unit)
        return counts

    def counts_without(self, subsets: np.ndarray) -> np.ndarray:
        """Stack the counts after also dropping each row of `subsets`, which holds kept units of the last layer."""
        tables = []
        for subset in subsets.tolist():
            for unit in subset:
                self.flip(unit)
            tables.append(self.counts().copy())
            for unit in subset:
                self.flip(unit)
        return np.stack(tables)

    def affordable_flips(self, wanted: int) -> int:
        return min(wanted, max(FEWEST_FLIPS, int(MOST_WORK / self.work_per_mask)))

    @property
    def work_per_mask(self) -> float:
        """Roughly what a new mask costs, in multiply-adds."""
        evaluator = self.evaluator
        return (
            evaluator.rows * (evaluator.layout.cost.multiply_adds + COUNTING * evaluator.task.outputs)
            + len(evaluator.chunks) * CALL_OVERHEAD
        )

    @property
    def work_per_subset(self) -> float:
        """The same for one row of `counts_without`."""
        return self.work_per_mask
