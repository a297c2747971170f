"""What a repair did, and how far that can be believed, in sentences."""

import math

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.counts import is_constant
from lightning_neufair.report.formats import TITLES, points, style_of
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.checks import counted, in_words

CONSTANT = "A model that gives everyone the same decision has no gap, but is not therefore fair."


def action(result: RepairRecord) -> str:
    if not result.repaired:
        return f"The model is not repaired: {result.reason}."
    mask = result.mask
    if mask.tuned:
        return f"The repair tuned the weights of {counted(len(mask.tuned), 'layer')}."
    units = sum(len(scales) for scales in mask.scales.values())
    done = f"rescaled {mask.num_rescaled} and dropped" if mask.num_rescaled else "dropped"
    return f"The repair {done} {mask.num_dropped} of {units} hidden units."


def _opening(rows: Comparison, which: str) -> str:
    return f"On {rows.rows:,} {'weighted ' * rows.counts[0].weighted}{which}rows, the {rows.criteria.title} gap"


def finding(rows: Comparison, which: str = "") -> str:
    """The gap of a model that was not changed."""
    if is_constant(rows.counts[0]):
        return CONSTANT
    if math.isnan(rows.after.gap):
        return f"{_opening(rows, which)} is undefined, because no two groups have enough rows to compare."
    return f"{_opening(rows, which)} is {points(rows.after.gap)} points; chance alone gives {points(rows.noise_floor)}."


def verdict(result: RepairRecord) -> str:
    """What happened, in plain words, claiming no more than the held-out rows support."""
    rows = result.holdout or result.searched
    before, after, which = rows.before, rows.after, "held-out " if rows.held_out else "searched "
    if not result.repaired or math.isnan(after.gap):
        return f"{action(result)} {finding(rows, which)}"
    scores = [
        f"{TITLES[name]} from {style_of(name)(getattr(before, name))} to {style_of(name)(getattr(after, name))}"
        for name in rows.criteria.hold
    ]
    moved = in_words([f"{_opening(rows, which)} went from {points(before.gap)} to {points(after.gap)} points", *scores])
    moved += f"; {points(rows.changed_share)}% of decisions{' at the cuts' * bool(rows.axes.cuts)} changed."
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


def gate(rows: Comparison | None, max_gap: float | None) -> str:
    """Whether the held-out rows pass. It is empty without a `max_gap`."""
    if max_gap is None:
        return ""
    limit = f"max_gap of {100 * max_gap:g} points"
    if not (rows and rows.held_out):
        return f"Not passed: there are no held-out figures to hold to the {limit}."
    if rows.is_within(max_gap):
        high = (rows.intervals["gap"].after or rows.intervals["gap"].before).high
        doubt = f", though its 95% interval reaches {points(high)}" * (high > max_gap)
        few = " It leaves out rates over too few rows." * (
            not rows.after.compared[rows.criteria.metric.name].judged.all()
        )
        return f"Passed: the gap of {100 * rows.after.gap:.2f} is within the {limit}{doubt}.{few}"
    if rows.after.gap <= max_gap:
        return f"Not passed: a model that decides the same for nearly everyone does not meet the {limit}."
    if math.isnan(rows.after.gap):
        return f"Not passed: these rows give no gap that can be held to the {limit}."
    return f"Not passed: the gap of {100 * rows.after.gap:.2f} is over the {limit}."


def proxy_strength(accuracy: float, groups: int) -> str:
    return (
        f"A linear model tells the group from the inputs with {accuracy:.0%} balanced accuracy, where chance gives "
        f"{1 / groups:.0%}."
    )
