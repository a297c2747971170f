"""How numbers and names are written in the terminal, the JSON and the page."""

import math
from collections.abc import Callable, Hashable

from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.metrics.axes import Group
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import SCORE_TITLES
from lightning_neufair.metrics.intervals import Interval

TITLES = SCORE_TITLES | {"selection_rate": "share selected", "calibration_error": "calibration error"}


def points(value: float, sign: str = "") -> str:
    """A gap or a rate, in percentage points."""
    return "undefined" if math.isnan(value) else f"{100 * value:{sign}.1f}"


def decimal(value: float, sign: str = "") -> str:
    return "undefined" if math.isnan(value) else f"{value:{sign}.3f}"


def amount(value: float, sign: str = "") -> str:
    """In the target's own units, which may be of any size."""
    return f"{value:{sign},.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:{sign}#.4g}"


def style_of(score: str) -> Callable[..., str]:
    return amount if score == "mse" else decimal


def with_interval(value: float, interval: Interval | None, style: Callable[..., str], sign: str = "") -> str:
    if interval is None or math.isnan(value):
        return style(value, sign)
    return f"{style(value, sign)} [{style(interval.low, sign)}, {style(interval.high, sign)}]"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def group_name(group: Hashable) -> str:
    if isinstance(group, Group):
        if isinstance(group.value, bool):
            return group.attribute if group.value else f"not {group.attribute}"
        return f"{group.attribute}: {group_name(group.value)}"
    return " & ".join(map(str, group)) if isinstance(group, tuple) else str(group)


def printable(text: str) -> str:
    """Make the control characters in users' values visible."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def outcome_name(rows: Comparison, label: int) -> str:
    if rows.axes.cuts:
        return ("below a cut", "above a cut")[label]
    return rows.axes.classes[label] if rows.axes.classes else f"label {label}"


def rate_title(rows: Comparison, output: int, rate: int) -> str:
    """One of the rates that the rows' metric compares."""
    classes, metric = rows.counts[0].rows.shape[-1], rows.criteria.metric
    label, decision = (int(each[rate]) for each in rows.criteria.pairs(classes))
    titles = {
        "demographic_parity": "share selected",
        "predictive_parity": "precision",
        "false_positive_rate": "false positive rate",
    }
    title = titles.get(metric.name, metric.title)
    if metric.name in ("equalized_odds", "equal_opportunity"):
        if classes > 2 and label != decision:
            return f"share of {outcome_name(rows, label)} taken for {outcome_name(rows, decision)}"
        title = "true positive rate" if label == decision else "false positive rate"
    if rows.axes.cuts:
        return f"{title.replace(' selected', '')} above {amount(rows.axes.cuts[output])}"
    if rows.criteria.task == "multilabel":
        return f"{title} for output {output}"
    return f"{title} for {outcome_name(rows, label)}" if classes > 2 else title


def decision_rule(task: Task, rows: Comparison) -> str:
    if task.name == "regression":
        return f"Predictions and targets are compared at {task.outputs} cuts, which are quantiles of the target."
    if task.kind == "decisions":
        return "The decisions were given as they are."
    if task.name == "multiclass":
        return "The prediction is the class with the highest score."
    return f"The prediction is {outcome_name(rows, 1)} where the score is above {task.threshold:g}."
