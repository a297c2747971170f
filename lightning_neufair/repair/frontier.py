"""The frontier of the gap against the scores that are held."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tabulate import tabulate
from torch import nn

from lightning_neufair.masking.mask import without_repair
from lightning_neufair.metrics.criteria import DEFAULT_HOLD
from lightning_neufair.metrics.model_metrics import Metrics
from lightning_neufair.repair.options import RepairOptions, check_keywords
from lightning_neufair.repair.repair import Data, Repair
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.report.cautions import pooling
from lightning_neufair.report.formats import TITLES, points, style_of
from lightning_neufair.report.tables import shown_scores
from lightning_neufair.report.text import wrap
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FLOORS = (1.0, 0.99, 0.98, 0.95, 0.9)


@dataclass(frozen=True, repr=False)
class Frontier:
    """One repair for each `t`, none of them applied. `frontier[0.95].mask.apply(model)` takes a point."""

    results: dict[float, RepairResult]

    @classmethod
    def explore(cls, repair: Repair, floors: Sequence[float]) -> "Frontier":
        searches = [replace(repair.options.chosen_search, t=t) for t in floors]  # type: ignore[type-var]
        if not searches:
            raise InputError("t must list one share or more, such as [0.99, 0.98, 0.95].")
        results = {}
        for search in sorted(searches, key=lambda search: -search.t):
            results[search.t] = repair.run(search)
            results[search.t].mask.undo(repair.model)
        return cls({t: replace(result, frontier=dict(results)) for t, result in results.items()})

    def __getitem__(self, t: float) -> RepairResult:
        return self.results[t]

    def __iter__(self) -> Iterator[float]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def rows(self) -> list[dict[str, Any]]:
        """The table as one dict a point, ready for a DataFrame. Held-out figures begin with `holdout_`."""
        table = []
        for t, result in self.results.items():
            row: dict[str, Any] = {"t": t, "repaired": result.repaired, "dropped": result.mask.num_dropped}
            for prefix, rows in (("", result.searched), ("holdout_", result.holdout)):
                if rows is not None:
                    names = ("gap", *shown_scores(rows, DEFAULT_HOLD))
                    row |= {prefix + name: getattr(rows.after, name) for name in names}
                    row[f"{prefix}changed"] = rows.changed_share
            table.append(row)
        return table

    def __repr__(self) -> str:
        first = next(iter(self.results.values()))
        blocks = ["On the validation rows, which were searched:", self._table("searched"), *map(wrap, pooling(first))]
        if first.holdout:
            advice = "A point that is chosen by these figures needs new rows to confirm it."
            which = "held-out rows" if first.holdout.held_out else "holdout, which was also searched"
            blocks = [f"On the {which}:", self._table("holdout"), advice, "", *blocks]
        return "\n".join(blocks)

    def _table(self, which: str) -> str:
        first = getattr(next(iter(self.results.values())), which)
        hold = first.criteria.hold

        def cells(metrics: Metrics) -> list[str]:
            return [points(metrics.gap), *(style_of(name)(getattr(metrics, name)) for name in hold)]

        lines = [["unrepaired", *cells(first.before), "0.0", "0"]]
        for t, result in self.results.items():
            rows = getattr(result, which)
            dropped = str(result.mask.num_dropped) if result.repaired else "left alone"
            lines.append([f"{t:g}", *cells(rows.after), points(rows.changed_share), dropped])
        headers = ["t", "gap (points)", *(TITLES[name] for name in hold), "% changed", "units dropped"]
        return tabulate(lines, headers, disable_numparse=True)

    def plot(self) -> "Figure":
        from lightning_neufair.report.plots import frontier_plot  # Loads the plotting library.

        return frontier_plot(self.results)


def frontier(
    model: nn.Module,
    data: Data,
    t: Sequence[float] = DEFAULT_FLOORS,
    *,
    extra_data: Data | None = None,
    holdout: Data | None = None,
    **options: Any,
) -> Frontier:
    """Repair `model` once for each share `t` of the scores to keep, and leave it as it was.

    `options` are the keywords of `repair_model`.
    """
    check_keywords(options)
    checked = RepairOptions(**options)
    with without_repair(model, restore=True):
        return Frontier.explore(Repair(checked.scorer(model), data, extra_data, holdout, checked, ProcessGroup()), t)
