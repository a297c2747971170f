"""The tables that the terminal and the page share, as rows of text. The first row is the header."""

import math
from collections.abc import Hashable, Iterable

import numpy as np

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.report.formats import (
    TITLES,
    capitalised,
    group_name,
    outcome_name,
    points,
    rate_title,
    style_of,
    with_interval,
)

Table = list[list[str]]
TOO_FEW = "too few rows"
SHOWN = ("f1", "accuracy", "balanced_accuracy", "precision", "recall", "selection_rate", "auc", "calibration_error")


def shown_scores(rows: Comparison, wanted: Iterable[str] = SHOWN) -> list[str]:
    """Those that the task has, and any that are held."""
    names = ["mse"] if rows.criteria.task == "regression" else dict.fromkeys([*wanted, *rows.criteria.hold])
    return [name for name in names if not math.isnan(getattr(rows.before, name))]


def figure_row(rows: Comparison, name: str) -> list[str]:
    """One figure before and after, and its change, each with its interval where it has one."""
    is_score = name in TITLES
    before, after = (getattr(each, name) if is_score else each.gaps[name] for each in (rows.before, rows.after))
    style, intervals = style_of(name) if is_score else points, rows.intervals.get(name)
    if intervals is None:
        return [style(before), style(after), style(after - before, "+")]
    return [
        with_interval(before, intervals.before, style),
        with_interval(after, intervals.after, style),
        with_interval(after - before, intervals.change if rows.repaired else None, style, "+"),
    ]


def moved(rows: Comparison, before: float, after: float) -> str:
    if math.isnan(before) and math.isnan(after):
        return TOO_FEW
    return f"{points(before)} → {points(after)}" if rows.repaired else points(before)


def group_table(rows: Comparison, groups: Iterable[Hashable]) -> Table:
    criteria, columns = rows.criteria, {}
    if rows.axes.labelled and criteria.task != "regression":
        mean = "mean " * (criteria.task != "binary")
        columns = {"tpr": f"{mean}true positive rate", "fpr": f"{mean}false positive rate"}
        columns["precision"] = f"{mean}precision"
    if criteria.favorable is not None:
        columns["favorable_rate"] = f"predicted {outcome_name(rows, criteria.favorable)}"
    elif criteria.task != "multiclass":
        columns["selection_rate"] = f"predicted {outcome_name(rows, 1)}"
    table = [["Group", "Rows", *(f"{capitalised(title)}, %" for title in columns.values())]]
    table[0] += ["Gained", "Lost"] * rows.repaired
    for group in groups:
        before, after, changes = rows.before.rates[group], rows.after.rates[group], rows.changes[group]
        cells = [moved(rows, getattr(before, name), getattr(after, name)) for name in columns]
        counts = [f"{changes.gained:,}", f"{changes.lost:,}"] if changes else ["", ""]
        table.append([group_name(group), f"{before.rows:,}", *cells, *counts * rows.repaired])
    return table


def meaning_of_gains(rows: Comparison) -> str:
    criteria = rows.criteria
    if criteria.favorable is None and criteria.task == "multiclass":
        return "Gained and lost count the decisions that became right, and that became wrong."
    wanted = outcome_name(rows, 1 if criteria.favorable is None else criteria.favorable)
    each = {"multilabel": ", over all outputs", "regression": ", over all cuts"}.get(criteria.task or "", "")
    return f"Gained and lost count the decisions that changed to {wanted}, and away from it{each}."


def widest_table(rows: Comparison, most: int) -> Table:
    """The rates that differ most, before or after. It is empty where there is little to choose from."""
    before, after = (each.compared[rows.criteria.metric.name] for each in (rows.before, rows.after))
    if rows.criteria.task == "binary" and len(rows.axes.groups) == 1:
        return []
    spreads, names = (before.spreads, after.spreads), {place: group for group, place in rows.axes.places.items()}
    orders = [np.argsort(-np.nan_to_num(each, nan=-1), axis=None, kind="stable") for each in spreads]
    table = [["Rate", *(end + " before" * rows.repaired for end in ("Highest", "Lowest")), "Gap, points"]]
    for index in dict.fromkeys([orders[0][0], orders[1][0], *orders[0][: most - 1]]):
        output, attribute, rate = place = np.unravel_index(index, spreads[0].shape)
        if before.judged[place].any():
            values = np.where(before.judged[place], before.values[place], np.nan)
            ends = [group_name(names[int(attribute), int(find(values))]) for find in (np.nanargmax, np.nanargmin)]
            title = capitalised(rate_title(rows, int(output), int(rate)))
            table.append([title, *ends, moved(rows, *(float(each[place]) for each in spreads))])
    return table
