"""The frontier of the gap against F1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tabulate import tabulate
from torch import nn

from lightning_neufair.masking.mask import without_repair
from lightning_neufair.repair import Data, Repair
from lightning_neufair.report.text import wrap
from lightning_neufair.report.words import decimal, points, pooling
from lightning_neufair.result import RepairResult
from lightning_neufair.settings import Settings
from lightning_neufair.team import Team

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FLOORS = (1.0, 0.99, 0.98, 0.95, 0.9)


@dataclass(frozen=True, repr=False)
class Frontier:
    """One repair for each `t`, none of them applied. `frontier[0.95].mask.apply(model)` takes a point."""

    results: dict[float, RepairResult]

    @classmethod
    def explore(cls, repair: Repair, floors: Sequence[float]) -> "Frontier":
        searches = [replace(repair.settings.search, t=t) for t in floors]  # type: ignore[type-var]
        if not searches:
            raise ValueError("t must list one share of F1 or more, such as [0.99, 0.98, 0.95].")
        results = {}
        for search in sorted(searches, key=lambda search: -search.t):
            results[search.t] = repair.run(search)
            results[search.t].mask.undo(repair.model)
        return cls(results)

    def __getitem__(self, t: float) -> RepairResult:
        return self.results[t]

    def __iter__(self) -> Iterator[float]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def rows(self) -> list[dict[str, Any]]:
        """The table as one dict a point, ready for a DataFrame."""
        return [
            {"t": t, "repaired": result.repaired, "dropped": result.mask.num_dropped}
            | {name: getattr(result.after, name) for name in ("gap", "f1", "accuracy", "balanced_accuracy")}
            for t, result in self.results.items()
        ]

    def __repr__(self) -> str:
        first = next(iter(self.results.values()))
        lines = [["unrepaired", points(first.before.gap), decimal(first.before.held), "0"]]
        for t, result in self.results.items():
            dropped = str(result.mask.num_dropped) if result.repaired else "left alone"
            lines.append([f"{t:g}", points(result.after.gap), decimal(result.after.held), dropped])
        headers = ["t", "gap (points)", first.searched.criteria.held_title, "units dropped"]
        table = tabulate(lines, headers, disable_numparse=True)
        return "\n".join(["On the validation rows, which were searched:", table, *map(wrap, pooling(first))])

    def plot(self) -> "Figure":
        from lightning_neufair.report.plots import frontier_plot  # Loads the plotting library.

        return frontier_plot(self.results)


def frontier(
    model: nn.Module, data: Data, t: Sequence[float] = DEFAULT_FLOORS, *, extra_data: Data | None = None, **options: Any
) -> Frontier:
    """Repair `model` once for each share `t` of F1 to keep, and leave it as it was.

    `options` are the keywords of `repair_model`. There is no `holdout`: choosing a point by held-out figures
    would spend those rows.
    """
    settings = Settings(**options)
    with without_repair(model, restore=True):
        return Frontier.explore(Repair(settings.scorer(model), data, extra_data, None, settings, Team()), t)
