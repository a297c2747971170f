"""The sentences and number formats that the terminal, JSON and HTML reports share."""

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from lightning_neufair.checks import counted
from lightning_neufair.metrics.criteria import SCORE_TITLES
from lightning_neufair.metrics.figures import Comparison
from lightning_neufair.metrics.intervals import Interval, rate_interval

if TYPE_CHECKING:
    from lightning_neufair.result import RepairResult

SMALL_CELL = 100
NAMED_GROUPS = 5
NOTABLE_LOSS = 0.04
FLOOR_SLACK = 0.01  # A mask sits on the floor, so new rows often miss it narrowly.


def points(value: float, sign: str = "") -> str:
    """A gap or a rate, in percentage points."""
    return "undefined" if math.isnan(value) else f"{100 * value:{sign}.1f}"


def decimal(value: float, sign: str = "") -> str:
    return "undefined" if math.isnan(value) else f"{value:{sign}.3f}"


def with_interval(value: float, interval: Interval | None, style: Callable[..., str], sign: str = "") -> str:
    if interval is None or math.isnan(value):
        return style(value, sign)
    return f"{style(value, sign)} [{style(interval.low, sign)}, {style(interval.high, sign)}]"


def group_name(group: Hashable) -> str:
    return " & ".join(map(str, group)) if isinstance(group, tuple) else str(group)


def printable(text: str) -> str:
    """Make the control characters in users' values visible."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def action(result: "RepairResult") -> str:
    if not result.repaired:
        return f"The model is not repaired: {result.reason}."
    mask = result.mask
    units = sum(len(scales) for scales in mask.scales.values())
    done = f"rescaled {mask.num_rescaled} and dropped" if mask.num_rescaled else "dropped"
    return f"The repair {done} {mask.num_dropped} of {units} hidden units."


def verdict(result: "RepairResult") -> str:
    """What happened, in plain words, claiming no more than the held-out rows support."""
    rows = result.holdout or result.searched
    criteria, before, after = rows.criteria, rows.before, rows.after
    where = f"On {rows.rows:,} {'held-out' if rows.held_out else 'searched'} rows, the {criteria.title} gap"
    if math.isnan(after.gap):
        return f"{action(result)} {where} is undefined, because no two groups have rows to compare."
    if not result.repaired:
        return (
            f"{action(result)} {where} is {points(before.gap)} points; chance alone gives {points(rows.noise_floor)}."
        )
    moved = (
        f"{where} went from {points(before.gap)} to {points(after.gap)} points, and {criteria.held_title} "
        f"from {decimal(before.held)} to {decimal(after.held)}."
    )
    change = rows.intervals["gap"].change
    if change is None:
        trust = "Searched rows flatter a repair: measure it on held-out rows before you rely on it."
    elif change.high < 0:
        trust = "The gap's fall is larger than chance would explain."
    elif change.low > 0:
        trust = "The repair made the gap worse, by more than chance would explain. Do not deploy it."
    elif after.gap < before.gap:
        trust = "The gap's fall may be chance: its 95% interval, which errs on the wide side, includes zero."
    elif after.gap > before.gap:
        trust = "These rows show no gain from the repair: the gap rose, though that may be chance."
    else:
        trust = "These rows show no gain from the repair."
    return f"{action(result)} {moved} {trust}"


def cautions(result: "RepairResult") -> list[str]:
    """What and who lost by the repair, and which rates rest on few rows."""
    rows = result.holdout or result.searched
    t = result.provenance["search"].get("t", 1)
    found = _losses(rows, t)
    # The search's two promises cover all its rows together, and the figures shown are for a part of them.
    if result.repaired and (result.after.gap >= result.before.gap or result.after.held < t * result.before.held):
        found += pooling(result)
    return found + _small_cells(rows)


def pooling(result: "RepairResult") -> list[str]:
    """A sentence for a search that had more rows than the validation rows."""
    searched, shown = result.provenance["searched_rows"], result.searched.rows
    sentence = (
        f"The search judged the gap and {result.searched.criteria.held_title} on {searched:,} rows together. "
        f"The {shown:,} validation rows among them can miss its floor, or show no gain."
    )
    return [sentence] if searched > shown else []


def _losses(rows: Comparison, t: float) -> list[str]:
    found = []
    for name, title in SCORE_TITLES.items():
        before, after = getattr(rows.before, name), getattr(rows.after, name)
        if name != rows.criteria.hold and after < (1 - NOTABLE_LOSS) * before:
            found.append(
                f"The search did not hold {title}, which fell from {decimal(before)} to {decimal(after)}. "
                f"hold={name} holds it."
            )
        elif name == rows.criteria.hold and after < (t - FLOOR_SLACK) * before:
            found.append(
                f"These rows keep only {after / before:.1%} of their {title}, where the searched rows together keep "
                f"{t:.1%} or more. A higher t leaves more room."
            )
    old, new = rows.before, rows.after
    if new.calibration_error - old.calibration_error > NOTABLE_LOSS or new.auc < (1 - NOTABLE_LOSS) * old.auc:
        found.append(
            f"The scores moved: AUC from {decimal(old.auc)} to {decimal(new.auc)}, and calibration error from "
            f"{decimal(old.calibration_error)} to {decimal(new.calibration_error)}. Use the decisions, or recalibrate."
        )
    if worse := rows.worse_off:
        names = "; ".join(_loss_of(group, rows) for group in worse[:NAMED_GROUPS])
        more = f" and {len(worse) - NAMED_GROUPS} more" if len(worse) > NAMED_GROUPS else ""
        found.append(f"Worse off, with a smaller share of favourable decisions: {names}{more}.")
    return found


def _loss_of(group: Hashable, rows: Comparison) -> str:
    """The larger of a group's two falls: among all its people, and among those who deserve the decision."""
    before, after = rows.before.rates[group], rows.after.rates[group]
    old, new, among = before.favorable_rate, after.favorable_rate, ""
    if before.opportunity_rate - after.opportunity_rate > old - new:
        old, new, among = before.opportunity_rate, after.opportunity_rate, " of those who deserve one"
    return f"{group_name(group)}, from {points(old)}% to {points(new)}%{among}"


def _small_cells(rows: Comparison) -> list[str]:
    found = []
    selected, totals = rows.criteria.selected_and_totals(rows.after.counts)
    small = sorted((int(total), *place) for place, total in np.ndenumerate(totals) if total < SMALL_CELL)
    for total, stratum, group in small[:NAMED_GROUPS]:
        labels = rows.criteria.strata[stratum]
        cell = f"Group '{group_name(rows.groups[group])}' has {counted(total, 'row') if total else 'no rows'}"
        cell += "" if all(labels) else f" with label {labels.index(1)}"
        if total:
            low, high = rate_interval(selected[stratum, group], totals[stratum, group])
            found.append(
                f"{cell}, which can show little: that rate is uncertain by about ±{50 * (high - low):.0f} points."
            )
        else:
            found.append(f"{cell}, so that rate is undefined and left out of the gap.")
    if len(small) > NAMED_GROUPS:
        found.append(f"{len(small) - NAMED_GROUPS} more rates rest on fewer than {SMALL_CELL} rows.")
    return found
