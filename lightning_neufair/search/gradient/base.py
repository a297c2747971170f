"""What the gradient searches share: their settings, and leaving a model alone where they could only fit noise."""

from dataclasses import dataclass
from typing import ClassVar

from lightning_neufair.metrics import noise
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.rates import FEWEST_ROWS, widest
from lightning_neufair.search.base import DEFAULT_FLOOR, DEFAULT_PENALTY, Search

SIGNIFICANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class GradientSearch(Search):
    """A search that aims at new rows: it takes extra rows, and leaves a gap within noise alone.

    Args:
        p: The weight on a violation of the constraints.
        t: The share of each score in `hold` to keep. The search aims above that, so that it holds on new rows.
        steps: The search's budget; if None, what the model's cost allows.
        time_limit: Seconds after which to stop. The result then depends on the machine's speed.
        guard: Leave the model alone when its gap is within sampling noise.
    """

    uses_extra_data: ClassVar[bool] = True
    keeps_operating_point: ClassVar[bool] = True
    p: float = DEFAULT_PENALTY
    t: float = DEFAULT_FLOOR
    steps: int | None = None
    time_limit: float | None = None
    guard: bool = True

    def reason_to_stop(self, counts: Counts, criteria: Criteria) -> str | None:
        return super().reason_to_stop(counts, criteria) or (_nothing_to_go_by(counts, criteria) if self.guard else None)


def _nothing_to_go_by(counts: Counts, criteria: Criteria) -> str | None:
    rates = criteria.rates(counts)
    chance = noise.p_value(rates, criteria.task)
    if chance <= SIGNIFICANCE:
        return None
    seen = f"its gap of {100 * rates.gap:.1f} points on {counts.size:,} searched rows"
    if not rates.enough_rows.any() or widest(rates.values) > rates.gap:
        return (
            f"some rates rest on fewer than {FEWEST_ROWS} rows, too few to search by, and no other rate differs by "
            "more than sampling noise. A gap may be real there: add rows of the small group, or join groups"
        )
    return (
        f"{seen} is within sampling noise (p = {chance:.2f}), so a repair would fit that noise. "
        "More rows may show a real gap; guard=False searches anyway"
    )
