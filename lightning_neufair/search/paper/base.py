"""The settings that the paper's searches share."""

from dataclasses import dataclass
from typing import ClassVar

from lightning_neufair.search.base import DEFAULT_FLOOR, DEFAULT_PENALTY, Search, bounds

DEFAULT_SHARE_DROPPED = 0.4


@dataclass(frozen=True, kw_only=True)
class PaperSearch(Search):
    """A search by the paper's cost function, whose floor is on F1 alone unless `hold` says otherwise."""

    default_hold: ClassVar[tuple[str, ...]] = ("f1",)
    p: float = DEFAULT_PENALTY
    t: float = DEFAULT_FLOOR
    steps: int | None = None
    time_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class BoundedSearch(PaperSearch):
    """A search over masks within the paper's bounds on the number of dropped units."""

    min_dropped: int = 2
    max_dropped: int | None = None

    def allowed(self, units: int) -> range:
        most = self.max_dropped or max(self.min_dropped + 1, int(DEFAULT_SHARE_DROPPED * units))
        return bounds(self.min_dropped, most, units)
