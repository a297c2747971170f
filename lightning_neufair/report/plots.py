"""The report's charts. They use no pyplot state, so a user's own figures are not disturbed."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import SCORE_TITLES
from lightning_neufair.metrics.intervals import rate_interval
from lightning_neufair.report.words import group_name, printable
from lightning_neufair.results.result import RepairRecord

BEFORE, AFTER, GUIDE = "#8a8f98", "#1f6fb2", "#c2571a"
MOST_GROUPS = 24
RATE_TITLES = {(1, 0): "False positive rate", (0, 1): "True positive rate", (1, 1): "Share decided 1"}


def _panels(count: int, width: float, height: float, left: float = 0.15) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height))
    margins = {"left": left, "right": 0.97, "bottom": 0.55 / height, "top": 1 - 0.35 / height, "wspace": 0.1}
    panels = list(figure.subplots(1, count, squeeze=False, sharey=True, gridspec_kw=margins)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, panels


def rates_plot(rows: Comparison) -> Figure:
    """Each compared rate by group, with its interval where one is valid."""
    shown = sorted(sorted(range(len(rows.groups)), key=lambda group: -rows.joint[group].sum())[:MOST_GROUPS])
    figure, panels = _panels(len(rows.criteria.strata), 9, 1.5 + 0.42 * len(shown), left=0.22)
    moments = [("before", rows.before, BEFORE, -0.15), ("after", rows.after, AFTER, 0.15)][: 1 + rows.repaired]
    for index, (stratum, axes) in enumerate(zip(rows.criteria.strata, panels, strict=True)):
        for label, metrics, colour, offset in moments:
            selected, totals = rows.criteria.selected_and_totals(metrics.counts)[:, index, shown]
            places = [place + offset for place, total in enumerate(totals) if total]
            selected, totals = selected[totals > 0], totals[totals > 0]
            axes.plot(100 * selected / totals, places, "o", color=colour, label=label)
            if rows.held_out or label == "before":
                low, high = rate_interval(selected, totals)
                axes.hlines(places, 100 * low, 100 * high, color=colour)
        axes.set_xlabel(f"{RATE_TITLES[stratum]} (%)")
    names = [
        name if len(name := printable(group_name(rows.groups[group]))) <= 26 else f"{name[:25]}…" for group in shown
    ]
    panels[0].set_yticks(range(len(shown)), names, parse_math=False)
    panels[0].set_ylim(len(shown) - 0.5, -0.5)
    panels[-1].legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return figure


def calibration_plot(rows: Comparison) -> Figure:
    figure, (axes,) = _panels(1, 4.4, 3.2)
    axes.plot([0, 1], [0, 1], ":", color=GUIDE, label="perfect")
    for label, quality, colour in list(zip(("before", "after"), rows.quality, (BEFORE, AFTER), strict=True))[
        : 1 + rows.repaired
    ]:
        axes.plot(*zip(*quality.calibration_curve, strict=True), "o-", color=colour, label=label, markersize=4)
    axes.set(xlabel="Score, as a probability", ylabel="Share with label 1")
    axes.legend(frameon=False, loc="upper left")
    return figure


def progress_plot(result: RepairRecord) -> Figure:
    figure, (axes,) = _panels(1, 4.4, 3.2)
    original = result.searched.criteria.gap(np.sum(result.setup.searched_counts, axis=0))
    steps = [0, *(entry.step for entry in result.history), result.steps]
    gaps = [100 * gap for gap in (original, *(entry.gap for entry in result.history))]
    axes.step(steps, [*gaps, gaps[-1]], where="post", color=AFTER)
    axes.set(xlabel="Step", ylabel="Best mask's gap (points)", ylim=(0, None))
    return figure


def frontier_plot(results: Mapping[float, RepairRecord]) -> Figure:
    figure, (axes,) = _panels(1, 6.4, 4.2, left=0.11)
    first = next(iter(results.values()))
    rows, score = first.holdout or first.searched, first.searched.criteria.hold[0]
    labels = {(getattr(rows.before, score), 100 * rows.before.gap): ["unrepaired"]}
    for t, result in results.items():
        after = (result.holdout or result.searched).after
        labels.setdefault((getattr(after, score), 100 * after.gap), []).append(f"t={t:g}")
    for index, (point, names) in enumerate(labels.items()):
        axes.plot(*point, "o", color=AFTER if index else BEFORE)
        axes.annotate(
            ", ".join(names), point, xytext=(0, 6 if index % 2 == 0 else -13), textcoords="offset points", ha="center"
        )
    axes.margins(0.15)
    criteria = first.searched.criteria
    axes.set(xlabel=SCORE_TITLES[score], ylabel=f"{criteria.title.capitalize()} gap (points)")
    axes.set_title(f"The trade-off on the {'held-out rows' if rows.held_out else 'searched rows'}")
    return figure
