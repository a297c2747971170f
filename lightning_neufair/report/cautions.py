"""What and who lost by a repair, and which rates rest on few rows."""

from collections.abc import Hashable

import numpy as np

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import DEFAULT_HOLD
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.report.formats import TITLES, amount, decimal, group_name, outcome_name, points, rate_title
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.checks import counted, in_words

SMALL_CELL = 100
NAMED_GROUPS = 5
NOTABLE_LOSS = 0.04
FLOOR_SLACK = 0.01  # The held-out rows' own noise often takes a score this far below its floor.


def cautions(result: RepairRecord) -> list[str]:
    rows, t = result.holdout or result.searched, result.setup.t
    found = _target(result) + lack_of_skill(rows) + _missed_floors(rows, t) + _losses(rows) + _who_moved(rows)
    # The search's two promises cover all its rows together, and the figures shown are for a part of them.
    if result.repaired and (result.after.gap >= result.before.gap or not all(result.searched.floors_held(t).values())):
        found += pooling(result)
    return found + _other_outputs(result) + small_cells(rows)


def harms(result: RepairRecord) -> list[str]:
    """What the held-out rows hold against a repair: a wider gap, or a floor that is clearly missed."""
    if not (result.repaired and (rows := result.holdout) and rows.held_out):
        return []
    wider = f"The gap rose from {points(rows.before.gap)} to {points(rows.after.gap)} points."
    return [wider] * (rows.after.gap > rows.before.gap) + _missed_floors(rows, result.setup.t, "Those")


def pooling(result: RepairRecord) -> list[str]:
    """A sentence for a search that had more rows than the validation rows."""
    searched, shown = result.setup.searched_rows, result.searched.rows
    sentence = (
        f"The search judged the gap and the floors on {searched:,} rows together. "
        f"The {shown:,} validation rows among them can miss a floor, or show no gain."
    )
    return [sentence] if searched > shown else []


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


def lack_of_skill(rows: Comparison) -> list[str]:
    rarer, skill = min(rows.before.selection_rate, 1 - rows.before.selection_rate), rows.before.balanced_accuracy
    sentence = (
        f"The {'original ' * rows.repaired}model is nearly constant: it gives one decision to {points(1 - rarer)}% of "
        f"rows, and its balanced accuracy is {decimal(skill)}. A small gap says little about such a model."
    )
    return [sentence] if rarer and rows.before.is_nearly_constant else []


@np.errstate(invalid="ignore", divide="ignore")
def _missed_floors(rows: Comparison, t: float, which: str = "These") -> list[str]:
    kept = []
    for name in (name for name, held in rows.floors_held(max(t - FLOOR_SLACK, 1e-9)).items() if not held):
        shares = rows.after.by_output(name) / rows.before.by_output(name)
        worst = int(np.nanargmin(np.where(np.isnan(shares), np.inf, shares)))
        kept.append(
            f"{shares[worst]:.1%} of their original {TITLES[name]}" + f" for output {worst}" * (len(shares) > 1)
        )
    advice = f"where the searched rows are held to t={t:g}. A higher t leaves more room."
    return [f"{which} rows have {in_words(kept)}, {advice}"] if kept else []


def _losses(rows: Comparison) -> list[str]:
    found, old, new = [], rows.before, rows.after
    for name in DEFAULT_HOLD if rows.criteria.task != "regression" else ():
        before, after = getattr(old, name), getattr(new, name)
        if name not in rows.criteria.hold and after < (1 - NOTABLE_LOSS) * before:
            found.append(
                f"The search did not hold {TITLES[name]}, which fell from {decimal(before)} to {decimal(after)}. "
                f"Add {name} to hold."
            )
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


def _who_moved(rows: Comparison) -> list[str]:
    """Without a favourable outcome no group can be called worse off, so the shares are only stated."""
    moves = {
        group: (old.selection_rate, rows.after.rates[group].selection_rate)
        for group, old in rows.before.rates.items()
        if not np.isnan(old.selection_rate)
    }
    largest = sorted(moves, key=lambda group: -abs(moves[group][1] - moves[group][0]))[:NAMED_GROUPS]
    shown = "; ".join(
        f"{group_name(group)}, from {points(old)}% to {points(new)}%"
        for group, (old, new) in moves.items()
        if group in largest
    )
    is_told = shown and rows.repaired and rows.criteria.favorable is None
    return [f"Share predicted {outcome_name(rows, 1)}: {shown}."] if is_told else []


def _loss_of(group: Hashable, rows: Comparison) -> str:
    """The larger of a group's two falls: among all its people, and among those who deserve the decision."""
    before, after = rows.before.rates[group], rows.after.rates[group]
    old, new, among = before.favorable_rate, after.favorable_rate, ""
    if before.opportunity_rate - after.opportunity_rate > old - new:
        old, new, among = before.opportunity_rate, after.opportunity_rate, " of those who deserve one"
    return f"{group_name(group)}, from {points(old)}% to {points(new)}%{among}"


def _other_outputs(result: RepairRecord) -> list[str]:
    if (others := result.other_outputs) is None:
        return []
    which = f"The step leaves out {counted(others.number, 'output')} of the layer {others.layer!r}"
    if not others.largest_change:
        return [f"{which}, which the repair did not move at all."]
    return [
        f"{which}, which the repair moved by up to {amount(others.largest_change)}: one changed its sign on "
        f"{points(others.flipped)}% of rows. Leave out layers= to keep them as they were."
    ]


def small_cells(rows: Comparison) -> list[str]:
    """The sizes of the smallest cells are not given, since those would tell one person's label."""
    rates = rows.after.compared[rows.criteria.metric.name]
    if not rates.enough_rows.any():
        return [f"No rate rests on {FEWEST_ROWS} rows or more, so the gap is mostly noise."]
    left_out, uncertain, (low, high) = [], [], rates.bounds()
    for group, (attribute, number) in rows.axes.places.items():
        name, own = f"'{group_name(group)}'", (slice(None), attribute, slice(None), number)
        if len(few := np.argwhere(~rates.enough_rows[own])):
            which = f"its {rate_title(rows, *few[0])}" if len(few) == 1 else f"{len(few):,} of its rates"
            which = "every compared rate" if not rates.enough_rows[own].any() else which
            left_out.append(f"{name} ({counted(rows.before.rates[group].rows, 'row')}), {which}")
        sizes = np.where(rates.enough_rows[own], rates.sizes[own], np.inf)
        if sizes.min() < SMALL_CELL:
            width = (high - low)[own][sizes < SMALL_CELL].max()
            output, rate = np.unravel_index(sizes.argmin(), sizes.shape)
            uncertain.append(
                f"Group {name} has {sizes.min():.0f} rows for its {rate_title(rows, int(output), int(rate))}, which "
                f"can show little: such a rate is uncertain by about ±{50 * width:.0f} points."
            )
    more = [f"{len(uncertain) - NAMED_GROUPS} more groups have a rate over fewer than {SMALL_CELL} rows."]
    found = uncertain[:NAMED_GROUPS] + more * (len(uncertain) > NAMED_GROUPS)
    if left_out:
        others = f"; and rates of {len(left_out) - 2 * NAMED_GROUPS} more groups" * (len(left_out) > 2 * NAMED_GROUPS)
        listed = "; ".join(left_out[: 2 * NAMED_GROUPS]) + others
        found.insert(0, f"Left out of the gap, with too few rows (under {FEWEST_ROWS}): {listed}.")
    return found
