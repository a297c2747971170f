"""Leaving a model alone where a repair could only fit noise."""

import numpy as np

from lightning_neufair.metrics import noise
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.search.base import Search

FEWEST_ROWS = 20  # A rate over fewer rows is mostly noise, and is not chased.
SIGNIFICANCE = 0.05


class GuardedSearch(Search):
    """A search that aims at new rows: it takes extra rows, and leaves a gap within noise alone."""

    uses_extra_data = True
    fewest_rows = FEWEST_ROWS
    guard: bool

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
