"""The report's charts. They use no pyplot state, so a user's own figures are not disturbed."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.report.formats import TITLES, capitalised, group_name, printable
from lightning_neufair.results.result import RepairRecord

BEFORE, AFTER, GUIDE = "#8a8f98", "#1f6fb2", "#c2571a"
MOST_GROUPS, MOST_RATES = 24, 2


def _chart(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="tight")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure, axes


def plotted_rates(rows: Comparison) -> list[tuple[int, int]]:
    """The output and the number of each of the rates that differed most."""
    spreads = np.fmax.reduce(rows.before.compared[rows.criteria.metric.name].spreads, axis=1)
    defined = [(int(output), int(rate)) for output, rate in np.argwhere(~np.isnan(spreads))]
    return sorted(defined, key=lambda place: -spreads[place])[:MOST_RATES]


def rates_plot(rows: Comparison, output: int, rate: int) -> Figure:
    """One rate by group, with its interval where one is valid."""
    largest = sorted(rows.groups, key=lambda group: -rows.before.rates[group].rows)[:MOST_GROUPS]
    shown = {group: place for group, place in rows.axes.places.items() if group in largest}
    attributes, numbers = zip(*shown.values(), strict=True)
    figure, axes = _chart(4.4, max(2.4, 1.2 + 0.3 * len(shown)))
    moments = [("before", rows.before, BEFORE, -0.15), ("after", rows.after, AFTER, 0.15)][: 1 + rows.repaired]
    for label, metrics, colour, offset in moments:
        rates, heights = metrics.compared[rows.criteria.metric.name], np.arange(len(shown)) + offset * rows.repaired
        values, low, high = (
            100 * np.where(rates.enough_rows, each, np.nan)[output, attributes, rate, numbers]
            for each in (rates.values, *rates.bounds())
        )
        axes.plot(values, heights, "o", color=colour if rows.repaired else AFTER, label=label)
        if rows.held_out or label == "before":
            axes.hlines(heights, low, high, color=colour)
    names = [name if len(name := printable(group_name(group))) <= 20 else f"{name[:19]}…" for group in shown]
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(xlabel="%", ylim=(len(shown) - 0.5, -0.5))
    if rows.repaired:
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return figure


def calibration_plot(rows: Comparison) -> Figure:
    figure, axes = _chart(4.4, 3.2)
    axes.plot([0, 1], [0, 1], ":", color=GUIDE, label="perfect")
    for label, quality, colour in list(zip(("before", "after"), rows.quality, (BEFORE, AFTER), strict=True))[
        : 1 + rows.repaired
    ]:
        axes.plot(
            *zip(*quality.calibration_curve, strict=True),
            "o-",
            color=colour,
            label=label if rows.repaired else "model",
            markersize=4,
        )
    axes.set(xlabel="Score, as a probability", ylabel="Share with that label")
    axes.legend(frameon=False, loc="upper left")
    return figure


def progress_plot(result: RepairRecord) -> Figure:
    figure, axes = _chart(4.4, 3.2)
    steps = [0, *(entry.step for entry in result.history), result.steps]
    gaps = [100 * gap for gap in (result.setup.original_gap, *(entry.gap for entry in result.history))]
    axes.step(steps, [*gaps, gaps[-1]], where="post", color=AFTER)
    axes.set(xlabel="Step", ylabel="Best mask's gap (points)", ylim=(0, None))
    return figure


def frontier_plot(results: Mapping[float, RepairRecord], size: tuple[float, float] = (6.4, 4.2)) -> Figure:
    figure, axes = _chart(*size)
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
    axes.set(xlabel=capitalised(TITLES[score]), ylabel=f"{capitalised(criteria.title)} gap (points)")
    axes.set_title(f"The trade-off on the {'held-out rows' if rows.held_out else 'searched rows'}")
    return figure
