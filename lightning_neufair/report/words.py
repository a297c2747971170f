"""The sentences and number formats that the terminal, JSON and HTML reports share."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.constraints import Constraint
from lightning_neufair.metrics.counts import is_constant
from lightning_neufair.metrics.criteria import DEFAULT_HOLD, SCORE_TITLES
from lightning_neufair.metrics.intervals import Interval, rate_interval
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.checks import counted, in_words

SMALL_CELL = 100
NAMED_GROUPS = 5
NOTABLE_LOSS = 0.04
FLOOR_SLACK = 0.01  # The held-out rows' own noise often takes a score this far below its floor.
NEARLY_CONSTANT = 0.01  # The share of the rarer decision below which a model without skill is called that.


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


def action(result: RepairRecord) -> str:
    if not result.repaired:
        return f"The model is not repaired: {result.reason}."
    mask = result.mask
    if mask.tuned:
        return f"The repair tuned the weights of {counted(len(mask.tuned), 'layer')}."
    units = sum(len(scales) for scales in mask.scales.values())
    done = f"rescaled {mask.num_rescaled} and dropped" if mask.num_rescaled else "dropped"
    return f"The repair {done} {mask.num_dropped} of {units} hidden units."


def verdict(result: RepairRecord) -> str:
    """What happened, in plain words, claiming no more than the held-out rows support."""
    rows = result.holdout or result.searched
    criteria, before, after = rows.criteria, rows.before, rows.after
    where = f"On {rows.rows:,} {'held-out' if rows.held_out else 'searched'} rows, the {criteria.title} gap"
    if is_constant(before.counts) and not result.repaired:
        return f"{action(result)} A model that gives everyone the same decision has no gap, but is not therefore fair."
    if math.isnan(after.gap):
        return f"{action(result)} {where} is undefined, because no two groups have rows to compare."
    if not result.repaired:
        return (
            f"{action(result)} {where} is {points(before.gap)} points; chance alone gives {points(rows.noise_floor)}."
        )
    scores = [
        f"{SCORE_TITLES[name]} from {decimal(getattr(before, name))} to {decimal(getattr(after, name))}"
        for name in criteria.hold
    ]
    moved = in_words([f"{where} went from {points(before.gap)} to {points(after.gap)} points", *scores])
    moved += f"; {points(rows.changed / rows.rows)}% of decisions changed."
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


def _target(result: RepairRecord) -> list[str]:
    """How near the repair came to `target_gap`, where it did not reach it."""
    target, searched = result.setup.target_gap, result.setup.searched_gap
    if target is None or searched is None or result.target_reached:
        return []
    missed = f"The target gap of {100 * target:g} points is not reached"
    if searched <= target:
        return [f"{missed} on the held-out rows, though the searched rows have {points(searched)}."]
    nearest = f"the nearest within the floors is {points(searched)} on the searched rows"
    return [f"{missed}: {nearest}. A lower t, fewer scores in hold or search=tune may come nearer."]


def cautions(result: RepairRecord) -> list[str]:
    """What and who lost by the repair, and which rates rest on few rows."""
    rows = result.holdout or result.searched
    t = result.setup.t
    found = _target(result) + _lack_of_skill(rows) + _losses(rows, t) + _who_moved(result, rows)
    # The search's two promises cover all its rows together, and the figures shown are for a part of them.
    if result.repaired and (result.after.gap >= result.before.gap or _missed_floors(result.searched, t)):
        found += pooling(result)
    return found + _small_cells(rows)


def pooling(result: RepairRecord) -> list[str]:
    """A sentence for a search that had more rows than the validation rows."""
    searched, shown = result.setup.searched_rows, result.searched.rows
    sentence = (
        f"The search judged the gap and the floors on {searched:,} rows together. "
        f"The {shown:,} validation rows among them can miss a floor, or show no gain."
    )
    return [sentence] if searched > shown else []


def _lack_of_skill(rows: Comparison) -> list[str]:
    rarer, skill = min(rows.before.selection_rate, 1 - rows.before.selection_rate), rows.before.balanced_accuracy
    sentence = (
        f"The original model is nearly constant: it gives one decision to {points(1 - rarer)}% of rows, and its "
        f"balanced accuracy is {decimal(skill)}. A small gap says little about such a model."
    )
    return [sentence] if 0 < rarer < NEARLY_CONSTANT and skill < 0.55 else []


def _missed_floors(rows: Comparison, t: float) -> list[str]:
    """The scores in `hold` that these rows do not keep `t` of."""
    return [
        name
        for name in rows.criteria.hold
        if getattr(rows.before, name) > 0
        and not Constraint.holding(name, getattr(rows.before, name), t).allows(getattr(rows.after, name))
    ]


def _losses(rows: Comparison, t: float) -> list[str]:
    found = []
    if missed := _missed_floors(rows, max(t - FLOOR_SLACK, 1e-9)):
        shares = {SCORE_TITLES[name]: getattr(rows.after, name) / getattr(rows.before, name) for name in missed}
        kept = in_words([f"{share:.1%} of their original {title}" for title, share in shares.items()])
        found.append(
            f"These rows have {kept}, where the searched rows are held to t={t:g}. A higher t leaves more room."
        )
    for name in DEFAULT_HOLD:
        before, after = getattr(rows.before, name), getattr(rows.after, name)
        if name not in rows.criteria.hold and after < (1 - NOTABLE_LOSS) * before:
            found.append(
                f"The search did not hold {SCORE_TITLES[name]}, which fell from {decimal(before)} to {decimal(after)}. "
                f"Add {name} to hold."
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


def outcome_name(result: RepairRecord, label: int) -> str:
    return result.setup.labels[label] if result.setup.labels else f"label {label}"


def decision_rule(result: RepairRecord) -> str:
    return f"The prediction is {outcome_name(result, 1)} where the score is above {result.setup.threshold:g}."


def proxy_strength(accuracy: float, groups: int) -> str:
    return (
        f"A linear model tells the group from the inputs with {accuracy:.0%} balanced accuracy, where chance gives "
        f"{1 / groups:.0%}."
    )


def _who_moved(result: RepairRecord, rows: Comparison) -> list[str]:
    """Without a favourable outcome no group can be called worse off, so the shares are only stated."""
    if rows.criteria.favorable is not None or not result.repaired:
        return []
    moves = {
        group: (old.selection_rate, rows.after.rates[group].selection_rate)
        for group, old in rows.before.rates.items()
        if old.rows
    }
    largest = sorted(moves, key=lambda group: -abs(moves[group][1] - moves[group][0]))[:NAMED_GROUPS]
    shown = "; ".join(
        f"{group_name(group)}, from {points(old)}% to {points(new)}%"
        for group, (old, new) in moves.items()
        if group in largest
    )
    return [f"Share predicted {outcome_name(result, 1)}: {shown}."]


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
