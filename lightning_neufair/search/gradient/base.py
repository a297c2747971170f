"""What the gradient searches share: their settings, and leaving a model alone where they could only fit noise."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lightning_neufair.metrics import noise
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.search.base import DEFAULT_FLOOR, DEFAULT_PENALTY, Search

FEWEST_ROWS = 20  # A rate over fewer rows is mostly noise, and is not chased.
SIGNIFICANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class GradientSearch(Search):
    """A search that aims at new rows: it takes extra rows, and leaves a gap within noise alone.

    Args:
        p: The weight on a violation of the constraints.
        t: The share of each score in `hold` to keep. The search aims above that, so that it holds on new rows.
        steps: The search's budget; its own default if None.
        time_limit: Seconds after which to stop. The result then depends on the machine's speed.
        guard: Leave the model alone when its gap is within sampling noise.
    """

    uses_extra_data: ClassVar[bool] = True
    keeps_operating_point: ClassVar[bool] = True
    fewest_rows: ClassVar[int] = FEWEST_ROWS
    p: float = DEFAULT_PENALTY
    t: float = DEFAULT_FLOOR
    steps: int | None = None
    time_limit: float | None = None
    guard: bool = True

    def reason_to_stop(self, counts: np.ndarray, criteria: Criteria) -> str | None:
        return super().reason_to_stop(counts, criteria) or (_nothing_to_go_by(counts, criteria) if self.guard else None)


def _nothing_to_go_by(counts: np.ndarray, criteria: Criteria) -> str | None:
    chance = noise.p_value(counts, criteria, FEWEST_ROWS)
    if chance <= SIGNIFICANCE:
        return None
    gap = criteria.gap(counts)
    seen = f"its gap of {100 * gap:.1f} points on {counts.sum():,} searched rows"
    tested = ((criteria.selected_and_totals(counts)[1] >= FEWEST_ROWS).sum(axis=1) > 1).any()
    if not tested or criteria.gap(criteria.without_small_cells(counts, FEWEST_ROWS)) < gap:
        return (
            f"{seen} rests on a rate over fewer than {FEWEST_ROWS} rows, too few to search by, and no other rate "
            "differs by more than sampling noise. The gap may be real: add rows of the small group, or join groups"
        )
    return (
        f"{seen} is within sampling noise (p = {chance:.2f}), so a repair would fit that noise. "
        "More rows may show a real gap; guard=False searches anyway"
    )
