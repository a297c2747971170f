"""The settings that the paper's searches share."""

from dataclasses import dataclass

from lightning_neufair.search.base import Search, bounds

DEFAULT_SHARE_DROPPED = 0.4


@dataclass(frozen=True, kw_only=True)
class PaperSearch(Search):
    """A search over masks within the paper's bounds on the number of dropped units."""

    p: float = 3.0
    t: float = 0.98
    min_dropped: int = 2
    max_dropped: int | None = None
    steps: int | None = None
    time_limit: float | None = None

    def allowed(self, units: int) -> range:
        most = self.max_dropped or max(self.min_dropped + 1, int(DEFAULT_SHARE_DROPPED * units))
        return bounds(self.min_dropped, most, units)
